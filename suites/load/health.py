"""After the load, the GPUs are as healthy as the next plain run will demand."""

import inspect
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from gpuvalidate import Examined, Fault, Findings, NotApplicable, Root, Settings, Unreadable, check
from gpuvalidate.node.driver import Driver
from gpuvalidate.node.facts import NotChecked, NotRecorded
from gpuvalidate.node.kernel.loaded import LoadedModule
from gpuvalidate.node.kernel.pci import PciDevice
from gpuvalidate.node.probes.answers import Failure
from gpuvalidate.node.probes.nvml import Gpu, Nvml

from ..cuda.fabric_health import fabric_health
from ..driver.nvml_fixtures import completed_survey, usable_survey
from ..driver.silent_gpus import silent_gpus
from ..health import errors, heat_and_power, link_wear, memory, memory_wear, modes, nvlink
from ..health.nvlink_errors import growing_counters, limit_for
from .outcome import LoadTest, is_skipped

# The other health checks are about an idle GPU or the node's set-up, or the load test has its own for their subject.
JUDGED_AGAIN: dict[str, Callable[..., Findings]] = {
    "health.lost": errors.lost,
    "health.recovery": errors.recovery,
    "health.spare-memory": memory.spare_memory,
    "health.wear": memory.wear,
    "health.corrected-ecc": memory_wear.corrected_ecc,
    "health.remapped-rows": memory_wear.remapped_rows,
    "health.host-memory": memory_wear.host_memory,
    "health.nvlink": nvlink.nvlink,
    "health.pcie-errors": link_wear.pcie_errors,
    "health.power-limit": heat_and_power.power_limit,
    "health.vgpu-licence": modes.vgpu_licence,
    "cuda.fabric-health": fabric_health,
}
WHEN = "read after the load test"


@check(workload=True)
def health(
    node: Root,
    settings: Settings,
    module: LoadedModule | None,
    driver: Driver,
    gpus_if_known: list[PciDevice] | None,
    load: LoadTest,
) -> Findings:
    """After the load, every GPU still answers, and the health checks still pass."""
    survey = completed_survey(node, settings, _survey_after(node, load), has_module=bool(module))
    nvml = usable_survey(node, settings, driver, survey)
    answering = [gpu for gpu in nvml.working if gpu.is_among(settings.gpus)]
    fixtures = {
        "node": node.with_facts(node.facts.later()),
        "settings": settings,
        "gpus_if_known": gpus_if_known,
        "nvml": nvml,
        "nvml_if_any": nvml,
        "nvml_gpus": answering,
    }
    for fault in silent_gpus(node, settings, driver, nvml):
        yield replace(fault, evidence=[*fault.evidence, WHEN])
    for gpu in load.gpus:
        yield from _grown_counters(settings, load, gpu)
    undecided = []
    for check_id, function in JUDGED_AGAIN.items():
        try:
            if not is_skipped(settings, check_id):
                yield from _faults_of(function, fixtures)
        except Unreadable as reason:
            undecided.append(f"after the load, {check_id}: {reason}")
    for gpu in answering:
        yield Examined(gpu.subject)
    if undecided:
        raise Unreadable(undecided[0])


def _survey_after(node: Root, load: LoadTest) -> Nvml:
    """Return what NVML said after the test. A GPU that it has dropped from its list is one that does not answer."""
    if not load.nvml:
        raise NotApplicable("there is no NVML to ask")
    if not (survey := load.result.survey):
        if node.facts.replaying:
            raise NotRecorded("the capture does not hold the GPUs' health after the load")
        raise Unreadable("NVML could not be asked after the load, as when --timeout leaves no time for it")
    if survey.failure or len(survey.gpus) >= len(load.nvml.gpus):
        return survey
    listed = {gpu.uuid for gpu in survey.gpus}
    gone = Failure("nvmlDeviceGetCount", None, "it is no longer listed")
    dropped = [
        Gpu(index=gpu.index, address=gpu.address, uuid=gpu.uuid, failure=gone)
        for gpu in load.nvml.working
        if gpu.uuid not in listed
    ]
    return replace(survey, gpus=survey.gpus + dropped)


def _grown_counters(settings: Settings, load: LoadTest, gpu: Gpu) -> Findings:
    """Warn of corrected errors that grew during the test, by the limits that hold between two runs."""
    corrected = load.rise(gpu, "corrected") or 0
    is_a_flood = memory_wear.CORRECTED_SINCE_LAST_RUN.is_passed(corrected, settings.load_test)
    if is_a_flood and not is_skipped(settings, "health.corrected-ecc"):
        yield memory_wear.flood_of_corrections(gpu, [f"corrected ECC errors grew by {corrected} under load"])

    before, after = (reading.nvlink_errors or {} for reading in load.readings(gpu))
    rises = {kind: after[kind] - before[kind] for kind in before if kind in after}
    grown = {kind: rise for kind, rise in rises.items() if limit_for(kind).is_passed(rise, settings.load_test)}
    if grown and not is_skipped(settings, "health.nvlink-errors"):
        yield growing_counters(gpu, [f"NVLink {kind} grew by {rise} under load" for kind, rise in grown.items()])


def _faults_of(function: Callable[..., Findings], fixtures: dict[str, Any]) -> Findings:
    """Run another check, and yield its faults and warnings as its own. Raises Unreadable if that is undecided.

    One that it had before the load keeps its summary, so the report shows it once.
    """
    options = vars(function)["check_options"]
    if options.scope not in (None, fixtures["settings"].scope):
        return
    arguments = {name: fixtures[name] for name in inspect.signature(function).parameters}
    try:
        for found in function(**arguments):
            if isinstance(found, Fault):
                needs = options.needs if found.needs is None else found.needs
                breaks = options.breaks if found.breaks is None else found.breaks
                yield replace(found, evidence=[*found.evidence, WHEN], needs=needs, breaks=breaks)
    except (NotApplicable, NotChecked):
        return
    except Unreadable:
        if options.required:
            raise
