"""Forget some of a Node's causes without proof, and say what still keeps it closed."""

from collections.abc import Collection

from gpuvalidate.gate.flaws import Flaw
from gpuvalidate.gate.kubernetes.marks import Marks
from gpuvalidate.gate.kubernetes.record import unproven
from gpuvalidate.gate.kubernetes.repair_requests import wanted_repair
from gpuvalidate.gate.policy import matches
from gpuvalidate.kube.events import new_condition
from gpuvalidate.kube.nodes import CONDITION, HOLD, TAINT, condition_of


class Forgetting:
    """Make one for each Node. After a conflict, call it again with the newer Node."""

    def __init__(self, patterns: Collection[str]) -> None:
        self._patterns = patterns
        self._forgotten: list[Flaw] = []

    def __call__(self, marks: Marks) -> str:
        """Return what was done, or an empty text if the Node has no such cause."""
        record = marks.record
        # It takes several patches, and the first drops the flaws. A second try needs them to finish the job.
        record.flaws += [flaw for flaw in self._forgotten if flaw not in record.flaws]
        self._forgotten = [flaw for flaw in record.flaws if self._chooses(flaw.code)]
        if not self._forgotten:
            return ""
        record.keep_only([flaw for flaw in record.flaws if flaw not in self._forgotten])
        record.published = tuple(code for code in record.published if not self._chooses(code))
        _update_marks(marks)
        return "; ".join([f"forgot {_codes(self._forgotten)}", *_what_stays(marks)])

    def _chooses(self, code: str) -> bool:
        return any(matches(code, pattern) for pattern in self._patterns)


def _update_marks(marks: Marks) -> None:
    """Take away the marks for which no flaw is left."""
    record = marks.record
    if not record.tainting:
        record.withheld.pop(TAINT, None)
    if record.repair:
        marks.request(wanted_repair(record))
    if TAINT in record.closed and not record.flaws:
        marks.remove_taint(TAINT)
    if not record.flaws:  # that is no pass, so the next run decides
        marks.remove_conditions(CONDITION)
    elif condition_of(marks.node, CONDITION).get("status") == "False":
        marks.set_conditions(new_condition(marks.node, CONDITION, "False", "Failed", unproven(record)))
    marks.save(through_status=False)


def _what_stays(marks: Marks) -> list[str]:
    record = marks.record
    remarks = []
    if TAINT in record.closed:
        remarks.append(f"it stays closed for {_codes(record.flaws)}")
    elif record.flaws:
        remarks.append(f"{_codes(record.flaws)} stays recorded, without the taint")
    if HOLD in record.closed:
        remarks.append("it stays held until it passes")
    if not record.closed:
        remarks.insert(0, "it is open")
    return remarks


def _codes(flaws: list[Flaw]) -> str:
    return ", ".join(dict.fromkeys(flaw.code for flaw in flaws))
