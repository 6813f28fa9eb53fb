"""Run a check as a pytest item, tell pytest how it ended, and take in what pytest's marks and hooks made of that."""

import functools
import inspect
import json
import logging
import re
import traceback
from collections.abc import Callable, Generator, Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import pytest
from msgspec import Struct
from msgspec.structs import replace

from gpuvalidate.api.findings import WHOLE, Capability, Examined, Fault, Findings, Measurement, Note, NotTried
from gpuvalidate.redaction import error_text, is_withholding, quoted, without_secrets
from gpuvalidate.report.model import Finding, Report
from gpuvalidate.run.demands import Demands
from gpuvalidate.run.engine.asserts import discreet_asserts
from gpuvalidate.run.engine.discovery import Check
from gpuvalidate.run.folding import conclude
from gpuvalidate.run.outcome import Outcome, Raised, not_run, observe, undecided
from gpuvalidate.run.plan import Plan
from gpuvalidate.text import printable

log = logging.getLogger(__name__)
PROPERTY = "gpuvalidate"  # its values are JSON text: xdist cannot send a file name that is not UTF-8


class Case(Struct):
    """A check, or one case of it, on its way through pytest."""

    check: Check
    brought_along: bool  # it runs only because it enforces a stated expectation
    outcome: Outcome | None = None
    error: BaseException | None = None  # what the function or a fixture raised
    failure: str = ""  # what pytest was told, if the check failed
    seconds: float = 0.0


CASE = pytest.StashKey[Case]()


class Running:
    """A pytest plugin for the items that have a CASE. It leaves each outcome in the last report, under PROPERTY."""

    def __init__(self, plan: Plan, demands: Demands) -> None:
        self.plan, self.demands = plan, demands

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        if CASE not in item.stash or item.stash[CASE].check.built_in:
            return (yield)
        with discreet_asserts():
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        try:
            yield
        except Exception as error:
            if CASE not in item.stash:
                raise
            self._judge(item, functools.partial(_raise, error))

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        if CASE not in pyfuncitem.stash:
            return None
        if not pyfuncitem.stash[CASE].outcome:  # a fixture's warning has ended it otherwise
            self._judge(pyfuncitem, functools.partial(_call, pyfuncitem))
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        if not (case := item.stash.get(CASE, None)):
            return (yield)
        error = call.excinfo.value if call.excinfo else None
        report: pytest.TestReport = yield
        case.seconds += call.duration
        if error and report.failed:  # pytest's traceback shows the arguments, and the message uncleaned
            report.longrepr = case.failure if case.failure and call.when != "teardown" else error_text(error)
        if call.when != "teardown":
            if not report.passed:
                self._take_report(item, report, error)
        elif self.plan.supervised:
            outcome = case.outcome or undecided(case.check.id, "the check gave no answer: a hook kept it from running")
            if report.failed:
                _make_undecided(outcome, f"a fixture failed in its teardown: {_what_failed(report, error)}")
            outcome.result.seconds, outcome.brought_along = round(case.seconds, 4), case.brought_along
            report.user_properties.append((PROPERTY, json.dumps(msgspec.to_builtins(outcome))))
        return report

    def _judge(self, item: pytest.Item, run: Callable[[], Findings]) -> None:
        """Note what `run` finds as the item's outcome. Then fail or skip, as a test would."""
        case = item.stash[CASE]
        case.outcome = observe(case.check, lambda: _noting_errors(case, run))
        report = self._report_of(case.outcome)
        result = report.checks[0]
        # Whether a fault is a cause or a symptom is known only after the run.
        status = "raised a fault" if report.causes else result.status
        log.info("%s %s%s", result.id, status, result.reason and f": {result.reason}")
        if not self.plan.supervised:
            for warning in report.warnings:
                item.warn(UserWarning(f"{warning.summary} [{warning.code}]. Fix: {warning.fix}"))
        if result.status == "skipped":
            raise pytest.skip.Exception(printable(result.reason)) from None  # xdist sends only UTF-8
        if not report.causes and result.status != "error":
            return
        case.failure = "\n".join(map(_described, report.causes)) or f"Undecided: {result.reason}"
        if case.error and result.status != "blocked" and (case.check.is_test or item.get_closest_marker("xfail")):
            raise case.error  # hooks and xfail(raises=...) look at its type
        raise pytest.fail.Exception(case.failure, pytrace=False) from None

    def _report_of(self, outcome: Outcome) -> Report:
        """Return the report of a run that had only this check."""
        # One check cannot speak for the others of a question, but a fact that it lacks is lacking for all.
        demands = Demands(expectations=self.demands.expectations, strict=self.demands.strict)
        if outcome.unrecorded:
            essential = {question.option: list(question.essential) for question in self.demands.questions}
            demands = replace(demands, expectations=essential | demands.expectations)
        report = Report(node="", verdict="undecided")
        conclude(report, [outcome], self.plan.settings.findings, demands, self.plan.settings.strict)
        return report

    def _take_report(self, item: pytest.Item, report: pytest.TestReport, error: BaseException | None) -> None:
        """Change the outcome where a mark or a hook has skipped or failed the item."""
        case = item.stash[CASE]
        check = case.check
        if not check.applies_in(self.plan.settings.scope):
            case.outcome = not_run(check.id, check.scope_reason, "other-scope")
        elif report.skipped and hasattr(report, "wasxfail"):
            outcome = case.outcome = case.outcome or not_run(check.id, "")
            outcome.result.skip("not-applicable", without_secrets(f"expected to fail: {report.wasxfail}"))
            # A fixture's fault is not the failure that the mark expects.
            outcome.raised = [raised for raised in outcome.raised if raised.blocking or not raised.fails]
        elif report.skipped:
            case.outcome = case.outcome or not_run(check.id, without_secrets(str(error or report.longrepr)))
        elif case.outcome and not error and item.get_closest_marker("xfail"):
            case.outcome.raised.append(_unexpected_pass(check, str(report.longrepr)))
        elif not case.failure:
            case.outcome = case.outcome or not_run(check.id, "")
            _make_undecided(case.outcome, f"the check gave no answer: {_what_failed(report, error)}")


