"""The simulated nodes are real enough to trust."""

import os
import stat
import subprocess
import sys

import pytest

from tests.support import elf, parts
from tests.support.node import MULTIARCH


def run_inside(node, program, *args):
    """Run one of the node's programs under the node's own loader and libc."""
    libraries = node / node.system_libdir
    command = [libraries / os.path.basename(elf.LOADER), "--library-path", libraries, node / program, *args]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("centos7", [False, True])
def test_programs_run_on_the_nodes_glibc(node, centos7):
    node.healthy(centos7=centos7)
    assert run_inside(node, "/usr/bin/nvidia-container-cli").stdout == "cli-version: 1.17.8\nlib-version: 1.17.8\n"
    assert run_inside(node, "/usr/bin/nvidia-smi").returncode == 0
    node.nvml(init=18)
    assert run_inside(node, "/usr/bin/nvidia-smi").returncode == 18


def test_a_newer_toolkit_really_fails_on_the_old_glibc(node):
    node.healthy(centos7=True).toolkit(needs_glibc_2_27=True)
    assert "GLIBC_2.27' not found" in run_inside(node, "/usr/bin/nvidia-container-cli").stderr


def test_the_cache_lists_the_driver(node):
    node.under_operator()
    cache = node / "/run/nvidia/driver/etc/ld.so.cache"
    listing = subprocess.check_output([parts.program("ldconfig"), "-p", "-C", cache], text=True)
    assert f"{MULTIARCH}/libcuda.so.1" in listing


def test_device_files_show_their_numbers_here_and_in_a_subprocess(node):
    node.mknod("/dev/nvidia-uvm", 509, 1, 0o660)
    found = os.lstat(node / "/dev/nvidia-uvm")
    assert (found.st_mode, found.st_rdev) == (stat.S_IFCHR | 0o660, os.makedev(509, 1))
    script = "import os, sys; print(os.stat(sys.argv[1]).st_rdev)"
    assert int(subprocess.check_output([sys.executable, "-c", script, node / "/dev/nvidia-uvm"])) == found.st_rdev
