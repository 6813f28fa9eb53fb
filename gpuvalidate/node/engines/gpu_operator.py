"""Whether the GPU Operator's parts run on this node, or have only left their files behind."""

from gpuvalidate.node.access.optional import if_known
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.engines.engine import known_matches
from gpuvalidate.node.kubernetes.operator_paths import VALIDATIONS
from gpuvalidate.node.system.processes import processes

TOOLKIT_INSTALLERS = ("nvidia-toolkit", "nvidia-ctk-installer")
DRA_DRIVER = "/var/lib/kubelet/plugins/gpu.nvidia.com"
DRA_REGISTRATION = "/var/lib/kubelet/plugins_registry/gpu.nvidia.com*"


@if_known(otherwise=True)
def toolkit_pod_runs(node: Root) -> bool:
    """Whether the pod that installs the toolkit runs. True where we cannot tell."""
    return bool(processes(node, *TOOLKIT_INSTALLERS))


def operator_runs(node: Root) -> bool:
    """Whether its toolkit pod runs, or another of its pods has marked itself ready since boot."""
    return bool(known_matches(node, f"{VALIDATIONS}/*")) or toolkit_pod_runs(node)


@if_known(otherwise=True)
def dra_driver_runs(node: Root) -> bool:
    """Whether NVIDIA's DRA driver serves the kubelet. Its directory stays when it is removed; its sockets go."""
    if not node.known_to_exist(DRA_DRIVER):
        return False
    sockets = node.names(DRA_DRIVER, "*.sock") + known_matches(node, DRA_REGISTRATION)
    return bool(sockets or processes(node, "gpu-kubelet-plugin"))
