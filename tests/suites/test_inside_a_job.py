"""Plain gpuvalidate with a job's variables, on a simulated node. test_real_slurm.py has real jobs and cgroups."""

import pytest

from gpuvalidate.node.probes.probe import Probe
from tests.support.command import run_main
from tests.support.inside import inside
from tests.support.slurm import renumber

ONLY = ("--only", "driver.nvml,cuda,health")
NO_PERMISSION = 4


@pytest.fixture
def job(node, monkeypatch):
    """job(**variables) puts the command inside a job on a node with four GPUs."""
    node.healthy(gpus=4)

    def enter(denied=(), **variables):
        for name, value in {"SLURM_JOB_ID": "42", **variables}.items():
            monkeypatch.setenv(name, value)
        refused = {f"/dev/nvidia{minor}": "EPERM" for minor in denied}
        monkeypatch.setattr(Probe, "refused_devices", lambda probe: refused)

    return enter


def used(node, outcome):
    """The indexes of the GPUs that ran a kernel."""
    assert outcome.status == 0, outcome
    return [index for index in range(node.gpus) if node.uuid(index) in outcome.report["inventory"]["workload_uuids"]]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_JOB_GPUS": "1,3", "CUDA_VISIBLE_DEVICES": "1,3"}, [1, 3]),
        ({"SLURM_JOB_GPUS": "1,3", "SLURM_STEP_GPUS": "3"}, [3]),
        ({"CUDA_VISIBLE_DEVICES": "2"}, [2]),
        ({}, [0, 1, 2, 3]),
        ({"CUDA_VISIBLE_DEVICES": "NoDevFiles"}, [0, 1, 2, 3]),
        ({"SLURM_JOB_GPUS": "1", "SLURM_SCRIPT_CONTEXT": "prolog_slurmd"}, [0, 1, 2, 3]),
        ({"SLURM_JOB_ID": "", "CUDA_VISIBLE_DEVICES": "2"}, [0, 1, 2, 3]),
    ],
)
def test_only_the_jobs_gpus_run_a_kernel(node, validate, job, variables, expected):
    job(**variables)
    assert used(node, validate(node, *ONLY)) == expected


def test_the_jobs_numbers_are_slurms_and_not_nvmls(node, validate, job):
    job(SLURM_JOB_GPUS="0")
    renumber(node, [2, 3, 1, 0])
    node.write("/etc/slurm/gres.conf", "Name=gpu File=/dev/nvidia[0-3]")
    assert used(node, validate(node, *ONLY)) == [3]


def test_a_gpu_that_slurm_does_not_manage_is_not_the_jobs(node, validate, job):
    job(denied=[2, 3], SLURM_JOB_GPUS="0")
    node.write("/etc/slurm/gres.conf", "Name=gpu File=/dev/nvidia[1-3]")
    node.nvml(gpus=2)
    assert used(node, validate(node, *ONLY)) == [1]


def test_uuids_name_the_jobs_gpus_and_the_option_overrides_them(node, validate, job):
    job(SLURM_JOB_GPUS="0", CUDA_VISIBLE_DEVICES=node.uuid(2))
    assert used(node, validate(node, *ONLY)) == [2]
    assert used(node, validate(node, *ONLY, "--gpus=1")) == [1]


@pytest.mark.parametrize(
    "nvml", [{"gpus": 1}, {"nvmlDeviceGetHandleByIndex_v2": dict.fromkeys([1, 2, 3], NO_PERMISSION)}]
)
def test_hidden_gpus_leave_the_run_decided_and_are_still_counted(node, validate, job, nvml):
    job(denied=[1, 2, 3], SLURM_JOB_GPUS="0", CUDA_VISIBLE_DEVICES="0")
    node.nvml(**nvml)
    outcome = validate(node, "--expect-gpus=4")
    assert (used(node, outcome), outcome.warning_codes, outcome.report["scope"]) == ([0], [], "node"), outcome


def test_a_job_that_is_denied_its_own_gpu_is_undecided(node, validate, job):
    job(denied=[1, 2, 3], SLURM_JOB_GPUS="0,1")
    node.nvml(gpus=1)
    assert validate(node, *ONLY).status == 3


def test_a_gpu_that_is_missing_and_not_hidden_is_still_a_cause(node, validate, job):
    job(denied=[2, 3], SLURM_JOB_GPUS="0,1")
    node.nvml(gpus=1)
    assert validate(node, *ONLY).codes == ["driver.gpu-unseen"]


def test_a_gpu_that_slurm_names_and_the_node_lacks_is_no_pass(node, validate, job):
    job(SLURM_JOB_GPUS="7")
    outcome = validate(node, *ONLY)
    assert (outcome.status, "Slurm gave this job the GPU 7" in outcome.text) == (3, True), outcome


def test_a_capture_made_in_a_job_replays_outside_it(node, validate, job, tmp_path, monkeypatch):
    job(SLURM_JOB_GPUS="2")
    assert run_main("capture", tmp_path / "job.json.gz", "--host-root", node.root, *ONLY).status == 0
    monkeypatch.delenv("SLURM_JOB_ID")
    assert used(node, validate(None, "--replay", tmp_path / "job.json.gz")) == [2]


def test_container_scope_ignores_slurms_variables(node, validate, monkeypatch):
    arguments = inside(node)
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    monkeypatch.setenv("SLURM_JOB_GPUS", "5")
    assert used(node, validate(node, *arguments)) == [0, 1]
