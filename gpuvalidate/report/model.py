"""The report, as every writer and the JSON file see it. The comments describe its schema."""

from collections.abc import Iterable
from typing import Any, Literal

import msgspec
from msgspec import Struct

from gpuvalidate.api.findings import Measurement as Measurement
from gpuvalidate.inventory import KERNEL, Inventory
from gpuvalidate.report.events import Event, Window
from gpuvalidate.text import counted

SCHEMA = 1
REVISION = 2
CAPTURE = "capture"  # the Report.source of a replayed capture
WRONG_TYPE = (msgspec.ValidationError, UnicodeError)  # msgspec raises the second for text that is not UTF-8
Verdict = Literal["pass", "fail", "undecided"]
Status = Literal["passed", "warned", "failed", "blocked", "skipped", "error"]
EXIT_STATUS: dict[Verdict, int] = {"pass": 0, "fail": 1, "undecided": 3}
SkipKind = Literal[
    "",
    "not-selected",  # an option left it out
    "other-scope",  # it is only for the other --scope
    "cut-short",  # the run ended first
    "not-checked",  # it could not look
    "not-recorded",  # the replayed file lacks a fact that it needs
    "blocked",  # it needs what a warning or an ignored finding says is missing
    "not-applicable",  # it does not apply to this node or this run, which proves nothing
    "gone",  # what it judges is not on the node, so an earlier fault in that is healed
    "passed-through",  # the GPUs are for virtual machines, so any earlier fault but a GPU's own is healed
    "replaced",  # another check judged the same thing, and passed
]


class Finding(Struct):
    """A cause or a warning."""

    code: str  # a stable name, which `gpuvalidate explain` looks up
    validator: str  # the first part of the code
    subject: str  # what it is about: node, container, a root, or a device such as "gpu 0000:10:00.0"
    summary: str  # what is wrong, in one sentence
    evidence: list[str]  # what shows it
    fix: str  # what to do
    explains: list[str] = []  # the checks that it blocks
    heals: bool = False  # whether waiting may end it
    tuned: str = ""  # how the config or --strict changed its weight, such as "fail -> warn"; empty if neither did
    action: str | None = None  # what the fix comes down to, such as reboot; an outside validator may give none
    kind: str = ""  # what sort of trouble it is; empty for most
    general_fix: str = ""  # the fix with NODE for the node's name; empty if it does not name the node


class CheckResult(Struct):
    """What became of one check."""

    id: str  # VALIDATOR.CHECK, with [CASE] after it for a case of a parametrized check
    validator: str  # the first part of the id
    status: Status  # blocked: another check's cause explains it; error: it could not decide
    seconds: float = 0.0  # how long it took
    reason: str = ""  # why it was skipped, blocked or undecided, for people
    codes: list[str] = []  # the findings that it raised, or is blocked by
    notes: list[str] = []  # what it saw, in a few words
    unchecked: bool = False  # skipped because it could not look
    subjects: list[str] = []  # what it examined
    skip_kind: SkipKind = ""  # why it was skipped, for programs
    repeats: str = ""  # the check that it runs again
    gpu_use: str = ""  # cuda: it starts CUDA, on the GPUs of --gpus only; load: it judges the load test

    def skip(self, kind: SkipKind, reason: str) -> None:
        self.status, self.skip_kind, self.reason = "skipped", kind, reason
        self.unchecked = kind in ("not-checked", "not-recorded")

    @property
    def is_left_out(self) -> bool:
        """Whether it was never started."""
        return self.skip_kind in ("not-selected", "other-scope", "cut-short")

    @property
    def problem(self) -> str:
        """Its entry in Report.problems, if its status is `error`."""
        return f"{self.id}: {self.reason}"


class Lead(Struct, frozen=True, kw_only=True):
    """An error message in pasted text. It has several possible causes, so it is no finding."""

    summary: str  # what the message means
    codes: list[str]  # the findings that can lie behind it, likeliest first
    command: str  # what to run to settle which one it is
    evidence: list[str] = []  # the lines that hold the message
    follows: bool = False  # whether it is only the result of an earlier error, as a timeout of NCCL is


class Expectation(Struct, frozen=True, kw_only=True):
    """An option that says what the node must have."""

    stated: str  # OPTION=VALUE, such as expect-ports=8
    checks: list[str]  # those that hold the node to it


class Excerpt(Struct, frozen=True, kw_only=True):
    """What is known of a replayed file that shows only a part of a node, such as a bug report."""

    problems: list[str] = []  # why it cannot give a pass
    cut_short: bool = False  # whether its end is missing
    only_some_gpus: bool = False  # whether its survey leaves out GPUs that the node has, as that of nvidia-smi -i does
    lists_the_bus: bool = False  # whether it shows the PCI bus
    has_host_name: bool = False  # if not, the node is named after its file


