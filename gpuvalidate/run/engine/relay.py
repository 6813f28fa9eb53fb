"""Tell the supervisor what pytest is doing, in this process or in its xdist workers."""

import json
import logging
import warnings
from collections.abc import Callable

import msgspec
import pytest

from gpuvalidate.redaction import quoted, without_secrets
from gpuvalidate.run.engine.discovery import Check
from gpuvalidate.run.engine.items import PROPERTY
from gpuvalidate.run.engine.session import PROBES_GROUP, Checks
from gpuvalidate.run.outcome import Outcome, not_run, undecided
from gpuvalidate.run.plan import Answered, Began, Collected, Event

log = logging.getLogger(__name__)

Send = Callable[[Event], None]


class Relay:
    """A pytest plugin that sends an event as each check begins and ends."""

    def __init__(self, checks: Checks, send: Send) -> None:
        self.checks, self.send = checks, send
        self.error: BaseException | None = None  # what stopped pytest itself
        self.problem = ""
        self._answered: set[str] = set()

    def pytest_collection_finish(self) -> None:
        self.send(Collected(self.checks.cases))
        for check in self.checks.of_another_scope:
            self.send(Answered(not_run(check.id, check.scope_reason, "other-scope")))

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        check = self._check_of(nodeid)
        probes_in_worker = check.built_in and nodeid.endswith(f"@{PROBES_GROUP}")
        self.send(Began(check.id, workload=check.options.workload, probes_in_worker=probes_in_worker))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when in ("setup", "call"):  # its fixtures can still hang as they are torn down
            return
        if sent := dict(report.user_properties).get(PROPERTY):
            answer = Answered(msgspec.convert(json.loads(str(sent)), Outcome))
        else:  # its xdist worker has crashed
            reason = f"the check gave no answer: {quoted(str(report.longrepr))}"
            answer = Answered(undecided(self._check_of(report.nodeid).id, reason))
        if self.checks.plan.record:
            answer.facts = self.checks.node.facts.newly_recorded()
        self._answered.add(report.nodeid)
        self.send(answer)

    def _check_of(self, nodeid: str) -> Check:
        """xdist adds the name of an item's group to its node id: `cuda::cuda.kernel@probes`."""
        return self.checks.by_node_id.get(nodeid) or self.checks.by_node_id[nodeid.rpartition("@")[0]]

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
        if len(self._answered) < session.testscollected and not session.config.option.collectonly:
            self.problem = f"pytest stopped after {len(self._answered)} of {session.testscollected} checks"