def _make_undecided(outcome: Outcome, reason: str) -> None:
    outcome.result.status, outcome.result.reason, outcome.result.unchecked = "error", reason, False


def _what_failed(report: pytest.TestReport, error: BaseException | None) -> str:
    return error_text(error) if error else quoted(str(report.longrepr))


def _raise(error: Exception) -> Findings:
    raise error


def _noting_errors(case: Case, run: Callable[[], Findings]) -> Findings:
    """Yield what `run` finds, and put pytest's exceptions in our terms."""
    try:
        yield from run()
    except pytest.skip.Exception as skipped:
        raise NotTried(skipped.msg) from None
    except pytest.FixtureLookupError as error:
        raise LookupError(f"no fixture is named {error.argname!r}") from None
    except pytest.exit.Exception:
        raise  # not noted, so that it does not reach pytest and end the other checks
    except Exception as error:
        case.error = error
        raise


def _call(item: pytest.Function) -> Findings:
    """Call the item's function with its fixtures, and yield what it finds."""
    case, function = item.stash[CASE], item.obj
    wanted = [name for name, each in inspect.signature(function).parameters.items() if each.default is each.empty]
    arguments = {name: item.funcargs[name] for name in wanted if name in item.funcargs}
    if not case.check.is_test:
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("a check cannot be async; call asyncio.run() in a plain one")
        yield from _findings_in(function(**arguments))
        return
    try:
        returned = function(**arguments)
    except pytest.xfail.Exception:
        raise
    except (AssertionError, pytest.fail.Exception) as error:
        case.error = error
        yield _fault_of_test(case.check, error)
        return
    if returned is not None:  # such as False, or a generator or coroutine whose body never ran
        raise TypeError(f"a test asserts, but this one returned a {type(returned).__name__}")


def _findings_in(returned: Any) -> Findings:
    """Yield what a check returned: a finding, several, or a generator that may itself return some."""
    if isinstance(returned, Fault | Note | Examined | Measurement):
        yield returned
    elif isinstance(returned, Iterable) and not isinstance(returned, str | bytes | Mapping):
        last = yield from returned  # type: ignore[func-returns-value]
        yield from _findings_in(last)
    elif returned is not None:  # `return False` must not pass
        raise TypeError(f"a check yields its findings, but this one returned a {type(returned).__name__}")


def _fault_of_test(test: Check, error: BaseException) -> Fault:
    """Return a failed assert as a cause, with its message, its comparison and its source as the evidence."""
    text = re.sub(r" at 0x[0-9a-f]+>", ">", quoted(str(error)))  # an object's address would differ in each run
    explanation = [line.rstrip() for line in text.splitlines() if line.strip()]
    frames = traceback.extract_tb(error.__traceback__)
    own_frames = [frame for frame in frames if frame.filename == vars(test.module)["__file__"]]
    frame = (own_frames or frames)[-1]
    place, statement = f"{frame.filename}:{frame.lineno}", without_secrets(frame.line or "")
    source = f"{place}: {statement}"
    if is_withholding():
        place = source = f"{Path(frame.filename).name}:{frame.lineno}"
    return Fault(
        f"{test.id} failed: {explanation[0] if explanation else statement}",
        evidence=[*explanation, source],
        fix=f"Give the node what the test asks for at {place}",
    )


def _unexpected_pass(check: Check, explanation: str) -> Raised:
    finding = Finding(
        code=check.id,
        validator=check.validator,
        subject=WHOLE,
        summary=f"{check.id} passed, but it is marked as certain to fail",
        evidence=[explanation],
        fix="Remove the check's xfail mark, or its strict=True",
    )
    return Raised(finding, fails=True, needs=Capability.NOTHING, breaks=Capability.NOTHING)


def _described(cause: Finding) -> str:
    """Return a cause as the text of a failed pytest test."""
    return "\n  ".join([f"{cause.summary} [{cause.code}]", *cause.evidence, f"Fix: {cause.fix}"])
