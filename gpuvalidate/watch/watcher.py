"""Validate again and again: at an interval, and when the driver changes."""

import logging
import time

from msgspec.structs import replace

from gpuvalidate import signals, writers
from gpuvalidate.api.settings import Settings
from gpuvalidate.gate.kubernetes.record import Record
from gpuvalidate.gate.kubernetes.steady_gate import SteadyGate
from gpuvalidate.inventory import KERNEL
from gpuvalidate.report.model import Report
from gpuvalidate.run.supervisor import Supervisor
from gpuvalidate.run.waiting import await_change
from gpuvalidate.watch.gate_metrics import add_gate_metrics, add_watch_metrics
from gpuvalidate.watch.metrics_server import MetricsServer
from gpuvalidate.watch.node_metrics import NodeMetrics
from gpuvalidate.writers import prometheus
from gpuvalidate.writers.news import News

log = logging.getLogger(__name__)

SETTLE_SECONDS = 2  # changes come in groups; this also limits how often they can start a run
SOON_SECONDS = 10  # until a first failure is confirmed, a held node is tried again, or the labels are read again
API_SECONDS = 300  # what the calls around one run may take before /healthz fails


class Watcher:
    """Validates until a signal arrives. Every run is a forked process, so this one never holds a GPU."""

    def __init__(self, settings: Settings, interval: float, server: MetricsServer, gate: SteadyGate | None) -> None:
        self.settings = settings
        self.interval = interval
        self.server = server
        self.gate = gate
        self._last: Report | None = None
        self._runs = 0
        self._suspended = ""  # why no run may start, such as a driver upgrade
        self._findings_log = News(log)
        self._node_metrics = NodeMetrics(settings.textfile)

    def run(self) -> None:
        """Validate, serve the result and wait, until a signal arrives."""
        self._update_metrics()
        while not signals.received():
            fingerprints = self._validate()
            self._update_metrics()
            self._pause(fingerprints)

    def _pause(self, fingerprints: dict[str, str]) -> None:
        """Wait until the next run is due. With --hold, keep reading the Node, so that no upgrade begins unseen."""
        deadline = time.monotonic() + self._longest_pause()
        step = self.interval
        if self.gate and self.gate.holds:
            step = SOON_SECONDS
        while not await_change(self.settings, fingerprints, min(step, deadline - time.monotonic())):
            if signals.received() or time.monotonic() >= deadline or self._is_suspended():
                return
            if self.gate and self.gate.in_a_hurry:  # reading the Node has just begun a hold
                return
        signals.sleep(min(self.interval, SETTLE_SECONDS))

    def _longest_pause(self) -> float:
        if self._suspended or (self.gate and self.gate.in_a_hurry):
            return min(self.interval, SOON_SECONDS)
        return self.interval

    def _validate(self) -> dict[str, str]:
        """Validate once, unless suspended. Return the fingerprints of the paths whose change starts the next run."""
        if self._is_suspended():
            return {}
        settings = self.settings
        if self.gate:
            self.gate.begin_run()
            if self.gate.needs_kernel:
                settings = _with_kernel(settings)
        supervisor = Supervisor(settings)
        report = supervisor.validate()
        # An upgrade that began during the run may be what the run saw.
        if signals.received() or self._is_suspended():
            return {}
        self._log_changes(report)
        self._last = report
        self._runs += 1
        writers.write_files(report, replace(self.settings, textfile=None))  # NodeMetrics writes that
        if self.gate:
            self.gate.add(report)
        return supervisor.fingerprints

    def _is_suspended(self) -> bool:
        """Ask the cluster whether this node is being worked on. Log when that changes, and show the Node."""
        if not self.gate:
            return False
        reason = self.gate.busy()
        if reason and reason != self._suspended:
            log.info("suspended while %s", reason)
        elif self._suspended and not reason:
            log.info("resumed")
        self._suspended = reason
        self._update_metrics()  # what the Node says must not wait for a run, which may hang
        return bool(reason)

    def _log_changes(self, report: Report) -> None:
        """Log what is new in this report since the last one."""
        self._findings_log.log_once("cause", report.causes)
        self._findings_log.log_once("warn", report.warnings)
        for problem in report.problems:
            if not self._last or problem not in self._last.problems:
                log.warning("undecided: %s", problem)
        if not self._last or self._last.verdict != report.verdict:
            log.info("verdict: %s", report.verdict)

    def _update_metrics(self) -> None:
        """Give the metrics server a new page: the node's metrics, the watcher's and the gate's."""
        node = self.settings.node_name or ""
        if self._last:
            node = self._last.node
        page = prometheus.Page(node)
        api_failing = bool(self.gate and self.gate.trouble)
        add_watch_metrics(page, self._runs, self.interval, bool(self._suspended), api_failing)
        record = Record()
        if self.gate:
            record = self.gate.record
        add_gate_metrics(page, record)
        self._node_metrics.update(node, self._last, record.flaws)
        text = self._node_metrics.text + page.text()
        self.server.show(text, next_within=self.interval + self.settings.run_limit + API_SECONDS)


def _with_kernel(settings: Settings) -> Settings:
    """Return the settings of a held node's run: the same checks, and the kernel."""
    if settings.only:
        settings = replace(settings, only=(*settings.only, KERNEL))
    if settings.markers:
        settings = replace(settings, markers=f"({settings.markers}) or (cuda and workload)")
    if settings.keywords:
        settings = replace(settings, keywords=f"({settings.keywords}) or {KERNEL}")
    return settings
