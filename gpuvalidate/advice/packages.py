"""What to type to install the driver's libraries and programs on this node.

Nothing here raises. Where the node's installation is not known, a fix is in general words and names no package.
"""

import re
import shlex
from collections.abc import Sequence

from gpuvalidate.advice.platforms import platform_fix
from gpuvalidate.advice.pods import recreate_pod
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.driver.installation import (
    Installation,
    installation,
    known_debian_driver_packages,
)
from gpuvalidate.node.driver.libraries import driver_file
from gpuvalidate.node.system.machine import known_distribution, version_key

DRAIN_AND_REBOOT = "Drain the node and reboot it"
DRIVER_POD = "app.kubernetes.io/component=nvidia-driver"
RESTART_DRIVER_POD = f"Drain the node, then recreate its driver pod: {recreate_pod(DRIVER_POD)}"
SAME_SOURCE = "from the repository or installer that the rest of the driver came from"

REBUILD_INITRAMFS = {
    "ubuntu": "update-initramfs -u -k all",
    "debian": "update-initramfs -u -k all",
    "arch": "mkinitcpio -P",
    "rhel": "dracut --force --regenerate-all",
    "suse": "dracut --force --regenerate-all",
}
REINSTALL = {
    "apt-get": "apt-get install --reinstall {names}",
    "zypper": "zypper install --force {names}",
    "pacman": "pacman -S {names}",
}
USER_SPACE_PACKAGE = re.compile(r"^lib|-utils|-smi$|^nvidia-driver-cuda$")
FABRIC_MANAGER_RENAMED = 580  # the branch from which NVIDIA's repositories use one name for it


def package_manager(root: Root) -> str | None:
    """apt-get, dnf, yum, tdnf, zypper or pacman. None on a system that takes no packages, or an unknown one."""
    system = known_distribution(root)
    if installation(root).source == "image" or "micro" in system.id:  # SUSE's Micro systems have a read-only root
        return None
    if system.family != "rhel":
        return {"debian": "apt-get", "ubuntu": "apt-get", "suse": "zypper", "arch": "pacman"}.get(system.family)
    if system.id in ("azurelinux", "mariner"):
        return "tdnf"
    if version_key(system.version)[:1] in ((2,), (7,)):  # Amazon Linux 2, and RHEL 7 with its rebuilds
        return "yum"
    return "dnf"


def install_command(root: Root, names: Sequence[str], reinstall: bool = False) -> str | None:
    """The command that installs these packages and, with `reinstall`, restores their files. None without a manager."""
    manager, quoted = package_manager(root), shlex.join(names)
    if not manager or not names:
        return None
    if manager == "pacman" or (reinstall and manager in REINSTALL):
        return REINSTALL[manager].format(names=quoted)
    if reinstall:
        return f"{manager} install {quoted} && {manager} reinstall {quoted}"
    return f"{manager} install {quoted}"


def rebuild_initramfs(root: Root) -> str:
    """A command, or words in lower case where none is known. `initramfs_command` tells which."""
    return initramfs_command(root) or "rebuild the initramfs, or the node's image"


def initramfs_command(root: Root) -> str | None:
    """The command that rebuilds the initramfs of every kernel. None where it is part of an image, or unknown."""
    if not package_manager(root):
        return None
    return REBUILD_INITRAMFS.get(known_distribution(root).family)


def reinstall_driver(root: Root, version: str | None) -> str:
    """A whole fix that restores the driver's libraries and programs. `root` is the node, or a driver container."""
    if root.is_nested:
        return RESTART_DRIVER_POD
    if fix := platform_fix(root, driver_words(version)):
        return fix
    installed = installation(root)
    if installed.source == "runfile":
        return f"Drain the node, then run the installer again: sh {runfile(version)}"
    if command := _reinstall_command(root, installed, version):
        return f"Drain the node, then: {command}. Reboot if that changes the driver's version"
    return f"Drain the node, then install {driver_words(version)} again, in the way that it was first installed"


def remove_driver(root: Root, file: str) -> str:
    """A whole fix that removes a Linux driver from a platform that brings its own. `file` is one of its libraries."""
    library = driver_file(file)
    installed = known_debian_driver_packages(root)
    packages = [package.name for package in installed if library and library.version in package.version]
    if packages:
        step = f"{shlex.join(['apt-get', 'remove', *packages])} (read what else it would remove), then run ldconfig"
    elif root.known_to_exist("/usr/bin/nvidia-uninstall"):
        step = "nvidia-uninstall && ldconfig"
    else:
        step = f"Remove the driver package that owns {shlex.quote(file)}, then run ldconfig"
    return f"{step}. Install only cuda-toolkit packages here: the cuda and cuda-drivers packages bring the driver back"


