"""A rehearsal of scripts/real_gpu.py on a simulated node, from wheels alone."""

import argparse
import importlib.util
import json
import os
import platform
import re
import runpy
import subprocess
import sys

import pytest

from gpuvalidate.load.device_run import MEMORY_ENDS
from tests.support.command import run_main
from tests.support.load import ONLY_LOAD
from tests.support.paths import PROJECT

SCRIPTS = PROJECT / "scripts"
NVIDIA_SMI = """#!/bin/sh
cat <<END
<?xml version="1.0" ?>
<nvidia_smi_log>
  <driver_version>{node.version}</driver_version>
  <attached_gpus>1</attached_gpus>
  <gpu id="0000{node.addresses[0]}">
    <product_name>{node.model.name}</product_name>
    <uuid>{uuid}</uuid>
    <persistence_mode>Enabled</persistence_mode>
    <compute_mode>{mode}</compute_mode>
    <temperature><gpu_temp>61 C</gpu_temp></temperature>
  </gpu>
</nvidia_smi_log>
END
"""
# The GPU draws power only while products are queued.
TORCH = """
import pathlib, time, types
uint8 = float16 = None
loaded, times = pathlib.Path("{loaded}"), open("{loaded}.times", "w", buffering=1)
class Tensor:
    def copy_(self, source): pass
    def __matmul__(self, other):
        loaded.touch()
        print(time.monotonic(), file=times)
def randn(*sizes, **options): return Tensor()
randint = empty_like = randn
def synchronize():
    time.sleep(0.01)
    loaded.unlink(missing_ok=True)
device = types.SimpleNamespace(uuid="{uuid}")
cuda = types.SimpleNamespace(synchronize=synchronize, get_device_properties=lambda index: device)
"""


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


def nvidia_smi(node, path, mode="Default"):
    path.write_text(NVIDIA_SMI.format(node=node, uuid=node.uuid(0), mode=mode))
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(("mode", "status", "verdict"), [("Default", 0, "same"), ("Prohibited", 1, "DIFFERENT")])
def test_a_field_that_nvidia_smi_prints_otherwise_is_named(node, tmp_path, mode, status, verdict):
    node.healthy(gpus=1)
    capture, printed = tmp_path / "capture.json.gz", tmp_path / "smi.xml"
    assert run_main("capture", capture, "--host-root", node.root, "--only", "driver.nvml").status == 0
    printed.write_bytes(subprocess.check_output(nvidia_smi(node, tmp_path / "nvidia-smi", mode)))
    done = python(SCRIPTS / "compare_nvml.py", capture, printed)
    verdicts = {line.partition(": ")[0].split()[-1]: line.split()[0] for line in done.stdout.splitlines()}
    assert done.returncode == status, done.stdout + done.stderr
    assert (verdicts["compute_mode"], verdicts["uuid"], verdicts["temperature"]) == (verdict, "same", "changed")


@pytest.fixture
def trial(tmp_path, monkeypatch):
    """A trial whose package is this one, and whose PyTorch is tmp_path/torch.py."""
    options = argparse.Namespace(results=tmp_path, host_root=None, load_test="1s")
    trial = runpy.run_path(str(SCRIPTS / "real_gpu.py"))["Trial"](options, tmp_path)
    trial.python = sys.executable
    (tmp_path / "torch.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return trial


def test_the_first_gpu_is_held_to_its_share_of_pytorch(trial, tmp_path, monkeypatch):
    values = [("memory-bandwidth", "gpu a", 2850), ("memory-bandwidth", "gpu b", 1), ("tensor-fp16", "gpu a", 350)]
    ours = [{"name": name, "subject": subject, "value": value} for name, subject, value in values]
    conditions = {"gpu a": {"during": {"most_watts": 610, "power_limit": 700}}, "gpu b": {"during": {"most_watts": 1}}}
    (tmp_path / "load.json").write_text(
        json.dumps({"measurements": ours, "inventory": {"load_conditions": conditions}})
    )
    theirs = {"memory-bandwidth": 3000, "tensor-fp16": 700, "median_watts": 690, "most_watts": 702}
    outputs = iter(["22.5\n", f"a warning\n{json.dumps(theirs)}\n"])
    monkeypatch.setattr(trial, "run", lambda *_: next(outputs))
    assert trial.beside_pytorch() == (
        "memory-bandwidth 2850 against 3000: 95%, the target of 90% is met; "
        "tensor-fp16 350 against 700: 50%, the target of 60% is MISSED; "
        "median power not measured against 690 W; highest power 610 W against 702 W; power limit 700 W; "
        "PyTorch's power is of 22.5 s"
    )


@pytest.mark.parametrize(("code", "theirs"), [(0, "650 W"), (3, "not measured")])
def test_pytorchs_gpu_is_sampled_for_as_long_as_our_arithmetic(trial, node, tmp_path, monkeypatch, code, theirs):
    node.healthy(gpus=1).nvml(watts=280)
    run_main("--host-root", node.root, *ONLY_LOAD, "--json", tmp_path / "load.json")
    loaded = tmp_path / "loaded"
    node.nvml(gpus=2, watts={1: f"70 then 650 {loaded}"}, nvmlDeviceGetPowerUsage=code)
    (tmp_path / "torch.py").write_text(TORCH.format(uuid=node.uuid(1).removeprefix("GPU-"), loaded=loaded))
    (tmp_path / "libnvidia-ml.so.1").symlink_to((node / f"{node.libs}/libnvidia-ml.so.1").resolve())
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))

    summary = trial.beside_pytorch()
    assert f"highest power 280 W against {theirs}; power limit 300 W" in summary
    assert re.search(f"median power [^;]+ against {theirs};", summary)
    if not code:
        products = [float(line) for line in (tmp_path / "loaded.times").read_text().split()]
        assert products[-1] - products[0] >= 0.9 * (1 - MEMORY_ENDS)


@pytest.mark.e2e
def test_every_step_runs_offline_and_a_skipped_gpu_test_is_no_pass(node, tmp_path):
    script, wheels, results = SCRIPTS / "real_gpu.py", tmp_path / "wheels", tmp_path / "results"
    version = "{}.{}".format(*sys.version_info)
    fetched = python(script, "--fetch-wheels", wheels, "--python", version, "--arch", platform.machine())
    assert fetched.returncode == 0, fetched.stderr

    node.healthy(gpus=1)
    arguments = ["--wheels", wheels, "--host-root", node.root, "--nvidia-smi", nvidia_smi(node, tmp_path / "smi")]
    done = python(script, results, *arguments, "--load-test", "0.01s")
    summary = (results / "summary.txt").read_text()
    failed = [line for line in summary.splitlines() if not line.startswith("ok ")]
    expected = []
    if not importlib.util.find_spec("torch"):
        expected += ["FAIL  PyTorch: .* has no PyTorch", "FAIL  application: .* has no PyTorch"]
    if not os.path.exists("/proc/driver/nvidia/version"):
        expected.append("FAIL  gpu tests: .*skipped.*")
    assert re.fullmatch("\n".join(expected), "\n".join(failed)), summary
    assert done.returncode == bool(expected)
    assert "ok    load test: two runs differ by 0.0% at most" in summary
    left = {"node.json", "container.json", "capture.json.gz", "nvidia-smi.xml", "load.json", "load-again.json"}
    assert set(os.listdir(results)) == {*left, "summary.txt", "log.txt"}
