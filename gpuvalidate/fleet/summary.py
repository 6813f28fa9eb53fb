"""The report on many nodes: theirs, with like causes grouped and the differences between them."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from msgspec import Struct, field

from gpuvalidate.fleet.codes import OUTLIER, TOO_FEW
from gpuvalidate.fleet.dry_run import DryRun
from gpuvalidate.fleet.expectations import hold_strictly, hold_to_driver, hold_to_gpu_count
from gpuvalidate.fleet.kernels import Kernels, count_kernels
from gpuvalidate.fleet.outliers.comparison import Comparison, Outlier, Spread
from gpuvalidate.fleet.outliers.drivers import odd_drivers
from gpuvalidate.fleet.outliers.explained import explaining_code
from gpuvalidate.fleet.outliers.findings import as_finding, forget_outliers
from gpuvalidate.fleet.outliers.readings import DRIVER
from gpuvalidate.fleet.skew import Skew, find_skew
from gpuvalidate.fleet.suspects import Suspect, find_gaps, find_suspects, narrow
from gpuvalidate.fleet.tolerance import Tolerance, tolerance_of
from gpuvalidate.fleet.wear import Wear, find_wear
from gpuvalidate.report.model import EXIT_STATUS, SCHEMA, Finding, Report, Verdict
from gpuvalidate.report.wording import natural
from gpuvalidate.text import counted
from gpuvalidate.version import __version__

# What differs between two nodes that have the same trouble: PCI addresses, UUIDs and a GPU's index.
PARTICULARS = re.compile(
    r"\b[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}(\.\d)?|\b(GPU|MIG)-[0-9a-f-]{8,}|\bGPU \d{1,2}\b", re.I
)


class Group(Struct):
    """One finding, and the nodes that have it. Summary, evidence and fix are the first node's.

    The group of an outlier has the evidence of all its nodes.
    """

    code: str  # a stable name, which `gpuvalidate explain` looks up
    summary: str  # what is wrong, in one sentence
    evidence: list[str]  # what shows it
    fix: str  # what to do; NODE stands for the node's name if there are several
    nodes: list[str] = []  # empty for a finding about the fleet as a whole
    action: str | None = None  # what the fix comes down to, such as reboot

    def as_finding(self, subject: str = "node") -> Finding:
        return Finding(self.code, "cluster", subject, self.summary, self.evidence, self.fix, action=self.action)


class Fleet(Struct, kw_only=True):
    """The report of `cluster` and `merge`."""

    schema: int = SCHEMA  # as in a node's report
    kind: Literal["fleet"] = "fleet"  # it tells this report from a node's
    verdict: Verdict  # fail if there is a cause, or else undecided if a node or the run is; but see tolerance
    causes: list[Group] = []  # the most widespread first
    warnings: list[Group] = []  # the most widespread first
    undecided: dict[str, list[str]] = {}  # a reason, and the nodes that it left undecided
    problems: list[str] = []  # what kept the run as a whole from deciding
    tolerance: Tolerance | None = None  # null without --tolerate; if it lists nodes, the verdict is pass
    since: float = 0.0  # --since in seconds, or else the longest that a node's report has
    suspects: list[Suspect] = []  # the nodes with events, the gravest and earliest first; they change no verdict
    event_gaps: dict[str, list[str]] = {}  # a reason, and the nodes whose events may be missing for it
    skew: list[Skew] = []  # the versions in which the nodes differ; only an outlier can change the verdict
    kernels: Kernels = field(default_factory=Kernels)  # a busy GPU runs no kernel, and its node can still pass
    outliers: list[Outlier] = []  # each is also a finding in its node's report, unless one there explains it
    wear: list[Wear] = []  # the highest counts first; they change no verdict
    spreads: list[Spread] = []  # each measurement over each group of like nodes
    not_compared: dict[str, list[str]] = {}  # a reason, and the nodes in which it may hide an outlier
    left_out: dict[str, list[str]] = {}  # a reason, such as "cordoned", and the nodes that were not validated
    files_left_out: dict[str, list[str]] = {}  # a reason, and the files of a directory that `merge` did not read
    gating: dict[str, list[str]] = {}  # what --publish and --taint did or withheld, and to which nodes
    dry_run: DryRun | None = None  # null without --dry-run; with it, gating too says only what would have been done
    started: str = ""  # ISO 8601, UTC
    seconds: float = 0.0  # how long the run took
    version: str = __version__  # of gpuvalidate
    nodes: list[Report] = []  # each node's own report, sorted by name

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.verdict]

    @property
    def notices(self) -> dict[str, list[str]]:
        """Each of the nodes' notices, with the nodes that have it."""
        nodes_by_notice: dict[str, list[str]] = {}
        for report in self.nodes:
            for notice in report.notices:
                nodes_by_notice.setdefault(notice, []).append(report.node)
        return nodes_by_notice

    @property
    def skew_to_show(self) -> list[Skew]:
        """The skew, without that of the driver if outliers already tell all of it."""
        told = {outlier.node for outlier in self.outliers if outlier.name == DRIVER}
        return [skew for skew in self.skew if not (skew.key == DRIVER and skew.odd and told.issuperset(skew.odd))]

    @property
    def headline(self) -> str:
        """Such as `3 nodes: 2 passed, 1 failed`."""
        verdicts: list[str] = [report.verdict for report in self.nodes]
        words = {"pass": "passed", "fail": "failed", "undecided": "undecided"}
        counts = [f"{verdicts.count(key)} {word}" for key, word in words.items() if key in verdicts]
        if self.left_out:
            counts.append(f"{sum(map(len, self.left_out.values()))} left out")
        return ": ".join(filter(None, [counted(len(verdicts), "node"), ", ".join(counts)]))

    @property
    def reservations(self) -> list[str]:
        """What the headline does not tell, such as warnings, nodes without peers, and GPUs that ran no kernel."""
        parts = []
        if self.tolerance and self.tolerance.summary:
            parts.append(self.tolerance.summary)
        if warned := sum(bool(report.warnings) for report in self.nodes):
            parts.append(f"{warned} with warnings")
        if alone := {name for names in self.not_compared.values() for name in names}:
            parts.append(f"{len(alone)} not compared")
        if self.kernels.shortfall:
            parts.append(self.kernels.shortfall)
        if self.suspects:
            parts.append(counted(len(self.suspects), "suspect"))
        if self.dry_run:
            parts.append(self.dry_run.summary)
        return parts


