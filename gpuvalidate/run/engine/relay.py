"""Tell the supervisor what pytest is doing, in this process or in its xdist workers."""

import json
import logging
import warnings
from collections.abc import Callable

import msgspec
import pytest

from gpuvalidate.api.findings import WHOLE, Capability
from gpuvalidate.redaction import quoted, without_secrets
from gpuvalidate.report.model import Finding
from gpuvalidate.run.engine.collectors import PROBES_GROUP
from gpuvalidate.run.engine.items import PROPERTY
from gpuvalidate.run.engine.session import Checks
from gpuvalidate.run.outcome import Outcome, Raised, not_run, undecided
from gpuvalidate.run.plan import Answered, Began, Collected, Event
from gpuvalidate.run.selection import validator_of, without_case

log = logging.getLogger(__name__)

Send = Callable[[Event], None]


class Relay:
    """A pytest plugin that sends an event as each check begins and ends."""

    def __init__(self, checks: Checks, send: Send) -> None:
        self.checks, self.send = checks, send
        self.error: BaseException | None = None  # what stopped pytest itself
        self.problem = ""
        self._catalog = {check.id: check for check in checks.catalog.checks}
        self._outcomes: dict[str, Outcome] = {}

    def pytest_collection_finish(self) -> None:
        self.send(Collected(self.checks.cases))
        for check in self.checks.of_another_scope:
            self.send(Answered(not_run(check.id, check.scope_reason, "other-scope")))

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        check_id = _check_id(nodeid)
        check = self._catalog[without_case(check_id)]
        probes_in_worker = check.built_in and nodeid.endswith(f"@{PROBES_GROUP}")
        self.send(Began(check_id, workload=check.options.workload, probes_in_worker=probes_in_worker))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        check_id = _check_id(report.nodeid)
        if report.when == "setup" and report.passed:
            return
        if check_id not in self._outcomes:
            self._outcomes[check_id] = _outcome(check_id, report)
        if report.when == "teardown" and report.failed:
            result = self._outcomes[check_id].result
            result.status, result.reason = "error", f"a fixture failed in its teardown: {_error_text(report)}"
        # Only now is the check over: its fixtures can still hang as they are torn down.
        if report.when not in ("setup", "call"):
            answer = Answered(self._outcomes[check_id])
            if self.checks.plan.record:
                answer.facts = self.checks.node.facts.newly_recorded()
            self.send(answer)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        """Log the Python warnings that pytest catches, since nobody sees its own summary."""
        level = logging.WARNING
        if issubclass(warning_message.category, (DeprecationWarning, PendingDeprecationWarning)):
            level = logging.INFO  # Python hides these from a program's users too
        text = without_secrets(str(warning_message.message))
        log.log(level, "%s:%s: %s", warning_message.filename, warning_message.lineno, text)

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.error = excinfo.value

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if len(self._outcomes) < session.testscollected and not session.config.option.collectonly:
            self.problem = f"pytest stopped after {len(self._outcomes)} of {session.testscollected} checks"


def _check_id(nodeid: str) -> str:
    """Take the id out of a node id such as `cuda::cuda.kernel@probes`."""
    return nodeid.rpartition("::")[2].partition("@")[0]


def _outcome(check_id: str, report: pytest.TestReport) -> Outcome:
    """Return what the check said, as changed by pytest's marks and hooks."""
    outcome = _own_outcome(check_id, report)
    if report.skipped and hasattr(report, "wasxfail"):
        _excuse(outcome, f"expected to fail: {report.wasxfail}")
    elif report.failed and str(report.longrepr).startswith("[XPASS(strict)]"):
        outcome.raised.append(_unexpected_pass(check_id, str(report.longrepr)))
    elif report.failed and outcome.result.status == "passed" and not outcome.raised:  # a hook failed it
        outcome = undecided(check_id, _no_answer(report))
    return outcome


def _own_outcome(check_id: str, report: pytest.TestReport) -> Outcome:
    if sent := dict(report.user_properties).get(PROPERTY):
        return msgspec.convert(json.loads(str(sent)), Outcome)
    if report.skipped and isinstance(report.longrepr, tuple):
        return not_run(check_id, report.longrepr[2].removeprefix("Skipped: "))
    return undecided(check_id, _no_answer(report))


def _excuse(outcome: Outcome, reason: str) -> None:
    """Drop the check's own faults. A fixture's fault is not the failure that an xfail mark expects."""
    outcome.result.skip("not-applicable", reason)
    outcome.raised = [raised for raised in outcome.raised if raised.blocking or not raised.fails]


def _no_answer(report: pytest.TestReport) -> str:
    return f"the check gave no answer: {_error_text(report)}"


def _error_text(report: pytest.TestReport) -> str:
    """Return the error that failed this report, without its traceback."""
    if crash := getattr(report.longrepr, "reprcrash", None):
        return quoted(str(crash.message))
    return quoted(str(report.longrepr))


def _unexpected_pass(check_id: str, explanation: str) -> Raised:
    finding = Finding(
        code=check_id,
        validator=validator_of(check_id),
        subject=WHOLE,
        summary=f"{check_id} passed, but it is marked as certain to fail",
        evidence=[explanation],
        fix="Remove the check's xfail mark, or its strict=True",
    )
    return Raised(finding, fails=True, needs=Capability.NOTHING, breaks=Capability.NOTHING)
