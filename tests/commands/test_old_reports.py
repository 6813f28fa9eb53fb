"""An old passing report does not outlive a run that fails, and no input is lost on the way."""

import json
import os
import signal
import subprocess
from xml.etree import ElementTree

import pytest

from gpuvalidate import writers
from tests.support.command import COMMAND, run_installed, run_main
from tests.support.daemons import Daemon
from tests.support.reports import report_of

OLD = json.dumps({"schema": 1, "node": "gpu-7", "verdict": "pass"})
OLD_METRICS = writers.render("prometheus", report_of("gpu-7"))
EARLIER_CAPTURE = '{"capture": 1, "options": {}}'
ONE_CHECK = ("--only", "driver.module-loaded")


@pytest.fixture
def old(tmp_path):
    (tmp_path / "out").mkdir()
    file = tmp_path / "out/report.json"
    file.write_text(OLD)
    return file


def verdict(file):
    return json.loads(file.read_text())["verdict"]


def test_sigkill_leaves_undecided_reports_but_the_old_textfile(node, old):
    junit, textfile, new = old.with_name("junit.xml"), old.with_name("metrics.prom"), old.with_name("new.html")
    junit.write_text(writers.render("junit", report_of("gpu-7")))
    textfile.write_text(OLD_METRICS)
    outputs = ["--json", old, "--junit-xml", junit, "--textfile", textfile, "--html", new]
    command = [COMMAND, "--host-root", node.installed().root, *ONE_CHECK, "--wait=5m", "--node-name=gpu-7", *outputs]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        assert any(b"waiting" in line for line in process.stderr)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert (verdict(old), json.loads(old.read_text())["node"]) == ("undecided", "gpu-7")
    assert ElementTree.parse(junit).find(".//error") is not None
    assert (textfile.read_text(), new.exists()) == (OLD_METRICS, False)
    assert run_main("merge", old).status == 3


@pytest.mark.parametrize("command", [[], ["capture", "c.json.gz"]], ids=["validate", "capture"])
@pytest.mark.parametrize(
    ("line", "arguments"),
    [("", ["--host-root=/no/such"]), ("", ["--no-such-flag"]), ("wait: soon", []), ("skipp: cuda", [])],
)
def test_a_report_that_the_config_names_says_why_the_run_failed(old, monkeypatch, command, line, arguments):
    monkeypatch.chdir(old.parent)
    old.with_name("watch.prom").write_text(OLD_METRICS)
    old.with_name("c.yaml").write_text(f"{line}\njson: {old}\ntextfile: watch.prom\n")
    outcome = run_main(*command, "--config=c.yaml", *arguments)
    assert (outcome.status, verdict(old)) == (2, "undecided")
    assert json.loads(old.read_text())["problems"][0] in outcome.log
    assert old.with_name("watch.prom").read_text() == OLD_METRICS


def test_a_capture_that_times_out_keeps_the_old_capture_but_no_old_pass(node, old):
    (capture := old.with_name("c.json.gz")).write_text(EARLIER_CAPTURE)
    outcome = run_main("capture", capture, "--host-root", node.healthy().root, "--timeout=1ms", "--json", old)
    assert (outcome.status, verdict(old), capture.read_text()) == (3, "undecided", EARLIER_CAPTURE)
    assert "nothing was captured" in old.read_text()


def test_an_anonymous_capture_that_fails_does_not_name_the_node(old):
    run_main("capture", old.with_name("c"), "--anonymize", "--node-name=secret", "--host-root=/no/such", "--json", old)
    assert json.loads(old.read_text())["node"] == "node"


def test_a_config_that_never_opens_leaves_no_old_pass(old):
    os.mkfifo(fifo := old.with_name("config.yaml"))
    with subprocess.Popen([COMMAND, "--config", fifo, "--json", old]) as process, open(fifo, "w"):
        process.terminate()
        assert process.wait(20) == 3
    assert verdict(old) == "undecided"


@pytest.mark.parametrize(
    "arguments",
    [
        "--replay report.json --json report.json",
        "--replay link.json --junit-xml report.json",
        "--replay report.json --textfile report.json --wait soon",
        "--replya=report.json --json report.json",
        "--config report.json --json report.json",
        "--kubeconfig report.json --json report.json",
        "capture report.json --json report.json",
        "merge report.json --json report.json",
        "merge . --json report.json --no-such-flag",
    ],
)
def test_an_input_is_never_replaced(old, monkeypatch, arguments):
    monkeypatch.chdir(old.parent)
    old.with_name("link.json").symlink_to(old)
    assert (run_main(*arguments.split()).status, old.read_text()) == (2, OLD)


def test_a_file_on_stdin_is_an_input(old):
    with old.open() as stdin:
        outcome = run_installed("--replay", "-", "--json", old, stdin=stdin)
    assert (outcome.status, "which --replay reads" in outcome.log, old.read_text()) == (2, True, OLD)


@pytest.mark.parametrize("arguments", ["--help", "--version", "list --only=glibc", "watch --host-root=/no/such"])
def test_what_is_no_one_shot_run_leaves_the_report(old, monkeypatch, arguments):
    monkeypatch.setenv("GPUVALIDATE_JSON", str(old))
    run_main(*arguments.split())
    assert old.read_text() == OLD


def test_watch_keeps_the_report_until_it_has_a_new_one(node, old, tmp_path):
    node.healthy().nvml(init="freeze")
    command = [COMMAND, "watch", "--listen=127.0.0.1:0", "--host-root", node.root, "--only=driver.nvml", "--json", old]
    with Daemon(command, tmp_path / "log") as watcher:
        watcher.until(lambda: watcher.get("/healthz")[0] == 200)
    assert old.read_text() == OLD


@pytest.mark.parametrize(
    "arguments", ["cluster --no-such-flag", "cluster --parallel=x", "merge . --no-such-flag", "merge . absent.json"]
)
def test_a_fleets_old_pass_is_replaced_even_among_the_inputs(old, monkeypatch, arguments):
    monkeypatch.chdir(old.parent)
    fleet = old.with_name("fleet.json")
    assert (run_main("merge", old, "--json", fleet).status, verdict(fleet)) == (0, "pass")
    assert (run_main(*arguments.split(), "--json", fleet).status, verdict(fleet)) == (2, "undecided")
    assert (json.loads(fleet.read_text())["kind"], old.read_text()) == ("fleet", OLD)
