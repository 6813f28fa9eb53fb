"""What libcuda says, and whether each device computes rightly."""

from importlib import resources

from msgspec import Struct

from gpuvalidate.node.probes.answers import Answer
from gpuvalidate.node.probes.nvml import Gpu, Instance
from gpuvalidate.varying import Varying

OUT_OF_MEMORY = 2
DEVICE_UNAVAILABLE = 46
NO_DEVICE = 100
INVALID_DEVICE = 101
SYSTEM_NOT_READY = 802


class CudaDevice(Struct, frozen=True):
    uuid: Varying[str]  # without GPU- or MIG-
    name: str
    capability: tuple[int, int]
    preemption: bool  # at instruction level, which setting the length of a time slice needs


class Cuda(Answer, frozen=True, kw_only=True):
    """What libcuda says of itself and its devices."""

    version: tuple[int, int] | None = None
    devices: list[CudaDevice] = []

    def lists(self, uuid: str) -> bool:
        """Whether the GPU or MIG instance with this NVML UUID is among the devices."""
        return any(uuid.lower().endswith(device.uuid) for device in self.devices)

    def as_gpus(self) -> list[Gpu]:
        """The devices in NVML's terms, for where there is no NVML."""
        uuids = [f"GPU-{device.uuid}" for device in self.devices]
        return [Gpu(index=index, uuid=uuid, instances=[Instance(uuid)]) for index, uuid in enumerate(uuids)]


class Launch(Answer, frozen=True, kw_only=True):
    """How the test kernel ended on one device."""

    wrong: str = ""  # how the result differs from the CPU's


def kernel_text() -> bytes:
    """The PTX source of the test kernel."""
    return resources.files(__package__).joinpath("multiply_add.ptx").read_bytes()
