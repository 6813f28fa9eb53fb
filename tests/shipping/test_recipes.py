"""The files in examples/, run as their hosts would run them, on a simulated node."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from gpuvalidate.kube.nodes import UPGRADE_STATE
from tests.support import parts
from tests.support.apiserver import ApiServer, gpu_node
from tests.support.apps import Venv
from tests.support.command import COMMAND, run_main
from tests.support.daemons import Daemon

EXAMPLES = Path(__file__).parents[2] / "examples"
BUNDLE = "/opt/gpuvalidate/bin"


@pytest.fixture
def here(node, monkeypatch):
    monkeypatch.setenv("GPUVALIDATE_HOST_ROOT", str(node.root))
    return node.healthy()


def with_own_directories(text, directory):
    """The recipe, with its state and config where they cannot meet this machine's."""
    return text.replace("/var/lib/gpuvalidate", f"{directory}/state").replace("/etc/gpuvalidate", f"{directory}/etc")


def unit(name, directory):
    lines = with_own_directories((EXAMPLES / "systemd" / name).read_text(), directory).splitlines()
    return dict(line.split("=", 1) for line in lines if "=" in line and not line.startswith("#"))


def test_node_problem_detector_gets_its_three_states(here, monkeypatch):
    config = json.loads((EXAMPLES / "node-problem-detector/gpuvalidate-monitor.json").read_text())
    (rule,) = config["rules"]
    assert rule["condition"] == config["conditions"][0]["type"]
    assert run_main(*rule["args"])[::2] == (0, config["conditions"][0]["message"] + "\n")

    here.nvml(lost={1: True})
    broken = run_main(*rule["args"])
    assert (broken.status, broken.text.count("\n")) == (1, 1)
    assert len(broken.text.strip()) <= config["pluginConfig"]["max_output_length"]

    monkeypatch.setenv("GPUVALIDATE_SKIP", "typo")
    assert run_main(*rule["args"]).status > 1


@pytest.mark.parametrize("name", ["gpuvalidate-before-kubelet.service", "gpuvalidate-watch.service"])
def test_systemd_accepts_the_unit(tmp_path, name):
    (tmp_path / name).write_text((EXAMPLES / "systemd" / name).read_text().replace(BUNDLE, str(COMMAND.parent)))
    done = subprocess.run([parts.program("systemd-analyze"), "verify", tmp_path / name], capture_output=True, text=True)
    assert (done.returncode, name in done.stderr) == (0, False), done.stderr


def test_only_a_cause_holds_the_kubelet_back(here, monkeypatch, tmp_path):
    keys = unit("gpuvalidate-before-kubelet.service", tmp_path)
    assert keys["Before"] == keys["RequiredBy"] == "kubelet.service"
    arguments, tolerated = shlex.split(keys["ExecStart"])[1:], {0, *map(int, keys["SuccessExitStatus"].split())}
    here.mkdir("/var/lib/kubelet/device-plugins")
    here.remove("/dev/char/195:0")
    assert run_main(*arguments).status == 0
    assert (here / "/dev/char/195:0").is_symlink()
    here.cuda(wrong_result={0: True})
    assert run_main(*arguments).status not in tolerated
    monkeypatch.setenv("GPUVALIDATE_EXPECT_GPUS", "eight")
    assert run_main(*arguments).status in tolerated


def test_the_watch_unit_serves_and_stops_cleanly(here, tmp_path):
    command = unit("gpuvalidate-watch.service", tmp_path)["ExecStart"]
    arguments = shlex.split(command.replace(":9405", "127.0.0.1:0"))[1:]
    with Daemon([COMMAND, *arguments], tmp_path / "log") as watcher:
        watcher.until(lambda: watcher.metric("gpuvalidate_verdict", verdict="pass"))
    assert watcher.process.returncode == 0


def test_the_ci_gate_fails_with_a_junit_file(here, tmp_path, monkeypatch):
    job = yaml.safe_load((EXAMPLES / "ci/gitlab-ci.yml").read_text())["gpu-gate"]
    arguments, junit = shlex.split(job["script"][0])[1:], tmp_path / job["artifacts"]["reports"]["junit"]
    monkeypatch.chdir(tmp_path)
    assert (run_main(*arguments).status, "<failure" in junit.read_text()) == (0, False)
    here.cuda(wrong_result={0: True})
    assert (run_main(*arguments).status, "<failure" in junit.read_text()) == (1, True)


