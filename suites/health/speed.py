"""Nothing slows a GPU down. These only warn."""

import posixpath
import shlex
from typing import NamedTuple

import pynvml

from gpuvalidate import Caution, Code, Examined, Findings, NotApplicable, Root, Settings, check
from gpuvalidate.arguments import IfKnown, IfRecorded
from gpuvalidate.node.access.facts import NotRecorded
from gpuvalidate.node.access.optional import if_recorded
from gpuvalidate.node.kernel.loaded import driver_gpus
from gpuvalidate.node.kernel.pci import DEVICES, PciDevice
from gpuvalidate.node.probes.nvml import Gpu, Nvml, gpu_at
from gpuvalidate.node.system.machine import is_virtual_machine

from .answers import examined_gpus
from .link_wear import FEWEST_TO_COMPARE

SLOWDOWN = Code(
    "health.slowdown",
    "Heat or the power supply holds the GPU's clocks down. A power cap does not count.",
    action="inspect-hardware",
    rule="It only warns.",
)
NARROW = Code(
    "health.pcie-width",
    "The GPU's PCIe link has fewer lanes than both the GPU and its slot offer, and is not saving power.",
    action="inspect-hardware",
    rule="It only warns. A narrow link is not judged where a hypervisor hides the slot, since clouds wire some GPUs"
    f" with fewer lanes. The output of nvidia-smi shows no slot, so there another of {FEWEST_TO_COMPARE} or more like"
    " GPUs must have the full width.",
)

POWER_BRAKE = pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown
SLOWDOWNS = {
    pynvml.nvmlClocksEventReasonHwSlowdown: "hardware slowdown",
    pynvml.nvmlClocksEventReasonSwThermalSlowdown: "software thermal slowdown",
    pynvml.nvmlClocksEventReasonHwThermalSlowdown: "hardware thermal slowdown",
    POWER_BRAKE: "power brake",
}
WIDTHS = ("1", "2", "4", "8", "12", "16", "32")  # virtual and sleeping devices give others
LOWEST_SPEED = "2.5 GT/s"
POWER_SAVING_STATES = range(pynvml.NVML_PSTATE_5, pynvml.NVML_PSTATE_15 + 1)


class PcieLink(NamedTuple):
    """A GPU's PCIe link."""

    width: int
    possible: int | None  # what both the GPU and its slot offer; None where the slot is not known
    evidence: list[str]
    at_lowest_speed: bool = False


@check(required=False)
def slowdown(nvml_gpus: list[Gpu]) -> Findings:
    """No GPU is throttled by heat or by a power brake."""
    for gpu in nvml_gpus:
        events = gpu.clock_events or 0
        if reasons := [name for bit, name in SLOWDOWNS.items() if events & bit]:
            yield _slowed_down(gpu, events, reasons)
    yield from examined_gpus(nvml_gpus, "clock events", "clock_events")


def _slowed_down(gpu: Gpu, events: int, reasons: list[str]) -> Caution:
    """Return the warning for a GPU whose clocks are held down."""
    evidence = [f"clock event (throttle) reasons: {events:#x}"]
    if gpu.temperature:
        evidence.append(f"temperature: {gpu.temperature} C")
    suspects = "fans, air flow and power supplies"
    if events & POWER_BRAKE:
        suspects = "power supplies and cables"
    watch = f"nvidia-smi -q -d PERFORMANCE,TEMPERATURE -i {shlex.quote(gpu.selector)}"
    return Caution(
        f"{gpu.label} is slowed down: {', '.join(reasons)}",
        evidence=evidence,
        fix=f"Check the node's {suspects}. To watch: {watch}",
        code=SLOWDOWN,
        subject=gpu.subject,
    )


@check(scope="node", required=False)
def pcie(node: Root, settings: Settings, gpus: IfRecorded[list[PciDevice]], nvml: IfKnown[Nvml]) -> Findings:
    """Each GPU's PCIe link has its full width. An idle link may be narrow to save power, and is not judged."""
    links = None
    if gpus is not None:
        links = _links_in_sysfs(node, gpus, nvml)
    none_judged: Exception = NotApplicable("no PCIe link can be judged: each is idle, virtual or hidden")
    if links is None:
        links = _links_in_nvml(nvml)
        none_judged = NotRecorded("the file does not hold how many lanes the GPUs' slots have")
    if not (findings := list(_judge_links(links, settings))):
        raise none_judged
    yield from findings


