"""What NVML says of each GPU. In these facts, None means that the GPU or the driver does not tell."""

import re
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuvalidate.api.findings import SOME_GPU, gpu_subject
from gpuvalidate.node.access.facts import Unreadable, fact
from gpuvalidate.node.access.optional import if_recorded
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.kernel.loaded import DriverGpu
from gpuvalidate.node.probes.answers import Answer, Failure
from gpuvalidate.varying import Varying

# With these return codes NVML never got as far as the GPUs: no permission, no module, or the wrong libraries.
# They are numbers because the public API imports this module, and pynvml is slow to import.
BEFORE_THE_GPUS = (4, 9, 12, 13, 17, 18)


class GpuProcess(Struct, frozen=True):
    """A process that holds a context on a GPU."""

    pid: Varying[int]
    name: str = ""  # of its program, without directory or arguments; empty if not known
    graphics: bool = False  # it draws, and does not compute


class Instance(Struct, frozen=True):
    """What can run a kernel: a MIG instance, or a GPU that is not divided."""

    uuid: Varying[str]
    processes: Varying[int | None] = None  # those that compute
    used_mib: Varying[int | None] = None
    graphics_processes: Varying[int | None] = None
    running: Varying[list[GpuProcess]] = []  # it can be shorter than the counts above
    gpu_instance: int | None = None  # MIG instances with the same number share their memory
    in_use: Varying[bool | None] = None  # where a replayed file holds that decision, and not the facts behind it


