"""The report, as every writer and the JSON file see it."""

from typing import Any, Literal

from msgspec import Struct

from gpuvalidate.api.findings import Measurement as Measurement
from gpuvalidate.text import counted

SCHEMA = 1
CAPTURE = "capture"  # the Report.source of a replayed capture
Verdict = Literal["pass", "fail", "undecided"]
Status = Literal["passed", "warned", "failed", "blocked", "skipped", "error"]
EXIT_STATUS: dict[Verdict, int] = {"pass": 0, "fail": 1, "undecided": 3}


class Finding(Struct):
    code: str
    validator: str
    subject: str
    summary: str
    evidence: list[str]
    fix: str
    explains: list[str] = []  # the checks that it blocks
    heals: bool = False
    tuned: str = ""  # how the config changed its weight, such as "fail -> warn"
    action: str | None = None  # an outside validator may give none


class CheckResult(Struct):
    id: str
    validator: str
    status: Status
    seconds: float = 0.0
    reason: str = ""  # why it was skipped, blocked or undecided
    codes: list[str] = []  # the findings that it raised, or is blocked by
    notes: list[str] = []
    unchecked: bool = False  # skipped because it could not look
    subjects: list[str] = []  # what it examined


class Report(Struct, kw_only=True):
    schema: int = SCHEMA
    node: str
    verdict: Verdict
    causes: list[Finding] = []
    warnings: list[Finding] = []
    ignored: list[Finding] = []
    problems: list[str] = []  # what kept the run from deciding
    notices: list[str] = []  # what a reader should know of the run itself; they leave the verdict alone
    waivers: list[str] = []  # the codes that the site ignores, and the checks and validators that its config skips
    checks: list[CheckResult] = []
    measurements: list[Measurement] = []
    inventory: dict[str, Any] = {}  # driver, kernel, toolkit, gpus and the like
    repairs: list[str] = []
    scope: str = "node"
    replayed: bool = False
    source: str = ""  # the kind of file that was replayed
    started: str = ""  # ISO 8601, UTC
    seconds: float = 0.0
    version: str = ""

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.verdict]

    @property
    def headline(self) -> str:
        """The one sentence that says most about this run."""
        if self.causes:
            return self.causes[0].summary
        if self.problems:
            return self.problems[0]
        if self.is_from_nvidia_tools:
            return f"No cause shows in {self.source}, which allows only {counted(self.ran, 'check')}"
        return f"This {self.scope} can run GPU work"

    @property
    def is_from_nvidia_tools(self) -> bool:
        """Whether it judges a bug report or nvidia-smi's output, which show only a part of a node."""
        return self.source not in ("", CAPTURE)

    @property
    def ran(self) -> int:
        """How many checks were not skipped."""
        return sum(result.status != "skipped" for result in self.checks)

    @property
    def not_checked(self) -> int:
        """How many checks were skipped because they could not look."""
        return sum(result.unchecked for result in self.checks)

    @property
    def coverage(self) -> str:
        """Such as `9 of 60`: the checks that ran, out of those that would have run if they could look."""
        return f"{self.ran} of {self.ran + self.not_checked}"

    @property
    def remarks(self) -> list[str]:
        """The notices, after a sentence on the kind of file if that limits the checks."""
        if not self.is_from_nvidia_tools:
            return self.notices
        return [f"Judged from {self.source} alone, which allows only {self.coverage} checks", *self.notices]

    @property
    def run_problems(self) -> list[str]:
        """The problems of the run as a whole, without those that repeat one check's reason."""
        of_checks = {f"{result.id}: {result.reason}" for result in self.checks}
        return [problem for problem in self.problems if problem not in of_checks]

    def by_validator(self) -> dict[str, list[CheckResult]]:
        """The checks' results under their validators' names, in order."""
        groups: dict[str, list[CheckResult]] = {}
        for result in self.checks:
            groups.setdefault(result.validator, []).append(result)
        return groups


def overall(results: list[CheckResult]) -> Status:
    """One status for a validator's checks."""
    statuses = {result.status for result in results}
    order: tuple[Status, ...] = ("failed", "error", "blocked", "warned", "passed")
    return next((status for status in order if status in statuses), "skipped")
