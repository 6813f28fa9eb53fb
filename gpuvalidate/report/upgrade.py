"""Give a report of an earlier release the keys that it lacks, once, as it is opened.

The names and sentences here are those that such a release wrote. They never change, whatever becomes of the checks.
"""

import re
from typing import Any

import msgspec

from gpuvalidate.inventory import Inventory
from gpuvalidate.report.model import CAPTURE, CheckResult, Excerpt, Report, SkipKind

KINDS = {
    "driver.no-gpu": "no-gpu",
    "driver.not-installed": "no-driver",
    "driver.no-module": "no-driver",
    "driver.module-not-loaded": "no-driver",
    "driver.container-not-ready": "no-driver",
    "driver.unexpected-version": "other-version",
    "cluster.other-driver": "other-version",
    "driver.gpu-count": "gpu-count",
    "driver.gpu-missing": "gpu-count",
    "health.leaked-process": "left-by-job",
    "cuda.memory-held": "left-by-job",
    "driver.nvml-hang": "hardware",
    "cuda.hang": "hardware",
    "health.gpu-lost": "hardware",
    "health.board-incomplete": "hardware",
    "health.nvswitch-error": "hardware",
    "health.nvlink-down": "hardware",
    "health.host-memory": "hardware",
    "health.mig-pending": "setting",
}
REPEATS = {
    "load.answered": "health.answered",
    "load.corrected-ecc": "health.corrected-ecc",
    "load.fabric-health": "cuda.fabric-health",
    "load.host-memory": "health.host-memory",
    "load.lost": "health.lost",
    "load.nvlink": "health.nvlink",
    "load.nvlink-errors": "health.nvlink-errors",
    "load.pcie-errors": "health.pcie-errors",
    "load.power-limit": "health.power-limit",
    "load.recovery": "health.recovery",
    "load.remapped-rows": "health.remapped-rows",
    "load.spare-memory": "health.spare-memory",
    "load.vgpu-licence": "health.vgpu-licence",
    "load.wear": "health.wear",
}
SKIP_KINDS: dict[str, SkipKind] = {
    "not selected": "not-selected",
    "only in node scope": "other-scope",
    "only in container scope": "other-scope",
    "the run ended first": "cut-short",
    "every GPU is passed through to virtual machines": "passed-through",
    "the GPUs are for virtual machines": "passed-through",
}
SKIP_HEALS = {
    "toolkit",
    "devchar",
    "glibc.toolkit-programs",
    "driver.container-ready",
    "driver.module-loadable",
    "driver.next-boot",
    "driver.passthrough",
    "driver.second-driver",
    "cuda.confidential",
    "cuda.fabric-after-reboot",
}
CUT_SHORT = "The file is cut short, so it cannot show that the node is sound"
FILE_PROBLEMS = (
    CUT_SHORT,
    "nvidia-smi was run, but its answer is missing or stops halfway, so the GPUs may not work",
    "The file holds no answer from nvidia-smi, so nothing shows that the GPUs work",
    "The file also says that the command failed on a host",
)
SELECTED_NODE = re.compile(r"(?<=spec\.nodeName=)[\w.-]*\w")


def upgraded(content: Any) -> Report:
    """Return the report in this loaded JSON, with today's keys. Raises WRONG_TYPE for a damaged one."""
    report = msgspec.convert(content, Report)
    if "revision" not in content:
        _upgrade(report)
    return report


def _upgrade(report: Report) -> None:
    passed = {result.id for result in report.checks if result.status == "passed"}
    for finding in report.causes + report.warnings + report.ignored:
        finding.kind = KINDS.get(finding.code, "")
        if SELECTED_NODE.search(finding.fix):
            finding.general_fix = SELECTED_NODE.sub("NODE", finding.fix)
    for result in report.checks:
        result.repeats = REPEATS.get(result.id, "")
        if result.validator in ("cuda", "load"):
            result.gpu_use = result.validator
        if result.status == "skipped":
            result.skip_kind = _skip_kind(result, passed)
        if result.id == "cuda.kernel" and not result.subjects:
            _name_the_tested_gpus(result, report)
    if report.source not in ("", CAPTURE):
        report.excerpt = _excerpt(report)


def _skip_kind(skipped: CheckResult, passed: set[str]) -> SkipKind:
    if skipped.unchecked and "does not hold" in skipped.reason:
        return "not-recorded"
    if skipped.unchecked:
        return "not-checked"
    if skipped.codes:
        return "blocked"
    if skipped.reason in SKIP_KINDS:
        return SKIP_KINDS[skipped.reason]
    if skipped.id in SKIP_HEALS or skipped.validator in SKIP_HEALS:
        return "gone"
    if skipped.id == "driver.remembered-gpus" and "driver.expected-gpus" in passed:
        return "replaced"
    return "not-applicable"


def _name_the_tested_gpus(kernel: CheckResult, report: Report) -> None:
    """The first release only counted the devices. They are known by name only if the kernel passed on all."""
    seen = report.seen
    if not seen.workload or seen.workload.tested < 1 or seen.workload_uuids is not None:
        return
    tested, busy, gpus = seen.workload.tested, seen.workload.busy, seen.gpus or []
    devices = [uuid for gpu in gpus for uuid in gpu.mig_instances or [gpu.uuid or ""]]
    if gpus and kernel.status in ("passed", "warned") and not busy and tested >= len(devices):
        kernel.subjects = [gpu.subject for gpu in gpus]
        report.add_to_inventory(Inventory(workload_uuids=list(filter(None, devices))))
        return
    if count := report.gpu_count or len(gpus):
        tested = min(tested, max(count - busy, 1))  # a busy MIG instance is taken for a whole GPU
    kernel.subjects = [f"unnamed GPU {number + 1}" for number in range(min(tested, 1000))]


def _excerpt(report: Report) -> Excerpt:
    problems = [sentence for sentence in report.problems + report.notices if sentence in FILE_PROBLEMS]
    is_bug_report = report.source == "nvidia-bug-report.log"
    return Excerpt(
        problems=problems,
        cut_short=CUT_SHORT in problems,
        only_some_gpus=any(notice.startswith("nvidia-smi lists only") for notice in report.notices),
        lists_the_bus=is_bug_report,
        has_host_name=is_bug_report,
    )
