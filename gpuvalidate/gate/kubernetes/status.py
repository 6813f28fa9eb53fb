"""Read from a Node's marks what state it is in, and what it waits for. Nothing here changes a Node."""

import time

import msgspec
from msgspec.structs import replace

from gpuvalidate.durations import duration
from gpuvalidate.fleet.status import Cause, NodeStatus, State, as_timestamp, seconds_of
from gpuvalidate.gate.flaws import TEXT_LIMIT, Flaw
from gpuvalidate.gate.kubernetes.record import Record, current_record, stored_record
from gpuvalidate.inventory import KERNEL
from gpuvalidate.kube.api import Object
from gpuvalidate.kube.maintenance import work_in_progress
from gpuvalidate.kube.nodes import (
    CONDITION,
    HOLD,
    RECORD,
    REPAIR_CONDITIONS,
    TAINT,
    annotations_of,
    condition_of,
    is_cordoned,
    is_ready,
)
from gpuvalidate.report.model import Verdict

AWAITED_REPAIRS = {"reboot": "a reboot", "service": "hardware service"}
WHY_WITHHELD = {"cap": "--max-tainted is reached", "toleration": "a DaemonSet that the node needs does not tolerate it"}


def is_marked(node: Object) -> bool:
    """Whether a run has left its condition or its record. They outlast the node's GPUs."""
    return bool(condition_of(node, CONDITION)) or RECORD in annotations_of(node)


def status_of(node: Object, max_age: float) -> NodeStatus:
    """A condition that was written more than `max_age` seconds ago is no fresh pass."""
    return _MarkedNode(node, max_age).status()


