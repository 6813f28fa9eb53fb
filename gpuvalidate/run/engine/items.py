"""One check, or one case of it, as a pytest item."""

import inspect
import json
import logging
import re
import time
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import pytest
from msgspec.structs import replace

from gpuvalidate.api.findings import Examined, Fault, Findings, Measurement, NotApplicable, Note
from gpuvalidate.redaction import is_withholding, quoted, without_secrets
from gpuvalidate.report.model import Finding, Report
from gpuvalidate.run.demands import Demands
from gpuvalidate.run.engine.discovery import Check
from gpuvalidate.run.folding import conclude
from gpuvalidate.run.outcome import not_run, observe
from gpuvalidate.run.plan import Plan

log = logging.getLogger(__name__)
PROPERTY = "gpuvalidate"  # its values are JSON text: xdist cannot send a file name that is not UTF-8


class CheckItem(pytest.Function):
    """Runs a check, and leaves its outcome in the user property PROPERTY."""

    check: Check
    plan: Plan
    demands: Demands
    brought_along = False  # it runs only because it enforces a stated expectation
    collection_error: BaseException | None = None
    _error: BaseException | None = None  # what the function or a fixture raised

    def setup(self) -> None:
        """Do nothing. Fixtures are filled in runtest, where what they raise becomes the check's outcome."""

    def reportinfo(self) -> tuple[Path, int, str]:
        """Give no real line number: pytest would read each function's source for it."""
        return self.path, 0, self.name

    def runtest(self) -> None:
        start = time.perf_counter()
        if self.check.applies_in(self.plan.settings.scope):
            outcome = observe(self.check, self._findings)
        else:
            outcome = not_run(self.check.id, self.check.scope_reason, "other-scope")
        outcome.result.seconds = round(time.perf_counter() - start, 4)
        outcome.brought_along = self.brought_along
        self.user_properties.append((PROPERTY, json.dumps(msgspec.to_builtins(outcome))))
        # The supervisor reads the outcome. It needs pytest's own judgement only to apply an xfail mark.
        for_pytest = not self.plan.supervised or self.get_closest_marker("xfail")
        if not for_pytest and not log.isEnabledFor(logging.INFO):
            return

        own_report = Report(node="", verdict="undecided")
        settings = self.plan.settings
        # One check cannot speak for the others of a question, but a fact that it lacks is lacking for all.
        essential = {question.option: list(question.essential) for question in self.demands.questions}
        demands = Demands(expectations=self.demands.expectations, strict=self.demands.strict)
        if outcome.unrecorded:
            demands = replace(demands, expectations=essential | demands.expectations)
        conclude(own_report, [outcome], settings.findings, demands, settings.strict)
        _log(own_report)
        if not self.plan.supervised:
            for warning in own_report.warnings:
                self.warn(UserWarning(f"{warning.summary} [{warning.code}]. Fix: {warning.fix}"))
        if for_pytest:
            self._tell_pytest(own_report)

    def _tell_pytest(self, own_report: Report) -> None:
        """Fail or skip, as a test would."""
        result = own_report.checks[0]
        if result.status == "skipped":
            pytest.skip(result.reason)
        if not own_report.causes and result.status != "error":
            return
        if self._error and result.status != "blocked" and (self.check.is_test or self.get_closest_marker("xfail")):
            raise self._error  # pytest shows its traceback, and xfail(raises=...) looks at its type
        pytest.fail("\n".join(map(_described, own_report.causes)) or f"Undecided: {result.reason}", pytrace=False)

    def _findings(self) -> Findings:
        """Set up the fixtures, call the function, and yield what it finds."""
        if self.collection_error:
            raise ValueError(f"pytest cannot collect it: {self.collection_error}")
        try:
            super().setup()
            arguments = {name: self.funcargs[name] for name in self._fixtureinfo.argnames}
            if self.check.is_test:
                yield from self._run_test(arguments)
            else:
                yield from self._run_check(arguments)
        except pytest.skip.Exception as skipped:
            raise NotApplicable(skipped.msg) from None
        except pytest.FixtureLookupError as error:
            raise LookupError(f"no fixture is named {error.argname!r}") from None
        except Exception as error:
            self._error = error
            raise

    def _run_check(self, arguments: dict[str, Any]) -> Findings:
        if inspect.iscoroutinefunction(self.obj) or inspect.isasyncgenfunction(self.obj):
            raise TypeError("a check cannot be async; call asyncio.run() in a plain one")
        yield from _findings_in(self.obj(**arguments))

    def _run_test(self, arguments: dict[str, Any]) -> Findings:
        try:
            returned = self.obj(**arguments)
        except pytest.xfail.Exception:
            raise
        except (AssertionError, pytest.fail.Exception) as error:
            self._error = error
            yield _fault_of_test(self.check, error)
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
    """Return a failed assert as a cause, with its explanation as its evidence."""
    text = re.sub(r" at 0x[0-9a-f]+>", ">", quoted(str(error)))  # an object's address would differ in each run
    explanation = [line.rstrip() for line in text.splitlines() if line.strip()] or ["assert failed"]
    frames = traceback.extract_tb(error.__traceback__)
    own_frames = [frame for frame in frames if frame.filename == vars(test.module)["__file__"]]
    frame = (own_frames or frames)[-1]
    place = f"{frame.filename}:{frame.lineno}"
    source = f"{place}: {without_secrets(frame.line or '')}"
    if is_withholding():
        place = source = f"{Path(frame.filename).name}:{frame.lineno}"
    return Fault(
        f"{test.id} failed: {explanation[0]}",
        evidence=[*explanation, source],
        fix=f"Give the node what the test asks for at {place}",
    )


def _described(cause: Finding) -> str:
    """Return a cause as the text of a failed pytest test."""
    return "\n  ".join([f"{cause.summary} [{cause.code}]", *cause.evidence, f"Fix: {cause.fix}"])


def _log(own_report: Report) -> None:
    """Log one check's status."""
    result = own_report.checks[0]
    # Whether a fault is a cause or a symptom is known only after the run.
    status = "raised a fault" if own_report.causes else result.status
    log.info("%s %s%s", result.id, status, result.reason and f": {result.reason}")