@if_recorded(otherwise=None)
def _links_in_sysfs(node: Root, on_bus: list[PciDevice], nvml: Nvml | None) -> list[tuple[Gpu, PcieLink | None]]:
    gpus = [gpu_at(each.address, nvml, driver_gpus(node)) for each in on_bus]
    return [(gpu, _link_in_sysfs(node, gpu)) for gpu in gpus]


def _links_in_nvml(nvml: Nvml | None) -> list[tuple[Gpu, PcieLink | None]]:
    if not nvml:
        return []
    return [(gpu, _link_among_peers(gpu, nvml)) for gpu in nvml.working]


def _judge_links(links: list[tuple[Gpu, PcieLink | None]], settings: Settings) -> Findings:
    """Judge each selected GPU whose link can be judged."""
    for gpu, link in links:
        if link and _can_judge(gpu, link) and gpu.is_among(settings.gpus):
            yield from _judge_width(gpu, link)


def _can_judge(gpu: Gpu, link: PcieLink) -> bool:
    """Whether the possible width is known, and the link is not narrow only to save power."""
    if link.possible is None:
        return False
    saves_power = link.at_lowest_speed or gpu.pcie_generation == 1 or gpu.performance_state in POWER_SAVING_STATES
    return link.width >= link.possible or not saves_power


def _judge_width(gpu: Gpu, link: PcieLink) -> Findings:
    """Warn if the link has fewer lanes than it could."""
    yield Examined(gpu.subject)
    if link.possible and link.width < link.possible:
        yield Caution(
            f"The PCIe link of {gpu.label} is x{link.width}, not x{link.possible}",
            evidence=link.evidence,
            fix="If it stays so under load: at the next drain, power the node off and reseat the GPU and its riser",
            code=NARROW,
            subject=gpu.subject,
        )


def _link_in_sysfs(node: Root, gpu: Gpu) -> PcieLink | None:
    """Return the GPU's link as sysfs shows it, or None if sysfs gives no width."""
    directory = f"{DEVICES}/{gpu.address}"
    width, most = _width(node, f"{directory}/current_link_width"), _width(node, f"{directory}/max_link_width")
    if not width or not most:
        return None
    evidence = [f"{directory}/current_link_width: {width}", f"{directory}/max_link_width: {most}"]
    if width >= most:
        return PcieLink(width, most, evidence)
    if not (entry := node.stat(directory)):
        return None
    slot = _width(node, f"{posixpath.dirname(entry.path)}/max_link_width")
    if not slot and (_is_virtual(gpu) or is_virtual_machine(node)):  # the slot is hidden, and clouds wire some x8
        return PcieLink(width, None, evidence)
    return PcieLink(width, min(most, slot or most), evidence, at_lowest_speed=_is_at_lowest_speed(node, directory))


@if_recorded(otherwise=False)
def _is_at_lowest_speed(node: Root, directory: str) -> bool:
    return (node.value(f"{directory}/current_link_speed") or "").startswith(LOWEST_SPEED)


def _link_among_peers(gpu: Gpu, nvml: Nvml) -> PcieLink | None:
    """Return the GPU's link as NVML tells it.

    NVML does not show the slot. It counts as full width if another of three or more like GPUs has that.
    A desktop board is the exception: it splits its lanes between its slots.
    """
    if not gpu.pcie_width or not gpu.pcie_max_width:
        return None
    peers = [each for each in nvml.working if each.name == gpu.name]
    full = [each for each in peers if each.pcie_width == gpu.pcie_max_width]
    evidence = [
        f"link width: {gpu.pcie_width}x of {gpu.pcie_max_width}x",
        f"{len(full)} GPUs of this model have the full width",
    ]
    may_share_lanes = "GeForce" in (gpu.name or "") and len(peers) <= 4 and 2 * gpu.pcie_width >= gpu.pcie_max_width
    if gpu in full or (full and len(peers) >= FEWEST_TO_COMPARE and not may_share_lanes):
        return PcieLink(gpu.pcie_width, gpu.pcie_max_width, evidence)
    return PcieLink(gpu.pcie_width, None, evidence)


def _is_virtual(gpu: Gpu) -> bool:
    """Whether NVML says that this is a vGPU, or a GPU passed through to a virtual machine."""
    return gpu.virtualization in (
        pynvml.NVML_GPU_VIRTUALIZATION_MODE_PASSTHROUGH,
        pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU,
    )


def _width(node: Root, path: str) -> int | None:
    """Return the number of lanes in this sysfs file, or None if it holds no real width."""
    if (text := node.value(path)) and text in WIDTHS:
        return int(text)
    return None
