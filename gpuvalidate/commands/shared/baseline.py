"""Read the earlier fleet's report that --baseline names."""

from gpuvalidate.commands.shared.merge_inputs import reports_in
from gpuvalidate.errors import UsageError
from gpuvalidate.inputs.reading import LOG_LIMIT, read_input
from gpuvalidate.report.model import Report


def read_baseline(path: str | None) -> list[Report]:
    """The baseline's nodes, with only what they are compared by. Empty without a path. Raises UsageError."""
    if not path:
        return []
    nodes = []
    try:
        for report in reports_in(read_input(path, LOG_LIMIT), problems=[]):
            report.checks = []
            nodes.append(report)
    except UsageError as error:
        raise UsageError(f"--baseline: {error}") from None
    if not any(report.inventory or report.measurements for report in nodes):
        raise UsageError(f"--baseline: {path} holds no node to compare with; give the JSON report of merge or cluster")
    return nodes
