"""What to type to get a kernel module that fits the kernel and the GPUs."""

import shlex

from gpuvalidate import Root
from gpuvalidate.advice import module_packages
from gpuvalidate.advice.packages import driver_words
from gpuvalidate.node.access.optional import if_known
from gpuvalidate.node.kernel.dkms import dkms_builds, dkms_packages
from gpuvalidate.node.kernel.generations import Generation, generation_of
from gpuvalidate.node.kernel.pci import gpus_for_driver

# systemd loads the modules of modules-load.d before it applies sysctl.d.
LOAD_BEFORE_IT_IS_OFF = (
    "Have the modules load before the setting is made:"
    " printf 'nvidia\\nnvidia-uvm\\n' >> /etc/modules-load.d/nvidia-early.conf, then drain the node and reboot it."
    " If a kernel argument makes it, or the driver comes from a container, remove the setting instead."
    " If they were listed already, read why they did not load: journalctl -b -u systemd-modules-load"
)


_dkms_packages = if_known(otherwise=[])(dkms_packages)


def build_module(node: Root, kernel: str, version: str | None) -> str:
    """Return the step that gives this kernel a module."""
    if not _uses_dkms(node):
        return module_packages.install_module(node, kernel, version)
    return _with_headers(node, kernel, f"dkms autoinstall -k {shlex.quote(kernel)}")


def rebuild_module(node: Root, kernel: str, version: str | None) -> str:
    """Return the step that replaces this kernel's modules. dkms autoinstall would leave the old files in place."""
    for package in _dkms_packages(node):
        if package.endswith(f"/{version}"):
            what = f"{shlex.quote(package)} -k {shlex.quote(kernel)}"
            return _with_headers(node, kernel, f"dkms build --force {what} && dkms install --force {what}")
    if _uses_dkms(node):
        return f"Install the DKMS package of {driver_words(version)}, and run dkms autoinstall -k {shlex.quote(kernel)}"
    return module_packages.install_module(node, kernel, version)


def _uses_dkms(node: Root) -> bool:
    return bool(_dkms_packages(node) or dkms_builds(node))


def _with_headers(node: Root, kernel: str, command: str) -> str:
    """Return the command after a step that installs the kernel's headers."""
    if headers := module_packages.headers_command(node, kernel):
        return f"{headers} && {command}"
    return f"Install the headers of kernel {kernel} and run: {command}"


def change_driver(node: Root, in_container: bool, branch: int, open_module: bool) -> str:
    """Return the fix that installs this branch and kind of module, unless one of the node's GPUs could not use it."""
    kind = "proprietary"
    if open_module:
        kind = "open"
    generations = generations_on(node)
    if unfit := [each for each in generations if not each.works_with(branch, open_module)]:
        fix = f"Driver {branch} with the {kind} module cannot drive this node's {unfit[0].name} GPU."
        if len(set(generations)) == 1:
            return f"{fix} Choose a driver that serves it"
        return (
            f"{fix} Choose a driver that serves every GPU. If there is none, drain the node and remove one kind of GPU,"
            " or bind it to vfio-pci"
        )
    if in_container:
        return (
            f"Set the GPU Operator's driver.version to a {branch} release and driver.kernelModuleType to {kind};"
            " it drains the node itself"
        )
    return module_packages.change_driver(node, branch, open_module)


@if_known(otherwise=[])
def generations_on(node: Root) -> list[Generation]:
    """Return the known generations of the GPUs that the driver should take."""
    return [generation for gpu in gpus_for_driver(node) if (generation := generation_of(gpu.device_id))]
