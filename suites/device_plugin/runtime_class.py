"""Whether the RuntimeClass that GPU pods name exists."""

import json
import shlex

from gpuvalidate import Code, Examined, Fault, Findings, Missing, NotApplicable, Note, Settings, Unreadable, check
from gpuvalidate.kube.facts.readers import ClusterNode, NodePods, runtime_handler

NO_RUNTIME_CLASS = Code(
    "device-plugin.no-runtime-class",
    "The RuntimeClass that GPU pods name does not exist, so the API server refuses each of them.",
    action="reconfigure",
)
# The GPU Operator registers these runtimes, and a class of the same name for each.
OPERATOR_RUNTIMES = ("nvidia", "nvidia-cdi", "nvidia-legacy")


@check(required=False, owns=[NO_RUNTIME_CLASS.name])
def runtime_class(gpu_runtime_class: str | None, pods: NodePods | None) -> Findings:
    """The RuntimeClass that GPU pods name exists.

    That is --runtime-class, or else the class of the plugin's pod.
    """
    if not gpu_runtime_class and pods is None:
        raise Unreadable("cannot list this node's pods, to see which RuntimeClass the plugin's pod uses")
    if not gpu_runtime_class:
        raise NotApplicable("no RuntimeClass is in use")
    yield Examined(f"RuntimeClass {gpu_runtime_class}")
    yield Note(f"RuntimeClass {gpu_runtime_class}")


def require_runtime_class(settings: Settings, cluster_node: ClusterNode, pods: NodePods | None) -> str | None:
    """Return --runtime-class, or else the class of the plugin's pod. Raise Missing if it does not exist."""
    name = settings.runtime_class or _class_of_plugin_pod(pods)
    if not name or runtime_handler(cluster_node, name):
        return name
    source = f"the plugin's pod has runtimeClassName: {name}"
    if settings.runtime_class:
        source = f"--runtime-class {name}"
    summary = f"The cluster has no RuntimeClass named {name}"
    raise Missing(Fault(summary, evidence=[source], fix=_create(name), code=NO_RUNTIME_CLASS, heals=True))


def _class_of_plugin_pod(pods: NodePods | None) -> str | None:
    if not pods:
        return None
    return next((pod.runtime_class for pod in pods.plugins if pod.runtime_class), None)


def _create(name: str) -> str:
    """Return the fix that creates this RuntimeClass."""
    if name in OPERATOR_RUNTIMES:
        return _apply_command(name, handler=name)
    # It may be a typo, or the class of another runtime such as Kata.
    command = _apply_command(name, handler="nvidia")
    return f"Check the name with kubectl get runtimeclass. If it is meant for NVIDIA's runtime: {command}"


def _apply_command(name: str, handler: str) -> str:
    manifest = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": name}, "handler": handler}
    return f"echo {shlex.quote(json.dumps(manifest))} | kubectl apply -f -"
