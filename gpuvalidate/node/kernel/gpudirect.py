"""The optional kernel modules that GPUDirect uses."""

from typing import NamedTuple


class DirectModule(NamedTuple):
    modules: tuple[str, ...]  # any one will do
    operator_flag: str  # the variable that turns it on in the operator's driver container
    operator_container: str  # the container of the driver pod that loads it
    comes_with: str


DIRECT_MODULES = {
    "nvidia-fs": DirectModule(
        modules=("nvidia_fs",),
        operator_flag="GDS_ENABLED",
        operator_container="nvidia-fs-ctr",
        comes_with="the nvidia-gds package",
    ),
    "gdrcopy": DirectModule(
        modules=("gdrdrv",),
        operator_flag="GDRCOPY_ENABLED",
        operator_container="nvidia-gdrcopy-ctr",
        comes_with="GDRCopy's gdrdrv-dkms or gdrcopy-kmod package",
    ),
    "nvidia-peermem": DirectModule(
        modules=("nvidia_peermem", "nv_peer_mem"),
        operator_flag="GPU_DIRECT_RDMA_ENABLED",
        operator_container="nvidia-peermem-ctr",
        comes_with="MLNX_OFED or DOCA, and then the driver again",
    ),
}
