"""The load test takes no GPU that is someone else's, and says which it left."""

import json
import re

import pytest

from tests.support.kubelet import CHECKPOINT, OTHER_POD, POD, give_to_pod, kubelet, run_pod
from tests.support.load import load_test
from tests.support.node import A100, P4
from tests.support.slurm import run_job


@pytest.fixture
def taken(node, tmp_path):
    """Runs the load test on two GPUs, and gives the indexes of those that got a context, and the outcome."""
    trace = tmp_path / "trace"
    node.healthy(model=P4).cuda(trace=trace)

    def run(*args):
        outcome = load_test(node, "--skip", "load.peer-copies", *args)
        indexes = set(re.findall(r"cuDevicePrimaryCtxRetain (\d)", trace.read_text()))
        return sorted(map(int, indexes)), outcome

    return run


def assert_second_left(result, reason):
    indexes, outcome = result
    assert (indexes, outcome.status) == ([0], 0), outcome
    assert re.search(rf"left out GPU 1 \(0000:28:00.0.*: {reason}", " ".join(outcome.text.split())), outcome


def test_a_busy_gpu_is_left(node, taken):
    node.nvml(processes={1: 1})
    assert_second_left(taken(), "busy")
    assert taken("--require-workload")[1].status == 3


def test_a_container_leaves_a_gpu_that_it_shares(node, taken):
    node.nvml(used_mib={1: 4000})
    assert_second_left(taken("--scope", "container"), "busy")


def test_with_no_free_gpu_the_run_is_undecided(node, taken):
    node.nvml(processes=1)
    indexes, outcome = taken()
    assert (indexes, outcome.status) == ([], 3)
    assert "no GPU is free: GPU 0" in outcome.check("load.run")["reason"]


def test_one_busy_mig_instance_keeps_the_whole_gpu(node, tmp_path):
    node.healthy(model=A100, gpus=1).nvml(mig_instances=2, processes=1)
    node.cuda(mig_instances=2, trace=tmp_path / "trace")
    assert load_test(node).status == 3
    assert "cuDevicePrimaryCtxRetain" not in (tmp_path / "trace").read_text()


@pytest.mark.parametrize("form", ["by NUMA node", "before 1.20", "time-sliced", "GKE"])
def test_an_idle_pods_gpu_is_left(node, taken, form):
    uuid = node.uuid(1)
    forms = {"by NUMA node": {"0": [uuid]}, "before 1.20": [uuid], "time-sliced": [f"{uuid}::3"], "GKE": ["nvidia1"]}
    give_to_pod(node, forms[form])
    run_pod(node, POD)
    assert_second_left(taken(), f"allocated to pod {POD}")


def test_a_pod_that_has_ended_holds_nothing(node, taken):
    give_to_pod(node, [node.uuid(1)])
    run_pod(node, OTHER_POD)
    assert taken()[0] == [0, 1]


def test_our_own_pods_gpu_is_taken(node, taken):
    give_to_pod(node, [node.uuid(1)])
    run_pod(node, POD)
    node.link("/proc/self", "3000")
    assert taken()[0] == [0, 1]


def test_a_checkpoint_that_cannot_be_read_frees_no_gpu(node, taken):
    kubelet(node).write(CHECKPOINT, "{")
    indexes, outcome = taken()
    assert (indexes, outcome.status) == ([], 3)


def test_a_dra_claims_gpu_is_left(node, taken):
    claims = {"1234": {"preparedDevices": [{"devices": [{"gpu": {"info": {"uuid": node.uuid(1)}}}]}]}}
    checkpoint = json.dumps({"v2": {"preparedClaims": claims}})
    kubelet(node).write("/var/lib/kubelet/plugins/gpu.nvidia.com/checkpoint.json", checkpoint)
    assert_second_left(taken(), "allocated to a DRA claim")


def test_a_slurm_jobs_gpu_is_left(node, taken):
    run_job(node, SLURM_JOB_GPUS="1")
    assert_second_left(taken(), "allocated to Slurm job 12")


def test_a_slurm_job_without_gpus_holds_none(node, taken):
    run_job(node, SLURM_NTASKS="4")
    assert taken()[0] == [0, 1]


def test_a_slurm_job_that_shows_no_task_may_hold_any(node, taken):
    run_job(node)
    assert taken()[0] == []


def test_a_slurm_job_that_shows_only_a_steps_gpus_may_hold_any(node, taken):
    run_job(node, SLURM_STEP_GPUS="0")
    assert taken()[0] == []


def test_inside_a_job_only_its_own_gpus_are_taken(node, taken, monkeypatch):
    run_job(node)
    monkeypatch.setenv("SLURM_JOB_ID", "13")
    monkeypatch.setenv("SLURM_JOB_GPUS", "1")
    assert taken()[0] == [1]
