"""--tolerate: let a fleet pass although a few of its nodes did not."""

from msgspec import Struct

from gpuvalidate.report.model import Report
from gpuvalidate.text import counted


class Tolerance(Struct, kw_only=True):
    """What --tolerate made of the nodes that failed or are undecided."""

    limit: str  # as it was given, such as 5 or 1%
    most: int  # how many nodes that allows; a share is rounded down
    nodes: list[str] = []  # those that were tolerated; their own verdicts stay as they are
    refusal: str = ""  # why none was, although some did not pass

    @property
    def summary(self) -> str:
        """Such as `2 nodes tolerated (--tolerate 1% allows 5)`. Empty if every node passed."""
        allowance = f"--tolerate {self.limit} allows {self.most}"
        if self.nodes:
            return f"{counted(len(self.nodes), 'node')} tolerated ({allowance})"
        if self.refusal:
            return f"not tolerated, because {self.refusal} ({allowance})"
        return ""


def tolerance_of(limit: str, nodes: list[Report], fleet_size: int, obstacle: str) -> Tolerance:
    """Tolerate all the nodes that did not pass, or none. `obstacle` is what is wrong with the run as a whole."""
    tolerance = Tolerance(limit=limit, most=_most_tolerated(limit, fleet_size))
    bad = [report.node for report in nodes if report.verdict != "pass"]
    if not bad:
        return tolerance
    if len(bad) > tolerance.most:
        tolerance.refusal = f"{counted(len(bad), 'node')} did not pass"
    elif len(bad) == len(nodes):
        tolerance.refusal = "no node passed"
    elif obstacle:
        tolerance.refusal = obstacle
    else:
        tolerance.nodes = bad
    return tolerance


def _most_tolerated(limit: str, fleet_size: int) -> int:
    if limit.endswith("%"):
        return fleet_size * int(limit.removesuffix("%")) // 100
    return int(limit)
