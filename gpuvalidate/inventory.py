"""What a node has, as the built-in checks write it into the report. The comments describe the report's schema."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from gpuvalidate.varying import Varying

# The check that runs a kernel on each GPU, and its two faults. Its account is Inventory.workload.
KERNEL = "cuda.kernel"
WRONG_RESULT = "cuda.wrong-result"
KERNEL_FAILED = "cuda.kernel-failed"
# The validator that judges an application, and not the node. Its account is Inventory.applications.
APP = "app"


class ListedGpu(Struct, frozen=True, kw_only=True):
    """A GPU that answers NVML. A value is null if the GPU does not tell it."""

    index: int | None = None  # as nvidia-smi numbers it
    address: str | None = None  # on the PCI bus, as sysfs writes it
    uuid: Varying[str | None] = None  # it stays the same in another slot
    name: str | None = None  # the model
    mig: str | None = None  # enabled, disabled or unsupported
    mig_instances: list[str] = []  # their UUIDs
    persistence: bool | None = None  # whether persistence mode is on
    serial: Varying[str | None] = None  # the board's serial number
    vbios: str | None = None  # the VBIOS version
    power_limit_watts: int | float | None = None  # the limit in force
    nvlinks_up: int | None = None  # how many NVLinks are up
    pcie_generation: Varying[int | None] = None  # the best that the GPU and its slot offer, not the current one
    pcie_width: int | None = None  # the lanes in use
    counters: Varying[Mapping[str, int | None]] = {}  # error counts, by name

    @property
    def subject(self) -> str:
        return f"gpu {self.address or self.index}"


class ListedPort(Struct, frozen=True, kw_only=True):
    """A port of an RDMA adapter."""

    number: int | None = None  # from 1
    state: str = ""  # DOWN, INIT, ARMED or ACTIVE
    rate: int | float | None = None  # in Gb/s
    link_layer: str = ""  # such as InfiniBand or Ethernet
    mtu: int | None = None  # of its network interface; null unless both are up
    partition_keys: list[str] | None = None  # of an active InfiniBand port: that at index 0, then the others
    counters: Varying[dict[str, int]] = {}  # error counts, by name


class ListedAdapter(Struct, frozen=True, kw_only=True):
    """An RDMA adapter."""

    name: str = ""  # such as mlx5_0
    address: str = ""  # on the PCI bus; empty in a bug report
    board: str = ""  # the board's id
    firmware: str = ""  # its version
    for_jobs: bool = True  # false if it serves storage, management or virtual machines
    ports: list[ListedPort] = []  # those that can be read

    @property
    def subject(self) -> str:
        return f"adapter {self.address or self.name}"

    def subject_of(self, port: ListedPort) -> str:
        return f"port {self.address or self.name}/{port.number}"


class PcieLink(Struct, frozen=True, kw_only=True):
    """The PCIe link of a GPU."""

    address: str  # the GPU's
    counters: Varying[dict[str, int]]  # the AER errors of both ends, by name


class HostMemory(Struct, frozen=True, kw_only=True):
    """The host's own memory."""

    counters: Varying[dict[str, int]]  # error counts, by name


class GpuFeatures(Struct, frozen=True, kw_only=True):
    """What a GPU model can do."""

    compute_capability: str  # such as 9.0
    mig: bool  # whether it can be divided
    time_slicing: bool  # whether it can be shared by time-slicing
    set_time_slice: bool  # whether the slice's length can be set


class KernelRuns(Struct, frozen=True, kw_only=True):
    """The devices that cuda.kernel met. A device is a GPU or a MIG instance."""

    tested: int = 0  # how many were given the kernel, whatever came of it
    busy: int = 0  # how many were left out because they are in use


class LoadAccount(Struct, frozen=True, kw_only=True):
    """What the load test covered."""

    calibrated: bool = False  # whether its limits were confirmed on real GPUs
    rounds: Varying[int] = 0  # how many it ran
    tested: list[str] = []  # the GPUs under load
    left: dict[str, str] = {}  # each GPU that was left out, and why


class Inventory(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the node has. A key is absent if no check looked. A site's checks may add keys."""

    kernel: str = ""  # the Linux release
    driver: str = ""  # the version of the loaded module
    module: str = ""  # its flavour, such as open or proprietary
    driver_root: str = ""  # where the driver is installed
    driver_libraries: str | None = ""  # their version; null if they do not tell it
    cuda: str = ""  # the highest CUDA version that the driver supports
    toolkit: str = ""  # the version of the NVIDIA Container Toolkit
    glibc: str = ""  # its version
    engines: dict[str, str] | None = None  # each container engine's version

    gpu_count: int | None = None  # the GPUs on the PCI bus that are meant for this node's driver
    gpus: list[ListedGpu] | None = None  # those that answer NVML
    gpu_features: dict[str, GpuFeatures] = {}  # by model
    pcie_links: list[PcieLink] = []  # those that count errors
    harmless_xids: list[int] = []  # the numbers of the logged Xids that say nothing against the node
    host_memory: HostMemory | None = None  # present if an EDAC driver counts its errors
    adapters: list[ListedAdapter] | None = None  # the RDMA adapters

    workload: KernelRuns | None = None  # present if cuda.kernel reached the GPUs
    workload_uuids: list[str] | None = None  # the GPUs and MIG instances on which the kernel ran to its end
    load_test: LoadAccount | None = None  # present if the load test ran
    load_conditions: Varying[dict[str, Any] | None] = None  # each GPU's readings before, during and after the load

    applications: dict[str, dict[str, str]] = {}  # each Python environment that was judged: its GPU packages' versions

    holders: Varying[dict[str, list[str]]] = {}  # with --node-name: each GPU with a cause, and its pods' UIDs
    selected_gpus: list[str] = []  # the run's --gpus
    slurm_job_gpus: list[str] = []  # the GPUs that may be the Slurm job's, as --gpus names them
    history: bool = False  # whether the run had a history
    unanswered: list[str] = []  # the options, such as load-test, whose checks gave no answer
