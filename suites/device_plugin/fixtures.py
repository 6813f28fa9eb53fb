"""The fixtures of the device-plugin validator."""

import pytest

from gpuvalidate import NotApplicable, Root, Settings, Unreadable
from gpuvalidate.kube.facts.readers import ClusterNode, NodePods, Offer, name_in_cluster, node_offer, node_pods
from gpuvalidate.node.access.facts import NotChecked
from gpuvalidate.node.kernel.loaded import LoadedModule
from gpuvalidate.node.kernel.pci import PciDevice
from gpuvalidate.node.kubernetes.kubelet import Kubelet, find_kubelet

from .counting import NodeDevices
from .kubelet import PluginKind, require_plugin
from .kubelet_checkpoint import require_registered
from .runtime_class import require_runtime_class


@pytest.fixture(scope="session")
def kubelet(node: Root) -> Kubelet | None:
    """The running kubelet, or None."""
    return find_kubelet(node)


@pytest.fixture(scope="session")
def running_kubelet(kubelet: Kubelet | None) -> Kubelet:
    """`kubelet`, for a check that is skipped without one."""
    if not kubelet:
        raise NotApplicable("no kubelet runs here")
    return kubelet


@pytest.fixture(scope="session")
def cluster_node_if_any(node: Root, settings: Settings) -> ClusterNode | None:
    """This node in the Kubernetes API, or None without --node-name and access."""
    cluster_node = ClusterNode(node.facts, settings)
    if not name_in_cluster(cluster_node):
        return None
    return cluster_node


@pytest.fixture(scope="session")
def cluster_node(cluster_node_if_any: ClusterNode | None) -> ClusterNode:
    """`cluster_node_if_any`, for a check that is skipped without the API."""
    if not cluster_node_if_any:
        raise NotApplicable("needs --node-name and access to the Kubernetes API")
    return cluster_node_if_any


@pytest.fixture(scope="session")
def workload_image(request: pytest.FixtureRequest, settings: Settings) -> str:
    """The image of the test pod. A run that was asked for that pod and has no API is undecided."""
    if not settings.workload_image:
        raise NotApplicable("needs --workload-image")
    if not request.getfixturevalue("cluster_node_if_any"):
        raise NotChecked("needs --node-name and access to the Kubernetes API")
    return settings.workload_image


@pytest.fixture(scope="session")
def offer(cluster_node: ClusterNode) -> Offer:
    """The GPU resources and labels on the Node object."""
    return node_offer(cluster_node)


@pytest.fixture(scope="session")
def pods(cluster_node_if_any: ClusterNode | None) -> NodePods | None:
    """The node's pods, or None if they cannot be listed. They only refine other findings."""
    if not cluster_node_if_any:
        return None
    try:
        return node_pods(cluster_node_if_any)
    except Unreadable:
        return None


@pytest.fixture(scope="session")
def gpu_plugin(
    node: Root, kubelet: Kubelet | None, module: LoadedModule | None, pods: NodePods | None
) -> PluginKind | None:
    """What serves the GPUs to the kubelet. It takes `module` so that a missing driver is reported first."""
    return require_plugin(node, kubelet, pods)


@pytest.fixture(scope="session")
def node_devices(request: pytest.FixtureRequest, node: Root, gpus: list[PciDevice]) -> NodeDevices:
    return NodeDevices(node, gpus, ask_nvml=lambda: request.getfixturevalue("nvml"))


@pytest.fixture(scope="session")
def registered_devices(
    node: Root, kubelet: Kubelet | None, gpu_plugin: PluginKind | None, node_devices: NodeDevices
) -> set[str] | None:
    """The healthy GPUs and MIG instances in the kubelet's checkpoint, or None if it does not count them."""
    if not kubelet or gpu_plugin != "device plugin":
        return None
    return require_registered(node, kubelet, node_devices)


@pytest.fixture(scope="session")
def gpu_runtime_class(settings: Settings, cluster_node: ClusterNode, pods: NodePods | None) -> str | None:
    """The RuntimeClass that GPU pods use, once it is known to exist. None if they use none."""
    return require_runtime_class(settings, cluster_node, pods)
