"""What to type to install the driver's kernel module and firmware on this node.

Nothing here raises. Where the node's installation is not known, a fix is in general words and names no package.
"""

import re
import shlex

from gpuvalidate.advice.packages import (
    SAME_SOURCE,
    debian_series,
    driver_words,
    initramfs_command,
    install_command,
    package_manager,
    reinstall_driver,
    runfile,
    ubuntu_series,
)
from gpuvalidate.advice.platforms import platform_fix
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.driver.installation import Installation, installation
from gpuvalidate.node.system.machine import known_distribution, version_key

# Their headers have package names of their own.
SPECIAL_KERNEL = re.compile(r"-pve$|uek|\+|elrepo|[.-]rt\d")
FIRST_OPEN_METAPACKAGE = 560  # the first branch with NVIDIA's nvidia-open
FIRST_PINNED_BRANCH = 590  # from here on NVIDIA's apt packages have no branch in their names


def headers_command(node: Root, kernel: str) -> str | None:
    """The command that installs this kernel's headers. None where their package's name is not known."""
    manager = package_manager(node)
    if manager == "apt-get" and not kernel.endswith("-pve"):
        return install_command(node, [f"linux-headers-{kernel}"])
    if manager in ("dnf", "yum") and not SPECIAL_KERNEL.search(kernel):
        return install_command(node, [f"{_rpm_kernel_name(kernel)}-devel-{kernel}"])
    if manager == "zypper" and kernel.endswith("-default"):
        return install_command(node, ["kernel-default-devel"])
    if manager == "pacman" and "-arch" in kernel:
        return install_command(node, ["linux-headers"])
    return None


def reinstall_kernel_modules(node: Root, kernel: str) -> str:
    """The step that restores the modules that come with this kernel. Ubuntu's cloud images lack the extra ones."""
    packages = {"debian": ["linux-image"], "ubuntu": ["linux-modules", "linux-modules-extra"]}
    names = [f"{name}-{kernel}" for name in packages.get(known_distribution(node).family, ())]
    command = None
    if not SPECIAL_KERNEL.search(kernel):
        command = install_command(node, names, reinstall=True)
    return command or f"Install all the module packages of kernel {kernel} again, the extra ones too"


def _rpm_kernel_name(kernel: str) -> str:
    """Return the name of the kernel's package.

    Amazon Linux 2023 has the series in the name of each kernel after 6.1, as in kernel6.12.
    """
    series = version_key(kernel)[:2]
    if ".amzn2023." in kernel and series > (6, 1):
        return f"kernel{'.'.join(map(str, series))}"
    return "kernel"


def install_module(node: Root, kernel: str, version: str | None) -> str:
    """The step that gives this kernel a module, on a node where DKMS has no source of one."""
    if fix := platform_fix(node, f"the module of {driver_words(version)} for kernel {kernel}"):
        return fix
    installed = installation(node)
    if installed.source == "runfile":
        return f"sh {runfile(version)} --kernel-modules-only --kernel-name={shlex.quote(kernel)}"
    if installed.source == "rpmfusion":
        return f"akmods --force --kernels {shlex.quote(kernel)}"
    if installed.source == "ubuntu" and not ubuntu_series(installed, version):
        return "ubuntu-drivers install --gpgpu"
    command = install_command(node, _module_packages(installed, kernel, version))
    return command or f"Install the module of {driver_words(version)} for kernel {kernel}, {SAME_SOURCE}"


def change_driver(node: Root, branch: int | str, open_module: bool) -> str:
    """A whole fix that moves the host to another branch of the driver, or to its other kind of module."""
    kind = "open" if open_module else "proprietary"
    what = f"driver {branch} with the {kind} module"
    if fix := platform_fix(node, what):
        return fix
    source = installation(node).source
    command = None
    if source == "runfile":
        command = f"sh NVIDIA-Linux-*-{branch}.*.run"
        if int(branch) >= FIRST_OPEN_METAPACKAGE:  # older installers lack the option
            command += f" --kernel-module-type={kind}"
    elif source == "ubuntu":
        command = install_command(node, [f"nvidia-driver-{branch}-server{'-open' * open_module}"])
    elif source == "nvidia":
        command = _switch_in_cuda_repository(node, int(branch), open_module)
    if command:
        return f"Drain the node, install {what}: {command}, and reboot"
    return f"Drain the node, install {what}, and reboot. If it comes from another repository, remove the old one first"


def reinstall_firmware(root: Root, version: str) -> str:
    """A whole fix that restores the GSP firmware. `root` is the node, or a driver container."""
    installed = installation(root)
    command = install_command(root, _firmware_packages(root, installed, version), reinstall=True)
    if not command:
        return reinstall_driver(root, version)
    return f"{command} && {initramfs_command(root)}"


def _module_packages(installed: Installation, kernel: str, version: str | None) -> list[str]:
    """Return the packages that give this kernel a module. Empty where their names are not known."""
    uses_open = any("-open" in name for name in installed.packages)
    if installed.source == "ubuntu":
        return [f"linux-modules-nvidia-{ubuntu_series(installed, version)}{'-open' * uses_open}-{kernel}"]
    if installed.source != "debian" or kernel.endswith("-pve"):
        return []
    series = "nvidia-open" if uses_open else debian_series(installed)
    return [f"linux-headers-{kernel}", f"{series}-kernel-dkms"]


def _switch_in_cuda_repository(node: Root, branch: int, open_module: bool) -> str | None:
    """Return the command that changes branch or module within NVIDIA's repository, if one is known."""
    manager, system = package_manager(node), known_distribution(node)
    if manager == "dnf" and version_key(system.version)[:1] in ((8,), (9,)):  # later releases have no module streams
        stream = "open" if open_module else "dkms"
        return f"dnf module switch-to nvidia-driver:{branch}-{stream}"
    if manager != "apt-get" or (open_module and branch < FIRST_OPEN_METAPACKAGE):
        return None
    name = "nvidia-open" if open_module else "cuda-drivers"
    if branch >= FIRST_PINNED_BRANCH:
        return f"apt-get install nvidia-driver-pinning-{branch} && apt-get install {name}"
    return f"apt-get install {name}-{branch}"


def _firmware_packages(root: Root, installed: Installation, version: str) -> list[str]:
    """Return the packages that hold the GSP firmware. Empty where their names are not known."""
    present = [name for name in installed.packages if "firmware" in name]
    if present:
        return [name for name in present if name.endswith(version)] or present
    if installed.source == "debian":
        return [f"firmware-{debian_series(installed)}-gsp"]
    if installed.source == "ubuntu":
        return [f"nvidia-firmware-{ubuntu_series(installed, version)}-{version}"]
    if installed.source == "nvidia" and package_manager(root) == "dnf":
        return [f"nvidia-kmod-common-{version}"]
    return []