def verdict_word(report: Report) -> str:
    """The verdict as a fleet's table shows it, where a pass with warnings reads `warn`."""
    if report.verdict == "pass" and report.warnings:
        return "warn"
    return report.verdict


def summarize(
    reports: Iterable[Report],
    problems: Iterable[str] = (),
    expect_nodes: int = 0,
    expect_driver: str | None = None,
    distinct: int | None = None,
    *,
    expect_gpus: int | None = None,
    strict: bool = False,
    baseline: Sequence[Report] = (),
    since: float = 0.0,
    tolerate: str = "",
    max_failed: int = 0,
) -> Fleet:
    """Sum up the nodes' reports, and add to each what the fleet shows of it.

    `distinct` is the number of nodes, where some gave more than one report. `baseline` are an earlier fleet's reports.
    """
    nodes = sorted(reports, key=lambda report: natural(report.node))
    comparison = Comparison(nodes, baseline)
    outliers = comparison.outliers
    if not expect_driver:  # without --strict, the skew says it, since a rollout is no fault
        outliers += odd_drivers(nodes, baseline, among_peers=strict)
    outliers_of = _by_node(outliers)
    for report in nodes:
        forget_outliers(report)
        if expect_driver:
            hold_to_driver(report, expect_driver)
        if expect_gpus is not None:
            hold_to_gpu_count(report, expect_gpus)
        _add_outliers(report, outliers_of.get(report.node, []))
        if strict:
            hold_strictly(report)
    fleet = Fleet(
        verdict="undecided",
        nodes=nodes,
        problems=list(problems),
        causes=_grouped(nodes, lambda report: report.causes),
        warnings=_grouped(nodes, lambda report: report.warnings),
        undecided=_undecided(nodes),
        skew=find_skew(nodes),
        kernels=count_kernels(nodes),
        outliers=sorted(outliers, key=lambda outlier: natural(outlier.node)),
        wear=find_wear(nodes),
        spreads=comparison.spreads,
        not_compared={why: sorted(names, key=natural) for why, names in comparison.not_compared.items()},
    )
    if distinct is None:
        distinct = len(nodes)
    _hold_to_count(fleet, distinct, expect_nodes)
    if tolerate:
        fleet.tolerance = tolerance_of(tolerate, nodes, min(distinct, len(nodes)), _never_tolerated(fleet, max_failed))
    fleet.verdict = _verdict(fleet)
    _add_suspects(fleet, since)
    return fleet


