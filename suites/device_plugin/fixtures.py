"""The fixtures of the device-plugin validator."""

import contextlib

from gpuvalidate import NotApplicable, Root, Settings, Unreadable
from gpuvalidate.arguments import Lazy, fixture
from gpuvalidate.kube.facts.readers import ClusterNode, NodePods, Offer, name_in_cluster, node_offer, node_pods
from gpuvalidate.node.access.facts import NotChecked
from gpuvalidate.node.kernel.loaded import LoadedModule
from gpuvalidate.node.kernel.pci import PciDevice
from gpuvalidate.node.kubernetes.kubelet import Kubelet, find_kubelet
from gpuvalidate.node.probes.nvml import Nvml

from .counting import NodeDevices
from .kubelet import PluginKind, require_plugin
from .kubelet_checkpoint import require_registered
from .runtime_class import require_runtime_class


@fixture()
def kubelet(node: Root) -> Kubelet | None:
    """The running kubelet, or None."""
    return find_kubelet(node)


@fixture()
def running_kubelet(kubelet: Kubelet | None) -> Kubelet:
    """`kubelet`, for a check that is skipped without one."""
    if not kubelet:
        raise NotApplicable("no kubelet runs here")
    return kubelet


@fixture()
def cluster_node(node: Root, settings: Settings) -> ClusterNode:
    """This node in the Kubernetes API."""
    cluster_node = ClusterNode(node.facts, settings)
    if not name_in_cluster(cluster_node):
        raise NotApplicable("needs --node-name and access to the Kubernetes API")
    return cluster_node


@fixture(reads=["workload-image"])
def workload_image(settings: Settings, cluster_node: Lazy[ClusterNode]) -> str:
    """The image of the test pod. A run that was asked for that pod and has no API is undecided."""
    if not settings.workload_image:
        raise NotApplicable("needs --workload-image")
    try:
        cluster_node()
    except NotApplicable as reason:
        raise NotChecked(str(reason)) from None
    return settings.workload_image


@fixture()
def offer(cluster_node: ClusterNode) -> Offer:
    """The GPU resources and labels on the Node object."""
    return node_offer(cluster_node)


@fixture()
def pods(cluster_node: Lazy[ClusterNode]) -> NodePods | None:
    """The node's pods, or None if they cannot be listed. They only refine other findings."""
    try:
        listed_on = cluster_node()
    except NotApplicable:
        return None
    with contextlib.suppress(Unreadable):
        return node_pods(listed_on)
    return None


@fixture()
def gpu_plugin(
    node: Root, kubelet: Kubelet | None, module: LoadedModule | None, pods: NodePods | None
) -> PluginKind | None:
    """What serves the GPUs to the kubelet. It takes `module` so that a missing driver is reported first."""
    return require_plugin(node, kubelet, pods)


@fixture()
def node_devices(node: Root, gpus: list[PciDevice], nvml: Lazy[Nvml]) -> NodeDevices:
    return NodeDevices(node, gpus, ask_nvml=nvml)


@fixture()
def registered_devices(
    node: Root, kubelet: Kubelet | None, gpu_plugin: PluginKind | None, node_devices: NodeDevices
) -> set[str] | None:
    """The healthy GPUs and MIG instances in the kubelet's checkpoint, or None if it does not count them."""
    if not kubelet or gpu_plugin != "device plugin":
        return None
    return require_registered(node, kubelet, node_devices)


@fixture()
def gpu_runtime_class(settings: Settings, cluster_node: ClusterNode, pods: NodePods | None) -> str | None:
    """The RuntimeClass that GPU pods use, once it is known to exist. None if they use none."""
    return require_runtime_class(settings, cluster_node, pods)
