"""gpuvalidate slurm when its surroundings fail, with a stand-in for scontrol. test_real_slurm.py has the stories."""

import os
import subprocess
import sys

import pytest

from gpuvalidate.results.report import Report
from gpuvalidate.slurm.store import MOST_REPORTS, Store
from tests.support.command import run_main

SCONTROL = """#!/bin/sh
cd "$(dirname "$0")"
[ ! -e "$1-fails" ] || { echo "Unable to contact slurm controller" >&2; exit 1; }
case $1:$3 in
show:*) cat shown ;;
update:State=DRAIN) printf '   State=IDLE+DRAIN\\n   %s [root@2026-01-01T00:00:00]\\n' "$4" >shown ;;
update:State=UNDRAIN) echo '   State=IDLE' >shown ;;
esac
"""


class Hooks:
    def __init__(self, node, directory):
        self.node, self.directory = node, directory
        self.shown, self.state = directory / "shown", directory / "state"
        self.shown.write_text("   State=IDLE\n")
        (directory / "scontrol").write_text(SCONTROL)
        (directory / "scontrol").chmod(0o755)

    def run(self, hook, *more):
        only = "--only=driver.nvml,health.ecc,cuda.kernel"
        return run_main("slurm", hook, f"--host-root={self.node.root}", f"--state-dir={self.state}", only, *more)

    @property
    def is_drained(self):
        return "DRAIN" in self.shown.read_text()


@pytest.fixture
def hooks(node, tmp_path, monkeypatch):
    """A node whose GPU 0 has ECC errors, with a job on that GPU."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    for name, value in {"SLURMD_NODENAME": "gpu-7", "SLURM_JOB_ID": "42", "SLURM_JOB_GPUS": "0"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("SLURM_SCRIPT_CONTEXT", "prolog_slurmd")
    node.healthy().nvml(ecc_errors={0: 4})
    return Hooks(node, tmp_path)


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


@pytest.mark.parametrize("mishap", ["damaged record", "no state directory", "state unknown"])
def test_without_a_record_the_node_is_drained_and_never_resumed(hooks, node, mishap):
    if mishap == "no state directory":
        hooks.state.write_text("a file")
    if mishap == "state unknown":
        (hooks.directory / "show-fails").touch()
    assert (hooks.run("prolog").status, hooks.is_drained) == (1, True)
    (hooks.directory / "show-fails").unlink(missing_ok=True)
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
