"""What a run was asked to prove. A demand that got no answer makes the run undecided."""

from collections.abc import Collection, Iterable

from msgspec import Struct

from gpuvalidate.api.option import field_of
from gpuvalidate.api.settings import Settings
from gpuvalidate.inventory import Inventory
from gpuvalidate.report.model import CheckResult, Expectation, Report, no_answer, require_a_look
from gpuvalidate.run.selection import names_of, without_case

STRICT = "strict"
OF_THE_RUN = ("gpus", "require-workload")  # these say what to test, and not what the node must have


class Question(Struct, frozen=True):
    """An option that one of these checks must answer. Unlike an expectation, it brings none of them along."""

    option: str
    checks: tuple[str, ...] = ()
    essential: tuple[str, ...] = ()  # those whose facts a replayed file must hold
    may_not_apply: bool = False  # it is enough that a check was tried
    hindrance: str = ""  # why it cannot be answered, if that is known before the run


class Demands(Struct, frozen=True, kw_only=True):
    """The checks that may not be skipped in silence."""

    names: tuple[str, ...] = ()  # the checks and validators that a replay must answer
    expectations: dict[str, list[str]] = {}  # a stated option, such as expect-gpus -> the checks that enforce it
    questions: tuple[Question, ...] = ()
    strict: bool = False  # an optional check must look too

    @property
    def enforcing(self) -> set[str]:
        """The checks that run whatever --only, -m and -k say."""
        return {check_id for check_ids in self.expectations.values() for check_id in check_ids}

    def of_the_node(self, settings: Settings) -> list[Expectation]:
        """Return Report.expectations."""
        found = []
        for option, checks in self.expectations.items():
            if option in OF_THE_RUN:
                continue
            value = getattr(settings, field_of(option))
            if isinstance(value, tuple):
                value = ",".join(sorted(value))
            found.append(Expectation(stated=f"{option}={value}", checks=checks))
        return found

    def enforce(self, report: Report, unrecorded: Collection[str]) -> None:
        """Turn the checks of each unanswered demand into errors, or add a problem where no check ran.

        The checks in `unrecorded` lack their facts in a replayed file.
        """
        results = report.checks
        for name in self.names:
            _enforce_name(name, results, unrecorded)
        for option, check_ids in self.expectations.items():
            _enforce_expectation(option, _results_of(check_ids, results))
        unanswered = []
        for question in self.questions:
            if reason := _why_unanswered(question, results, unrecorded):
                report.problems.append(no_answer(question.option, reason))
                unanswered.append(question.option)
        if self.strict and require_a_look(result for result in results if result.id not in unrecorded):
            unanswered.append(STRICT)
        if unanswered:
            report.add_to_inventory(Inventory(unanswered=unanswered))  # a replay of the capture is held to them


def _enforce_name(name: str, results: list[CheckResult], unrecorded: Collection[str]) -> None:
    """Make a check or validator that --only names undecided, if the replayed file answers none of its checks."""
    named = [result for result in results if name in names_of(result.id)]
    if _all_skipped(named):
        _make_undecided((result for result in named if result.id in unrecorded), f"--only {name}")


def _enforce_expectation(option: str, enforcing: list[CheckResult]) -> None:
    """Make the checks that enforce an option undecided, if all of them were skipped."""
    if _all_skipped(enforcing):
        _make_undecided((result for result in enforcing if result.skip_kind != "not-selected"), f"--{option}")


def _why_unanswered(question: Question, results: list[CheckResult], unrecorded: Collection[str]) -> str:
    """Return why the question got no answer, or "" if it got one."""
    if question.hindrance:
        return question.hindrance
    if lacking := [result for result in _results_of(question.essential, results) if result.id in unrecorded]:
        return lacking[0].reason
    own = _results_of(question.checks, results)
    if not _all_skipped(own):
        return ""
    tried = [result for result in own if result.skip_kind != "not-selected"]
    if not tried:
        return f"--only, --skip, -m or -k leaves out its checks, such as {question.checks[0]}"
    if question.may_not_apply and not any(result.unchecked for result in tried):
        return ""
    return tried[0].reason


def _results_of(check_ids: Collection[str], results: list[CheckResult]) -> list[CheckResult]:
    return [result for result in results if without_case(result.id) in check_ids]


def _all_skipped(results: list[CheckResult]) -> bool:
    return all(result.status == "skipped" for result in results)


def _make_undecided(results: Iterable[CheckResult], asked_by: str) -> None:
    for result in results:
        result.status = "error"
        result.reason = f"{asked_by} cannot be checked: {result.reason}"
        result.unchecked = False
