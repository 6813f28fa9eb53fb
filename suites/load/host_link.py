"""Copies between the host and each GPU are right and fast, over a PCIe link that is whole."""

import posixpath

from gpuvalidate import GPU, Caution, Code, Examined, Fault, Findings, Gpu, NotApplicable, Root, check
from gpuvalidate.advice.return_codes import EVERYTHING, RIGHT_DATA
from gpuvalidate.load.results import HostCopies, Link
from gpuvalidate.node.access.optional import if_known
from gpuvalidate.node.kernel.error_counts import GENERATIONS
from gpuvalidate.node.kernel.pci import DEVICES

from ..cuda.devices import Device
from .outcome import LoadTest
from .speeds import LEAST_OF_LINK, SLOWER_COPIES, Speed, judge_speeds, rounded

MOST_REPLAYS = 80
CORRUPT = Code(
    "load.copy-corrupt", "Data came back changed from a copy to the host and back.", action="inspect-hardware"
)
DEGRADED = Code(
    "load.pcie-link",
    "While it copies, a GPU's PCIe link is narrower or of a lower generation than the GPU and its slot allow.",
    action="inspect-hardware",
    rule="The link is read during a copy before the arithmetic and after it, and must not have fallen back. Where a"
    " virtual machine hides the slot, the best of three or more like GPUs stands for it.",
)
REPLAYS = Code(
    "load.pcie-replays",
    "Under load, a GPU's PCIe link had to send many packets again.",
    action="inspect-hardware",
    rule=f"More than {MOST_REPLAYS} in a round. DCGM allows as many in its PCIe test.",
)
RESEAT = "At the next drain, power the node off and reseat the GPU and its riser"
LANE_BANDWIDTH = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.969, 5: 3.938, 6: 7.563}  # GB/s one way, by generation


@check(needs=EVERYTHING, workload=True)
def host_copies(load: LoadTest) -> Findings:
    """One GPU at a time copies to pinned host memory and back, and every byte arrives.

    Each copy is of 128 MiB, to memory on the GPU's own NUMA node.
    """
    speeds = []
    for device, run in load.runs():
        if not run.host_copies:
            continue
        yield Examined(device.gpu.subject)
        speeds += _speeds(load, device, run.host_copies)
        if run.host_copies.mismatch:
            yield Fault(
                f"Copies between the host and {device.gpu.label} corrupt data",
                evidence=[str(run.host_copies.mismatch)],
                fix="Drain the node. Test the host's memory, and reseat the GPU and its riser",
                code=CORRUPT,
                subject=device.gpu.subject,
                needs=RIGHT_DATA,
                breaks=GPU | RIGHT_DATA,
            )
    fix = f"Look for other traffic on its PCIe switch, and for an IOMMU that translates. If there is none: {RESEAT}"
    yield from judge_speeds(speeds, fix=fix, tolerance=SLOWER_COPIES)
    load.require_devices_finished()


def _speeds(load: LoadTest, device: Device, copies: HostCopies) -> list[Speed]:
    """Return the speed of the copies in each direction, with the least that the PCIe link should give."""
    link = copies.link
    floor = LEAST_OF_LINK * _capacity(link)
    if load.nvml and load.nvml.confidential:  # the CPU encrypts every copy
        floor = 0
    reason = f"its link, {_in_words(link.generation, link.width)}, carries {rounded(_capacity(link)):g}"
    return [
        Speed(device, name, value, "GB/s", setup=(link.generation, link.width), floor=floor, floor_reason=reason)
        for name, value in (("host-to-device", copies.to_device), ("device-to-host", copies.to_host))
    ]


def _capacity(link: Link) -> float:
    """0 where it is not known."""
    return LANE_BANDWIDTH.get(link.generation or 0, 0) * (link.width or 0)


def _in_words(generation: int | None, width: int | None) -> str:
    return f"Gen{generation} x{width}"


@check(workload=True, required=False)
def pcie(node: Root, load: LoadTest) -> Findings:
    """While it carries copies, each PCIe link has the width and generation that it can have, and few replays."""
    # On Grace, copies take a faster way than the PCIe link that NVML shows.
    in_use = [
        (device.gpu, run.host_copies.link, run.link_after)
        for device, run in load.runs()
        if run.host_copies and run.host_copies.to_device < 1.2 * _capacity(run.host_copies.link)
    ]
    for gpu, link, link_after in in_use:
        yield Examined(gpu.subject)
        yield from _judge_link(node, gpu, link, [theirs for other, theirs, _ in in_use if other.name == gpu.name])
        if link_after and 0 < _capacity(link_after) < _capacity(link):
            yield _degraded(gpu, link_after, _in_words(link.generation, link.width))
    for gpu in load.gpus:
        yield from _judge_replays(load, gpu)
    load.require_devices_finished()
    if not in_use:
        raise NotApplicable("NVML shows no PCIe link that carries the copies")


def _judge_link(node: Root, gpu: Gpu, link: Link, of_its_model: list[Link]) -> Findings:
    """Yield a warning if the PCIe link was narrower or slower under load than GPU and slot allow."""
    slot_width, slot_generation = _slot(node, gpu)
    width = _possible(link.max_width, slot_width, [each.width for each in of_its_model])
    generation = _possible(link.max_generation, slot_generation, [each.generation for each in of_its_model])
    if (link.width or 0) < width or (link.generation or 0) < generation:
        yield _degraded(gpu, link, _in_words(generation, width))


def _degraded(gpu: Gpu, link: Link, expected: str) -> Caution:
    now = _in_words(link.generation, link.width)
    return Caution(
        f"Under load, the PCIe link of {gpu.label} is {now}, not {expected}",
        evidence=[f"during a copy: {now}", f"NVML's maximum: {_in_words(link.max_generation, link.max_width)}"],
        fix=RESEAT,
        code=DEGRADED,
        subject=gpu.subject,
    )


def _possible(own: int | None, slot: int | None, of_its_model: list[int | None]) -> int:
    """Return the width or generation to expect: the lesser of the GPU's own and its slot's.

    A virtual machine may hide the slot. Then it is the best that a GPU of this model has.
    """
    if own and slot:
        return min(own, slot)
    values = [value or 0 for value in of_its_model]
    if len(values) < 3:  # two GPUs may well have different slots
        return min(values)
    return max(values)


@if_known(otherwise=(None, None))
def _slot(node: Root, gpu: Gpu) -> tuple[int | None, int | None]:
    """The most lanes and the highest generation of the port that the GPU is plugged into."""
    if not (entry := node.stat(f"{DEVICES}/{gpu.address}")):
        return None, None
    port = posixpath.dirname(entry.path)
    width = node.value(f"{port}/max_link_width") or ""
    transfers = (node.value(f"{port}/max_link_speed") or "").partition(" ")[0].removesuffix(".0")
    if width not in ("1", "2", "4", "8", "12", "16"):  # a virtual port says 32 or 255
        return None, None
    return int(width), GENERATIONS.get(transfers)


def _judge_replays(load: LoadTest, gpu: Gpu) -> Findings:
    """Yield a warning if the PCIe link had to send too many packets again during the test."""
    replays = load.rise(gpu, "replays") or 0
    if replays > MOST_REPLAYS * len(load.result.rounds):
        yield Caution(
            f"Under load, the PCIe link of {gpu.label} had {replays} replays",
            evidence=[f"up to {MOST_REPLAYS} in a round pass; rounds: {len(load.result.rounds)}"],
            fix=RESEAT,
            code=REPLAYS,
            subject=gpu.subject,
        )
