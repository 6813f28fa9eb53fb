"""What every component does: check, log why it is not ready, wait, and write a status file."""

import contextlib
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Sequence

from gpuvalidate import signals
from gpuvalidate.api.findings import Action
from gpuvalidate.api.settings import Settings
from gpuvalidate.dropin.flags import Flags
from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.access.root import Root
from gpuvalidate.report.model import Finding, Report
from gpuvalidate.run.plan import open_node
from gpuvalidate.run.waiting import await_change, read_fingerprints
from gpuvalidate.writers import write_files
from gpuvalidate.writers.files import write_atomically
from gpuvalidate.writers.news import News

log = logging.getLogger(__name__)


class NotReady(Exception):
    """A component's check failed, with these findings. If `final`, waiting cannot help."""

    def __init__(self, *findings: Finding, final: bool = False) -> None:
        super().__init__(findings[0].summary)
        self.findings = list(findings)
        self.final = final


def operator_finding(summary: str, *, evidence: Sequence[str] = (), fix: str, action: Action) -> Finding:
    """Return a finding about the operator's own files and pods, for which no validator has a code."""
    return Finding("", "operator", "node", summary, list(evidence), fix, action=action)


def could_not_look(error: Unreadable) -> Finding:
    fix = "Check this container's mounts and permissions"
    return operator_finding(f"Could not look: {error}", fix=fix, action="reconfigure")


class Step:
    """One run of one component."""

    def __init__(self, flags: Flags, settings: Settings, skipped: Iterable[str] = ()) -> None:
        self.flags = flags
        self.settings = settings
        self.skipped = set(skipped)  # components
        self.fingerprints: dict[str, str] = {}  # of the paths that the last check depended on; it may add more
        self.log_once = News(log).log_once

    def node(self) -> Root:
        """Return a fresh view of the node, since a Root reads each fact only once."""
        return open_node(self.settings)

    def skips(self, component: str) -> bool:
        """Return whether GPUVALIDATE_SKIP names the component, and log it if so."""
        if component in self.skipped:
            log.warning("%s is not validated: GPUVALIDATE_SKIP names it", component)
        return component in self.skipped

    def status_path(self, name: str) -> str:
        return os.path.join(self.flags.output_dir, name)

    def remove_ready_file(self, component: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.status_path(f"{component}-ready"))

    def write_ready_file(self, component: str, content: str = "") -> None:
        write_atomically(self.status_path(f"{component}-ready"), content)
        log.info("wrote %s-ready", component)

    def write_termination_message(self, report: Report) -> None:
        """Write the report where `kubectl describe pod` shows it."""
        write_files(report, Settings(termination_log=self.settings.termination_log))

    def validate(self, component: str, check: Callable[[], object], watched: Sequence[str] = ()) -> None:
        """Remove the component's ready file, and write it again once `check` passes."""
        self.remove_ready_file(component)
        if not self.skips(component):
            self.wait_for(check, watched)
        self.write_ready_file(component)

    def wait_for(
        self,
        check: Callable[[], object],
        watched: Sequence[str] = (),
        retry_seconds: float | None = None,
        longest_pause: float = math.inf,
    ) -> None:
        """Call `check` until it passes, and at once when a watched path changes. Raises the last NotReady.

        By default it retries without end under WITH_WAIT, and otherwise not at all.
        """
        import tenacity

        deadline = self._deadline(retry_seconds)
        interval = min(max(self.flags.sleep_interval_seconds, 1), longest_pause)

        def wait_for_a_change(state: tenacity.RetryCallState) -> None:
            failure = state.outcome and state.outcome.exception()
            assert isinstance(failure, NotReady)
            if not signals.received():
                self.log_once("waiting", failure.findings)
                await_change(self.settings, self.fingerprints, min(interval, deadline - time.monotonic()))
            if signals.received():
                raise failure

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: isinstance(error, NotReady) and not error.final),
            stop=lambda _: time.monotonic() >= deadline,
            before_sleep=wait_for_a_change,
            reraise=True,
        )
        retrying(self._check_once, check, watched)

    def _check_once(self, check: Callable[[], object], watched: Sequence[str]) -> None:
        """Note how the watched paths look, and call `check`. What it cannot read becomes NotReady."""
        self.fingerprints = read_fingerprints(self.settings, watched)
        try:
            check()
        except Unreadable as error:
            raise NotReady(could_not_look(error)) from None

    def _deadline(self, retry_seconds: float | None) -> float:
        """Return the monotonic time at which retrying stops."""
        if retry_seconds is not None:
            return time.monotonic() + retry_seconds
        if self.flags.with_wait:
            return math.inf
        return time.monotonic()
