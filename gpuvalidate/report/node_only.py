"""What a report says of the node itself. An application's fault must not close a node, nor keep it closed."""

from msgspec.structs import replace

from gpuvalidate.inventory import APP
from gpuvalidate.report.model import CheckResult, Finding, Report, no_answer


def node_only(report: Report) -> Report:
    """Return the report as if the app validator had not run. Others' causes that lie in an application only warn."""
    of_app = [result for result in report.checks if result.validator == APP]
    theirs = [cause for cause in report.causes if _lies_in_an_application(cause)]
    dropped = {result.problem for result in of_app}
    problems = [each for each in report.problems if each not in dropped and not each.startswith(no_answer("python"))]
    if not theirs and problems == report.problems and all(result.status == "skipped" for result in of_app):
        return report
    codes = {cause.code for cause in theirs}
    own = replace(
        report,
        causes=[cause for cause in report.causes if cause not in theirs],
        warnings=[each for each in [*theirs, *report.warnings] if each.validator != APP],
        problems=problems,
        checks=[_without(codes, result) for result in report.checks if result.validator != APP],
    )
    if not (own.causes or own.problems or any(result.status in ("passed", "warned") for result in own.checks)):
        own.problems = ["No check of the node itself ran"]
    own.settle()
    return own


def _lies_in_an_application(cause: Finding) -> bool:
    """The root of a --pid is one application's, while a --container-root may be a jail that all jobs get."""
    return cause.kind == "application" or cause.subject.startswith("root /proc/")


def _without(codes: set[str], result: CheckResult) -> CheckResult:
    """Return a check's result as it is when the causes of these codes only warn."""
    if not result.codes or not codes.issuperset(result.codes):
        return result
    result = replace(result)
    if result.status == "failed":
        result.status = "warned"
    elif result.status == "blocked":
        result.skip("blocked", result.reason)
    return result
