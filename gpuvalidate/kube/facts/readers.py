"""What the API says about this node. These are facts, so a capture holds them and a replay makes no API call."""

import contextlib
import os
import re
import signal
from collections import Counter
from collections.abc import Iterator

from msgspec import Struct

from gpuvalidate import signals
from gpuvalidate.api.settings import Settings
from gpuvalidate.kube.api import NODES, PODS, RUNTIME_CLASSES, Api, ApiError, Object, Resource
from gpuvalidate.kube.credentials import in_a_pod_with_a_token
from gpuvalidate.kube.facts.claims import DRA_VERSIONS
from gpuvalidate.kube.facts.workload import Workload, own_pod_as_owner, run_workload
from gpuvalidate.kube.nodes import condition_of, gpu_amounts, labels_of
from gpuvalidate.kube.pods import PodEnd, container_statuses, state_of
from gpuvalidate.node.access.facts import Facts, Unreadable, fact
from gpuvalidate.varying import Varying

RETRY_SECONDS = 3
PLUGIN_POD = re.compile(r"(?!.*(mps-control|validator|sandbox|amd|intel)).*(nvidia|gpu).*(device|kubelet)-plugin")


class ClusterNode:
    """This node's name in its cluster, and how to reach that cluster's API.

    The readers below take it as their first argument, which a capture does not record.
    """

    name = "kubernetes"  # captures file these facts under this word

    def __init__(self, facts: Facts, settings: Settings) -> None:
        self.facts = facts
        self.node_name = settings.node_name or ""
        self.kubeconfig = settings.kubeconfig
        self.namespace = settings.namespace
        self.has_load_test = bool(settings.load_test)

    def connect(self) -> Api:
        return Api(self.kubeconfig, RETRY_SECONDS)


class Offer(Struct, frozen=True):
    capacity: dict[str, int]  # GPU resources only; it counts unhealthy devices too
    allocatable: dict[str, int]
    labels: dict[str, str]  # those under nvidia.com/


class PluginPod(Struct, frozen=True):
    namespace: str
    name: str
    ready: bool
    state: str
    details: list[str]
    container: str  # the first that is not ready
    runtime_class: str | None


class NodePods(Struct, frozen=True):
    plugins: list[PluginPod]
    requested: dict[str, int]  # GPU resources that pods hold


@fact
def name_in_cluster(cluster: ClusterNode) -> Varying[str]:
    """Return the node's name, or an empty text if there are no credentials for the API."""
    if cluster.kubeconfig or os.environ.get("KUBECONFIG") or in_a_pod_with_a_token():
        return cluster.node_name
    return ""


@fact
def node_offer(cluster: ClusterNode) -> Offer:
    """Return the GPU resources and NVIDIA's labels of the Node object."""
    with cluster.connect() as api:
        node = api.get(NODES, cluster.node_name)
    if not node:
        raise Unreadable(f"the cluster has no node named {cluster.node_name}; check --node-name")
    status = node.get("status", {})
    labels = {key: value for key, value in labels_of(node).items() if key.startswith("nvidia.com/")}
    return Offer(gpu_amounts(status.get("capacity")), gpu_amounts(status.get("allocatable")), labels)


@fact
def node_pods(cluster: ClusterNode) -> NodePods:
    """Return the GPU plugin's pods on this node, and the GPUs that all its pods hold."""
    plugins = []
    requested: Counter[str] = Counter()
    fields = f"spec.nodeName={cluster.node_name},status.phase!=Succeeded,status.phase!=Failed"
    with cluster.connect() as api:
        for pod in api.list(PODS, fields=fields):
            if PLUGIN_POD.match(pod["metadata"]["name"]):
                plugins.append(_plugin_pod(pod))
            requested += _gpus_held(pod["spec"])
    return NodePods(plugins, dict(requested))


