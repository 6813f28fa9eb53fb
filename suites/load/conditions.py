"""The GPU stays cool and fast while it computes."""

import shlex

import pynvml
from msgspec.structs import asdict

from gpuvalidate import Caution, Code, Examined, Findings, Gpu, NotApplicable, Note, Unreadable, check
from gpuvalidate.inventory import Inventory
from gpuvalidate.load.results import Conditions, Reading

from ..health.speed import SLOWDOWNS
from .outcome import LoadTest

SLOWDOWN = Code(
    "load.slowdown",
    "Under load, heat or the power supply held a GPU's clocks down. A power cap does not count.",
    action="inspect-hardware",
)
LOW_CLOCK = Code(
    "load.low-clock",
    "Under load, a GPU ran at less than half of its highest clock, and not for heat or power.",
    action="reconfigure",
)
POWER_CAP = pynvml.nvmlClocksEventReasonSwPowerCap
HARDWARE_SLOWDOWN = pynvml.nvmlClocksEventReasonHwSlowdown


@check(workload=True, required=False)
def conditions(load: LoadTest) -> Findings:
    """Under load, no GPU is slowed down by heat or a power brake, and none runs far below its highest clock.

    The temperature, the clock, the power and the reasons for a slowdown are read twice a second during the arithmetic.
    """
    if not load.nvml:
        raise NotApplicable("there is no NVML to ask")
    inventory = {}
    for gpu in load.gpus:
        seen = [run.conditions for device, run in load.runs() if device.gpu is gpu and run.conditions]
        inventory[gpu.subject] = _for_the_report(load, gpu, seen)
        if any(each.clock_events for each in seen):
            yield Examined(gpu.subject)
            yield from _judge_conditions(gpu, seen)
    yield Note(_power_drawn([run.conditions for _, run in load.runs() if run.conditions]))
    yield Inventory(load_conditions=inventory)
    load.require_devices_finished()
    if silent := [device for device, run in load.runs() if not (run.conditions and run.conditions.clock_events)]:
        raise Unreadable(f"NVML does not tell what limits the clocks of {silent[0].gpu.label}")


def _power_drawn(seen: list[Conditions]) -> str:
    """Return the median watts of the GPUs' rounds beside their limits, such as `drew 610 to 655 W of 700 W`."""
    drawn = [each.median_watts for each in seen if each.median_watts]
    limits = [each.power_limit for each in seen if each.power_limit]
    if not drawn:
        return ""
    if not limits:
        return f"drew {_watts(drawn)}"
    return f"drew {_watts(drawn)} of {_watts(limits)}"


def _watts(values: list[int]) -> str:
    if min(values) == max(values):
        return f"{values[0]} W"
    return f"{min(values)} to {max(values)} W"


def _for_the_report(load: LoadTest, gpu: Gpu, seen: list[Conditions]) -> dict[str, object]:
    """The readings before and after the test, and those of its hottest round."""
    known: dict[str, object] = {}
    before, after = load.readings(gpu)
    if after != Reading():
        known = {"before": asdict(before), "after": asdict(after)}
    if seen:
        known["during"] = asdict(max(seen, key=lambda each: each.hottest or 0))
    return known


def _judge_conditions(gpu: Gpu, seen: list[Conditions]) -> Findings:
    """One warning, for the first round that deserves one."""
    if slowed := next(filter(_slowdowns, seen), None):
        yield Caution(
            f"Under load, {gpu.label} is slowed down: {', '.join(_slowdowns(slowed))}",
            evidence=[*(f"{name} in {count} readings" for name, count in _slowdowns(slowed).items()), _state(slowed)],
            fix="Check the node's fans, air flow, power supplies and cables",
            code=SLOWDOWN,
            subject=gpu.subject,
        )
    elif crawling := next(filter(_has_low_clock, seen), None):
        which = shlex.quote(gpu.selector)
        yield Caution(
            f"Under load, {gpu.label} runs at {crawling.median_clock} of {crawling.max_clock} MHz",
            evidence=[_state(crawling)],
            fix=f"Unless its clocks were set on purpose: nvidia-smi -rgc -i {which}; nvidia-smi -rac -i {which}",
            code=LOW_CLOCK,
            subject=gpu.subject,
        )


def _slowdowns(during: Conditions) -> dict[str, int]:
    """How many readings showed each."""
    counts = {name: sum(n for mask, n in during.clock_events.items() if mask & bit) for bit, name in SLOWDOWNS.items()}
    if counts[SLOWDOWNS[HARDWARE_SLOWDOWN]] == 1:  # NVML may also show this one while the clock changes
        del counts[SLOWDOWNS[HARDWARE_SLOWDOWN]]
    return {name: count for name, count in counts.items() if count}


def _has_low_clock(during: Conditions) -> bool:
    if not (during.median_clock and during.max_clock) or any(mask & POWER_CAP for mask in during.clock_events):
        return False
    return during.median_clock < during.max_clock / 2


def _state(during: Conditions) -> str:
    values = {"C at most": during.hottest, "MHz in the median": during.median_clock, "W at most": during.most_watts}
    known = [f"{value} {what}" for what, value in values.items() if value]
    return ", ".join([f"{sum(during.clock_events.values())} readings", *known])
