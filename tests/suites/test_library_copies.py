"""A second driver on a platform that brings its own, and short library names that lead elsewhere."""

import pytest

from tests.support.node import MULTIARCH
from tests.support.platforms import gke, jetson, real_bottlerocket, real_talos, wsl2
from tests.support.twins import twins

OLD = "535.104.05"
SECOND, UNVERSIONED = "driver.second-driver", "driver.unversioned-library"


def install_linux_driver(node, first=False):
    """As libnvidia-compute does. With `first`, the loader takes it before the platform's."""
    node.nvml(OLD, MULTIARCH, init=9)
    node.cuda(OLD, MULTIARCH, init=100)
    node.library(f"{MULTIARCH}/libnvidia-ptxjitcompiler.so.{OLD}", "libnvidia-ptxjitcompiler.so.1")
    node.write("/var/lib/dpkg/status", f"Package: libnvidia-compute-535\nVersion: {OLD}-0ubuntu0.22.04.1\n")
    if not first:
        node.write("/etc/ld.so.conf.d/a.conf", f"{node.libdir}\n")
    node.ldconfig()


@pytest.mark.parametrize("layout", [wsl2, jetson])
@twins(SECOND, clues=[OLD, "linux-gnu/libcuda.so"], fix="^apt-get remove libnvidia-compute-535 ", warning=True)
def test_a_linux_driver_behind_the_platforms(node, broken, layout):
    layout(node)
    node.remove(f"{node.libdir}/libcuda.so")
    if broken:
        install_linux_driver(node)


@pytest.mark.parametrize("layout", [wsl2, jetson])
@twins(SECOND, clues=[OLD, r"libcuda\.so\.1"], fix="apt-get remove", workload=True)
def test_a_linux_driver_before_the_platforms(node, broken, layout):
    layout(node)
    if broken:
        install_linux_driver(node, first=True)


@twins(SECOND, clues=[OLD, "GKE"], warning=True)
def test_host_libraries_beside_gkes(node, broken):
    gke(node, "ubuntu")
    if broken:
        install_linux_driver(node, first=True)


def test_a_jetson_with_a_gpu_card_needs_the_linux_driver(node, validate):
    jetson(node)
    install_linux_driver(node, first=True)
    node.pci("0000:05:00.0", 0x26B1, 0x030000)
    assert validate(node, "--only", SECOND).check(SECOND)["status"] == "skipped"


def test_cuda_compat_is_no_second_driver(node, validate):
    wsl2(node)
    node.cuda(OLD, "/usr/local/cuda/compat")
    node.copy(node / f"/usr/local/cuda/compat/libcuda.so.{OLD}", f"{MULTIARCH}/libcuda.so.{OLD}")
    assert validate(node, "--only", SECOND).check(SECOND)["status"] == "passed"


@twins(UNVERSIONED, clues=["stub"], fix="Remove /usr/local/cuda/lib64/stubs from LD_LIBRARY_PATH", warning=True)
def test_only_the_short_name_is_a_stub(node, broken):
    inner = node.healthy().container()
    inner.cuda_stub()
    inner.remove("/usr/local/cuda/lib64/stubs/libcuda.so.1")
    return ["--container-root", inner.root, "--library-path", "/usr/local/cuda/lib64" + "/stubs" * broken]


@twins(UNVERSIONED, clues=[OLD], fix="^ln -sfn ", warning=True)
def test_the_short_name_leads_to_another_version(node, broken):
    folder, version = ("/opt/old", OLD) if broken else ("/usr/local/cuda/compat", "580.65.06")
    node.healthy().cuda(version, folder)
    node.link(f"{MULTIARCH}/libcuda.so", f"{folder}/libcuda.so.{version}")


@twins("driver.stale-ld-cache", clues=["/usr/lib/nvidia/tesla"], fix="variant of Bottlerocket", warning=True)
def test_bottlerockets_cache_lacks_the_driver(node, broken):
    real_bottlerocket(node)
    if broken:
        node.remove("/etc/ld.so.conf.d")
        node.ldconfig()


@pytest.mark.parametrize("damage", ["/usr/local/lib/libcuda.so.1", "/dev/nvidia0"])
def test_talos_is_given_no_shell_command(node, validate, damage):
    real_talos(node)
    node.remove(damage)
    [cause] = validate(node, "--only", "driver").causes
    assert cause["fix"].startswith("Drain the node, then run talosctl upgrade")
