"""What to type to install the container toolkit, or to change its config."""

import shlex

from gpuvalidate.advice.packages import install_command, package_manager
from gpuvalidate.advice.platforms import platform_fix
from gpuvalidate.advice.pods import recreate_pod
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.engines.gpu_operator import operator_runs
from gpuvalidate.node.system.machine import known_distribution

TOOLKIT = "the NVIDIA Container Toolkit"
TOOLKIT_POD = "app=nvidia-container-toolkit-daemonset"
PACKAGES = (
    "nvidia-container-toolkit",
    "nvidia-container-toolkit-base",
    "libnvidia-container-tools",
    "libnvidia-container1",
)
ARCH_PACKAGES = ("nvidia-container-toolkit", "libnvidia-container")


def install_toolkit(node: Root, from_operator: bool = False) -> str:
    """A whole fix that installs the toolkit, or restores its files."""
    if not from_operator:
        return _install_on_host(node)
    again = f"the GPU Operator install the toolkit again: {recreate_pod(TOOLKIT_POD)}"
    if operator_runs(node):
        return f"Have {again}"
    return (
        f"No pod of the GPU Operator runs here. If it still manages this node, have {again}."
        f" If it was removed, point the engine's nvidia runtime at the host's own toolkit: {_install_on_host(node)}"
    )


def _install_on_host(node: Root) -> str:
    """Return the fix that installs the toolkit on the host itself."""
    if known_distribution(node).id == "flatcar":  # its driver installer brings no toolkit
        return f"Have the NVIDIA GPU Operator install {TOOLKIT}, or add it as a systemd-sysext image"
    if package_manager(node) == "pacman":
        return f"{install_command(node, ARCH_PACKAGES)}"
    if command := install_command(node, PACKAGES, reinstall=True):
        return f"With NVIDIA's container toolkit repository set up, run: {command}"
    if known_distribution(node).family == "image" and (fix := platform_fix(node, TOOLKIT)):
        return fix
    return f"Install {TOOLKIT}"


def set_options(config: str, *assignments: str) -> str:
    """The command that changes the toolkit's config. New containers see the change at once."""
    settings = " ".join(f"--set {shlex.quote(assignment)}" for assignment in assignments)
    return f"nvidia-ctk config --in-place --config-file={shlex.quote(config)} {settings}"
