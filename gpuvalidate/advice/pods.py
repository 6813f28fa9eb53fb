"""How to recreate this node's pod of one of the GPU Operator's DaemonSets."""

from gpuvalidate.api.findings import THIS_NODE


def recreate_pod(label: str) -> str:
    """The command that deletes the pod with this label, such as app=NAME. Its DaemonSet then starts a new one."""
    return f"kubectl delete pod -A -l {label} --field-selector spec.nodeName={THIS_NODE}"
