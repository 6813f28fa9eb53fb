"""The reports of nodes on which no Job can run now."""

import shlex

from gpuvalidate.errors import unknown
from gpuvalidate.fleet import codes
from gpuvalidate.kube.api import Object
from gpuvalidate.kube.maintenance import UpgradeLabels
from gpuvalidate.kube.nodes import UPGRADE_STATE, condition_of
from gpuvalidate.report.model import Report


def missing(name: str, suggestions: set[str], selector: str) -> Report:
    evidence = [str(unknown("node", name, suggestions))]
    if selector:
        evidence.append(f"--selector {selector}")
    fix = "Compare the name with those in: kubectl get nodes"
    return codes.failure(name, codes.NODE_MISSING, "The node is not in the cluster", evidence, fix)


def not_ready(name: str, node: Object) -> Report:
    ready = condition_of(node, "Ready")
    evidence = [f"Ready={ready.get('status', 'Unknown')}: {ready.get('message', 'the kubelet never reported')}"]
    fix = f"Find out why its kubelet is down, and start it again: kubectl describe node {shlex.quote(name)}"
    return codes.failure(name, codes.NOT_READY, "The node is not Ready", evidence, fix)


def unfinished_upgrade(name: str, labels: UpgradeLabels) -> Report:
    """Return a failed report for a node on which the GPU Operator has not finished its work."""
    if labels.work_in_progress and not labels.work_in_progress.startswith(UPGRADE_STATE):
        summary = "The GPU Operator is still changing the node"
        evidence = [labels.work_in_progress]
    else:
        summary = f"The driver upgrade is not done: {labels.state or labels.driver}"
        evidence = [
            f"{UPGRADE_STATE}={labels.state or '(unset)'}",
            f"driver by the node's labels: {labels.driver or 'unknown'}",
        ]
    fix = "Give it more time with --wait; if it is stuck, read the GPU Operator's log"
    return codes.failure(name, codes.UNFINISHED, summary, evidence, fix)
