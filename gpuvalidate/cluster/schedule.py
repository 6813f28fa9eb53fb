"""Which nodes a fleet run is about, and which of them can be validated now."""

import time
from typing import NamedTuple

from msgspec import Struct

from gpuvalidate.cluster import absences
from gpuvalidate.fleet.expectations import hold_to_driver, is_version
from gpuvalidate.kube.api import Object
from gpuvalidate.kube.maintenance import UpgradeLabels, upgrade_labels
from gpuvalidate.kube.nodes import is_cordoned, is_gpu_node, is_ready
from gpuvalidate.report.model import Report

# A node that had the old driver is validated again when its upgrade labels change, and in any case after this long.
RETRY_SECONDS = 60
RETRY_SECONDS_UNDER_OPERATOR = 1800


class Selection(Struct, frozen=True, kw_only=True):
    """The nodes that were asked for, and what is expected of them."""

    selector: str = ""
    names: tuple[str, ...] = ()
    expect_driver: str | None = None
    expect_nodes: int = 0
    wait: float = 0
    max_failed: int = 0  # 0 is no limit
    leave_out: tuple[str, ...] = ()  # cordoned, not-ready


class _Retry(NamedTuple):
    at: float
    last_report: Report


class Schedule:
    """A node is due, held, running, done or left out. A held one has the report that it gets if time runs out."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        self.deadline = time.monotonic() + selection.wait
        self.nodes_needed = max(selection.expect_nodes, 1)
        self.nodes: dict[str, Object] = {}
        self.gpu_nodes: set[str] = set()  # also those that were not asked for
        self.due: dict[str, None] = {}  # used as an ordered set
        self.held: dict[str, Report] = {name: self._missing(name) for name in selection.names}
        self.done: dict[str, Report] = {}
        self.left_out: dict[str, str] = {}  # a node, and why
        self.failed = 0
        self._running: set[str] = set()
        self._visited: set[str] = set()  # they have had a Job
        self._new_reports: list[Report] = []
        self._relabelled: set[str] = set()  # their upgrade labels have changed since their last Job began
        self._retries: dict[str, _Retry] = {}  # the nodes that still had the old driver

    @property
    def waiting(self) -> bool:
        """Whether --wait has time left."""
        return time.monotonic() < self.deadline

    @property
    def size(self) -> int:
        return len(self.due) + len(self.held) + len(self._running) + len(self.done)

    @property
    def awaits_more_nodes(self) -> bool:
        return self.waiting and self.size + len(self.left_out) < self.nodes_needed

    @property
    def finished(self) -> bool:
        return not self.awaits_more_nodes and len(self.done) == self.size

    @property
    def too_many_failed(self) -> bool:
        return 0 < self.selection.max_failed <= self.failed

    def update_node(self, name: str, node: Object) -> None:
        """Note that this Node was listed or has changed, and decide anew whether it is due."""
        if is_gpu_node(node):
            self.gpu_nodes.add(name)
        else:
            self.gpu_nodes.discard(name)
        if name in self.nodes or self._is_selected(name):
            if upgrade_labels(node) != self._labels(name):
                self._relabelled.add(name)
            earlier_state = self._labels(name).state
            self.nodes[name] = node
            self._queue_or_hold(name)
            if earlier_state not in ("", "upgrade-failed"):  # an old failure may be what this rollout repairs
                self._end_if_upgrade_failed(name)

    def remove_node(self, name: str) -> None:
        self.gpu_nodes.discard(name)
        if self.nodes.pop(name, None):
            self._queue_or_hold(name)

    def review(self) -> None:
        """Queue the retries whose time has come. Once --wait is over, end each node that is still held."""
        if self.waiting:
            for name in list(self._retries):
                self._queue_or_hold(name)
            return
        for name in list(self.held):
            self._queue_or_hold(name)
        for name in list(self.held):
            self._finish(name, self.held.pop(name))

    def take(self) -> str:
        """Return the next node that is due, which then counts as running."""
        name = next(iter(self.due))
        del self.due[name]
        self._running.add(name)
        self._visited.add(name)
        self._relabelled.discard(name)
        return name

    def record(self, name: str, report: Report) -> None:
        """Take a Job's report. It is final, unless the Job ran before the node's upgrade or during it."""
        self._running.remove(name)
        if self.waiting and self._is_other_driver(report.seen.driver):
            self._retry_later(name, report)
        elif report.verdict != "pass" and self._was_disturbed(name):
            self._queue_or_hold(name)
        else:
            if self.selection.expect_driver:
                hold_to_driver(report, self.selection.expect_driver)
            self._finish(name, report)

    def take_new_reports(self) -> list[Report]:
        """Return the final reports that arrived since the last call."""
        reports = self._new_reports
        self._new_reports = []
        return reports

    def all_reports(self) -> list[Report]:
        """Return a report for every node. A node that is not done is undecided."""
        reports = list(self.done.values())
        for name in [*self.due, *self.held, *self._running]:
            reports.append(Report(node=name, verdict="undecided", problems=["The run ended first"]))
        return reports

    def why_no_pod_can_run(self, name: str) -> Report | None:
        if name not in self.nodes:
            return self._missing(name)
        if not is_ready(self.nodes[name]):
            return absences.not_ready(name, self.nodes[name])
        return None

    def _is_selected(self, name: str) -> bool:
        if self.selection.names:
            return name in self.selection.names
        # The API server has applied the selector already.
        return bool(self.selection.selector) or name in self.gpu_nodes

    def _is_other_driver(self, version: str) -> bool:
        expected = self.selection.expect_driver
        return bool(expected and version and not is_version(version, expected))

    def _was_disturbed(self, name: str) -> bool:
        """Whether a failure may come from work on the node. Such a failure must not taint it."""
        if self._labels(name).work_in_progress:
            return True
        return self.waiting and (name in self._relabelled or self.why_no_pod_can_run(name) is not None)

    def _retry_later(self, name: str, report: Report) -> None:
        pause = RETRY_SECONDS
        if self._labels(name).state:
            pause = RETRY_SECONDS_UNDER_OPERATOR
        self._retries[name] = _Retry(time.monotonic() + pause, report)
        self._queue_or_hold(name)

    def _finish(self, name: str, report: Report) -> None:
        self.done[name] = report
        if report.verdict == "fail":
            self.failed += 1
        self._new_reports.append(report)

    def _end_if_upgrade_failed(self, name: str) -> None:
        """Fail the node at once if its upgrade failed and --max-failed is set.

        A failed upgrade may still recover, and is waited for. But --max-failed is there to stop a bad rollout.
        """
        labels = self._labels(name)
        if self.selection.max_failed and labels.state == "upgrade-failed" and name in self.held:
            del self.held[name]
            self._retries.pop(name, None)
            self._finish(name, absences.unfinished_upgrade(name, labels))

    def _queue_or_hold(self, name: str) -> None:
        """Put a node that has not run yet into one of `due`, `held` and `left_out`."""
        if name in self.done or name in self._running:
            return
        self.left_out.pop(name, None)
        if why := self._why_left_out(name):
            self.due.pop(name, None)
            self.held.pop(name, None)
            self.left_out[name] = why
            return
        reason = self.why_no_pod_can_run(name) or self._awaited_retry(name) or self._unfinished_upgrade(name)
        if reason:
            self.due.pop(name, None)
            self.held[name] = reason
        else:
            self.held.pop(name, None)
            self._retries.pop(name, None)
            self.due[name] = None

    def _why_left_out(self, name: str) -> str:
        """Return why the selection leaves this node out, or "".

        An upgrade cordons a node and may reboot it. That node is waited for, and fails if its upgrade does.
        """
        node = self.nodes.get(name)
        labels = self._labels(name)
        if not node or name in self._visited or labels.work_in_progress or labels.state == "upgrade-failed":
            return ""
        if "not-ready" in self.selection.leave_out and not is_ready(node):
            return "not Ready"
        if "cordoned" in self.selection.leave_out and is_cordoned(node):
            return "cordoned"
        return ""

    def _awaited_retry(self, name: str) -> Report | None:
        retry = self._retries.get(name)
        if retry and self.waiting and name not in self._relabelled and time.monotonic() < retry.at:
            return retry.last_report
        return None

    def _unfinished_upgrade(self, name: str) -> Report | None:
        labels = self._labels(name)
        # During the operator's work, a probe would keep the old module from unloading.
        if labels.work_in_progress or self._lacks_expected_driver(labels):
            return absences.unfinished_upgrade(name, labels)
        return None

    def _lacks_expected_driver(self, labels: UpgradeLabels) -> bool:
        """Whether these labels show that the node has yet to get the driver of --expect-driver."""
        if not self.selection.expect_driver:
            return False
        if labels.state not in ("", "upgrade-done"):
            return True
        # A node is upgrade-done before its turn too, so the version must agree as well.
        # That label may lag, so when --wait is over the node itself is asked.
        return self.waiting and self._is_other_driver(labels.driver)

    def _labels(self, name: str) -> UpgradeLabels:
        return upgrade_labels(self.nodes.get(name, {"metadata": {}}))

    def _missing(self, name: str) -> Report:
        suggestions: set[str] = set()
        if name in self.selection.names:
            suggestions = self.gpu_nodes - {name}
        return absences.missing(name, suggestions, self.selection.selector)
