"""The bundle for arm64, as on Grace machines: built here, and run under qemu-user."""

import json
import subprocess
import sys

import pytest

from tests.e2e.kube import PROJECT
from tests.support import arm64

pytestmark = pytest.mark.e2e


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    arm64.require()
    dist = tmp_path_factory.mktemp("arm64")
    subprocess.run([sys.executable, PROJECT / "packaging/bundle.py", "--arch=aarch64", "--output", dist], check=True)
    (tarball,) = dist.glob("gpuvalidate-*-linux-aarch64.tar.gz")
    subprocess.run(["tar", "-xzf", tarball, "-C", dist], check=True)
    return dist / "gpuvalidate/bin/gpuvalidate"


def test_it_is_for_arm64_and_its_libraries_load(command):
    script = "import ctypes, kubernetes, lzma, msgspec, platform, ssl, yaml; print(platform.machine())"
    done = arm64.emulated(command.parents[1] / "python/bin/python3", "-Ic", script)
    assert done.stdout == "aarch64\n", done.stderr


def test_the_demo_runs(command):
    done = arm64.emulated(command, "demo", "jail")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "driver.empty-library-wins" in done.stdout


def test_an_arm64_node_passes_until_a_library_is_damaged(command, tmp_path):
    arm64.healthy_node(tmp_path)
    done = arm64.emulated(command, "--host-root", tmp_path, "--require-workload", "--json=-")
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    passed = {check["validator"] for check in report["checks"] if check["status"] == "passed"}
    assert {"driver", "toolkit", "glibc", "cuda", "health"} <= passed
    assert report["warnings"] == []

    (tmp_path / "usr/lib/aarch64-linux-gnu/libcuda.so.570.124.06").write_bytes(b"")
    done = arm64.emulated(command, "--host-root", tmp_path, "--only=driver")
    assert done.returncode == 1, done.stdout + done.stderr
    assert "libcuda.so" in done.stdout
