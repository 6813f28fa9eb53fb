"""Tell from a Node's labels that the GPU Operator is working on it. A probe could then get in its way."""

from typing import NamedTuple

from gpuvalidate.kube.api import Object
from gpuvalidate.kube.nodes import MIG_STATE, PAUSED_LABELS, UPGRADE_STATE, labelled_driver, labels_of

# Each label's values while no work is done. With upgrade-required a node only waits for its turn, for hours maybe.
IDLE_VALUES = {
    UPGRADE_STATE: ("", "upgrade-required", "upgrade-done", "upgrade-failed"),
    MIG_STATE: ("", "success", "failed"),
}
# The driver's and MIG's managers pause the operator's pods with this, also where no upgrade controller runs.
PAUSED = "paused-for-"


class UpgradeLabels(NamedTuple):
    """What a Node's labels say about its driver. A value that they do not give is empty."""

    state: str
    driver: str
    work_in_progress: str


def upgrade_labels(node: Object) -> UpgradeLabels:
    labels = labels_of(node)
    return UpgradeLabels(labels.get(UPGRADE_STATE, ""), labelled_driver(labels), work_in_progress(node))


def work_in_progress(node: Object) -> str:
    """Return the label that shows the operator at work, as KEY=VALUE, or an empty text."""
    labels = labels_of(node)
    for key, idle in IDLE_VALUES.items():
        if labels.get(key, "") not in idle:
            return f"{key}={labels[key]}"
    for key in PAUSED_LABELS:
        if PAUSED in labels.get(key, ""):
            return f"{key}={labels[key]}"
    return ""
