"""The findings of `cluster` and `merge`: mostly why a node gave no report."""

from gpuvalidate.api.findings import Code
from gpuvalidate.report.model import Finding, Report

NOT_READY = Code(
    "cluster.node-not-ready",
    "The node's Ready condition is not True, so no pod can run on it.",
    action="restart-service",
    rule="It is also raised when the node becomes NotReady during the run. One such node uses up the whole --wait,"
    " unless you give --leave-out not-ready.",
)
NODE_MISSING = Code(
    "cluster.node-missing",
    "A node that was named is not in the cluster, or it left during the run.",
    action="none",
    rule="A node that leaves during the run fails when --wait is over.",
)
UNFINISHED = Code(
    "cluster.upgrade-unfinished",
    "The GPU Operator has not finished the node's driver upgrade or MIG change. It upgrades one node at a time, so give"
    " --wait enough time for the whole fleet.",
    action="wait",
    rule="A node is validated once its label nvidia.com/gpu-driver-upgrade-state is upgrade-done or is not set. A node"
    " that still waits for its turn can have that state too, so under --expect-driver its driver label must also show"
    " the expected version. A node with no driver label is validated at once, and again later if it still had the old"
    " driver.",
)
HELD_TOO_LONG = Code(
    "cluster.held-too-long",
    "A node that joined with the taint gpuvalidate.io/pending has not passed within --hold-timeout.",
    action="reconfigure",
    rule="It is recorded on the Node, and adds the taint gpuvalidate.io/failed whatever --taint-on says. Karpenter"
    " takes a node that has only a startup taint for free room, and would let pods wait for it for ever.",
)
IMAGE_PULL = Code("cluster.image-pull", "The node cannot pull the gpuvalidate image.", action="reconfigure")
CANNOT_START = Code(
    "cluster.pod-cannot-start",
    "The API server, the kubelet or the container runtime refused the node's pod, which asks for no GPU.",
    action="reconfigure",
    rule="An evicted pod counts too. A node that is too full for the pod, or where the pod is preempted, is busy: it is"
    " undecided, and does not fail.",
)
TIMEOUT = Code("cluster.timeout", "The node's pod did not end within --node-timeout.", action="wait")
NO_REPORT = Code(
    "cluster.no-report",
    "The run on the node ended without a JSON report that can be read.",
    action="reconfigure",
    rule="For cluster, the run died or its log could not be fetched. For merge, a file is empty, or a host in a"
    " launcher's log printed neither a report nor nvidia-smi's answer or error, or its bug report in a must-gather"
    " cannot be read.",
)
OTHER_DRIVER = Code(
    "cluster.other-driver",
    "The node's report does not show the driver that --expect-driver names.",
    action="reconfigure",
    kind="other-version",
)
TOO_FEW = Code("cluster.too-few-nodes", "Fewer nodes were found than --expect-nodes names.", action="none")
OTHER_GPU_COUNT = Code(
    "cluster.gpu-count",
    "The node's report shows fewer GPUs than merge --expect-gpus names. More than that is a warning.",
    action="inspect-hardware",
    rule="A report that shows no count is undecided.",
)
OUTLIER = Code(
    "cluster.outlier",
    "A measurement is much worse than on like nodes, or a part of the inventory differs from theirs. It warns, and"
    " fails under --strict.",
    action="inspect-hardware",
    rule="Like nodes have the same GPU model and MIG mode on most of their GPUs. The check driver.nvml tells the model;"
    " reports without it all count as one unknown model. A node needs 4 like nodes as peers, in the run or in the"
    " --baseline. A node with fewer peers, or with fewer measurements than its best peers, is listed as not compared."
    " The best peers are the best 5 % of the like nodes, and at least two. So half of a fleet at half speed is found,"
    " and one unusually fast node changes nothing. A fault that leaves fewer sound nodes than that needs a baseline."
    "\n\n"
    "A measurement is compared among like nodes with the same GPU count and power limit. The sound values are those of"
    " the best peers, and all others that this rule does not set apart from them. A value is an outlier if it is more"
    " than 10 % worse than their median, and their noise does not explain it. More is better, unless the unit is a"
    " time: s, seconds, ms, us, µs or ns. The noise is estimated from the median absolute deviation. Its limit grows"
    " from 3.5 standard deviations for 5 values to 5.2 for 8,000, so that normal noise gives a false alarm in one fleet"
    " of 1,000 for each measurement. Where 5 or more nodes have a GPU at one PCI address, the median is that of this"
    " address, so a slot that is slower on every node is no outlier. A median of zero or less is not judged."
    "\n\n"
    "These parts of the inventory are compared: gpu-count, model, vbios and power-limit among like nodes; nvlinks and"
    " active-ports among those with the same GPU count; firmware and port-rate among adapters with the same board, the"
    " rate also by link layer; mtu and partition-keys among the active ports of such adapters at one PCI address."
    " A value is an outlier if the usual one is on at least 4 nodes, and on 3 times as many."
    " So a firmware rollout is silent while it is between a quarter and three quarters done, and a part that every node"
    " has is never an outlier."
    "\n\n"
    "A count, a rate or a power limit is also an outlier if it is below the best peers'. This does not hold for a count"
    " of 1, 2, 4, 8 or 16 GPUs, since nodes are sold in those sizes."
    "\n\n"
    "A driver is an outlier if another one is on twice as many of the baseline's nodes with that GPU model. Without"
    " such nodes, --strict holds it to the run's own in the same way, so two nodes outvote one. With --expect-driver,"
    " that version is judged instead."
    "\n\n"
    "An outlier gets no finding if the node's own cause or warning tells the same fault, such as a port that is down.",
)

CODES = (
    NOT_READY,
    NODE_MISSING,
    UNFINISHED,
    HELD_TOO_LONG,
    IMAGE_PULL,
    CANNOT_START,
    TIMEOUT,
    NO_REPORT,
    OTHER_DRIVER,
    TOO_FEW,
    OTHER_GPU_COUNT,
    OUTLIER,
)


def finding(code: Code, summary: str, evidence: list[str], fix: str) -> Finding:
    """A finding about a node that none of its own checks made."""
    return Finding(
        code=code.name,
        validator="cluster",
        subject="node",
        summary=summary,
        evidence=evidence,
        fix=fix,
        action=code.action,
        kind=code.kind,
    )


def failure(node: str, code: Code, summary: str, evidence: list[str], fix: str) -> Report:
    """A failed report without checks, in place of the one that a node did not give."""
    return Report(node=node, verdict="fail", causes=[finding(code, summary, evidence, fix)])
