"""The metrics of the gate. They come from the Node, so they also show what `cluster --taint` did."""

import time

from gpuvalidate.gate.kubernetes.record import Record
from gpuvalidate.kube.nodes import HOLD, TAINT
from gpuvalidate.writers.prometheus import Page

TAINTS = {"failed": TAINT, "pending": HOLD}  # by the value of the label `taint`
REASONS = [("failed", "cap"), ("failed", "toleration"), ("pending", "toleration")]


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