class _MarkedNode:
    def __init__(self, node: Object, max_age: float) -> None:
        self.damaged = _is_damaged(node)
        if self.damaged:
            node = node | {"metadata": node["metadata"] | {"annotations": {}}}
        self.node = node
        self.max_age = max_age
        self.now = time.time()
        self.stored = stored_record(node)
        self.record = current_record(node, self.now)
        self.condition = condition_of(node, CONDITION)
        self.updated = seconds_of(self.condition.get("lastHeartbeatTime"))

    def status(self) -> NodeStatus:
        state = self._state()
        return NodeStatus(
            node=self.node["metadata"]["name"],
            state=state,
            verdict=self._verdict(state),
            since=as_timestamp(self._since(state)),
            updated=as_timestamp(self.updated),
            message=self._message(state),
            causes=self._causes(),
            repair=self._repair(),
            waits_for=self._obstacles() + self._awaited_runs(state),
            taints=list(self.record.closed),
            withheld=self._withheld(),
            notes=self._notes(),
        )

    def _state(self) -> State:
        if TAINT in self.record.closed:
            return "closed"
        if HOLD in self.record.closed:
            return "held"
        if self._has_failed():
            return "failing"
        if self.damaged:  # it may have held a cause
            return "undecided"
        if not is_ready(self.node):
            return "not-ready"
        if not self.condition:
            return "unvalidated"
        if self.condition.get("reason") == "Stale":
            return "stale"
        if self.condition.get("status") != "True":
            return "undecided"
        if self.record.stale:
            return "stale"
        if self._is_old():
            return "old"
        return "passed"

    def _verdict(self, state: State) -> Verdict:
        if state == "closed" or self._has_failed():
            return "fail"
        if state == "passed":
            return "pass"
        return "undecided"

    def _has_failed(self) -> bool:
        return bool(self.record.flaws or self._repair()) or self.condition.get("status") == "False"

    def _is_old(self) -> bool:
        """A time far ahead comes from a wrong clock, and would stay fresh long after its watcher died."""
        return not self.updated or abs(self.now - self.updated) > self.max_age

    def _since(self, state: State) -> float:
        """Return when the state began, or 0 if the Node does not tell."""
        if state == "closed":
            return self.stored.closed.get(TAINT, 0)
        if state == "held":
            return self.stored.closed.get(HOLD, 0)
        if state == "not-ready":
            return seconds_of(condition_of(self.node, "Ready").get("lastTransitionTime"))
        if self.record.flaws:
            return min(flaw.since for flaw in self.record.flaws)
        if state != "passed" and self.condition.get("status") == "True":
            return 0
        return seconds_of(self.condition.get("lastTransitionTime"))

    def _message(self, state: State) -> str:
        """Return the condition's message, but never let an outdated pass read as a fresh one."""
        message = str(self.condition.get("message", ""))
        if state == "passed" or self.condition.get("status") in ("False", "Unknown"):
            return message
        if self.record.stale:
            return f"Waiting for a new pass, because {self.record.stale}"
        if message:
            return f"An earlier run said: {message}"
        return ""

    def _causes(self) -> list[Cause]:
        causes = [_cause_of(self.record.advised(_marked(flaw))) for flaw in self.record.flaws]
        if self.condition.get("status") == "False":  # a cause that needs no proof is not among the flaws
            recorded = {cause.code for cause in causes}
            causes += [Cause(code=code) for code in dict.fromkeys(self.record.published) if code not in recorded]
        return causes

    def _repair(self) -> str:
        """Go by the conditions, since a repair engine does."""
        for repair, kind in REPAIR_CONDITIONS.items():
            if condition_of(self.node, kind).get("status") == "True":
                return repair
        return ""

    def _obstacles(self) -> list[str]:
        """Return what must happen before a run can pass."""
        obstacles = []
        if (repair := self._repair()) and not self.record.rebooted:
            obstacles.append(AWAITED_REPAIRS[repair])
        if work := work_in_progress(self.node):
            obstacles.append(f"the GPU Operator ({work})")
        if not is_ready(self.node):
            obstacles.append("the node to be Ready")
        return obstacles

    def _awaited_runs(self, state: State) -> list[str]:
        runs = list(dict.fromkeys(flaw.needs for flaw in self.record.flaws))
        if HOLD in self.record.closed and not any(KERNEL in flaw.checks for flaw in self.record.flaws):
            runs.append(f"a pass with {KERNEL}")
        if runs or state in ("passed", "not-ready"):
            return runs
        if state == "unvalidated":
            return ["a run with --publish"]
        if state == "closed":
            return ["a pass with --taint"]
        return ["a new pass"]

    def _withheld(self) -> dict[str, str]:
        return {key: reason for key, reason in self.record.withheld.items() if key not in self.record.closed}

    def _notes(self) -> list[str]:
        """No note names a time or a GPU, so that like nodes share it."""
        notes = self._notes_on_marks() + self._notes_on_causes()
        if self.condition and self._is_old():
            notes.append(f"no run has published in the last {duration(self.max_age)} (--max-age): is its watcher up?")
        if is_cordoned(self.node):
            notes.append("cordoned")
        return list(dict.fromkeys(notes))

    def _notes_on_marks(self) -> list[str]:
        notes = [f"{key} is withheld: {WHY_WITHHELD.get(reason, reason)}" for key, reason in self._withheld().items()]
        if self.damaged:
            notes.append(f"the annotation {RECORD} is damaged, so its causes are lost; the next run replaces it")
        elif TAINT in self.record.closed and TAINT not in self.stored.closed and not self.record.flaws:
            notes.append(f"{TAINT} has no recorded cause: a person or an earlier release set it")
        if TAINT in self.stored.closed and TAINT not in self.record.closed:
            notes.append(f"{TAINT} was removed by hand, so the next run forgets the recorded causes")
        return notes

    def _notes_on_causes(self) -> list[str]:
        if self.record.beyond_reboot:
            return [f"a reboot did not fix {', '.join(self.record.beyond_reboot)}"]
        if self.record.rebooted:
            return ["it has had the reboot that was requested"]
        return []


def _is_damaged(node: Object) -> bool:
    try:
        msgspec.json.decode(annotations_of(node).get(RECORD, "{}"), type=Record)
    except (msgspec.DecodeError, RecursionError):
        return True
    return False


def _cause_of(flaw: Flaw) -> Cause:
    return Cause(
        code=flaw.code,
        action=flaw.action,
        subject=flaw.subject,
        summary=flaw.summary,
        fix=flaw.fix,
        uuid=flaw.uuid,
        serial=flaw.serial,
        since=as_timestamp(flaw.since),
    )


def _marked(flaw: Flaw) -> Flaw:
    return replace(flaw, summary=_marked_if_cut(flaw.summary), fix=_marked_if_cut(flaw.fix))


def _marked_if_cut(text: str) -> str:
    """People paste a fix as root, so half a command must not look whole."""
    if len(text) < TEXT_LIMIT:
        return text
    return f"{text}... (cut short: the node's report has the rest)"
