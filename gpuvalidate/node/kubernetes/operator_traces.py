"""Whether the GPU Operator is at work on a node, or has only left files behind."""

from gpuvalidate.node.access.facts import fact
from gpuvalidate.node.access.optional import if_known
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.kubernetes.operator_paths import DRIVER_CONTAINER, TOOLKIT_HOMES, VALIDATIONS
from gpuvalidate.node.system.processes import daemons

POD_LOGS = "/var/log/pods"  # the kubelet keeps a NAMESPACE_POD_UID directory here for each pod, across reboots
ENGINE_CONFIGS = (
    "/etc/containerd/config.toml",
    "/etc/containerd/conf.d/*.toml",
    "/etc/crio/crio.conf.d/*",
    "/etc/docker/daemon.json",
    "/var/lib/rancher/*/agent/etc/containerd/config.toml",
)


def expects_driver_container(node: Root) -> bool:
    """Tell whether the operator's driver container is starting or yet to come. If unsure, its files decide."""
    ran_since_boot = node.stat(DRIVER_CONTAINER) or node.stat(VALIDATIONS)  # both are in /run, which a reboot empties
    if not ran_since_boot and not any(node.known_to_exist(home) for home in TOOLKIT_HOMES):
        return False
    if _container_has_files(node):
        return True
    has_pod = has_driver_pod(node)
    if has_pod is not None:
        return has_pod
    return bool(ran_since_boot) or _toolkit_is_in_use(node)


@if_known(otherwise=None)
@fact
def has_driver_pod(root: Root) -> bool | None:
    """Tell whether one of the node's pods is a driver's or the operator's validator. None if no pod has a log."""
    pods = root.names(POD_LOGS)
    if not pods:
        return None
    return any("nvidia" in pod and ("driver" in pod or "operator-validator" in pod) for pod in pods)


@if_known(otherwise=False)
def _container_has_files(node: Root) -> bool:
    return bool(node.names(DRIVER_CONTAINER))


@if_known(otherwise=True)
def _toolkit_is_in_use(node: Root) -> bool:
    """Tell whether a kubelet or an engine's config shows that the operator's toolkit is not just a leftover."""
    return bool(node.stat("/var/lib/kubelet") or engine_names_operator_toolkit(node) or daemons(node, "kubelet"))


@fact
def engine_names_operator_toolkit(root: Root) -> bool:
    """Tell whether a container engine's config names a directory of the operator's toolkit."""
    texts = (root.text(path) or "" for pattern in ENGINE_CONFIGS for path in root.glob(pattern))
    return any(home in text for text in texts for home in TOOLKIT_HOMES)
