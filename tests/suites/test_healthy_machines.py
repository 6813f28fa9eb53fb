"""Traits of real, healthy machines that must raise no alarm."""

import ctypes
import errno
import os
from types import SimpleNamespace

import pytest

from gpuvalidate.node.access.child import Child
from gpuvalidate.node.access.facts import Facts
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.driver.layout import Driver
from gpuvalidate.node.driver.libraries import CUDA, opened_by_cuda
from gpuvalidate.node.kernel import devices
from gpuvalidate.node.probes.probe import library_to_probe
from gpuvalidate.node.probes.scratch_dev import enter_scratch_dev
from tests.support.inside import inside
from tests.support.node import H100, MULTIARCH
from tests.support.twins import twins


@twins("driver.device-permissions", clues=["/dev/nvidia1"], fix="--group-add")
def test_a_device_cgroup_is_not_a_file_mode(node, broken, monkeypatch):
    def access(path, mode):
        ctypes.set_errno(errno.EACCES if broken else errno.EPERM)
        return -path.endswith(b"/nvidia1")

    monkeypatch.setattr(devices, "libc", SimpleNamespace(access=access))
    return [*inside(node), "--only", "driver.container-devices"]


def test_gvisor_shows_little_of_the_kernel(node, validate):
    args = inside(node.set(model=H100, gpus=1))
    node.remove("/proc/modules", "/proc/devices", "/proc/driver/nvidia/version", "/proc/driver/nvidia/gpus")
    node.remove("/proc/sys/kernel/osrelease", "/sys/module", "/sys/bus/pci", "/dev/kmsg", "/dev/nvidia0")
    node.mknod("/dev/nvidia5", 195, 5)
    node.nvml(nvmlDeviceGetTemperature=999)
    outcome = validate(node, *args)
    assert (outcome.status, outcome.warning_codes) == (0, []), outcome
    assert outcome.report["inventory"]["workload"]["tested"] == 1


@twins("health.pcie-width", warning=True)
def test_a_virtual_machine_cannot_see_its_slot(node, broken):
    node.healthy().write(f"{node.pci_folder(node.addresses[0])}/current_link_width", "8\n")
    node.write("/proc/cpuinfo", f"processor\t: 0\nflags\t\t: fpu {'vmx' if broken else 'hypervisor'} lahf_lm\n")
    return ["--only", "health"]


@pytest.mark.parametrize(("version", "status"), [("470.82.01", 0), ("550.90.12", 1)])
def test_an_image_that_was_committed_under_another_driver(node, validate, version, status):
    inner = node.healthy().container()
    inner.write(f"{MULTIARCH}/libnvcuvid.so.{version}")
    inner.link(f"{MULTIARCH}/libnvcuvid.so.1", f"libnvcuvid.so.{version}")
    outcome = validate(node, "--only", "driver", "--container-root", inner.root)
    assert (outcome.status, outcome.codes + outcome.warning_codes) == (status, ["driver.library-damaged"]), outcome


@twins("driver.library-missing", clues=["libcuda"])
def test_a_vgpu_host_has_no_libcuda(node, broken):
    node.healthy().remove(f"{MULTIARCH}/libcuda.*")
    if not broken:
        node.library(f"{MULTIARCH}/libnvidia-vgpu.so.{node.version}", f"libnvidia-vgpu.so.{node.version}")
        node.nvml(virtualization=3)
    node.ldconfig()


@pytest.mark.parametrize(("code", "causes"), [(18, []), (10, ["health.xid"])])
def test_an_old_xid_counts_only_against_a_gpu_that_was_asked(node, validate, monkeypatch, code, causes):
    monkeypatch.setattr("gpuvalidate.node.probes.probe.Probe.refused_devices", lambda probe: {})
    node.healthy().nvml(init=code)
    node.log("NVRM: Xid (PCI:0000:28:00): 119, Timeout waiting for RPC from GSP")
    node.write("/proc/uptime", "900000.00 1.00\n")
    assert validate(node, "--only", "health.xid").codes == causes


@twins("health.recovery-action", clues=["reboot"])
def test_a_newer_recovery_action(node, broken):
    node.healthy(gpus=1).nvml(recovery_action=7 if broken else 0)
    return ["--only", "health"]


def test_what_libcuda_opens_by_name_is_preloaded(node):
    node.healthy().library(f"{MULTIARCH}/{(name := f'libnvidia-gpucomp.so.{node.version}')}", name)
    root = Root(str(node.root), Facts())
    library = library_to_probe(root, Driver(root), CUDA, False, *opened_by_cuda(node.version))
    assert f"{MULTIARCH}/{name}" in library.files[:-1]


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="no /dev/shm")
def test_a_probe_keeps_the_shared_memory_of_an_mps_server():
    inside_it = Child(lambda: os.stat("/dev/shm").st_dev if enter_scratch_dev({}) else None, 10).result(int | None)
    if inside_it is None:
        pytest.skip("a private /dev is not permitted here")
    assert inside_it == os.stat("/dev/shm").st_dev
