"""The metrics that say whether a watched node works: those of the last run, and the causes recorded on the Node.

`cluster` and the load test find what a watcher's own runs cannot, so its pass does not speak for the node.
"""

from msgspec.structs import replace

from gpuvalidate.gate.flaws import Flaw, flaws_in
from gpuvalidate.report.model import Finding, Report
from gpuvalidate.report.node_only import node_only
from gpuvalidate.writers import prometheus
from gpuvalidate.writers.files import try_output


class NodeMetrics:
    """`text` is empty until there is something to say. The textfile, if there is one, follows it."""

    def __init__(self, textfile: str | None) -> None:
        self.text = ""
        self._textfile = textfile

    def update(self, node: str, last: Report | None, flaws: list[Flaw]) -> None:
        if not (last or flaws or self.text):
            return
        text = render(node, last, flaws)
        if self._textfile and text != self.text:
            try_output(self._textfile, prometheus.SIGNATURE, lambda: [text])
        self.text = text


def render(node: str, last: Report | None, flaws: list[Flaw]) -> str:
    page = prometheus.Page(node)
    report = Report(node=node, verdict="undecided")
    if last:
        report = node_only(last)
    prometheus.add_verdict(page, _with_flaws(report, flaws))
    if last:
        prometheus.add_run(page, report)
    return page.text()


def _with_flaws(report: Report, flaws: list[Flaw]) -> Report:
    """Return the report with each flaw as a cause. What both know of is there once."""
    if not flaws:
        return report
    recorded = {(flaw.code, flaw.subject): flaw for flaw in flaws}
    causes = [cause for cause in report.causes if not _is_recorded_for_each_gpu(cause, report, set(recorded))]
    found = {(cause.code, cause.subject) for cause in causes}
    return replace(
        report,
        verdict="fail",
        causes=causes + [_as_finding(flaw) for key, flaw in recorded.items() if key not in found],
        # A stricter run made these causes.
        warnings=[each for each in report.warnings if (each.code, each.subject) not in recorded],
        ignored=[each for each in report.ignored if (each.code, each.subject) not in recorded],
    )


def _is_recorded_for_each_gpu(cause: Finding, report: Report, recorded: set[tuple[str, str]]) -> bool:
    """A kernel that fails on several GPUs is one cause in a report, and a flaw for each GPU in the record."""
    parts = {(flaw.code, flaw.subject) for flaw in flaws_in(report) if flaw.code == cause.code}
    return (cause.code, cause.subject) not in parts and parts <= recorded


def _as_finding(flaw: Flaw) -> Finding:
    return Finding(
        code=flaw.code,
        validator=flaw.code.partition(".")[0],
        subject=flaw.subject,
        summary=flaw.summary,
        evidence=[],
        fix=flaw.fix,
        action=flaw.action,
    )
