"""What the checks of this validator share: the capabilities that they need, and their fixes."""

import shlex

from gpuvalidate import DEVICES, GPU, LIBRARIES, MODULE, RUNTIME

WHOLE_STACK = MODULE | LIBRARIES | DEVICES | GPU | RUNTIME


def find_plugin_pod(node_name: str = "") -> str:
    """Return a command that lists the plugin's pods: on this node, or else on all with each one's node."""
    where = "-o wide"
    if node_name:
        where = f"--field-selector {shlex.quote(f'spec.nodeName={node_name}')}"
    return f"kubectl get pods -A {where} | grep -E 'device-plugin|kubelet-plugin'"


def count_again(node_name: str = "") -> str:
    """Return the fix for a withdrawn GPU. A new pod offers it again even if it is still faulty, so that comes last."""
    return (
        "Read the plugin's log on this node. If it names an Xid, fix that GPU first."
        f" Then delete its pod, so that it counts the GPUs again. To find the pod: {find_plugin_pod(node_name)}"
    )