def install_fabric_manager(root: Root, version: str) -> str:
    """The step that installs the fabric manager of exactly this version. The caller adds how to start it."""
    what = f"fabric manager {version}"
    if root.is_nested:
        return f"Use a driver image that holds {what}. {RESTART_DRIVER_POD}"
    if fix := platform_fix(root, what):
        return fix
    command = install_command(root, _fabric_manager_packages(root, version))
    return command or f"Install {what} from NVIDIA, and keep the driver at that version"


def driver_words(version: str | None) -> str:
    """Such as "driver 550.90.12", or "the NVIDIA driver"."""
    if version:
        return f"driver {version}"
    return "the NVIDIA driver"


def runfile(version: str | None) -> str:
    """A shell pattern for the file of NVIDIA's installer."""
    if version:
        return f"NVIDIA-Linux-*-{shlex.quote(version)}.run"
    return "NVIDIA-Linux-*.run"


def branch_of(version: str | None) -> int:
    """550 for 550.90.12, and 0 where the version is not known."""
    return next(iter(version_key(version or "")), 0)


def ubuntu_series(installed: Installation, version: str | None) -> str | None:
    """The part of Ubuntu's package names that tells the driver, such as 550 or 550-server."""
    for name in installed.packages:
        if found := re.fullmatch(r"(?:libnvidia-compute|nvidia-kernel-common|nvidia-utils)-(\d+(?:-server)?)", name):
            return found[1]
    if version:
        return f"{branch_of(version)}-server"
    return None


def _reinstall_command(root: Root, installed: Installation, version: str | None) -> str | None:
    """Return the command that restores the driver's libraries and programs, if one is known."""
    manager = package_manager(root)
    if installed.source == "ubuntu" and not ubuntu_series(installed, version):
        return "ubuntu-drivers install --gpgpu"
    needed = _compute_packages(installed, version, manager)
    if manager in ("dnf", "yum") and needed:
        return f"{install_command(root, needed)} && {manager} reinstall '*nvidia*'"
    present = [name for name in installed.packages if USER_SPACE_PACKAGE.search(name)]
    return install_command(root, list(dict.fromkeys([*needed, *present])), reinstall=True)


def _compute_packages(installed: Installation, version: str | None, manager: str | None) -> list[str]:
    """The packages that bring CUDA, NVML and nvidia-smi. Empty where their names are not known."""
    if installed.source == "ubuntu":
        series = ubuntu_series(installed, version)
        return [f"libnvidia-compute-{series}", f"nvidia-utils-{series}"]
    if installed.source == "debian":
        return _debian_compute_packages(installed)
    if installed.source == "rpmfusion":
        return _rpmfusion_compute_packages(installed)
    if installed.source == "nvidia" and manager == "dnf" and version:
        return [f"nvidia-driver-cuda-{version}"]
    if installed.source == "suse" and 525 <= branch_of(version) <= 580:
        return [f"nvidia-compute-G06={version}", f"nvidia-compute-utils-G06={version}"]
    if installed.source == "arch" and not installed.packages:
        return ["nvidia-utils"]
    return []


def debian_series(installed: Installation) -> str:
    """The part of Debian's package names that tells the driver: nvidia, nvidia-tesla, nvidia-tesla-470 and so on."""
    for name in installed.packages:
        if found := re.search(r"nvidia-tesla(-\d{3})?", name):
            return found[0]
    return "nvidia"


def _debian_compute_packages(installed: Installation) -> list[str]:
    series = debian_series(installed)
    cuda = "libcuda1" if series == "nvidia" else f"lib{series}-cuda1"
    return [cuda, f"lib{series}-ml1", f"lib{series}-ptxjitcompiler1", f"{series}-smi"]


def _rpmfusion_compute_packages(installed: Installation) -> list[str]:
    for name in installed.packages:
        if found := re.match(r"xorg-x11-drv-nvidia(-\d{3}xx)?", name):
            return [f"{found[0]}-cuda"]
    return []


def _fabric_manager_packages(root: Root, version: str) -> list[str]:
    """Return the fabric manager's package of this version. Only Ubuntu and NVIDIA have one."""
    source, branch = installation(root).source, branch_of(version)
    if source not in ("ubuntu", "nvidia"):
        return []
    renamed = source == "nvidia" and branch >= FABRIC_MANAGER_RENAMED
    if package_manager(root) == "apt-get":
        name = "nvidia-fabricmanager" if renamed else f"nvidia-fabricmanager-{branch}"
        return [f"{name}={version}-*"]
    if renamed:
        return [f"nvidia-fabricmanager-{version}"]
    return [f"nvidia-fabric-manager-{version}"]
