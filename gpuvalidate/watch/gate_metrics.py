"""The metrics of the watcher and the gate. The gate's come from the Node, so they also show `cluster --taint`."""

import time

from gpuvalidate.gate.flaws import Flaw
from gpuvalidate.gate.kubernetes.record import Record
from gpuvalidate.kube.nodes import HOLD, REPAIR_CONDITIONS, TAINT
from gpuvalidate.writers.prometheus import Page, Sample

TAINTS = {"failed": TAINT, "pending": HOLD}  # by the value of the label `taint`
REASONS = [("failed", "cap"), ("failed", "toleration"), ("pending", "toleration")]


def add_watch_metrics(page: Page, runs: int, interval: float, suspended: bool, api_failing: bool) -> None:
    page.add_counter("gpuvalidate_watch_runs", "Runs since the watcher started.", runs)
    page.add("gpuvalidate_watch_interval_seconds", "The longest pause between runs.", interval)
    page.add("gpuvalidate_watch_suspended", "1 during a driver upgrade or a MIG change.", suspended)
    page.add("gpuvalidate_watch_api_failing", "1 while the Node cannot be read or marked.", api_failing)


def add_gate_metrics(page: Page, record: Record) -> None:
    """Add the state of the node's taints, of its recorded causes and of its repair."""
    now = time.time()
    page.add(
        "gpuvalidate_gate_closed",
        "1 while the node has this taint.",
        [({"taint": name}, key in record.closed) for name, key in TAINTS.items()],
    )
    page.add(
        "gpuvalidate_gate_closed_seconds",
        "For how long the node has had this taint.",
        [({"taint": name}, max(now - record.closed.get(key, now), 0)) for name, key in TAINTS.items()],
    )
    page.add(
        "gpuvalidate_gate_withheld",
        "1 while the node should have this taint, and is open for this reason.",
        [({"taint": name, "reason": reason}, record.withheld.get(TAINTS[name]) == reason) for name, reason in REASONS],
    )
    page.add("gpuvalidate_gate_unproven", "Causes whose check has not passed since.", len(record.flaws))
    page.add(
        "gpuvalidate_gate_cause_timestamp_seconds",
        "When a cause that is recorded on the Node was first seen. The serial is that of the GPU which had it.",
        _recorded_causes(record.flaws),
    )
    page.add(
        "gpuvalidate_gate_repair",
        "1 while this repair is requested for the node.",
        [({"repair": repair}, repair == record.repair) for repair in REPAIR_CONDITIONS],
    )


def _recorded_causes(flaws: list[Flaw]) -> list[Sample]:
    """Return one sample for each code and subject, also where several checks have found it."""
    oldest: dict[tuple[str, str], Flaw] = {}
    for flaw in sorted(flaws, key=lambda flaw: flaw.since):
        oldest.setdefault((flaw.code, flaw.subject), flaw)
    return [
        ({"code": flaw.code, "subject": flaw.subject, "serial": flaw.serial, "waits_for": flaw.needs}, flaw.since)
        for flaw in oldest.values()
    ]
