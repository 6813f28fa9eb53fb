"""A bounded exit, a true status, no torn file and no stray child, whatever happens around a run."""

import contextlib
import json
import os
import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.command import COMMAND, run_installed, run_main, validate

OLD = json.dumps({"schema": 1, "node": "gpu-7", "verdict": "pass"})


def strays(node):
    """Processes that still run on this node's behalf. Killed ones get a moment to go."""
    for _ in range(50):
        found = []
        for file in Path("/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                found += [file.parent.name] if bytes(node.root) in file.read_bytes() else []
        if not found:
            break
        time.sleep(0.1)
    return found


def start(node, *more, **options):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen([COMMAND, "--host-root", node.root, *more], **(quiet | options))


def test_a_read_that_never_returns_costs_only_the_checks_that_need_it(node, validate, monkeypatch):
    inner = node.healthy().container()
    node.remove("/usr/bin/nvidia-smi")
    readlink = os.readlink

    def dead_mount(path):
        while str(path).startswith(f"{inner.root}/etc"):
            time.sleep(60)
        return readlink(path)

    monkeypatch.setattr(os, "readlink", dead_mount)
    outcome = validate(node, "--container-root", inner.root, "--probe-timeout", "3s")
    assert outcome.status == 3
    assert {problem.partition(": ")[2] for problem in outcome.report["problems"]} == {
        f"cannot read {inner.root}/etc: no answer in 3 s"
    }
    assert outcome.check("driver.nvml")["status"] == "passed"
    assert outcome.warning_codes == ["driver.smi-missing"]


def test_a_probe_that_ignores_sigterm_is_a_finding_and_is_gone(node, validate):
    node.healthy().nvml(init="freeze")
    outcome = validate(node, "--probe-timeout", "2s", installed=True)
    assert (outcome.status, len(outcome.causes)) == (1, 1), outcome
    assert not strays(node)


def test_a_killed_run_leaves_no_child(node):
    node.healthy().nvml(init="freeze")
    with start(node, "--log-level=debug", "--only=driver.nvml", stderr=subprocess.PIPE) as process:
        assert any(b"libnvidia-ml" in line for line in process.stderr)
        time.sleep(0.5)
        process.kill()
    assert not strays(node)


@pytest.mark.parametrize(("healthy", "status"), [(True, 3), (False, 1)])
def test_a_full_disk_empties_the_old_report_and_never_passes(node, tmp_path, healthy, status):
    node.healthy() if healthy else node.installed()
    (folder := tmp_path / "out").mkdir()
    (file := folder / "report.json").write_text(OLD)

    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    outcome = run_installed(
        "--host-root", node.root, "--only=glibc,driver.module-loaded", "--json", file, preexec_fn=fill, env=environment
    )
    assert outcome.status == status
    assert f"cannot write {file}" in outcome.log
    assert [(path.name, path.read_text()) for path in folder.iterdir()] == [("report.json", "")]


@pytest.mark.parametrize(("more", "status"), [([], 0), (["--json=-"], 3), (["--log-level=debug"], 0)])
def test_a_closed_pipe_changes_the_status_only_when_it_was_to_carry_the_report(node, more, status):
    reader, writer = os.pipe()
    os.close(reader)
    with start(node.healthy(), "--only=glibc", *more, stdout=writer, stderr=writer) as process:
        os.close(writer)
    assert process.returncode == status


def test_a_run_without_standard_streams(node, tmp_path):
    def close():
        os.closerange(0, 3)

    with start(node.healthy(), "--json", tmp_path / "r.json", "--log-level=debug", preexec_fn=close) as process:
        pass
    assert (process.returncode, json.loads((tmp_path / "r.json").read_text())["verdict"]) == (0, "pass")


def test_a_config_that_never_opens_yields_to_sigterm(node, tmp_path):
    os.mkfifo(fifo := tmp_path / "config.yaml")
    with start(node, "--config", fifo) as process, open(fifo, "w"):
        process.terminate()
        assert process.wait(20) == 3


SIGNAL_THAT_WAKES_NOBODY = """
import os, signal, threading
from gpuvalidate import signals
reader, writer = os.pipe()
with signals.deferred(), signals.bounded("reading", seconds=600):
    threading.Timer(0.5, signal.raise_signal, [signal.SIGTERM]).start()
    os.read(reader, 1)
"""


def test_a_hang_yields_to_a_sigterm_whose_handler_cannot_run():
    done = subprocess.run([sys.executable, "-c", SIGNAL_THAT_WAKES_NOBODY], capture_output=True, text=True, timeout=20)
    assert (done.returncode, done.stderr) == (3, "gpuvalidate: gave up reading: no answer\n")


def test_two_runs_at_once_share_a_report_and_a_repair(node, tmp_path):
    node.healthy().remove("/dev/char/*")
    runs = [start(node, "--fix", "--json", tmp_path / "r.json") for _ in range(2)]
    assert [run.wait(60) for run in runs] == [0, 0]
    assert json.loads((tmp_path / "r.json").read_text())["warnings"] == []
    assert sorted(os.listdir(node / "/dev/char")) == sorted(f"{a}:{b}" for a, b in node.device_numbers().values())


@pytest.mark.parametrize("seed", range(8))
def test_sigterm_at_any_moment(node, tmp_path, seed):
    (folder := tmp_path / "out").mkdir()
    with start(node.healthy(), "--json", folder / "r.json") as process:
        time.sleep(seed * 0.08 + random.Random(seed).random() * 0.08)
        process.terminate()
        status = process.wait(20)
    if status == -signal.SIGTERM:  # Python was still starting
        assert os.listdir(folder) == []
    else:
        assert os.listdir(folder) == ["r.json"]
        assert (status, json.loads((folder / "r.json").read_text())["verdict"]) in [(0, "pass"), (3, "undecided")]
    assert not strays(node)


def test_a_named_folder_on_a_dead_mount_does_not_stop_the_run(node, validate, monkeypatch):
    inner = node.healthy().container()
    node.remove("/usr/bin/nvidia-smi")

    def dead(call):
        return lambda path, **more: time.sleep(60) if str(path).startswith(str(inner.root)) else call(path, **more)

    for name in ("stat", "readlink"):
        monkeypatch.setattr(os, name, dead(getattr(os, name)))
    monkeypatch.setattr("gpuvalidate.options.machine.DIRECTORY_SECONDS", 0.5)
    outcome = validate(node, "--container-root", inner.root, "--probe-timeout", "1s", "--only", "driver")
    monkeypatch.undo()
    assert (outcome.status, f"cannot read {inner.root}" in outcome.report["problems"][0]) == (3, True), outcome
    assert outcome.check("driver.module-loaded")["status"] == "passed"


def test_a_caller_that_ignores_sigchld(node):
    with start(node.healthy(), preexec_fn=lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN)) as process:
        pass
    assert process.returncode == 0


def test_a_run_that_cannot_start_leaves_no_old_pass(tmp_path, monkeypatch):
    def no_room():
        raise BlockingIOError(11, "Resource temporarily unavailable")

    (file := tmp_path / "r.json").write_text(OLD)
    monkeypatch.setattr(os, "fork", no_room)
    assert run_main("--json", file).status == 3
    assert json.loads(file.read_text())["verdict"] == "undecided"


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_report_to_a_standard_stream_is_added_to_its_log(node, tmp_path, stream):
    (file := tmp_path / "log").write_text("earlier\n")
    with open(file, "a") as log, start(node.healthy(), "--only=glibc", f"--json=/dev/{stream}", **{stream: log}):
        pass
    earlier, _, report = file.read_text().partition("\n")
    assert (earlier, json.loads(report)["verdict"]) == ("earlier", "pass")


def test_a_broken_pytest_is_named(node, tmp_path):
    (tmp_path / "pytest.py").write_text("raise ImportError('No module named pluggy')")
    outcome = validate(node.healthy(), installed=True, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert outcome.status == 3
    assert "not installed whole: No module named pluggy" in outcome.text
