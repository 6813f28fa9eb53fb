"""Ask a repair engine for a reboot or for hardware service, through two conditions of the Node.

They are never Unknown, which engines read as recovery. Their reasons are constant, as NVSentinel asks.
"""

from gpuvalidate.gate.flaws import Flaw, faults_in, gpus_seen
from gpuvalidate.gate.kubernetes.record import Record, awaited_proof, described
from gpuvalidate.gate.repairs import Repair, had_its_reboot, still_counting
from gpuvalidate.kube.api import Object
from gpuvalidate.kube.events import new_condition
from gpuvalidate.kube.nodes import REPAIR_CONDITIONS, TAINT
from gpuvalidate.report.model import Report

REASONS = {"reboot": "RebootNeeded", "service": "ServiceNeeded"}


def note_failed_reboots(record: Record, report: Report, grace: float, now: float) -> None:
    """Note the faults that a reboot did not fix. The report's run must have begun in this boot."""
    record.reboots = still_counting(record.reboots, record.flaws, now)
    if not record.reboots:
        return
    is_starting = now - record.reboots[-1].time < grace
    unhelped = {flaw.code for flaw in record.flaws_for("reboot") if _is_unhelped(flaw, record, report, is_starting)}
    record.beyond_reboot = sorted({*record.beyond_reboot, *unhelped})


def _is_unhelped(flaw: Flaw, record: Record, report: Report, is_starting: bool) -> bool:
    shown = [fault for fault in faults_in(report) if fault.code == flaw.code]
    was_tried = had_its_reboot(flaw, record.reboots)
    if is_starting:
        return was_tried and not all(fault.heals for fault in shown)
    if was_tried:  # a GPU that did not come back shows no fault, and can give no proof
        return bool(shown) or 0 < gpus_seen(report) < flaw.gpus
    return bool(shown) and record.rebooted  # an engine acts once on a request that stands


def wanted_repair(record: Record) -> Repair:
    """Return what to ask for. Only a node with the taint gets a request, so the cap limits the requests too."""
    if TAINT not in record.closed:
        return ""
    if _needing_service(record):
        return "service"
    flaws = record.flaws_for("reboot")
    if not flaws:
        return ""
    if all(had_its_reboot(flaw, record.reboots) for flaw in flaws):
        return record.repair  # it stands until proof, and no new reboot is asked for
    return "reboot"


def conditions(node: Object, record: Record) -> list[Object]:
    """Return both conditions for the record's request. One patch takes both, so they are never True together."""
    found = []
    for repair, kind in REPAIR_CONDITIONS.items():
        if repair == record.repair:
            found.append(new_condition(node, kind, "True", REASONS[repair], message(record)))
        else:
            found.append(new_condition(node, kind, "False", "NotNeeded", "No recorded cause asks for this"))
    return found


def message(record: Record) -> str:
    """Say why the record's request is made."""
    if record.repair == "reboot" and record.rebooted:
        return f"The node has rebooted, and waits for {awaited_proof(record)}"
    if record.repair == "reboot":
        return f"A reboot should fix this: {described(record.flaws_for('reboot'))}"
    if record.flaws_for("service"):
        return f"The hardware needs service: {described(_needing_service(record))}"
    if not _needing_service(record):
        return f"The node waits for {awaited_proof(record)}"
    return f"A reboot did not help: {described(_needing_service(record))}"


def _needing_service(record: Record) -> list[Flaw]:
    unhelped = [record.advised(flaw) for flaw in record.flaws_for("reboot") if flaw.code in record.beyond_reboot]
    return record.flaws_for("service") + unhelped
