"""gpuvalidate slurm when its surroundings fail, with a stand-in for scontrol. test_real_slurm.py has the stories."""

import json
import re
import subprocess
import sys

import pytest

from gpuvalidate.gate.slurm.store import MOST_REPORTS, Store
from gpuvalidate.node.probes import surveys
from gpuvalidate.node.probes.probe import Probe
from gpuvalidate.report.model import Report
from tests.support.apps import Venv
from tests.support.command import run_main
from tests.support.history import remove_gpu
from tests.support.paths import STORED
from tests.support.slurm import renumber, run_job


def test_a_second_jobs_fault_must_heal_too(hooks, node, monkeypatch):
    node.cuda(wrong_result={1: True})
    monkeypatch.setenv("SLURM_JOB_GPUS", "1")
    assert hooks.run("prolog").status == 1
    monkeypatch.setenv("SLURM_JOB_GPUS", "0")
    assert hooks.run("epilog").status == 1
    node.nvml(processes={1: 1})
    assert "stays drained for cuda.wrong-result" in hooks.run("health-check").text
    assert hooks.is_drained


def test_a_lasting_fault_is_logged_and_saved_once(hooks):
    assert "FAIL health.ecc-errors" in hooks.run("health-check").text
    assert hooks.run("health-check")[::2] == (1, "")
    assert len(list(hooks.state.glob("slurm/reports/*"))) == 1


@pytest.mark.parametrize(
    "state", ["MIXED", "ALLOCATED", "IDLE+COMPLETING", "DOWN+NOT_RESPONDING", "IDLE+REBOOT_REQUESTED"]
)
def test_the_health_check_leaves_a_node_alone_that_is_not_idle(hooks, state):
    hooks.shown.write_text(f"   State={state} ThreadsPerCore=1\n")
    assert (hooks.run("health-check").status, hooks.is_drained) == (0, False)