def test_the_ci_job_judges_its_image_against_the_fleet(node, tmp_path, monkeypatch):
    job = yaml.safe_load((EXAMPLES / "ci/gitlab-image.yml").read_text())["image-fits-the-fleet"]
    arguments, junit = shlex.split(job["script"][0])[1:], tmp_path / job["artifacts"]["reports"]["junit"]
    monkeypatch.chdir(tmp_path)
    run_main("--host-root", node.healthy().root, "--json", "node.json")
    run_main("merge", "node.json", "--json", "fleet.json")
    for cuda, status in (("12.4", 0), ("13.0", 1)):
        venv = Venv.real(tmp_path / cuda).torch(cuda)
        venv.tree.link("/bin/python3", "python")
        with monkeypatch.context() as image:
            image.setenv("PATH", f"{venv.local}/bin")
            assert (run_main(*arguments).status, "<failure" in junit.read_text()) == (status, bool(status))


class Scripts:
    """A folder of stand-in programs that note how they were called."""

    def __init__(self, folder):
        self.folder, self._calls = folder, folder / "calls"
        folder.mkdir()
        self._calls.touch()

    def add(self, name, body=""):
        (self.folder / name).write_text(f'#!/bin/sh\necho "{name} $*" >>{self._calls}\n{body}\n')
        (self.folder / name).chmod(0o755)

    def calls(self, name):
        return [line for line in self._calls.read_text().splitlines() if line.startswith(f"{name} ")]


@pytest.fixture
def slurm(here, tmp_path):
    """The prolog with a stand-in for scontrol. tests/gate/slurm has the real one."""
    scripts = Scripts(tmp_path / "bin")
    scripts.add("gpuvalidate", f'exec {COMMAND} "$@"')
    scripts.add("scontrol", "echo State=MIXED")
    scripts.add("logger", "cat")
    prolog = (EXAMPLES / "slurm/prolog.sh").read_text().replace(BUNDLE, str(scripts.folder))
    scripts.add("prolog", with_own_directories(prolog, tmp_path))
    kept = {name: os.environ[name] for name in ("GPUVALIDATE_HOST_ROOT", "PYTHONPATH") if name in os.environ}
    kept |= {"SLURMD_NODENAME": "gpu-7", "SLURM_JOB_ID": "42"}
    scripts.prolog = lambda **more: subprocess.run([scripts.folder / "prolog"], env=kept | more).returncode
    return scripts


@pytest.mark.parametrize("fault", ["wrong result", "ecc errors"])
def test_the_prolog_drains_only_for_the_jobs_own_gpus(here, slurm, fault):
    here.cuda(wrong_result={1: True}) if fault == "wrong result" else here.nvml(ecc_errors={1: 4})
    assert (slurm.prolog(), slurm.calls("gpuvalidate")) == (0, [])
    assert slurm.prolog(SLURM_JOB_GPUS="0", CUDA_VISIBLE_DEVICES="0") == 0
    assert slurm.calls("scontrol") == slurm.calls("logger") == []
    assert slurm.prolog(SLURM_JOB_GPUS="1", CUDA_VISIBLE_DEVICES="0") == 1
    (update,) = slurm.calls("scontrol update")
    assert update.startswith("scontrol update NodeName=gpu-7 State=DRAIN Reason=gpuvalidate: ")


@pytest.mark.parametrize("mishap", ["config typo", "broken installation"])
def test_the_prolog_drains_nothing_for_our_own_trouble(slurm, tmp_path, mishap):
    (tmp_path / "config.yaml").write_text("expect-gups: 8\n")
    if mishap == "broken installation":
        slurm.add("gpuvalidate", "echo ImportError >&2; exit 1")
    assert slurm.prolog(SLURM_JOB_GPUS="0,1", GPUVALIDATE_CONFIG=str(tmp_path / "config.yaml")) == 0
    assert (slurm.calls("scontrol"), len(slurm.calls("logger"))) == ([], 1)


def test_a_canary_that_is_still_being_upgraded_releases_nothing(tmp_path):
    """The real gate, with a stand-in for kubectl. tests/e2e has it the other way round."""
    scripts = Scripts(tmp_path / "bin")
    scripts.add("gpuvalidate", f'exec {COMMAND} "$@"')
    scripts.add("kubectl")
    with ApiServer(tmp_path) as api:
        api.add("nodes", gpu_node("gpu-7", labels={UPGRADE_STATE: "drain-required"}))
        command = [EXAMPLES / "canary/upgrade.sh", "580.65.06", "gpu-7", "--image=example:1", "--wait=1s"]
        variables = {"PATH": f"{scripts.folder}:{os.defpath}", "KUBECONFIG": str(api.kubeconfig)}
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert (done.returncode, "drain-required" in done.stdout) == (1, True), done
    assert scripts.calls("kubectl")[-1].startswith("kubectl patch clusterpolicy")