class Report(Struct, kw_only=True):
    """The report on one node."""

    schema: int = SCHEMA  # it rises only if a key is removed or changes its meaning
    revision: int = REVISION  # it rises when keys are added that an older report is given as it is opened
    node: str  # its name
    verdict: Verdict  # a cause outranks undecided, and undecided never passes
    causes: list[Finding] = []  # what stops GPU work now, or can at any moment
    warnings: list[Finding] = []  # what will stop it after a reboot, or only slows it
    ignored: list[Finding] = []  # the findings that the config ignores
    problems: list[str] = []  # what kept the run from deciding
    notices: list[str] = []  # what a reader should know of the run itself; they leave the verdict alone
    waivers: list[str] = []  # the codes that the site ignores, and the checks and validators that its config skips
    expectations: list[Expectation] = []  # what the node had to have
    config: str = ""  # the path of the run's config file
    configured: list[str] = []  # the options whose value came from that file, and not from a flag or a variable
    leads: list[Lead] = []  # the error messages in pasted text, likeliest first
    events: list[Event] = []  # what happened in the time of --since, oldest first
    window: Window | None = None  # null without --since
    checks: list[CheckResult] = []  # also those that were left out
    measurements: list[Measurement] = []  # of the load test, and of a site's checks
    inventory: dict[str, Any] = {}  # what the node has; a site's checks may add keys
    repairs: list[str] = []  # what --fix and --load-modules changed
    scope: str = "node"  # node or container
    replayed: bool = False  # whether it judges a file
    source: str = ""  # the kind of file that was replayed
    excerpt: Excerpt | None = None  # null in a live run, and in the replay of its capture
    started: str = ""  # ISO 8601, UTC
    seconds: float = 0.0  # how long the run took
    version: str = ""  # of gpuvalidate

    @property
    def seen(self) -> Inventory:
        """Our own keys of the inventory. One to which a site's check gave another type counts as absent."""
        try:
            return msgspec.convert(self.inventory, Inventory)
        except WRONG_TYPE:
            return msgspec.convert(dict(filter(_has_our_type, self.inventory.items())), Inventory)

    def add_to_inventory(self, part: Inventory) -> None:
        self.inventory |= msgspec.to_builtins(part)

    def settle(self) -> None:
        """Set the verdict of a report in which a check ran, after its causes or problems have changed."""
        if self.causes:
            self.verdict = "fail"
        elif self.problems:
            self.verdict = "undecided"
        else:
            self.verdict = "pass"

    @property
    def gpu_count(self) -> int | None:
        """How many GPUs the driver lists, or else the PCI bus. None if the report does not show them all."""
        seen = self.seen
        counts = []
        if seen.gpus is not None and not (self.excerpt and self.excerpt.only_some_gpus):
            counts.append(len(seen.gpus))
        if seen.gpu_count is not None:
            counts.append(seen.gpu_count)
        return min(counts, default=None)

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
        if self.excerpt:
            return f"No cause shows in {self.source}, which allows only {counted(self.ran, 'check')}"
        ran, gpus = self.kernels
        if not ran:
            return "No fault was found, but no kernel ran"
        if ran < gpus:
            return f"No fault was found, but only {ran} of {gpus} GPUs ran a kernel"
        return f"This {self.scope} can run GPU work"

    @property
    def kernels(self) -> tuple[int, int]:
        """How many of the GPUs ran a kernel, and how many there are."""
        gpus = self.gpu_count or len(self.seen.gpus or ())
        ran = sum(len(result.subjects) for result in self.checks if result.id == KERNEL)
        return ran, max(gpus, ran)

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
        if not self.excerpt or not self.ran:
            return self.notices
        return [f"Judged from {self.source} alone, which allows only {self.coverage} checks", *self.notices]

    @property
    def run_problems(self) -> list[str]:
        """The problems of the run as a whole, without those that repeat one check's reason."""
        of_checks = {result.problem for result in self.checks}
        return [problem for problem in self.problems if problem not in of_checks]

    def by_validator(self) -> dict[str, list[CheckResult]]:
        """The checks' results under their validators' names, in order."""
        groups: dict[str, list[CheckResult]] = {}
        for result in self.checks:
            groups.setdefault(result.validator, []).append(result)
        return groups


def _has_our_type(entry: tuple[str, Any]) -> bool:
    try:
        msgspec.convert(dict([entry]), Inventory)
    except WRONG_TYPE:
        return False
    return True


def no_answer(option: str, reason: str = "") -> str:
    """Return the entry in Report.problems for an option that no check answered."""
    return f"--{option} got no answer: {reason}"


def require_a_look(results: Iterable[CheckResult]) -> list[CheckResult]:
    """Make undecided, and return, the optional checks that could not look."""
    blind = [result for result in results if result.unchecked and result.status == "skipped"]
    for result in blind:
        result.status, result.skip_kind, result.unchecked = "error", "", False
        result.reason += " (--strict needs every check, unless --skip names it)"
    return blind


def overall(results: list[CheckResult]) -> Status:
    """One status for a validator's checks."""
    statuses = {result.status for result in results}
    order: tuple[Status, ...] = ("failed", "error", "blocked", "warned", "passed")
    return next((status for status in order if status in statuses), "skipped")
