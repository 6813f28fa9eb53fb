"""Run validators for a step, and tell what blocks that step from what is only worth logging."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from gpuvalidate.api.settings import Settings
from gpuvalidate.dropin.step import NotReady, Step, operator_finding
from gpuvalidate.report.model import Finding, Report
from gpuvalidate.run.selection import validator_of
from gpuvalidate.run.supervisor import Supervisor


class Goal(NamedTuple):
    """What a step must prove."""

    validator: str
    reached: Callable[[Report], bool]  # whether a run reached the GPUs
    also_run: tuple[str, ...]  # validators that only explain a failure, or are logged
    markers: str = "not workload"


def lists_gpus(report: Report) -> bool:
    return report.seen.gpus is not None


def tried_a_kernel(report: Report) -> bool:
    return report.seen.workload is not None


def judge(step: Step, settings: Settings, goal: Goal) -> list[Finding]:
    """Run the goal's validators. Raise NotReady for the findings that block the step; log and return the others."""
    only = (goal.validator, *goal.also_run)
    settings = replace(settings, only=only, markers=goal.markers, fix=False, load_modules=False)
    # One set of variables serves every step, so an expectation must not bring in another step's checks.
    supervisor = Supervisor(settings, expectations=False)
    report = supervisor.validate()
    step.fingerprints = supervisor.fingerprints | step.fingerprints
    if blocking := _blocking_causes(report, goal) or _undecided(report, goal, step.settings.skip):
        # What was not injected into a container never will be. Failing makes the kubelet recreate it.
        final = settings.scope == "container" and not all(finding.heals for finding in blocking)
        raise NotReady(*blocking, final=final)
    others = [*report.causes, *report.warnings]
    step.log_once("not blocking", others)
    return others


def _blocking_causes(report: Report, goal: Goal) -> list[Finding]:
    """Return the causes that concern the goal's validator. One GPU's cause blocks only if no other GPU works."""
    causes = [cause for cause in report.causes if _concerns(cause, goal.validator)]
    answering = {gpu.subject for gpu in report.seen.gpus or ()}
    working = answering - {cause.subject for cause in causes}
    if goal.reached(report) and working:
        return [cause for cause in causes if not cause.subject.startswith("gpu ")]
    return causes


def _concerns(cause: Finding, validator: str) -> bool:
    """Whether the cause is this validator's own, or blocks one of its checks."""
    return any(validator_of(name) == validator for name in (cause.code, *cause.explains))


def _undecided(report: Report, goal: Goal, skip: tuple[str, ...]) -> list[Finding]:
    """Return a finding if the goal's validator could not decide, or never reached a GPU."""
    of_others = {check.problem for check in report.checks if check.validator != goal.validator}
    reasons = [problem for problem in report.problems if problem not in of_others]
    if not reasons and not goal.reached(report) and not _proof_is_waived(report, goal, skip):
        reasons = ["no check reached a GPU", *_commonest_skip_reasons(report, goal.validator)]
    if not reasons:
        return []
    fix = "GPUVALIDATE_LOG_LEVEL=debug shows more, and GPUVALIDATE_SKIP leaves out a check or a component"
    return [operator_finding(f"Undecided: {reasons[0]}", evidence=reasons[1:], fix=fix, action="none")]


def _proof_is_waived(report: Report, goal: Goal, skip: tuple[str, ...]) -> bool:
    """Whether the user let a cause through, or skipped a check, that may be why no GPU was reached."""
    if any(finding.tuned for finding in (*report.warnings, *report.ignored)):
        return True
    skips_a_check = any(name.startswith(f"{goal.validator}.") for name in skip)
    another_passed = any(check.validator == goal.validator and check.status == "passed" for check in report.checks)
    return skips_a_check and another_passed


def _commonest_skip_reasons(report: Report, validator: str) -> list[str]:
    skipped = [check for check in report.checks if check.validator == validator and check.status == "skipped"]
    return [reason for reason, _ in Counter(check.reason for check in skipped).most_common(2)]
