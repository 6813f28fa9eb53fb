"""Turn speeds into measurements, and warn of a GPU that is slower than its peers or than it says it can be."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from gpuvalidate import Caution, Code, Findings, Measurement, Note
from gpuvalidate.load.results import DeviceRun

from ..cuda.devices import Device

FEWEST_PEERS = 2
SLOWER_THAN_PEERS = 0.10
SLOWER_COPIES = 0.25  # sound copies differ more, with the way that they take
LEAST_OF_PEAK = 0.5  # of the bandwidth that the memory's clock and width allow
LEAST_OF_LINK = 1 / 3  # of what the PCIe link carries
FEWEST_IN_A_MESH = 3  # a bridge joins only two GPUs, and a third beside them is sound
SLOW = Code(
    "load.slow",
    "Under load, a GPU is much slower than others of its model in the node, or than its own link or memory allows.",
    action="inspect-hardware",
    rule=f"By its own limits, memory is slow under {LEAST_OF_PEAK:.0%} of what its clock and width allow, and a copy to"
    f" or from the host under {LEAST_OF_LINK:.0%} of what the PCIe link carries. Beside {FEWEST_PEERS} or more others"
    f" of its model, a GPU is slow {SLOWER_THAN_PEERS:.0%} under the second best, or {SLOWER_COPIES:.0%} for copies."
    " A lone best one counts less that share. Arithmetic is compared only at the same power limit, and copies only"
    " over the same kind of link. Each pair on NVLink is also compared with like pairs. A GPU without NVLink is slow"
    f" where {FEWEST_IN_A_MESH} or more others all have it to each other.",
)
NOT_CALIBRATED = Note("not yet calibrated on a real GPU")
GIB = 1 << 30
CHECK_COOLING = (
    "Compare its clocks, power limit and temperature with the others': nvidia-smi -q -d CLOCK,POWER,TEMPERATURE"
)


class Speed(NamedTuple):
    """One device's result in one round."""

    device: Device
    name: str
    value: float
    unit: str
    setup: Hashable = None  # only devices of one model with the same setup are compared
    floor: float = 0  # from what the device says of itself
    floor_reason: str = ""

    def __str__(self) -> str:
        return f"{self.name}: {rounded(self.value):g} {self.unit}"


def rounded(value: float) -> float:
    return float(f"{value:.4g}")


def sized_name(name: str, device: Device, run: DeviceRun) -> str:
    """Return the name of a measurement on this device.

    A MIG instance's measurement has its size in the name, so that no fleet compares it with a larger one.
    """
    if device.gpu.mig and run.specs:
        return f"{name}-{run.specs.sms}sm-{round(run.specs.total_bytes / GIB)}gb"
    return name


def judge_speeds(speeds: Iterable[Speed], fix: str, tolerance: float = SLOWER_THAN_PEERS) -> Findings:
    """Each GPU's worst value of each name as a measurement, and a warning for each GPU that is slow."""
    worst: dict[tuple[str, str], Speed] = {}
    for speed in sorted(speeds, key=lambda each: each.value):
        worst.setdefault((speed.name, speed.device.gpu.label), speed)
    slow: dict[str, list[tuple[Speed, str]]] = {}
    if worst:
        yield NOT_CALIBRATED
    for _, speed in sorted(worst.items()):
        yield Measurement(speed.name, rounded(speed.value), speed.unit, speed.device.gpu.subject)
        if reason := _why_slow(speed, list(worst.values()), tolerance):
            slow.setdefault(speed.device.gpu.label, []).append((speed, reason))
    for label, found in slow.items():
        yield Caution(
            f"{label} is slow: {', '.join(speed.name for speed, _ in found)}",
            evidence=[f"{speed}; {reason}" for speed, reason in found],
            fix=fix,
            code=SLOW,
            subject=found[0][0].device.gpu.subject,
        )


def best_of(values: list[float], tolerance: float) -> float:
    """Return what two of these values reach. A lone best one may be luck, so it counts less `tolerance`."""
    *_, second, best = sorted(values)
    return max(second, (1 - tolerance) * best)


def _why_slow(speed: Speed, everyone: list[Speed], tolerance: float) -> str | None:
    if speed.value < speed.floor:
        return speed.floor_reason
    peers = [other.value for other in everyone if other is not speed and _kind(other) == _kind(speed)]
    if len(peers) >= FEWEST_PEERS and speed.value < (1 - tolerance) * best_of(peers, tolerance):
        return f"the best of {len(peers)} others is {rounded(max(peers)):g}"
    return None


def _kind(speed: Speed) -> Hashable:
    return speed.name, speed.device.gpu.name, speed.setup
