"""Every SM computes exactly, and the GPU stays cool and fast while it does."""

import shlex

import pynvml
from msgspec.structs import asdict

from gpuvalidate import GPU, Caution, Code, Examined, Fault, Findings, Gpu, Note, Unreadable, check
from gpuvalidate.advice.return_codes import EVERYTHING
from gpuvalidate.node.load.results import Arithmetic, Conditions, DeviceRun

from ..cuda.devices import Device
from ..health.speed import SLOWDOWNS
from .device_memory import TAKE_OUT_OF_SERVICE
from .outcome import LoadTest
from .speeds import CHECK_COOLING, Speed, judge_speeds, sized_name

WRONG = Code(
    "load.wrong-result", "Under load, an SM computed sums that differ from the exact answer.", action="inspect-hardware"
)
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
MOST_SMS_SHOWN = 4


@check(needs=EVERYTHING, breaks=GPU, workload=True)
def arithmetic(load: LoadTest) -> Findings:
    """On all GPUs at once, the FP32 units and tensor cores of every SM give the exact answer that the CPU computed."""
    speeds, unreached = [], []
    for device, run in load.runs():
        units = {name: unit for name, unit in (("fp32", run.fp32), ("tensor-fp16", run.tensor)) if unit}
        if any(unit.is_wrong for unit in units.values()):
            yield _wrong(device, units)
        elif shortfall := _unreached_sms(run, units):
            unreached.append(f"{device.label}: {shortfall}")
        elif units:
            yield Examined(device.gpu.subject)
            speeds += [_speed(device, run, name, unit) for name, unit in units.items()]
    yield from judge_speeds(speeds, fix=CHECK_COOLING)
    load.require_devices_finished()
    if unreached:
        raise Unreadable(f"not every SM was tested on {unreached[0]}")


def _unreached_sms(run: DeviceRun, units: dict[str, Arithmetic]) -> str | None:
    for name, unit in units.items():
        if run.specs and unit.sms_used < run.specs.sms:
            return f"{name} ran on {unit.sms_used} of {run.specs.sms}"
    return None


def _speed(device: Device, run: DeviceRun, name: str, unit: Arithmetic) -> Speed:
    power_limit = run.conditions and run.conditions.power_limit
    return Speed(device, sized_name(name, device, run), unit.tflops, "TFLOPS", setup=power_limit)


def _wrong(device: Device, units: dict[str, Arithmetic]) -> Fault:
    """Return the fault for wrong sums. `units` has the results of fp32 and tensor arithmetic, by that name."""
    evidence = []
    for name, unit in units.items():
        shown = list(unit.wrong_by_sm.items())[:MOST_SMS_SHOWN]
        evidence += [f"{name}: SM {sm} got {count} sums wrong" for sm, count in shown]
        if unit.passes_done != unit.passes_asked:
            evidence.append(f"{name}: {unit.passes_done} products were finished, of {unit.passes_asked}")
    return Fault(
        f"{device.label} computes wrong results{_on_which_sms(units)}",
        evidence=evidence,
        fix=TAKE_OUT_OF_SERVICE,
        code=WRONG,
        subject=device.gpu.subject,
    )


def _on_which_sms(units: dict[str, Arithmetic]) -> str:
    sms = sorted({sm for unit in units.values() for sm in unit.wrong_by_sm})
    if len(sms) > MOST_SMS_SHOWN:
        return f" on {len(sms)} SMs"
    if sms:
        return f" on SM {', '.join(map(str, sms))}"
    return ""


@check(workload=True, required=False)
def conditions(load: LoadTest) -> Findings:
    """Under load, no GPU is slowed down by heat or a power brake, and none runs far below its highest clock."""
    inventory = {}
    for gpu in load.gpus:
        seen = [run.conditions for device, run in load.runs() if device.gpu is gpu and run.conditions]
        inventory[gpu.subject] = _for_the_report(load, gpu, seen)
        if any(each.clock_events for each in seen):
            yield Examined(gpu.subject)
            yield from _judge_conditions(gpu, seen)
    yield Note(inventory={"load_conditions": inventory})
    load.require_devices_finished()
    if silent := [device for device, run in load.runs() if not (run.conditions and run.conditions.clock_events)]:
        raise Unreadable(f"NVML does not tell what limits the clocks of {silent[0].gpu.label}")


def _for_the_report(load: LoadTest, gpu: Gpu, seen: list[Conditions]) -> dict[str, object]:
    """The readings before and after the test, and those of its hottest round."""
    known: dict[str, object] = {}
    readings = load.result.readings
    if readings and gpu.index in readings.after:
        known = {"before": asdict(readings.before[gpu.index]), "after": asdict(readings.after[gpu.index])}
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
