"""Where a node's driver came from: a repository, the .run installer, or the platform itself."""

import re
from typing import Literal, NamedTuple

from msgspec import Struct

from gpuvalidate.node.access.facts import fact
from gpuvalidate.node.access.optional import if_known, if_recorded
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.system.machine import distribution, platform

Source = Literal[
    "driver-container",
    "wsl",
    "jetson",
    "gke",
    "image",  # the system has no package manager
    "runfile",
    "nvidia",  # NVIDIA's CUDA repository
    "debian",
    "ubuntu",
    "rpmfusion",
    "suse",
    "arch",
    "unknown",
]

GKE_DRIVER = "/home/kubernetes/bin/nvidia"
DPKG_STATUS = "/var/lib/dpkg/status"
DPKG_STATUS_LIMIT = 64 << 20
DRIVER_PACKAGE_NAME = re.compile(r"(?=.*(nvidia|libcuda|libnv|cuda-drivers))[a-z0-9][a-z0-9+.-]{1,99}")
DRIVER_PACKAGE_VERSION = re.compile(r"(\d+:)?\d{3}\.\d[\w.+~-]{0,60}")
NVIDIA_METAPACKAGE = re.compile(r"(cuda-drivers|nvidia-open)(-\d+)?")
DISTRIBUTION_BUILD = re.compile(r"[~+]deb\d|~bpo|ubuntu0\.|-server\b")
CUDA_REPOSITORY_FILES = (
    "/etc/apt/sources.list.d/cuda*",
    "/etc/apt/sources.list.d/nvidia-driver-local*",
    "/var/lib/apt/lists/*_compute_cuda_repos_*",
    "/etc/yum.repos.d/cuda*",
    "/etc/yum.repos.d/nvidia-driver-local*",
    "/etc/zypp/repos.d/cuda*",
)


class DebianPackage(Struct, frozen=True):
    name: str
    version: str
    by_nvidia: bool  # its maintainer's address is NVIDIA's


class Installation(NamedTuple):
    """On a node without a driver, `source` is the only place that it could come from, or unknown."""

    source: Source
    packages: tuple[str, ...] = ()  # the driver's installed packages, as far as they can be listed


@if_known(otherwise=Installation("unknown"))
def installation(root: Root) -> Installation:
    """How the driver in this root was installed. Unknown where that cannot be read, or a replayed file lacks it."""
    source = _source_without_packages(root)
    if source == "runfile" and _has_packaged_libraries(root):
        return Installation("unknown")  # both were used, and either may be a leftover
    if source:
        return Installation(source)
    family = distribution(root).family
    if family == "debian":
        return _from_apt(root, "debian")
    if family == "ubuntu":
        return _from_apt(root, "ubuntu")
    if family == "rhel":
        return _from_dnf(root)
    if family == "suse":
        return Installation("suse")
    if family == "arch":
        return Installation("arch", _pacman_packages(root))
    return Installation("unknown")


@if_recorded(otherwise=False)
def _has_packaged_libraries(root: Root) -> bool:
    installed = debian_driver_packages(root)
    return any(package.name.startswith(("libcuda1", "libnvidia-compute")) for package in installed)


def _source_without_packages(root: Root) -> Source | None:
    """Return the driver's source if no package manager installed it, and otherwise None."""
    if root.is_nested:
        return "driver-container"
    if platform(root) == "wsl":
        return "wsl"
    if platform(root) == "tegra":
        return "jetson"
    if distribution(root).family == "image":
        return "image"
    if root.stat("/usr/bin/nvidia-uninstall"):
        return "runfile"
    if root.stat("/run/ostree-booted"):
        return "image"
    if root.stat(f"{GKE_DRIVER}/lib64"):
        return "gke"
    return None


def _from_apt(root: Root, archive: Source) -> Installation:
    """Tell the distribution's packages from NVIDIA's.

    The distribution and NVIDIA use many of the same names, so a name alone does not tell them apart.
    """
    installed = debian_driver_packages(root)
    names = tuple(package.name for package in installed)
    if not installed and root.stat(DPKG_STATUS) and root.stat("/usr/bin/nvidia-smi"):
        return Installation("unknown")  # a driver that no package brought
    if any(package.by_nvidia or NVIDIA_METAPACKAGE.fullmatch(package.name) for package in installed):
        return Installation("nvidia", names)
    if any(DISTRIBUTION_BUILD.search(f"{package.name} {package.version}") for package in installed):
        return Installation(archive, names)
    if not _has_cuda_repository(root):
        return Installation(archive, names)
    if installed:
        return Installation("unknown", names)
    return Installation("nvidia")


def _from_dnf(root: Root) -> Installation:
    """Tell RPM Fusion's packages from NVIDIA's.

    The RPM database is not read: packages are known by their licence directories.
    """
    fusion = root.names("/usr/share/licenses", "xorg-x11-drv-nvidia*")
    if fusion or root.glob("/usr/src/akmods/nvidia*"):
        # negativo17's repository has akmods too, but NVIDIA's package names.
        if root.names("/usr/share/licenses", "nvidia-driver*"):
            return Installation("unknown")
        return Installation("rpmfusion", tuple(fusion))
    offers_fusion = root.glob("/etc/yum.repos.d/rpmfusion-nonfree*")
    if _has_cuda_repository(root) and (not offers_fusion or root.names("/usr/share/licenses", "nvidia-driver*")):
        return Installation("nvidia")
    return Installation("unknown")


def _pacman_packages(root: Root) -> tuple[str, ...]:
    """Return the names of the installed nvidia packages.

    Each installed package has a directory named NAME-VERSION-RELEASE.
    """
    return tuple(name.rsplit("-", 2)[0] for name in root.names("/var/lib/pacman/local", "nvidia*"))


def _has_cuda_repository(root: Root) -> bool:
    return any(root.glob(pattern) for pattern in CUDA_REPOSITORY_FILES)


@fact
def debian_driver_packages(root: Root) -> list[DebianPackage]:
    """The driver's packages that dpkg holds as installed, without those for 32-bit programs."""
    packages = []
    for paragraph in (root.text(DPKG_STATUS, DPKG_STATUS_LIMIT) or "").split("\n\n"):
        fields = dict(re.findall(r"^(Package|Status|Version|Maintainer|Architecture): (.*)", paragraph, re.MULTILINE))
        name, version = fields.get("Package", ""), fields.get("Version", "")
        removed = fields.get("Status", "").endswith(("config-files", "not-installed"))
        if removed or fields.get("Architecture") == "i386":
            continue
        if DRIVER_PACKAGE_VERSION.fullmatch(version) and DRIVER_PACKAGE_NAME.fullmatch(name):
            packages.append(DebianPackage(name, version, by_nvidia="@nvidia.com" in fields.get("Maintainer", "")))
    return packages


known_debian_driver_packages = if_known(otherwise=[])(debian_driver_packages)
