"""Which causes may taint a node, and when."""

from fnmatch import fnmatchcase

from msgspec import Struct

from gpuvalidate.gate.flaws import Flaw, faults_in
from gpuvalidate.options.commands import GatingSettings
from gpuvalidate.report.model import Finding, Report


class Policy(Struct, frozen=True):
    patterns: tuple[str, ...] = ()  # --taint-on; none stands for every code
    grace: float = GatingSettings().taint_grace  # for how long a cause that can heal does not taint
    hold_timeout: float = GatingSettings().hold_timeout  # after which a new node that is still held has failed

    def chooses(self, fault: Finding | Flaw) -> bool:
        """Whether this cause taints. A node that merely has another version is sound, so only its very code does."""
        if fault.kind == "other-version":
            return fault.code in self.patterns
        return not self.patterns or any(matches(fault.code, pattern) for pattern in self.patterns)

    def needs_proof(self, flaw: Flaw) -> bool:
        return flaw.kind != "other-version" or self.chooses(flaw)

    def accepts(self, report: Report) -> bool:
        """Whether the report is a pass, or would be one without the causes that do not taint."""
        if report.verdict != "fail":
            return report.verdict == "pass"
        return not report.problems and not any(self.chooses(cause) for cause in faults_in(report))

    def due_codes(self, report: Report, flaws: list[Flaw], now: float) -> list[str]:
        """Return the codes for which this report asks for the taint. `flaws` tells since when each has lasted."""
        due = []
        for cause in faults_in(report):
            since = min((flaw.since for flaw in flaws if flaw.code == cause.code), default=now)
            may_heal = cause.heals and max(now - since, 0) < self.grace
            if self.chooses(cause) and not may_heal:
                due.append(cause.code)
        return due

    def why_not_tainted(self, report: Report) -> str:
        """Say why none of a failed report's causes is due."""
        if any(self.chooses(cause) for cause in faults_in(report)):
            return f"the cause may heal, and has not yet lasted {self.grace:g} s (--taint-grace)"
        if all(cause.kind == "other-version" for cause in report.causes):
            return "the node only has another driver version"
        return "--taint-on does not name the cause"


def matches(code: str, pattern: str) -> bool:
    """A pattern is a code, a validator, or a code with wildcards."""
    return pattern in (code, code.partition(".")[0]) or fnmatchcase(code.partition("[")[0], pattern)


def most_closed(limit: str, gpu_nodes: int) -> int:
    """Return how many nodes a cap such as `5` or `10%` allows. A share above 0 % allows at least one."""
    if not limit.endswith("%"):
        return int(limit)
    percent = int(limit.removesuffix("%"))
    if percent == 0:
        return 0
    return max(1, gpu_nodes * percent // 100)
