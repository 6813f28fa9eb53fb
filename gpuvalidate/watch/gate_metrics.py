"""The metrics of the watcher and the gate. The gate's come from the Node, so they also show `cluster --taint`."""

import time

from gpuvalidate.gate.kubernetes.record import Record
from gpuvalidate.kube.nodes import HOLD, TAINT
from gpuvalidate.writers.prometheus import Page

TAINTS = {"failed": TAINT, "pending": HOLD}  # by the value of the label `taint`
REASONS = [("failed", "cap"), ("failed", "toleration"), ("pending", "toleration")]


def add_watch_metrics(page: Page, runs: int, interval: float, suspended: bool, api_failing: bool) -> None:
    page.add_counter("gpuvalidate_watch_runs", "Runs since the watcher started.", runs)
    page.add("gpuvalidate_watch_interval_seconds", "The longest pause between runs.", interval)
    page.add("gpuvalidate_watch_suspended", "1 during a driver upgrade or a MIG change.", suspended)
    page.add("gpuvalidate_watch_api_failing", "1 while the Node cannot be read or marked.", api_failing)


def add_gate_metrics(page: Page, record: Record) -> None:
    """Add the state of the node's taints to the page of Prometheus metrics."""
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
