"""Show a node's state as the condition GPUValidated, and each change of it as an event."""

from typing import NamedTuple

from gpuvalidate.gate.flaws import Flaw
from gpuvalidate.gate.kubernetes.marks import Marks
from gpuvalidate.gate.kubernetes.record import Record, described, unproven
from gpuvalidate.kube.api import Object
from gpuvalidate.kube.events import new_condition, node_event, try_to_create
from gpuvalidate.kube.nodes import CONDITION, HOLD, condition_of
from gpuvalidate.report.model import Finding, Report


class State(NamedTuple):
    status: str
    reason: str
    message: str
    actions: str = ""  # that fix the causes
    codes: tuple[str, ...] = ()  # those that the message names


def state_after(report: Report, record: Record) -> State:
    """Return the condition for this report. A pass gives True only if nothing is left to prove."""
    if report.verdict == "fail":
        actions = ",".join(dict.fromkeys(cause.action for cause in report.causes if cause.action))
        return State("False", "Failed", described(report.causes) or report.headline, actions, _codes(report.causes))
    if report.verdict == "undecided":
        return State("Unknown", "Undecided", report.headline)
    if record.flaws:
        return State("False", "Failed", unproven(record), codes=_codes(record.flaws))
    if record.stale:
        return stale_state(record)
    return State("True", "Passed", report.headline)


def stale_state(record: Record) -> State:
    return State("Unknown", "Stale", f"Waiting for a new pass, because {record.stale}")


def is_outdated(marks: Marks) -> bool:
    """Whether the condition must turn Unknown without waiting for a report."""
    status = condition_of(marks.node, CONDITION).get("status")
    if not status:
        return HOLD in marks.record.closed and bool(marks.record.stale)
    return status == "True" and bool(marks.record.stale)


def publish(marks: Marks, state: State) -> bool:
    """Write the condition. If that is news, create an event and return True."""
    same_status = condition_of(marks.node, CONDITION).get("status") == state.status
    # A summary may hold an age, so only the codes are compared.
    same_codes = marks.record.published == state.codes
    marks.record.published = state.codes
    marks.set_conditions(new_condition(marks.node, CONDITION, state.status, state.reason, state.message))
    if same_status and same_codes:
        return False
    try_to_create(marks.api, _event(marks.node, state))
    return True


def _event(node: Object, state: State) -> Object:
    """Return the Event that tells of the Node's new condition."""
    event = node_event(node, f"GPUValidation{state.reason}", state.message)
    if state.status == "True":
        event["type"] = "Normal"
    if state.actions:
        event["action"] = state.actions
        event["message"] += f" (action: {state.actions})"  # kubectl shows only the message
    return event


def _codes(findings: list[Finding] | list[Flaw]) -> tuple[str, ...]:
    """Return a code for each finding that `described` names."""
    return tuple(code for code, _ in dict.fromkeys((each.code, each.summary) for each in findings))
