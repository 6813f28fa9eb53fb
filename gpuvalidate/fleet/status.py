"""What `status` tells of a fleet, as plain data. It is also the shape of its JSON. Times are in UTC."""

from collections import Counter
from typing import Literal, get_args

from msgspec import Struct

from gpuvalidate.report.events import epoch_of, time_of
from gpuvalidate.report.model import EXIT_STATUS, Verdict
from gpuvalidate.report.wording import natural

# The most urgent comes first. A failing node still takes pods, and a closed one does not.
State = Literal["failing", "closed", "held", "undecided", "not-ready", "stale", "old", "unvalidated", "passed"]
STATES: tuple[State, ...] = get_args(State)
VERDICTS: tuple[Verdict, ...] = ("fail", "undecided", "pass")
YEAR_9999 = 253_370_764_800  # in seconds since 1970


class Cause(Struct, kw_only=True):
    """A cause that only the condition names has nothing but its code and its action."""

    code: str
    action: str = ""
    subject: str = ""
    summary: str = ""
    fix: str = ""
    uuid: str = ""
    serial: str = ""
    since: str | None = None


class NodeStatus(Struct, kw_only=True):
    node: str
    state: State
    verdict: Verdict
    since: str | None  # when the state began, if the Node tells
    updated: str | None  # when the condition was last written
    message: str  # the condition's, unless something has outdated it
    causes: list[Cause]
    repair: str  # what a repair engine is asked for: reboot or service
    waits_for: list[str]
    taints: list[str]  # ours
    withheld: dict[str, str]  # each taint that is due and missing, and why: cap or toleration
    notes: list[str]

    @property
    def codes(self) -> tuple[str, ...]:
        return tuple(sorted({cause.code for cause in self.causes}))


class FleetStatus(Struct, kw_only=True):
    time: str
    nodes: list[NodeStatus] = []
    warnings: list[str] = []  # the missing tolerations
    problems: list[str] = []  # what could not be looked at

    @property
    def verdict(self) -> Verdict:
        verdicts = {node.verdict for node in self.nodes}
        if "fail" in verdicts:
            return "fail"
        if self.problems or verdicts != {"pass"}:
            return "undecided"
        return "pass"

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.verdict]

    @property
    def counts(self) -> dict[State, int]:
        """How many nodes are in each state that any node is in."""
        counts = Counter(node.state for node in self.nodes)
        return {state: counts[state] for state in STATES if counts[state]}

    def like_nodes(self) -> list[list[NodeStatus]]:
        """Return the nodes in sets that differ only in details. The urgent come first, and among those the rare."""
        alike: dict[object, list[NodeStatus]] = {}
        for node in sorted(self.nodes, key=lambda node: natural(node.node)):
            alike.setdefault((node.verdict, node.state, node.codes, node.repair), []).append(node)
        return sorted(alike.values(), key=_urgency)


def _urgency(alike: list[NodeStatus]) -> tuple[int, int, int]:
    return VERDICTS.index(alike[0].verdict), STATES.index(alike[0].state), len(alike)


def as_timestamp(seconds: float) -> str | None:
    """Return a time as Kubernetes writes it. It is None for 0, and for a number that can be no time."""
    if not 0 < seconds < YEAR_9999:
        return None
    return time_of(seconds)


def seconds_of(timestamp: str | None) -> float:
    """Return the seconds since 1970, or 0 if this is no time."""
    return epoch_of(timestamp or "") or 0
