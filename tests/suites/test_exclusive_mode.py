"""A GPU in exclusive mode has one context. We take it only if no other job was given that GPU."""

import json
import re

import pytest

from tests.support.kubelet import CHECKPOINT, kubelet
from tests.support.slurm import renumber, run_job

EXCLUSIVE = 3


@pytest.fixture
def taken(node, validate, tmp_path):
    """Runs the kernel on two exclusive GPUs, and gives those that got a context, and the exit status."""
    trace = tmp_path / "trace"
    node.healthy().nvml(compute_mode=EXCLUSIVE)
    node.cuda(trace=trace)

    def run(*args):
        trace.write_text("")
        status = validate(node, "--only=cuda.kernel", *args).status
        return sorted(map(int, re.findall(r"cuDevicePrimaryCtxRetain (\d)", trace.read_text()))), status

    return run


def test_another_jobs_gpu_counts_as_busy(node, taken):
    assert taken("--require-workload") == ([0, 1], 0)
    renumber(node, [1, 0])
    node.write("/etc/slurm/gres.conf", "Name=gpu File=/dev/nvidia[0-1]\n")
    run_job(node, SLURM_JOB_GPUS="0")
    assert taken() == ([0], 0)
    assert taken("--require-workload", "--gpus=1") == ([], 3)
    node.nvml()
    assert taken() == ([0, 1], 0), "in the default mode our context refuses nobody"


def test_a_pods_gpu_is_left_except_from_inside(node, taken):
    entry = {"PodUID": "7d9f", "ResourceName": "nvidia.com/gpu", "DeviceIDs": [node.uuid(1)]}
    kubelet(node).write(CHECKPOINT, json.dumps({"Data": {"PodDeviceEntries": [entry]}}))
    assert taken() == ([0], 0)
    assert taken("--scope=container") == ([0, 1], 0)
    node.write(CHECKPOINT, "{")
    assert taken() == ([], 3)


def test_our_own_jobs_gpu_is_tested_unless_slurm_shares_it(node, taken, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "13")
    monkeypatch.setenv("SLURM_JOB_GPUS", "1")
    run_job(node)
    assert taken() == ([1], 0)
    monkeypatch.setenv("SLURM_SCRIPT_CONTEXT", "prolog_slurmd")
    assert taken() == ([1], 0)
    run_job(node, SLURM_JOB_GPUS="1")
    assert taken() == ([0], 0)


def test_jobs_that_proc_hides_may_have_any_gpu(node, taken):
    node.write("/etc/slurm/gres.conf", "AutoDetect=nvml\n")
    node.remove("/proc/1")
    assert taken() == ([], 3)