@fact
def dra_devices(cluster: ClusterNode) -> list[str]:
    """Return the type of each device that NVIDIA's DRA driver publishes for the node: gpu, mig or vfio."""
    with cluster.connect() as api:
        slices = _resource_slices(api, cluster.node_name)
    types = []
    for resource_slice in slices:
        for device in resource_slice["spec"].get("devices", ()):
            attributes = device.get("basic", device).get("attributes", {})  # v1beta1 nests them under `basic`
            types.append(attributes.get("type", {}).get("string", "gpu"))
    return types


@fact
def runtime_handler(cluster: ClusterNode, runtime_class: str) -> str | None:
    """Return the handler of a RuntimeClass, or None if there is no such class."""
    with cluster.connect() as api:
        found = api.get(RUNTIME_CLASSES, runtime_class)
    if not found:
        return None
    return str(found["handler"])


@fact
def workload_pod_end(
    cluster: ClusterNode, image: str, resource: str, runtime_class: str | None, *options: str
) -> PodEnd:
    """Run a pod that requests one of `resource`, which may be a DeviceClass, on this node. Return how it ended."""
    with _signals_postponed(), cluster.connect() as api:
        namespace = cluster.namespace or api.namespace or "default"
        owners = []
        if namespace == api.namespace:
            owners = own_pod_as_owner(api, cluster.node_name)
        workload = Workload(
            node=cluster.node_name,
            namespace=namespace,
            image=image,
            resource=resource,
            runtime_class=runtime_class,
            arguments=options,
            beside_load_test=cluster.has_load_test,
            metadata={"ownerReferences": owners},
        )
        return run_workload(api, workload)


@contextlib.contextmanager
def _signals_postponed() -> Iterator[None]:
    """Deliver a signal only after the block, so that the block can delete its pod first."""
    received = None
    try:
        with signals.deferred():
            try:
                yield
            finally:
                received = signals.received()
    finally:
        if received:
            signal.raise_signal(signal.Signals[received])


def _resource_slices(api: Api, node_name: str) -> list[Object]:
    """List the node's slices in the newest version of the DRA API that the cluster serves."""
    fields = f"spec.nodeName={node_name},spec.driver=gpu.nvidia.com"
    for version in DRA_VERSIONS:
        try:
            return list(api.list(Resource("resourceslices", api=f"resource.k8s.io/{version}"), fields=fields))
        except ApiError as error:
            if error.status != 404:
                raise
    return []


def _gpus_held(pod_spec: Object) -> Counter[str]:
    """Return how many GPUs a pod with this spec holds, by resource name."""
    held: Counter[str] = Counter()
    for container in pod_spec.get("containers") or ():
        held += _gpu_limits(container)
    # Init containers run one by one and pass their devices on, so only the largest request counts.
    for container in pod_spec.get("initContainers") or ():
        held |= _gpu_limits(container)
    return held


def _gpu_limits(container: Object) -> Counter[str]:
    return Counter(gpu_amounts(container.get("resources", {}).get("limits")))


def _plugin_pod(pod: Object) -> PluginPod:
    """Return what the checks need to know of a device plugin's pod."""
    not_ready: Object = next((each for each in container_statuses(pod) if not each.get("ready")), {})
    init_containers = pod.get("status", {}).get("initContainerStatuses") or ()
    state = state_of(pod)
    if not_ready in init_containers and "running" in not_ready.get("state", {}):
        state = f"waiting in the init container {not_ready['name']}"
    return PluginPod(
        namespace=pod["metadata"]["namespace"],
        name=pod["metadata"]["name"],
        ready=condition_of(pod, "Ready").get("status") == "True",
        state=state,
        details=_last_exit(not_ready),
        container=not_ready.get("name", ""),
        runtime_class=pod["spec"].get("runtimeClassName"),
    )


def _last_exit(container: Object) -> list[str]:
    """Return the container's last exit status and the end of its message, if it has ever exited."""
    last = container.get("lastState", {}).get("terminated") or container.get("state", {}).get("terminated")
    if not last:
        return []
    headline = f"{container['name']} last exited with {last['exitCode']}, {container.get('restartCount', 0)} restarts"
    return [headline, *last.get("message", "").strip().splitlines()[-3:]]