def _add_outliers(report: Report, outliers: list[Outlier]) -> None:
    for outlier in outliers:
        outlier.explained_by = explaining_code(outlier, report)
    report.warnings += [as_finding(outlier) for outlier in outliers if not outlier.explained_by]


def _add_suspects(fleet: Fleet, since: float) -> None:
    if since:
        for report in fleet.nodes:
            narrow(report, since)
    fleet.since = since or max((report.window.seconds for report in fleet.nodes if report.window), default=0.0)
    fleet.suspects = find_suspects(fleet.nodes)
    if fleet.since:
        fleet.event_gaps = find_gaps(fleet.nodes, fleet.since)


def _by_node(outliers: list[Outlier]) -> dict[str, list[Outlier]]:
    by_node: dict[str, list[Outlier]] = {}
    for outlier in outliers:
        by_node.setdefault(outlier.node, []).append(outlier)
    return by_node


def _undecided(nodes: list[Report]) -> dict[str, list[str]]:
    """The nodes that neither passed nor have a cause, by their first problem."""
    by_reason: dict[str, list[str]] = {}
    for report in nodes:
        if report.verdict != "pass" and not report.causes:
            reason = next(iter(report.problems), "no reason")
            by_reason.setdefault(reason, []).append(report.node)
    return by_reason


def _hold_to_count(fleet: Fleet, found: int, expected: int) -> None:
    """Add a cause for too few nodes, or a problem for none at all."""
    if fleet.problems and not fleet.nodes:  # the problem already says why there are none
        return
    if found < expected:
        too_few = Group(
            code=TOO_FEW.name,
            summary=f"Found {counted(found, 'node')}, not the {expected} expected",
            evidence=[f"--expect-nodes {expected}"],
            fix="Compare the nodes in this report with your inventory, and bring the missing ones back",
            action=TOO_FEW.action,
        )
        fleet.causes.append(too_few)
    elif not fleet.nodes:
        fleet.problems.append("No GPU node was found")


def _never_tolerated(fleet: Fleet, max_failed: int) -> str:
    """Return what is wrong with the run as a whole, or an empty text."""
    if 0 < max_failed <= sum(report.verdict == "fail" for report in fleet.nodes):
        return f"--max-failed {max_failed} was reached"
    if any(not group.nodes for group in fleet.causes):
        return "nodes are missing"
    if fleet.problems:
        return "the run itself had a problem"
    return ""


def _verdict(fleet: Fleet) -> Verdict:
    if fleet.tolerance and fleet.tolerance.nodes:
        return "pass"
    if fleet.causes:
        return "fail"
    if fleet.problems or fleet.undecided:
        return "undecided"
    return "pass"


def _grouped(nodes: list[Report], findings_of: Callable[[Report], list[Finding]]) -> list[Group]:
    """Like findings as one group each, the most widespread first."""
    found = ((report.node, each) for report in nodes for each in findings_of(report))
    groups: dict[tuple[str, str], Group] = {}
    general_fixes = {}
    for node, each in found:
        key = each.code, PARTICULARS.sub("", each.summary)
        if each.kind == "application":  # the build to install depends on the node's GPUs and driver
            key = each.code, f"{each.summary} {each.fix}"
        if key not in groups:
            groups[key] = Group(each.code, each.summary, list(each.evidence), each.fix, [node], each.action)
            general_fixes[key] = each.general_fix or each.fix
        elif each.code == OUTLIER.name:
            groups[key].evidence += each.evidence
        if groups[key].nodes[-1] != node:
            groups[key].nodes.append(node)
            # A command for the first node would act on that one, whichever node the user has drained.
            groups[key].fix = general_fixes[key]
    return sorted(groups.values(), key=lambda group: -len(group.nodes))
