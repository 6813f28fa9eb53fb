"""Each GPU is cool when idle, and may draw its full power. These only warn."""

import shlex

import pynvml
from msgspec.structs import replace

from gpuvalidate import Caution, Code, Findings, NotApplicable, check
from gpuvalidate.node.probes.nvml import Gpu

from .answers import examined_gpus, label_and_subject, require_asked

HOT_AT_IDLE = 80
CLOSE_TO_SLOWDOWN = 10
SLOWED_BY_HEAT = pynvml.nvmlClocksEventReasonSwThermalSlowdown | pynvml.nvmlClocksEventReasonHwThermalSlowdown

HOT = Code(
    "health.hot-at-idle",
    "The GPU is hot although nothing runs on it, so its cooling is failing and work will slow it down.",
    action="inspect-hardware",
    rule=f"It warns at {HOT_AT_IDLE} C, or {CLOSE_TO_SLOWDOWN} C below the GPU's slowdown temperature, with no compute"
    " process and no load. The limit is ours: sound idle GPUs in our samples show at most 67 C. A GPU is hot for a"
    " moment after a job, so this can appear in a job's epilog.",
)
POWER_LIMIT = Code(
    "health.power-limit",
    "The GPU's power limit is below its default, which slows it and every job that waits for it.",
    action="reconfigure",
    rule="It warns at any limit below the GPU's own default. Laptops are not judged, since they move the limit"
    " themselves.",
)


@check(required=False)
def idle_heat(nvml_gpus: list[Gpu]) -> Findings:
    """No idle GPU is hot."""
    idle = list(filter(_is_idle, nvml_gpus))
    if not idle:
        require_asked(nvml_gpus, "utilization", "utilization")
        raise NotApplicable("no GPU is known to be idle")
    for gpu in idle:
        limit = _idle_limit(gpu)
        already_reported = (gpu.clock_events or 0) & SLOWED_BY_HEAT
        if gpu.temperature and gpu.temperature >= limit and not already_reported:
            yield Caution(
                f"{gpu.label} is hot while idle",
                evidence=[f"temperature: {gpu.temperature} C with no compute process; the limit is {limit} C"],
                fix="If a job has just ended, run again in a minute. Otherwise check the fans, air flow or coolant",
                code=HOT,
                subject=gpu.subject,
            )
    yield from examined_gpus(idle, "idle temperature", "temperature")


def _is_idle(gpu: Gpu) -> bool:
    """Whether the GPU is known to have no load and no compute process."""
    if "utilization" not in gpu.asked:
        return False
    return not gpu.utilization and all(instance.processes == 0 for instance in gpu.instances)


def _idle_limit(gpu: Gpu) -> int:
    """Return the temperature, in degrees C, from which this GPU counts as hot while idle."""
    if gpu.slowdown_temperature:
        return min(HOT_AT_IDLE, gpu.slowdown_temperature - CLOSE_TO_SLOWDOWN)
    return HOT_AT_IDLE


@check(required=False)
def power_limit(nvml_gpus: list[Gpu]) -> Findings:
    """No GPU's power limit is below its default."""
    gpus = [gpu for gpu in nvml_gpus if "Laptop" not in (gpu.name or "")]  # a laptop moves its limit by itself
    yield from _below_default([gpu for gpu in gpus if _is_below_default(gpu, gpu.power_limit_watts)])
    comparable = [gpu for gpu in gpus if gpu.default_power_limit_watts or not gpu.power_limit_watts]
    yield from examined_gpus(comparable, "power limit", "power_limit_watts")


def _below_default(gpus: list[Gpu]) -> Findings:
    """Yield one warning for the GPUs that software has capped, and one for those that the platform has."""
    if by_software := [gpu for gpu in gpus if not _is_imposed(gpu)]:
        fix = (
            "If the cap protects the node's power supply, keep it and set health.power-limit to ignore. Otherwise"
            f" remove it from the script or service that sets it, then: {'; '.join(map(_restore_command, by_software))}"
        )
        yield _capped(by_software, fix)
    if imposed := list(filter(_is_imposed, gpus)):
        fix = "nvidia-smi did not set this limit. Check the BMC's power cap and the node's power supplies"
        yield replace(_capped(imposed, fix), action="inspect-hardware")


def _restore_command(gpu: Gpu) -> str:
    """Return the command that sets the default power limit again."""
    return f"nvidia-smi -i {shlex.quote(gpu.selector)} -pl {gpu.default_power_limit_watts}"


def _is_below_default(gpu: Gpu, watts: int | None) -> bool:
    return bool(watts and gpu.default_power_limit_watts and watts < gpu.default_power_limit_watts)


def _is_imposed(gpu: Gpu) -> bool:
    """Whether something outside the driver holds the limit down."""
    requested = gpu.requested_power_limit_watts
    return requested is not None and not _is_below_default(gpu, requested)


def _capped(gpus: list[Gpu], fix: str) -> Caution:
    """One warning for all of these GPUs, since one setting often caps them all."""
    who, subject = label_and_subject(gpus)
    return Caution(
        f"The power limit of {who} is below the default",
        evidence=[f"{gpu.label}: {gpu.power_limit_watts} W of {gpu.default_power_limit_watts} W" for gpu in gpus],
        fix=fix,
        code=POWER_LIMIT,
        subject=subject,
    )