class Gpu(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One GPU as NVML describes it. Numbered states and bit masks have the values of pynvml's constants."""

    index: int | None = None
    address: str | None = None  # as sysfs writes it
    uuid: Varying[str | None] = None
    name: str | None = None
    failure: Failure | None = None  # the GPU did not answer, and nothing below is known
    unanswered: list[str] = []  # queries that timed out or gave an unknown error
    declined: dict[str, Failure] = {}  # fields below whose query was refused or failed, and how
    asked: Varying[list[str]] = []  # the fields that the survey asked for. A replayed file may lack some of today's
    serial: Varying[str | None] = None
    vbios: str | None = None
    capability: tuple[int, int] | None = None
    device_id: int | None = None  # PCI; only from nvidia-smi's output, which prints no capability
    memory_mib: int | None = None
    numa_node: int | None = None  # only where Linux manages the GPU's memory, as on a GH200
    virtualization: int | None = None
    licensed: bool | None = None
    unlicensed_as: str | None = None  # only from nvidia-smi's output, such as "Unlicensed (Unrestricted)"
    compute_mode: int | None = None
    persistence: bool | None = None
    mig: bool | None = None
    mig_pending: bool | None = None
    instances: list[Instance] = []
    ecc_errors: int | None = None  # uncorrected, since the driver loaded
    ecc_corrected: Varying[int | None] = None  # since the driver loaded
    sram_worn: bool | None = None
    remapped_rows: int | None = None  # for uncorrectable errors
    remapped_rows_corrected: int | None = None  # for corrected errors
    full_banks: int | None = None  # memory banks with no spare row left
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    retired_pages: int | None = None
    retirement_pending: bool | None = None
    inforom_corrupt: bool | None = None
    recovery_action: int | None = None
    clock_events: Varying[int | None] = None
    temperature: Varying[int | None] = None
    slowdown_temperature: int | None = None
    max_operating_temperature: int | None = None
    power_limit_watts: int | None = None  # the one in force
    requested_power_limit_watts: int | None = None  # as nvidia-smi -pl sets it
    default_power_limit_watts: int | None = None
    sm_clock_mhz: Varying[int | None] = None
    utilization: Varying[int | None] = None  # percent
    performance_state: Varying[int | None] = None  # 0 is full speed, and 8 is idle
    pcie_width: int | None = None
    pcie_max_width: int | None = None
    pcie_generation: Varying[int | None] = None
    pcie_max_generation: int | None = None  # the best that both the GPU and its slot offer
    pcie_replays: Varying[int | None] = None  # since the GPU's last reset
    nvlinks: list[bool] = []  # up or down
    nvlink_errors: Varying[dict[str, int] | None] = None  # by kind, of all links together
    fabric_state: int | None = None
    fabric_status: int | None = None
    fabric_health: int | None = None  # NVML's health mask
    fabric_cluster: str | None = None  # the UUID of an NVLink domain that spans nodes; None on a lone node
    fabric_clique: int | None = None

    @property
    def unrecorded(self) -> list[str]:
        """The fields that a replayed file does not hold. Their None does not mean that the GPU lacks them."""
        return [field for field in self.__struct_fields__ if field not in self.asked]

    @property
    def label(self) -> str:
        """Such as `GPU 0 (0000:3b:00.0, GPU-5f3a...)`, for a finding's summary."""
        words = ["GPU"]
        if self.index is not None:
            words.append(str(self.index))
        if known := ", ".join(filter(None, (self.address, self.uuid))):
            words.append(f"({known})")
        return " ".join(words)

    @property
    def subject(self) -> str:
        """The subject of a finding about this GPU."""
        if self.address:
            return gpu_subject(self.address)
        return SOME_GPU

    @property
    def selector(self) -> str:
        """The name by which nvidia-smi's -i selects it."""
        return self.address or self.uuid or str(self.index)

    def is_among(self, names: Sequence[str]) -> bool:
        """Whether --gpus selects it. No names select all."""
        return not names or any(map(self.is_named, names))

    def is_named(self, name: str) -> bool:
        """Whether this is its index, PCI address or UUID, or the UUID of one of its MIG instances."""
        if ":" in name:
            return sysfs_address(name) == self.address
        uuids = [self.uuid, *(each.uuid for each in self.instances)]
        return name == str(self.index) or name.lower() in [uuid.lower() for uuid in uuids if uuid]


class Nvml(Answer, frozen=True, kw_only=True, omit_defaults=True):
    """What NVML says of the driver and of every GPU."""

    cuda_version: tuple[int, int] | None = None
    gpus: list[Gpu] = []
    refused: dict[str, str] = {}  # as in Failure
    asked: Varying[list[str]] = []  # as in Gpu, for the fields of the system
    driver_version: str | None = None
    start_seconds: Varying[int | None] = None  # how long nvmlInit took, rounded down
    confidential: bool | None = None  # Confidential Computing is on
    confidential_ready: bool | None = None  # and the GPUs have been set to accept work
    attached: int | None = None  # how many GPUs that nvidia-smi counted; with -i it lists fewer
    hidden: list[str] = []  # addresses of the GPUs that the cgroup of our Slurm job keeps from us

    @property
    def reached_gpus(self) -> bool:
        """Whether NVML got as far as every GPU, so that the silence of one means something."""
        if self.refused or self.hidden or self.is_partial:
            return False
        if not self.failure:
            return True
        return not (self.failure.refused or self.failure.call == "dlopen" or self.failure.code in BEFORE_THE_GPUS)

    @property
    def is_partial(self) -> bool:
        """Whether nvidia-smi was asked about only some of the GPUs."""
        return (self.attached or 0) > len(self.gpus)

    @property
    def working(self) -> list[Gpu]:
        """The GPUs that answered."""
        return [gpu for gpu in self.gpus if not gpu.failure]


@if_recorded(otherwise=None)
@fact
def printed_survey(node: Root) -> Nvml | None:
    """The survey as nvidia-smi printed it. Only the replay of such a file has one."""
    return None


def sysfs_address(address: str) -> str:
    """Return a PCI address as sysfs writes it: 00000000:3B:00.0 and 3b:00.0 both give 0000:3b:00.0."""
    *domain, bus, slot = address.lower().split(":")
    if "." not in slot:
        slot += ".0"
    return f"{''.join(domain).lstrip('0'):0>4}:{bus}:{slot}"


def program_name(command: str) -> str:
    """Return `python3` for `/usr/bin/python3 --token x`. The rest may be private.

    Return "" where the first space may lie inside the path, as in `/home/Jane Doe/bin/python`.
    """
    first, _, rest = command.strip().replace("\\", "/").partition(" ")
    directory, _, name = first.rpartition("/")
    before_any_option_or_path = re.split(r"(?:^| )[-/]", rest)[0]
    is_a_path = directory or name.startswith("...")  # nvidia-smi shortens a long one
    if is_a_path and "/" in before_any_option_or_path and not directory.endswith("bin"):
        return ""
    return name[:64]


def cuda_release(number: int) -> tuple[int, int]:
    """Return (12, 4) for 12040."""
    return number // 1000, number % 1000 // 10


def identified(gpus: list[Gpu], taken: list[DriverGpu]) -> list[Gpu]:
    """Fill in the address of each GPU that gave none. NVML counts in bus order, so the module's list tells."""
    addresses = {gpu.address for gpu in gpus}
    unmatched = [each for each in taken if not each.excluded and each.address not in addresses]
    nameless = [position for position, gpu in enumerate(gpus) if not gpu.address]
    if len(nameless) != len(unmatched):
        return gpus
    named = list(gpus)
    for position, found in zip(nameless, unmatched, strict=True):
        named[position] = replace(gpus[position], address=found.address, uuid=gpus[position].uuid or found.uuid)
    return named


def gpu_at(address: str, nvml: Nvml | None, taken: list[DriverGpu]) -> Gpu:
    """The GPU as NVML knows it or, failing that, as the module does."""
    known = [Gpu(index=index, address=each.address, uuid=each.uuid) for index, each in enumerate(taken)]
    if nvml:
        known = nvml.gpus + known
    return next((gpu for gpu in known if gpu.address == address), Gpu(address=address))


def unknown_names(gpus: list[Gpu], names: Sequence[str]) -> list[str]:
    """Those of the names, as --gpus takes them, that none of these GPUs has."""
    return [name for name in names if not any(gpu.is_named(name) for gpu in gpus)]


def chosen(gpus: list[Gpu], names: Sequence[str]) -> list[Gpu]:
    """The GPUs that --gpus selects. Raises Unreadable for a name that none has."""
    if unknown := unknown_names(gpus, names):
        raise Unreadable(f"--gpus {unknown[0]}: no such GPU among {'; '.join(gpu.label for gpu in gpus) or 'none'}")
    return [gpu for gpu in gpus if gpu.is_among(names)]
