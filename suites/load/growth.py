"""The counters of corrected errors do not grow under load. The limits are those that hold between two runs."""

from gpuvalidate import Examined, Findings, NotApplicable, Settings, check

from ..health.memory_wear import CORRECTED_SINCE_LAST_RUN, flood_of_corrections
from ..health.nvlink_errors import growing_counters, limit_for
from .outcome import LoadTest


@check(workload=True, required=False, repeats="health.corrected-ecc")
def corrected_ecc(settings: Settings, load: LoadTest) -> Findings:
    """No GPU corrects a flood of memory errors during the load."""
    rises = [(gpu, rise) for gpu in load.gpus if (rise := load.rise(gpu, "corrected")) is not None]
    for gpu, rise in rises:
        yield Examined(gpu.subject)
        if CORRECTED_SINCE_LAST_RUN.is_passed(rise, settings.load_test):
            yield flood_of_corrections(gpu, [f"corrected ECC errors grew by {rise} under load"])
    load.require_readings()
    load.require_whole_load()
    if not rises:
        raise NotApplicable("no GPU counts its corrected memory errors")


@check(workload=True, required=False, repeats="health.nvlink-errors")
def nvlink_errors(settings: Settings, load: LoadTest) -> Findings:
    """No GPU's NVLink error counters grow during the load."""
    for gpu in load.gpus:
        before, after = load.readings(gpu)
        # The counts are sums over the links that are up, so they compare only while those are the same.
        if not (before.nvlink_errors and after.nvlink_errors) or before.nvlinks != after.nvlinks:
            continue
        yield Examined(gpu.subject)
        rises = {kind: after.nvlink_errors.get(kind, count) - count for kind, count in before.nvlink_errors.items()}
        grown = [kind for kind, rise in rises.items() if limit_for(kind).is_passed(rise, settings.load_test)]
        if grown:
            yield growing_counters(gpu, [f"NVLink {kind} grew by {rises[kind]} under load" for kind in grown])
    load.require_readings()
    load.require_whole_load()
