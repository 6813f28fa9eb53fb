"""Decide what a node's report, an upgrade or a reboot changes in Kubernetes: the conditions and the two taints."""

import time

from msgspec import Struct

from gpuvalidate.fleet.kernels import count_kernels
from gpuvalidate.gate.kubernetes import condition, decisions, repair_requests
from gpuvalidate.gate.kubernetes.cap import DEFAULT_CAP, Cap
from gpuvalidate.gate.kubernetes.marks import Marks
from gpuvalidate.gate.kubernetes.pod_events import PodEvents
from gpuvalidate.gate.kubernetes.record import awaited_proof, stored_record
from gpuvalidate.gate.kubernetes.taints import Tolerations, despite_conflicts
from gpuvalidate.gate.policy import Policy
from gpuvalidate.kube.api import Api, Object
from gpuvalidate.kube.events import try_event
from gpuvalidate.kube.maintenance import work_in_progress
from gpuvalidate.kube.nodes import CONDITION, HOLD, REPAIR_CONDITIONS, TAINT, boot_id_of, read_node
from gpuvalidate.report.model import Report
from gpuvalidate.report.node_only import node_only

LONG_SECONDS = 3600  # a node that stays closed gets an event this often
WITHHELD_EVENTS = {TAINT: "GPUTaintWithheld", HOLD: "GPUHoldWithheld"}


class GateResult(Struct):
    node: Object  # as it is now
    changes: list[str] = []  # what was changed on the node
    notes: list[str] = []  # why a failed node stays open, or one that passed stays closed
    withheld: str = ""  # why a taint that is due was not added
    reopened: bool = False  # the taint was removed


