"""Every SM computes rightly."""

from gpuvalidate import GPU, Code, Examined, Fault, Findings, Unreadable, check
from gpuvalidate.advice.return_codes import EVERYTHING, RIGHT_DATA
from gpuvalidate.load.results import Arithmetic, DeviceRun

from ..cuda.devices import Device
from .device_memory import TAKE_OUT_OF_SERVICE
from .outcome import LoadTest
from .speeds import CHECK_COOLING, Speed, judge_speeds, sized_name

WRONG = Code(
    "load.wrong-result",
    "Under load, an SM computed sums that differ from the exact answer, or from those of the other SMs.",
    action="inspect-hardware",
    rule="The finding names the SM, if its sums differ from the CPU's or most other SMs disagree with it.",
)
MOST_SMS_SHOWN = 4


@check(needs=EVERYTHING, breaks=GPU, workload=True)
def arithmetic(load: LoadTest) -> Findings:
    """On all GPUs at once, the FP32 units and tensor cores of every SM agree with the CPU and with each other.

    The tensor cores are tested from Volta on. The run is undecided if an SM took no work.
    """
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
        shown = list(unit.outvoted_by_sm.items())[:MOST_SMS_SHOWN]
        evidence += [f"{name}: in {count} of its warps, SM {sm} disagrees with other SMs" for sm, count in shown]
        if unit.passes_done != unit.passes_asked:
            evidence.append(f"{name}: {unit.passes_done} products were finished, of {unit.passes_asked}")
    return Fault(
        f"{device.label} computes wrong results{_on_which_sms(units)}",
        evidence=evidence,
        fix=TAKE_OUT_OF_SERVICE,
        code=WRONG,
        subject=device.gpu.subject,
        needs=RIGHT_DATA,
        breaks=GPU | RIGHT_DATA,
    )


def _on_which_sms(units: dict[str, Arithmetic]) -> str:
    sms = sorted({sm for unit in units.values() for sm in unit.wrong_by_sm | unit.outvoted_by_sm})
    if len(sms) > MOST_SMS_SHOWN:
        return f" on {len(sms)} SMs"
    if sms:
        return f" on SM {', '.join(map(str, sms))}"
    return ""
