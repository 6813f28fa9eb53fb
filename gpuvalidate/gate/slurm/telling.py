"""What goes into the log: each finding with its evidence and fix, and a warning only when it is new."""

from gpuvalidate.gate.slurm.memory import Told
from gpuvalidate.report.model import Finding, Report


def lines_of(finding: Finding, before: str = "") -> list[str]:
    evidence = [f"  evidence: {line}" for line in finding.evidence]
    return [f"{before}{finding.code}: {finding.summary}", *evidence, f"  fix: {finding.fix}"]


def new_warnings(told: list[Told], report: Report) -> list[Finding]:
    known = {(each.code, each.subject) for each in told}
    return [warning for warning in report.warnings if (warning.code, warning.subject) not in known]


def told_after(told: list[Told], report: Report) -> list[Told]:
    """Return the warnings that need not be told again. One that has gone is news when it comes back."""
    kept = [each for each in told if not _has_gone(each, report)]
    for warning in new_warnings(told, report):
        checks = tuple(result.id for result in report.checks if warning.code in result.codes)
        kept.append(Told(code=warning.code, subject=warning.subject, checks=checks))
    return kept


def _has_gone(told: Told, report: Report) -> bool:
    """The hooks run different checks on different GPUs, so a run that merely lacks the warning does not end it."""
    if any((each.code, each.subject) == (told.code, told.subject) for each in report.warnings):
        return False
    results = [each for each in report.checks if each.id in told.checks and each.status in ("passed", "warned")]
    if report.seen.selected_gpus:
        return any(told.subject in result.subjects for result in results)
    return bool(results)