class Gate:
    """Keep one for as long as the Api. `cap` is a count, or a share such as `10%`. Calls raise ApiError."""

    def __init__(
        self,
        api: Api,
        publish: bool,
        taint: bool,
        cap: str = DEFAULT_CAP,
        policy: Policy | None = None,
        hold: bool = False,
        request_repairs: bool = False,
    ) -> None:
        self.api = api
        self.publish = publish
        self.taint = taint
        self.hold = hold
        self.request_repairs = request_repairs
        self.policy = policy or Policy()
        self.cap = Cap(api, cap)
        self.tolerations = Tolerations(api)
        self._pod_events = PodEvents(api)

    @property
    def active(self) -> bool:
        """Whether it changes anything."""
        return self.publish or self.taint

    def apply(self, report: Report, node: Object | None = None, before: Object | None = None) -> GateResult:
        """Make the node named in the report show what is now known of it.

        Pass the Node object if it is at hand. `before` is the Node as it was when the report's run began.
        """
        report = node_only(report)
        node = node or read_node(self.api, report.node)
        began_on = before or node
        result = GateResult(node)
        if self.active:
            result.node = despite_conflicts(self.api, node, lambda now: self._apply(report, began_on, now, result))
        if self.publish:
            self._pod_events.tell(report, stored_record(result.node).flaws)
        return result

    def review(self, node: Object) -> GateResult:
        """Act on what needs no report: an upgrade, a reboot, or a node that has been closed for long."""
        result = GateResult(node)
        if self.active:
            result.node = despite_conflicts(self.api, node, lambda now: self._review(now, result))
        return result

    def _apply(self, report: Report, before: Object, node: Object, result: GateResult) -> Object:
        """Mark the Node as the report demands, and return it. `before` is the Node as it was when the run began."""
        marks = Marks(self.api, node, time.time())
        record = marks.record
        decisions.note_findings(record, report, before, self.policy, marks.now)
        if self.taint:
            record.tainting = sorted({*record.tainting, *self.policy.due_codes(report, record.flaws, marks.now)})
        if boot_id_of(before) == boot_id_of(node):
            repair_requests.note_failed_reboots(record, report, self.policy.grace, marks.now)
        passed = decisions.counts_as_a_pass(record, report, before, node, self.policy)
        if passed:
            decisions.note_fresh_pass(record, report, self.hold)
        proven = passed and not decisions.awaits_proof(record, self.policy)

        if self.publish:
            self._publish(marks, condition.state_after(report, record), result)
        marks.save(through_status=not self.taint)  # first of all, so that no later error can lose a flaw
        if record.repair:  # before the taint goes, or an engine could reboot a node that is open again
            self._keep_request(marks, result)
        if self.taint:
            self._keep_hold(marks, result, passed=f"it has passed, and {count_kernels([report]).summary}")
            self._keep_taint(marks, proven, result)
        self._keep_request(marks, result)
        result.notes = self._notes(marks, report)
        return self._finish(marks)

    def _review(self, node: Object, result: GateResult) -> Object:
        marks = Marks(self.api, node, time.time())
        if self.taint:
            self._keep_hold(marks, result)
        if self.publish and condition.is_outdated(marks):
            self._publish(marks, condition.stale_state(marks.record), result)
        self._keep_request(marks, result)
        return self._finish(marks)

    def _publish(self, marks: Marks, state: condition.State, result: GateResult) -> None:
        if condition.publish(marks, state):
            result.changes.append(f"set {CONDITION}={state.status}")

    def _keep_taint(self, marks: Marks, proven: bool, result: GateResult) -> None:
        """Add or remove the taint of a failed node. `proven` says that this run allows the node to reopen."""
        tainted = TAINT in marks.record.closed
        if tainted and proven:
            marks.remove_taint(TAINT)
            self.cap.note_reopened()
            result.changes.append(f"removed the taint {TAINT}")
            result.reopened = True
        elif not tainted and marks.record.tainting and not work_in_progress(marks.node):
            self._close(marks, result)
        elif not tainted and marks.labelled:  # it would count against the cap
            marks.set_label(None)

    def _close(self, marks: Marks, result: GateResult) -> None:
        if refusal := self.tolerations.refusal(TAINT):
            self._withhold(marks, TAINT, "toleration", refusal, result)
        elif refusal := self.cap.taint(marks):
            self._withhold(marks, TAINT, "cap", refusal, result)
        else:
            result.changes.append(f"added the taint {TAINT}")

    def _keep_hold(self, marks: Marks, result: GateResult, passed: str = "it has passed") -> None:
        """Hold a node whose last pass is stale, but never where that would keep away what it needs to pass."""
        held = HOLD in marks.record.closed
        if not marks.record.stale:
            if held:
                self._release(marks, passed, result)
        elif (held or self.hold) and (refusal := self.tolerations.refusal(HOLD)):
            if held:
                self._release(marks, "it could not have passed while it was held", result)
            self._withhold(marks, HOLD, "toleration", refusal, result)
        elif self.hold and not held:
            marks.add_taint(HOLD)
            result.changes.append(f"added the taint {HOLD}")
            message = f"Held until its first full pass, because {marks.record.stale}"
            try_event(self.api, marks.node, "GPUNodeHeld", message, kind="Normal")
        elif held and decisions.note_overdue_hold(marks.record, self.policy, marks.now):
            self._close(marks, result)

    def _keep_request(self, marks: Marks, result: GateResult) -> None:
        """Keep the repair conditions current. Any run ends a request for which no cause is left."""
        before, wanted = marks.record.repair, repair_requests.wanted_repair(marks.record)
        if not (self.request_repairs or (before and not wanted)):
            return
        marks.request(wanted)
        if before and before != wanted:
            result.changes.append(f"set {REPAIR_CONDITIONS[before]}=False")
        if wanted and before != wanted:
            result.changes.append(f"set {REPAIR_CONDITIONS[wanted]}=True")
            try_event(self.api, marks.node, REPAIR_CONDITIONS[wanted], repair_requests.message(marks.record))

    def _release(self, marks: Marks, why: str, result: GateResult) -> None:
        marks.remove_taint(HOLD)
        result.changes.append(f"removed the taint {HOLD}")
        try_event(self.api, marks.node, "GPUNodeReleased", f"No longer held, because {why}", kind="Normal")

    def _withhold(self, marks: Marks, key: str, reason: str, refusal: str, result: GateResult) -> None:
        result.withheld = refusal
        if marks.record.withheld.get(key) != reason:
            marks.record.withheld[key] = reason
            marks.save(through_status=False)
            try_event(self.api, marks.node, WITHHELD_EVENTS[key], f"The taint {key} is withheld: {refusal}")

    def _notes(self, marks: Marks, report: Report) -> list[str]:
        """Return why the node stays closed although it passed, or open although it failed."""
        record = marks.record
        if report.verdict == "pass" and record.flaws:
            return [f"not yet proven: waiting for {awaited_proof(record)}"]
        if report.verdict == "pass" and HOLD in record.closed and record.stale:
            return ["still held: waiting for a pass that includes cuda.kernel"]
        if self.taint and report.verdict == "fail" and not record.tainting and TAINT not in record.closed:
            return [f"not tainted: {self.policy.why_not_tainted(report)}"]
        return []

    def _finish(self, marks: Marks) -> Object:
        """Save the record, remind of a node that has been closed for long, and return the Node."""
        record = marks.record
        if not record.tainting or TAINT in record.closed:
            record.withheld.pop(TAINT, None)
        if not record.stale or HOLD in record.closed:
            record.withheld.pop(HOLD, None)
        since = min(record.closed.values(), default=marks.now)
        overdue = marks.now - max(since, record.reminded) >= LONG_SECONDS
        if overdue:
            record.reminded = marks.now
        marks.save(through_status=not self.taint)
        if overdue:
            awaited = awaited_proof(record) or "a full pass"
            message = f"Closed for {(marks.now - since) / 60:.0f} minutes by {', '.join(record.closed)}"
            try_event(self.api, marks.node, "GPUNodeClosedLong", f"{message}, and waiting for {awaited}")
        return marks.node
