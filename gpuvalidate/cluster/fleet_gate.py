"""Gate the nodes of a fleet run as their reports arrive, and sum up what was done."""

import time
from collections.abc import Callable
from functools import partial

from gpuvalidate.cluster.dry_run import DryRunApi
from gpuvalidate.cluster.event_loop import EventLoop
from gpuvalidate.cluster.pod_report import BusyNode
from gpuvalidate.cluster.schedule import Schedule
from gpuvalidate.fleet.dry_run import DryRun
from gpuvalidate.gate.kubernetes.gating import Gate, GateResult
from gpuvalidate.gate.kubernetes.record import current_record
from gpuvalidate.gate.kubernetes.taints import has_taint
from gpuvalidate.kube.api import NODES, ApiError, Object
from gpuvalidate.kube.nodes import CONDITION, HOLD, TAINT, condition_of
from gpuvalidate.report.model import Report
from gpuvalidate.report.wording import natural


class FleetGate:
    def __init__(self, gate: Gate, schedule: Schedule, loop: EventLoop, on_problem: Callable[[str], None]) -> None:
        self._gate = gate
        self._schedule = schedule
        self._loop = loop
        self._on_problem = on_problem
        self._before: dict[str, Object] = {}  # each Node as it was when its last Job began
        self._reviewed: set[str] = set()  # the nodes whose stale pass we have acted on
        self._changes: dict[str, list[str]] = {}  # a change or a note, and the nodes that got it
        self._withheld: dict[str, str] = {}  # a node, and why it was not tainted
        self._any_reopened = False
        self._is_dry_run = isinstance(gate.api, DryRunApi)

    def note_job(self, name: str) -> None:
        """A Job cannot prove healed what others record while it runs."""
        self._before[name] = self._schedule.nodes[name]

    def review(self, name: str) -> None:
        """Start turning the node's condition Unknown, if an upgrade or a reboot has made its last pass stale."""
        node = self._schedule.nodes.get(name)
        if not node or not self._gate.publish or name in self._reviewed:
            return
        if condition_of(node, CONDITION).get("status") == "True" and current_record(node, time.time()).stale:
            self._reviewed.add(name)
            self._loop.submit(partial(_caught, partial(self._gate.review, node)), then=partial(self._record, name))

    def apply(self, reports: list[Report]) -> None:
        """Start gating these nodes, in the loop's workers."""
        if not self._gate.active:
            return
        if not self._schedule.selection.selector:  # only then have we seen every node
            self._gate.cap.set_fleet_size(len(self._schedule.gpu_nodes))
        for report in reports:
            node = self._schedule.nodes.get(report.node)
            if node and not isinstance(report, BusyNode):
                self._loop.submit(partial(self._gate_node, report, node), then=partial(self._record, report.node))

    def retry_withheld(self) -> None:
        """Try the withheld taints again, since nodes that passed later may have made room under the cap."""
        if not self._any_reopened:
            return
        self._gate.publish = False
        for name in sorted(self._withheld.keys() & self._schedule.done.keys(), key=natural):
            del self._withheld[name]
            self._record(name, self._gate_node(self._schedule.done[name], self._schedule.nodes.get(name)))

    def summary(self) -> dict[str, list[str]]:
        """Return each change, each note, and each reason for withholding a taint, with its nodes."""
        summary = {text: list(nodes) for text, nodes in self._changes.items()}
        for name, reason in self._withheld.items():
            summary.setdefault(f"not tainted: {reason}", []).append(name)
        return {text: sorted(set(nodes), key=natural) for text, nodes in summary.items()}

    def dry_run(self) -> DryRun | None:
        """Compare the real Nodes with the copies that the gate worked on. None unless this is a dry run."""
        if not self._is_dry_run:
            return None
        found = DryRun(spare=sorted(self._withheld, key=natural))
        by_change = {(False, True): found.close, (True, False): found.reopen, (True, True): found.stay_closed}
        for name in sorted(self._schedule.nodes, key=natural):
            node = self._schedule.nodes[name]
            change = _is_closed(node), _is_closed(self._gate.api.get(NODES, name) or node)
            if change in by_change:
                by_change[change].append(name)
        return found

    def _gate_node(self, report: Report, node: Object | None) -> GateResult | ApiError:
        # A node that gave no report has said nothing about its GPUs: a wrong image must not taint it.
        if report.causes and not report.checks:
            report = Report(node=report.node, verdict="undecided", problems=[report.headline])
        return _caught(partial(self._gate.apply, report, node, self._before.get(report.node)))

    def _record(self, name: str, result: GateResult | ApiError) -> None:
        """Keep what gating did to this node, for the summary at the end."""
        if isinstance(result, ApiError):
            self._on_problem(f"Gating failed: {result}")
            return
        changes = result.changes
        if self._is_dry_run:
            changes = [f"would have {change}" for change in changes]
        for text in changes + result.notes:
            self._changes.setdefault(text, []).append(name)
        if result.withheld:
            self._withheld[name] = result.withheld
        if result.reopened:
            self._any_reopened = True


def _is_closed(node: Object) -> bool:
    return has_taint(node, TAINT) or has_taint(node, HOLD)


def _caught(call: Callable[[], GateResult]) -> GateResult | ApiError:
    """Return the call's result, or the ApiError that it raised. An error in gating one node must not end the run."""
    try:
        return call()
    except ApiError as error:
        return error
