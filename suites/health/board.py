"""An HGX or DGX board has every GPU that it is built with."""

from typing import NamedTuple

from msgspec.structs import replace

from gpuvalidate import GPU, SOME_GPU, Code, Examined, Fault, Findings, NotApplicable, Root, Settings, check
from gpuvalidate.arguments import IfKnown
from gpuvalidate.history.accepted import unless_accepted
from gpuvalidate.history.past import Past, recall
from gpuvalidate.node.access.optional import if_known
from gpuvalidate.node.kernel.loaded import known_driver_gpus
from gpuvalidate.node.kernel.pci import DEVICES, VGA_CLASS, PciDevice, nvidia_pci_devices, pci_gpus
from gpuvalidate.node.network.roles import has_switch_manager
from gpuvalidate.node.probes.nvml import Nvml
from gpuvalidate.node.probes.surroundings import FABRIC_MANAGER
from gpuvalidate.node.system.machine import is_virtual_machine
from gpuvalidate.node.system.processes import processes

from ..driver import remembered
from ..driver.presence import bring_back

GPUS_ON_A_BOARD = 8
SWITCHES_ON_A_BOARD = {0x1AC2: 6, 0x1AF1: 6, 0x22A3: 4}  # by PCI device id: for V100, A100 and H100
WITH_SWITCHES_OFF_THE_BUS = (0x2901, 0x3182)  # the B200 and B300 of an HGX board

INCOMPLETE = Code(
    "health.board-incomplete",
    "On bare metal, the PCI bus shows fewer GPUs than a board with NVSwitches is built with.",
    action="inspect-hardware",
    kind="hardware",
    rule=f"It fails below {GPUS_ON_A_BOARD} GPUs for each board. A virtual machine is not judged, since it may be"
    " given part of a board. A B200 or B300 board has no NVSwitch on the PCI bus, and is known by its GPUs together"
    " with a running fabric manager or its management adapter. To run a board with fewer GPUs, pass --expect-gpus or"
    " run gpuvalidate accept.",
)

_known_processes = if_known(otherwise=[])(processes)
_known_switch_manager = if_known(otherwise=False)(has_switch_manager)


class Design(NamedTuple):
    gpus: int
    evidence: str


@check(scope="node", required=False)
def board(node: Root, settings: Settings, nvml: IfKnown[Nvml]) -> Findings:
    """On bare metal, a board with NVSwitches has all its GPUs. --expect-gpus overrules the board's design."""
    gpus = [gpu for gpu in pci_gpus(node) if gpu.pci_class != VGA_CLASS]
    if not (design := _design(node, gpus)):
        raise NotApplicable("this node has no board with NVSwitches")
    if is_virtual_machine(node):
        raise NotApplicable("a virtual machine may be given a part of a board")
    past = recall(node, settings)
    missing: dict[str, Fault] = {}
    # A guest that only NVML gives away passes: a run before its driver was up may have closed the node.
    if len(gpus) < design.gpus and settings.expect_gpus is None and not _is_passed_to_us(nvml):
        if settings.gpus and not remembered.lacks_one_of(settings.gpus, nvml):
            raise NotApplicable("the GPU that is missing is not among --gpus")
        if _had_more_gpus(node, past):
            raise NotApplicable("the history tells which GPU is missing")
        missing[f"{len(gpus)} GPUs"] = _incomplete(node, gpus, design)
    yield Examined()
    yield from unless_accepted(past, INCOMPLETE.name, missing)


def _design(node: Root, gpus: list[PciDevice]) -> Design | None:
    """Return how many GPUs the node's boards are built with, or None if it shows no board with NVSwitches."""
    switches = [device for device in nvidia_pci_devices(node) if device.device_id in SWITCHES_ON_A_BOARD]
    if switches:
        boards = max(1, len(switches) // SWITCHES_ON_A_BOARD[switches[0].device_id])
        return Design(boards * GPUS_ON_A_BOARD, f"{len(switches)} NVSwitches on the PCI bus")
    if not any(gpu.device_id in WITH_SWITCHES_OFF_THE_BUS for gpu in gpus):
        return None
    if _known_processes(node, FABRIC_MANAGER):
        return Design(GPUS_ON_A_BOARD, "the GPUs are those of an HGX board, and this node runs its fabric manager")
    if _known_switch_manager(node):
        return Design(GPUS_ON_A_BOARD, "the GPUs are those of an HGX board, and an adapter manages the NVSwitches")
    return None


def _is_passed_to_us(nvml: Nvml | None) -> bool:
    """Whether NVML says that this is a guest. A hypervisor can hide from the CPU's flags."""
    return bool(nvml and any(gpu.virtualization for gpu in nvml.working))


def _had_more_gpus(node: Root, past: Past | None) -> bool:
    """Whether driver.gpu-missing reports the loss."""
    return bool(past and len(past.get(remembered.KEY, list[remembered.SeenGpu]) or ()) > len(pci_gpus(node)))


def _incomplete(node: Root, gpus: list[PciDevice], design: Design) -> Fault:
    remedy = bring_back(node, kept=[])
    addresses = [gpu.address for gpu in gpus]
    fault = Fault(
        f"The board is built with {design.gpus} GPUs, but the PCI bus shows {len(gpus)}",
        evidence=[design.evidence, f"{DEVICES}: {', '.join(addresses) or 'no GPU'}"],
        fix=f"{remedy.fix}. If the node is meant to run with {len(gpus)}, pass --expect-gpus {len(gpus)}",
        code=INCOMPLETE,
        action=remedy.action,
    )
    if any(gpu.address not in addresses for gpu in known_driver_gpus(node)):
        return replace(fault, subject=SOME_GPU, needs=GPU)  # it left in this boot, so a lost GPU explains it
    return fault
