"""The findings of `cluster` and `merge`: mostly why a node gave no report."""

from gpuvalidate.api.findings import Code
from gpuvalidate.report.model import Finding, Report

NOT_READY = Code(
    "cluster.node-not-ready",
    "The node's Ready condition is not True, so no pod can run on it.",
    action="restart-service",
)
NODE_MISSING = Code(
    "cluster.node-missing", "A node that was named is not in the cluster, or it left during the run.", action="none"
)
UNFINISHED = Code(
    "cluster.upgrade-unfinished",
    "The GPU Operator has not finished the node's driver upgrade or MIG change. It upgrades one node at a time, so give"
    " --wait enough time for the whole fleet.",
    action="wait",
)
IMAGE_PULL = Code("cluster.image-pull", "The node cannot pull the gpuvalidate image.", action="reconfigure")
CANNOT_START = Code(
    "cluster.pod-cannot-start",
    "The API server, the kubelet or the container runtime refused the node's pod, which asks for no GPU.",
    action="reconfigure",
)
TIMEOUT = Code("cluster.timeout", "The node's pod did not end within --node-timeout.", action="wait")
NO_REPORT = Code(
    "cluster.no-report", "The run on the node ended without a JSON report that can be read.", action="reconfigure"
)
OTHER_DRIVER = Code(
    "cluster.other-driver",
    "The node's report does not show the driver that --expect-driver names.",
    action="reconfigure",
)
TOO_FEW = Code("cluster.too-few-nodes", "Fewer nodes were found than --expect-nodes names.", action="none")
OTHER_GPU_COUNT = Code(
    "cluster.gpu-count",
    "The node's report shows fewer GPUs than merge --expect-gpus names. More than that is a warning.",
    action="inspect-hardware",
)
OUTLIER = Code(
    "cluster.outlier",
    "A measurement is much worse than on like nodes, or a part of the inventory differs from theirs. It warns, and"
    " fails under --strict.",
    action="inspect-hardware",
)

CODES = (
    NOT_READY,
    NODE_MISSING,
    UNFINISHED,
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
    )


def failure(node: str, code: Code, summary: str, evidence: list[str], fix: str) -> Report:
    """A failed report without checks, in place of the one that a node did not give."""
    return Report(node=node, verdict="fail", causes=[finding(code, summary, evidence, fix)])
