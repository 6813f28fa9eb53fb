"""A fix names only the package manager and the packages that the node's own installation uses."""

import re

import pytest

from gpuvalidate.advice import module_packages, packages
from gpuvalidate.node.access.facts import Facts
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.driver.installation import installation

VERSION, KERNEL = "550.90.12", "6.8.0-45-generic"
COMMANDS = re.compile(r"apt-get|yum|dnf|zypper|pacman|dracut|update-initramfs|\.run\b")


def all_fixes(root):
    return [
        packages.reinstall_driver(root, VERSION),
        packages.reinstall_driver(root, None),
        packages.install_fabric_manager(root, VERSION),
        packages.rebuild_initramfs(root),
        module_packages.install_module(root, KERNEL, VERSION),
        module_packages.change_driver(root, 570, open_module=True),
        module_packages.reinstall_firmware(root, VERSION),
    ]


def root_of(node):
    return Root(str(node.root), Facts())


def dpkg(node, *names, version, maintainer="Somebody <a@example.org>", status="install ok installed"):
    node.mkdir("/var/lib/dpkg")
    for name in names:
        fields = f"Package: {name}\nStatus: {status}\nMaintainer: {maintainer}\nVersion: {version}\n\n"
        node.append("/var/lib/dpkg/status", fields)


@pytest.mark.parametrize(
    ("release", "word"),
    [
        ('ID="rhcos"\nID_LIKE="rhel fedora"', "GPU Operator"),
        ('ID="rhel"\nVARIANT_ID=coreos\nVERSION_ID="9.6"', "GPU Operator"),
        ("\ufeffID=fedora\r\nVARIANT_ID='CoreOS'\r\n", "GPU Operator"),
        ("ID=bottlerocket", "Bottlerocket"),
        ("ID=talos", "talosctl"),
        ("ID=flatcar\nID_LIKE=coreos", "nvidia-metadata"),
        ("ID=cos", "cos-extensions"),
        ("ID=nixos", "nixos-rebuild"),
    ],
)
def test_a_system_without_packages_is_given_no_package_command(node, release, word):
    node.write("/etc/os-release", release)
    fixes = all_fixes(root_of(node))
    assert not COMMANDS.search(" ".join(fixes))
    assert word in fixes[0]


@pytest.mark.parametrize(
    ("marker", "word"),
    [
        ("/dev/dxg", "On Windows"),
        ("/etc/nv_tegra_release", "JetPack"),
        ("/home/kubernetes/bin/nvidia/lib64/libcuda.so.1", "GKE"),
        ("/run/ostree-booted", "image"),
    ],
)
def test_a_platform_that_brings_the_driver_is_not_given_a_second_one(node, marker, word):
    node.os_release("ubuntu", "24.04")
    node.write(marker)
    fix = packages.reinstall_driver(root_of(node), VERSION)
    assert word in fix
    assert not COMMANDS.search(fix)


def test_a_replayed_file_without_the_facts_gives_general_fixes():
    fixes = all_fixes(Root("", Facts(replayed={})))
    assert not COMMANDS.search(" ".join(fixes))
    assert VERSION in fixes[0]


@pytest.mark.parametrize("series", ["550", "550-server"])
def test_ubuntu_keeps_its_series_beside_the_cuda_repository(node, series):
    node.os_release("ubuntu", "24.04", "debian")
    node.write("/etc/apt/sources.list.d/cuda-ubuntu2404-x86_64.list")
    dpkg(node, "libnvidia-compute-535", version="535.1-0ubuntu1", status="deinstall ok config-files")
    dpkg(node, f"libnvidia-compute-{series}", f"nvidia-driver-{series}-open", version=f"{VERSION}-0ubuntu0.24.04.1")
    root = root_of(node)
    assert f"--reinstall libnvidia-compute-{series} nvidia-utils-{series}." in packages.reinstall_driver(root, VERSION)
    assert module_packages.install_module(root, KERNEL, VERSION).endswith(f"nvidia-{series}-open-{KERNEL}")
    assert "'nvidia-fabricmanager-580=580.65.06-*'" in packages.install_fabric_manager(root, "580.65.06")


def test_nvidias_packages_on_ubuntu_get_none_of_ubuntus(node):
    node.os_release("ubuntu", "24.04", "debian")
    dpkg(node, "libnvidia-compute", version="590.48.01-0ubuntu1", maintainer="NVIDIA <cudatools@nvidia.com>")
    root = root_of(node)
    assert not re.search("-server|linux-modules|ubuntu-drivers", " ".join(all_fixes(root)))
    assert "--reinstall libnvidia-compute." in packages.reinstall_driver(root, "590.48.01")
    assert "apt-get install cuda-drivers-580" in module_packages.change_driver(root, 580, open_module=False)
    assert "nvidia-driver-pinning-590" in module_packages.change_driver(root, 590, open_module=True)


def test_debians_packages_get_none_of_nvidias(node):
    node.os_release("debian", "12")
    dpkg(node, "libnvidia-tesla-535-ml1", version="535.216.03-1~deb12u1")
    fixes = " ".join(all_fixes(root_of(node)))
    assert not re.search("cuda-drivers|nvidia-open-|nvidia-fabricmanager|libcuda1", fixes)
    for name in ("libnvidia-tesla-535-cuda1", "nvidia-tesla-535-kernel-dkms", "firmware-nvidia-tesla-535-gsp"):
        assert name in fixes


def test_packages_of_either_repository_are_only_reinstalled(node):
    node.os_release("debian", "12")
    node.write("/etc/apt/sources.list.d/cuda-debian12-x86_64.list")
    dpkg(node, "libcuda1", "libnvidia-$(reboot)", version="535.261.03-1")
    assert installation(root_of(node)) == ("unknown", ("libcuda1",))
    assert "--reinstall libcuda1." in packages.reinstall_driver(root_of(node), VERSION)


def test_rpm_fusion_and_nvidias_repository_are_told_apart(node):
    node.os_release("rocky", "9.4", "rhel")
    node.write("/etc/yum.repos.d/cuda-rhel9.repo")
    fixes = " ".join(all_fixes(root_of(node)))
    assert f"dnf install nvidia-driver-cuda-{VERSION}" in fixes
    assert "nvidia-driver:570-open" in fixes
    node.mkdir("/usr/share/licenses/xorg-x11-drv-nvidia")
    fixes = " ".join(all_fixes(root_of(node)))
    assert "dnf install xorg-x11-drv-nvidia-cuda" in fixes
    assert not re.search("nvidia-driver|nvidia-kmod-common|nvidia-fabric", fixes)


def test_the_run_installer_is_given_no_package(node):
    node.os_release("ubuntu", "24.04", "debian")
    node.write("/usr/bin/nvidia-uninstall")
    fixes = all_fixes(root_of(node))
    assert "apt-get" not in " ".join(fixes)
    assert f"sh NVIDIA-Linux-*-{VERSION}.run" in fixes[0]


def test_a_driver_that_dpkg_does_not_list_is_given_no_package(node):
    node.os_release("debian", "12")
    dpkg(node, "bash", version="5.2.15-2")
    assert "nvidia-kernel-dkms" in " ".join(all_fixes(root_of(node)))
    node.write("/usr/bin/nvidia-smi")
    assert "apt-get" not in " ".join(all_fixes(root_of(node)))
