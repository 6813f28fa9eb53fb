"""The few things that the components ask the API server, within the roles that the operator gives them."""

from gpuvalidate.dropin.step import Step
from gpuvalidate.errors import UsageError
from gpuvalidate.kube.api import DAEMON_SETS, Api, Object
from gpuvalidate.kube.nodes import labels_of, read_node

DRIVER_LABEL = "app.kubernetes.io/component=nvidia-driver"


def connect(step: Step) -> Api:
    return Api(step.settings.kubeconfig)


def own_node(step: Step) -> Object:
    """Return this node's Node object."""
    if not step.flags.node_name:
        raise UsageError(f"the component {step.flags.component} needs --node-name or NODE_NAME")
    with connect(step) as api:
        return read_node(api, step.flags.node_name)


def labels(step: Step) -> dict[str, str]:
    """Return this node's labels."""
    return labels_of(own_node(step))


def operator_runs_the_driver(step: Step) -> bool:
    """Whether the GPU Operator controls a driver DaemonSet in its namespace."""
    with connect(step) as api:
        daemon_sets = DAEMON_SETS.within(step.flags.namespace or api.namespace)
        for daemon_set in api.list(daemon_sets, DRIVER_LABEL, brief=True):
            if any(_is_the_operator(owner) for owner in daemon_set["metadata"].get("ownerReferences") or ()):
                return True
    return False


def _is_the_operator(owner: Object) -> bool:
    is_nvidias = owner["apiVersion"].startswith("nvidia.com/") and owner["kind"] in ("ClusterPolicy", "NVIDIADriver")
    return bool(owner.get("controller") and is_nvidias)