def test_the_health_check_leaves_the_gpus_to_a_prolog(hooks):
    Store(hooks.state)
    hold = "import fcntl, sys; f = open(sys.argv[1], 'w+'); fcntl.lockf(f, fcntl.LOCK_SH); print(flush=True); input()"
    command = [sys.executable, "-c", hold, hooks.state / "slurm/gpus.lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as prolog:
        prolog.stdout.readline()
        assert (hooks.run("health-check").status, hooks.is_drained) == (0, False)
        prolog.communicate(b"\n")
    assert (hooks.run("health-check").status, hooks.is_drained) == (1, True)


def test_the_epilog_keeps_an_administrators_reason(hooks):
    hooks.shown.write_text("   State=MIXED+DRAIN\n   Reason=new fans [root@2026-01-01T00:00:00]\n")
    assert "keeps the reason that it already has: new fans\n" in hooks.run("epilog").text
    assert "new fans" in hooks.shown.read_text()


@pytest.mark.parametrize("mishap", ["damaged record", "no state directory"])
def test_without_a_record_the_node_is_drained_and_never_resumed(hooks, node, mishap):
    if mishap == "no state directory":
        hooks.state.write_text("a file")
    assert (hooks.run("prolog").status, hooks.is_drained) == (1, True)
    if mishap == "damaged record":
        (hooks.state / "slurm/drain.json").write_text("{")
    node.nvml()
    assert "resume it yourself" in hooks.run("health-check").text
    assert hooks.is_drained


def test_a_controller_that_is_away_is_named_and_the_next_check_resumes(hooks, node):
    hooks.run("prolog")
    node.nvml()
    (hooks.directory / "update-fails").touch()
    outcome = hooks.run("health-check")
    assert (outcome.status, "Unable to contact" in outcome.log) == (3, True), outcome
    (hooks.directory / "update-fails").unlink()
    assert (hooks.run("health-check").status, hooks.is_drained) == (0, False)


def test_only_the_latest_reports_are_kept(tmp_path):
    store = Store(tmp_path)
    paths = [store.keep_report(Report(node="", verdict="fail"), f"{number:03}") for number in range(MOST_REPORTS + 2)]
    assert sorted(tmp_path.glob("slurm/reports/*")) == paths[2:]


def test_wrong_usage_is_named(hooks, monkeypatch):
    assert "--state-dir is required" in run_main("slurm", "prolog").log
    monkeypatch.delenv("SLURMD_NODENAME")
    outcome = hooks.run("prolog")
    assert (outcome.status, "SLURMD_NODENAME is not set" in outcome.log) == (2, True)


FILE_ORDER = "Name=gpu File=/dev/nvidia[0-1]"


@pytest.fixture
def swapped(hooks, node):
    """A sound node whose GPU 1 has /dev/nvidia0."""
    renumber(node, [1, 0])
    node.link("/proc/self/ns/pid", "pid:[4026531836]")
    node.nvml()
    return hooks


@pytest.mark.parametrize(("gres", "tested"), [(FILE_ORDER, ["1"]), ("AutoDetect=nvml", ["0"]), ("", ["0", "1"])])
def test_the_prolog_tests_the_gpu_that_slurm_means(swapped, node, tmp_path, gres, tested):
    node.write("/etc/slurm/gres.conf", gres)
    node.cuda(trace=tmp_path / "calls", wrong_result={1: True})
    assert swapped.run("prolog").status == int("1" in tested)
    assert sorted(re.findall(r"CtxRetain (\d)", (tmp_path / "calls").read_text())) == tested


@pytest.mark.parametrize(
    ("gres", "gpu", "job", "status"),
    [
        (FILE_ORDER, 0, "", 0),
        (FILE_ORDER, 1, "", 1),
        (FILE_ORDER, 1, "12", 0),
        ("", 0, "", 3),
        ("", 0, "12", 0),
        ("", 0, "42", 1),
    ],
)
def test_the_epilog_drains_only_for_what_its_own_job_left(swapped, node, monkeypatch, gres, gpu, job, status):
    monkeypatch.setenv("SLURM_SCRIPT_CONTEXT", "epilog_slurmd")
    node.write("/etc/slurm/gres.conf", gres)
    run_job(node)
    node.process(7000, "python3", environ={"SLURM_JOB_ID": job})
    node.nvml(processes={gpu: 1})
    outcome = swapped.run("epilog", "--wait=0.01s")
    assert (outcome.status, swapped.is_drained) == (status, status == 1), outcome


def test_a_number_that_stands_for_no_gpu_selects_none(swapped, node):
    node.write("/etc/slurm/gres.conf", "Name=gpu File=/dev/nvidia[7,0]")
    node.nvml(processes=1)
    assert (swapped.run("epilog").status, swapped.is_drained) == (3, False)


def test_mig_instances_take_numbers_of_their_own(hooks, node, monkeypatch):
    node.write("/etc/slurm/gres.conf", "AutoDetect=nvml")
    node.nvml(sm=80, mig_instances={0: 3}, ecc_errors={1: 4})
    monkeypatch.setenv("SLURM_JOB_GPUS", "3")
    assert "GPU 1 has uncorrectable" in hooks.run("prolog").text


@pytest.mark.parametrize(
    ("nvml", "cuda", "code"),
    [
        ({}, {}, ""),
        ({"ecc_errors": 4}, {}, "health.ecc-errors"),
        ({}, {"wrong_result": 1}, "cuda.wrong-result"),
        ({}, {"init": 999}, "cuda.init-failed"),
        ({"lost": 1}, {}, "health.gpu-lost"),
        ({"gpus": 0}, {}, "driver.gpu-unseen"),
        ({"init": 999}, {}, "driver.nvml-error"),
        ({"gpus": 2, "nvmlDeviceGetHandleByIndex_v2": {1: 4}, "ecc_errors": 4}, {}, "health.ecc-errors"),
    ],
)
def test_the_prolog_judges_the_job_from_inside_its_cgroup(swapped, node, monkeypatch, nvml, cuda, code):
    """As under PrologFlags=RunInJob. The job has /dev/nvidia1, and NVML counts that GPU as number 0."""
    monkeypatch.setenv("SLURM_JOB_GPUS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.setattr(Probe, "refused_devices", lambda probe: {"/dev/nvidia0": "EPERM"})
    node.nvml(**{"gpus": 1, **nvml})
    node.cuda(gpus=1, **cuda)
    outcome = swapped.run("prolog", "--only=cuda,health", "--strict")
    assert (outcome.status, swapped.is_drained, code in outcome.text) == (int(bool(code)), bool(code), True), outcome


def test_the_epilog_drains_for_held_memory_until_it_is_free(swapped, node, monkeypatch):
    monkeypatch.setattr(surveys, "SECONDS_BETWEEN_LOOKS", 0)
    node.write("/etc/slurm/gres.conf", FILE_ORDER)
    node.nvml(used_mib={1: 12000})
    assert "FAIL cuda.memory-held" in swapped.run("epilog", "--wait=0.01s").text
    assert "resumed" not in swapped.run("health-check").text
    node.nvml()
    assert "resumed" in swapped.run("health-check").text


@pytest.mark.parametrize(("gpus", "drained"), [("0", False), ("0,1", True)])
def test_the_prolog_stops_a_job_that_was_given_a_gpu_which_is_gone(hooks, node, monkeypatch, gpus, drained):
    only = "--only=driver.remembered-gpus"
    node.write("/etc/slurm/gres.conf", FILE_ORDER)
    node.nvml()
    hooks.run("health-check", only)
    remove_gpu(node)
    monkeypatch.setenv("SLURM_JOB_GPUS", gpus)
    outcome = hooks.run("prolog", only)
    assert (outcome.status, hooks.is_drained) == (int(drained), drained), outcome


def test_a_drain_by_the_last_release_ends_only_when_the_leaked_process_is_gone(swapped, node):
    record = (STORED / "closed-by-8a3c90c/drain.json").read_text()
    (swapped.state / "slurm").mkdir(parents=True)
    (swapped.state / "slurm/drain.json").write_text(record)
    swapped.shown.write_text(
        f"   State=IDLE+DRAIN\n   Reason={json.loads(record)['reason']} [root@2026-01-01T00:00:00]\n"
    )
    node.process(7000, "python3")
    node.nvml(processes={0: 1})
    assert (swapped.run("health-check").status, swapped.is_drained) == (1, True)
    node.nvml()
    assert "resumed" in swapped.run("health-check").text


@pytest.mark.parametrize("named", [None, "toolkit", "glibc.toolkit-programs"])
def test_what_only_containers_need_is_left_out_unless_it_is_named(hooks, node, tmp_path, named):
    options = [f"--host-root={node.root}", f"--state-dir={hooks.state}", f"--json={tmp_path / 'report.json'}"]
    if named:
        options.append(f"--only=glibc,{named}")
    node.nvml()
    run_main("slurm", "health-check", *options)
    checks = json.loads((tmp_path / "report.json").read_text())["checks"]
    started = {
        name for each in checks if each["skip_kind"] != "not-selected" for name in (each["id"], each["validator"])
    }
    assert "glibc" in started
    assert started & {"toolkit", "devchar", "device-plugin", "glibc.toolkit-programs"} == {named} - {None}


@pytest.mark.parametrize("hook", ["prolog", "epilog", "health-check"])
def test_an_application_drains_no_node(hooks, node, monkeypatch, hook):
    node.nvml()
    Venv.within(node).torch("13.0")
    monkeypatch.setenv("VIRTUAL_ENV", "/opt/venv")
    outcome = hooks.run(hook, "--only=app", "--python=/opt/venv")
    assert (outcome.status, hooks.is_drained) == (0, False), outcome
