"""Keep one Node's condition and taints in step with a stream of reports, without flapping."""

import logging
import time

from gpuvalidate.gate.flaws import Flaw, flaws_in
from gpuvalidate.gate.kubernetes.gating import Gate, GateResult
from gpuvalidate.gate.kubernetes.reboot_file import keep_reboot_file
from gpuvalidate.gate.kubernetes.record import Record, current_record
from gpuvalidate.gate.proof import is_healed, met_busy_gpus
from gpuvalidate.kube.api import ApiError, Object
from gpuvalidate.kube.maintenance import work_in_progress
from gpuvalidate.kube.nodes import CONDITION, HOLD, TAINT, condition_of, read_node
from gpuvalidate.report.model import Report
from gpuvalidate.report.node_only import node_only

log = logging.getLogger(__name__)

# How many runs in a row it takes to mark a node, and to clear it.
RUNS_TO_MARK = 2
RUNS_TO_CLEAR = 3
UNKNOWN_NODE: Object = {"metadata": {}}  # a run that began on it proves no flaw healed


class SteadyGate:
    """An API error does not end it: `trouble` becomes true, and the next run tries again."""

    def __init__(self, gate: Gate, name: str, state_dir: str | None = None) -> None:
        self._gate = gate
        self._name = name
        self._state_dir = state_dir
        self._node = UNKNOWN_NODE  # as it was last seen
        self._before: Object | None = None  # the Node as the current run began
        self._streaks = {"pass": 0, "fail": 0, "undecided": 0}  # runs in a row with each verdict
        self._held = False  # whether the node was held when the last run was counted
        self._suspected: list[Flaw] = []  # those of the last failure that no run has proven healed
        self._errors = {"read": "", "review": "", "mark": ""}  # the last error of each operation
        self._notes: dict[str, list[str]] = {}  # what each operation last had to say
        self._unsaved: dict[frozenset[object], Report] = {}  # failures that an API error kept off the Node

    @property
    def trouble(self) -> bool:
        """Whether the Node could not be read or marked at the last try."""
        return any(self._errors.values())

    @property
    def record(self) -> Record:
        return current_record(self._node, time.time())

    @property
    def holds(self) -> bool:
        """Whether --hold was given, or the node has a hold that is ours to end, such as a startup taint."""
        return self._gate.hold or (self._gate.taint and HOLD in self.record.closed)

    @property
    def needs_kernel(self) -> bool:
        """Whether the node is held, or should be, so that the next run must include the kernel."""
        return self.holds and bool(self.record.stale)

    @property
    def in_a_hurry(self) -> bool:
        """Whether the next run should come soon: to confirm a failure, or to end a hold that nothing lasting keeps."""
        unconfirmed = self._gate.active and 0 < self._streaks["fail"] < RUNS_TO_MARK
        return unconfirmed or (self.needs_kernel and not self.record.tainting)

    def busy(self) -> str:
        """Read and review the Node, and return the operator's work on it. After an API error, the last known work."""
        try:
            self._node = read_node(self._gate.api, self._name)
        except ApiError as error:
            self._log_once("read", str(error))
        else:
            self._log_once("read", "")
            self._review()
        work = work_in_progress(self._node)
        if work:  # the runs before the work say nothing about the node after it
            self._streaks = dict.fromkeys(self._streaks, 0)
            self._suspected = []
        return work

    def begin_run(self) -> None:
        """A run cannot prove healed what others record while it lasts."""
        self._before = self._node

    def add(self, report: Report) -> None:
        """Count the report, and gate the node once enough runs agree. Call `busy` first."""
        report = node_only(report)
        self._count(report.verdict)
        self._follow_suspicions(report)
        self._forget_unsaved_if_healed(report)
        due = self._streaks[report.verdict] >= self._runs_needed(report)
        if self._gate.active and due and report.causes:
            self._unsaved[_key(report)] = report
        if self._errors["read"]:
            return
        try:
            for key, failure in list(self._unsaved.items()):
                if failure is not report:
                    self._apply(failure, UNKNOWN_NODE)
                    del self._unsaved[key]
            if due:
                self._apply(report, self._before)
                self._unsaved.clear()
        except ApiError as error:
            self._log_once("mark", str(error))

    def _review(self) -> None:
        try:
            self._note_result("review", self._gate.review(self._node))
        except ApiError as error:
            self._log_once("review", str(error))

    def _apply(self, report: Report, before: Object | None) -> None:
        self._note_result("mark", self._gate.apply(report, self._node, before))

    def _note_result(self, operation: str, result: GateResult) -> None:
        """Keep the changed Node, and log what the gate did. A note is not repeated while it stays the same."""
        self._node = result.node
        self._log_once(operation, "")
        self._keep_reboot_file()
        for change in result.changes:
            log.info("%s", change)
        notes = list(result.notes)
        if result.withheld:
            notes.append(f"cannot taint the node: {result.withheld}")
        for note in notes:
            if note not in self._notes.get(operation, ()):
                log.warning("%s", note)
        self._notes[operation] = notes

    def _keep_reboot_file(self) -> None:
        if not self._state_dir:
            return
        try:
            keep_reboot_file(self._state_dir, self.record, self._gate.request_repairs)
        except OSError as error:
            self._log_once("leave the reboot request on", str(error))
        else:
            self._log_once("leave the reboot request on", "")

    def _forget_unsaved_if_healed(self, report: Report) -> None:
        for key, failure in list(self._unsaved.items()):
            if report.verdict == "pass" and all(is_healed(flaw, report) for flaw in flaws_in(failure)):
                del self._unsaved[key]

    def _count(self, verdict: str) -> None:
        held = HOLD in self.record.closed
        if held and not self._held:  # the passes before a hold do not help to end it
            self._streaks["pass"] = 0
        self._held = held
        self._streaks[verdict] += 1
        if verdict == "undecided":  # it proves nothing, so it ends no streak
            return
        for other in self._streaks.keys() - {verdict}:
            self._streaks[other] = 0

    def _follow_suspicions(self, report: Report) -> None:
        """Let a failure confirm an earlier one, if the runs between them only found the faulty GPU busy."""
        if report.verdict != "fail":
            self._suspected = [flaw for flaw in self._suspected if not is_healed(flaw, report)]
            return
        if not _key(report).isdisjoint(flaw.key for flaw in self._suspected):
            self._streaks["fail"] = max(self._streaks["fail"], RUNS_TO_MARK)
        self._suspected = flaws_in(report)

    def _runs_needed(self, report: Report) -> int:
        """Return how many runs in a row must have this verdict. It goes by the Node, so a restart clears nothing."""
        closed = self.record.closed
        if report.verdict == "fail" and closed:  # a second run may find the faulty GPU busy
            return 1
        if report.verdict != "pass":
            return RUNS_TO_MARK
        if TAINT in closed or condition_of(self._node, CONDITION).get("status") == "False":
            return RUNS_TO_CLEAR
        if HOLD in closed and met_busy_gpus(report):  # maybe only with the kernel of the operator's validator
            return RUNS_TO_CLEAR
        return 1

    def _log_once(self, operation: str, error: str) -> None:
        """Log an error unless it is the same as last time. An empty one means that the operation worked."""
        if error and error != self._errors[operation]:
            log.error("cannot %s the node: %s", operation, error)
        self._errors[operation] = error


def _key(report: Report) -> frozenset[object]:
    """Return the same value for reports that show the same flaws."""
    return frozenset(flaw.key for flaw in flaws_in(report))
