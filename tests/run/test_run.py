"""The command as a whole: selection, waiting, signals, workers and reports."""

import json
import os
import pty
import signal
import subprocess
import threading

import junitparser
import pytest

from tests.support.command import COMMAND, run_installed, run_main
from tests.support.node import MULTIARCH
from tests.support.sites import validator_directory


def ran(outcome):
    return {check["id"] for check in outcome.report["checks"] if check["reason"] != "not selected"}


def test_a_healthy_node_passes_on_one_screen(node, validate):
    outcome = validate(node.healthy(), "--skip", "devchar", "--log-level", "debug")
    assert (outcome.status, outcome.report["verdict"], outcome.report["schema"]) == (0, "pass", 1), outcome
    assert (outcome.report["node"], outcome.report["inventory"]["driver"]) == ("gpu-7", node.version)
    assert len(outcome.text.splitlines()) < 13
    assert "\x1b" not in outcome.text
    assert "read /proc/driver/nvidia/version" in outcome.log


def test_a_machine_without_a_gpu_gets_one_line(node, validate):
    node.set(gpus=0).installed()
    outcome = validate(node)
    assert (outcome.status, outcome.text) == (1, "FAIL  No NVIDIA GPU on this machine\n")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--only", "glibc.own-libc,driver.stubs"], {"glibc.own-libc", "driver.stubs"}),
        (["--only", "glibc", "--skip", "glibc.present", "-k", "not programs and not libraries"], {"glibc.own-libc"}),
        (["-m", "glibc and not workload", "-k", "own"], {"glibc.own-libc"}),
    ],
)
def test_selection(node, validate, arguments, expected):
    assert ran(validate(node.healthy(), *arguments)) == expected


def test_a_run_of_nothing_is_undecided(node, validate):
    assert validate(node.healthy(), "-k", "nothing-has-this-name").status == 3


def test_a_symptom_stands_when_its_cause_was_skipped(node, validate):
    node.healthy().remove(f"{MULTIARCH}/libcuda*")
    assert validate(node).codes == ["driver.library-missing"]
    assert [code.partition(".")[0] for code in validate(node, "--only", "cuda").codes] == ["cuda"]


def test_workers_give_the_same_findings(node, validate):
    jail = node.healthy().container(os.fsdecode(b"not-utf-8-\xff"))
    jail.write(f"{MULTIARCH}/libcuda.so.535.104.05")
    node.remove(f"{MULTIARCH}/libcuda.so.*")
    plain, shared = (validate(node, "--container-root", jail.root, *more, installed=True) for more in ([], ["-n", "2"]))
    assert plain.codes
    assert plain.warning_codes
    for report in (plain.report, shared.report):
        report["checks"] = [(check["id"], check["status"]) for check in report["checks"]]
        del report["started"], report["seconds"]
    assert shared.report == plain.report


def test_pytests_surroundings_change_nothing(node, tmp_path):
    (tmp_path / "conftest.py").write_text("raise SystemExit(9)")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = -k nothing")
    (tmp_path / "test_stray.py").write_text("def test(): assert False")
    environment = os.environ | {"PYTEST_ADDOPTS": "-k nothing", "PYTEST_PLUGINS": "no_such_plugin"}
    before = set(tmp_path.iterdir())
    outcome = run_installed("--host-root", node.healthy().root, "--only", "glibc", cwd=tmp_path, env=environment)
    assert outcome.status == 0, outcome
    assert set(tmp_path.iterdir()) == before


def start_waiting(node, *more):
    process = subprocess.Popen(
        [COMMAND, "--host-root", node.root, "--wait", "2m", *more],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    assert "waiting up to 120 s: The nvidia kernel module is not loaded" in process.stderr.readline()
    return process


def test_a_wait_ends_when_the_module_appears(node):
    with start_waiting(node.installed()) as process:
        node.start()
        # Well before the next periodic look, so it was the change that woke it.
        text, _ = process.communicate(timeout=20)
    assert process.returncode == 0, text


def test_a_wait_also_repairs_what_appeared_just_after_its_last_repair(node, validate, tmp_path):
    node.healthy().remove("/dev/char/*")
    (folder := tmp_path / "late").mkdir()
    (node / "/dev/nvidia1").rename(held := tmp_path / "nvidia1")
    # Repairs run in order, so in the second run this one brings a device file after the links were made.
    (folder / "checks.py").write_text(f"""
import os
from gpuvalidate import *

def repair(node, settings):
    if os.path.exists("{held}") and os.path.exists("{tmp_path}/waited"):
        os.rename("{held}", node.local("/dev/nvidia1"))
    yield from ()

validator = Validator(repair=repair, watches=["/tick"])

@check()
def arrived(node):
    if not node.stat("/dev/nvidia1"):
        open("{tmp_path}/waited", "w").close()
        open(node.local("/tick"), "w").close()
        yield Fault("not yet", [], "", heals=True)
""")
    outcome = validate(node, "--wait", "1m", "--fix", "--check-dirs", folder, "--only", "devchar,late")
    assert (outcome.status, outcome.warning_codes) == (0, []), outcome
    assert (node / "/dev/char/195:1").is_symlink()


def test_a_wait_runs_out(node, validate):
    outcome = validate(node.installed(), "--wait", "1s", "--only", "driver.module-loaded")
    assert (outcome.codes, outcome.report["seconds"] >= 1) == (["driver.module-not-loaded"], True)


def test_a_fault_that_cannot_heal_ends_the_wait(node, validate):
    node.installed().remove(f"{MULTIARCH}/libcuda*")
    outcome = validate(node, "--wait", "1h", "--only", "driver")
    assert "driver.library-missing" in outcome.codes
    assert "waiting" not in outcome.log


def test_waiting_is_useless_in_a_container_without_the_driver(node, validate):
    node.healthy().remove(f"{MULTIARCH}/libcuda*", f"{MULTIARCH}/lib*nvidia*", "/dev/nvidia*")
    outcome = validate(node, "--scope", "container", "--wait", "1h")
    assert (outcome.codes, outcome.log) == (["driver.not-injected"], "")


def test_sigterm_while_waiting_reports_what_was_known(node, tmp_path):
    with start_waiting(node.installed(), "--json", tmp_path / "r.json") as process:
        process.send_signal(signal.SIGTERM)
        process.communicate(timeout=20)
    assert process.returncode == 1
    assert json.loads((tmp_path / "r.json").read_text())["causes"][0]["code"] == "driver.module-not-loaded"


def test_the_whole_run_has_a_limit(node, validate):
    node.healthy().nvml(init="hang")
    outcome = validate(node, "--timeout", "2s", "--only", "driver.nvml")
    assert outcome.status == 3
    assert "2 s timeout" in outcome.report["problems"][0]


def cases_of(path):
    return {case.name: case.result for suite in junitparser.JUnitXml.fromfile(str(path)) for case in suite}


def test_junit_has_the_cause_as_a_failure_and_its_symptoms_as_skips(node, validate, tmp_path):
    node.healthy().remove(f"{MULTIARCH}/libcuda*")
    outcome = validate(node, "--junit-xml", file := tmp_path / "junit.xml")
    assert [suite.name for suite in junitparser.JUnitXml.fromfile(str(file))][:3] == ["driver", "toolkit", "glibc"]
    cases, cause = cases_of(file), outcome.causes[0]
    assert [name for name, result in cases.items() if result and isinstance(result[0], junitparser.Failure)] == [
        "driver.libraries"
    ]
    assert cause["evidence"][0] in cases["driver.libraries"][0].text
    assert cause["fix"] in cases["driver.libraries"][0].text
    assert isinstance(skip := cases[cause["explains"][0]][0], junitparser.Skipped)
    assert cause["code"] in skip.message


@pytest.mark.parametrize(
    ("arguments", "status"), [("--only cuda", 1), ("-k nothing", 3), ("--skip typo", 2), ("--wait x", 2)]
)
def test_junit_of_a_run_that_did_not_pass_holds_a_failure_or_error(node, validate, tmp_path, arguments, status):
    file = tmp_path / "junit.xml"
    assert validate(node.installed(), "--junit-xml", file, "--only=glibc").status == 0
    assert validate(node, "--junit-xml", file, *arguments.split()).status == status
    bad = (junitparser.Failure, junitparser.Error)
    assert any(isinstance(part, bad) for result in cases_of(file).values() for part in result)


def test_text_from_a_node_stays_text(node, validate, tmp_path):
    inner = node.healthy().container("a\x1b[2J<b>&\n$(x)")
    inner.remove(f"{MULTIARCH}/libcuda.so.1")
    outcome = validate(
        node, "--only", "driver", "--container-root", inner.root, "--junit-xml", tmp_path / "j.xml", "--log-level=debug"
    )
    assert "\x1b" not in outcome.text + outcome.log
    assert "<b>&" in cases_of(tmp_path / "j.xml")["driver.soname-links"][0].message
    assert f"'{inner.root}'" in outcome.causes[0]["fix"]


def test_stdout_carries_only_the_json_and_logs_are_json_lines(node):
    outcome = run_main(
        "--host-root", node.healthy().root, "--only=glibc", "--json=-", "--log-level=debug", "--log-format=json"
    )
    assert json.loads(outcome.text)["verdict"] == "pass"
    assert {json.loads(line)["level"] for line in outcome.log.splitlines()} == {"debug", "info"}


def test_a_terminal_gets_colour_and_a_clock(node):
    ours, theirs = pty.openpty()
    chunks = []

    def read():
        try:
            while chunk := os.read(ours, 4096):
                chunks.append(chunk)
        except OSError:
            pass

    (reader := threading.Thread(target=read)).start()
    environment = {key: value for key, value in os.environ.items() if key != "NO_COLOR"} | {"TERM": "xterm"}
    arguments = [COMMAND, "--host-root", node.installed().root, "--wait=4s", "--only=driver.module-loaded"]
    subprocess.run(arguments, stdout=theirs, stderr=theirs, env=environment, timeout=60)
    os.close(theirs)
    reader.join()
    os.close(ours)
    shown = b"".join(chunks).decode()
    assert shown.count("waiting: The nvidia kernel module is not loaded") == 1
    assert " s of 4 s" in shown
    assert "\x1b[1;31mFAIL" in shown


def test_list_and_explain_show_actions(tmp_path):
    text = "WORN = Code('acme.worn', 'It is worn.', 'reboot')\n@check()\ndef wear():\n    yield Note()\n"
    directory = validator_directory(tmp_path, checks=text)
    assert run_main("list", *directory, "--only=acme").text.split()[-2:] == ["reboot", "acme.worn"]
    assert run_main("explain", "[acme.worn,", *directory).text == "acme.worn\n  It is worn.\n  action: reboot\n"


def test_list_and_explain():
    assert "driver.version-mismatch" in run_main("list").text
    assert "driver." not in run_main("list", "--only", "glibc").text
    assert "exits 12" in run_main("explain", "driver.empty-library-wins").text


@pytest.mark.parametrize(
    ("arguments", "shown"), [("-k fine", False), ("-k fine --load-test 1s", True), ("--only acme", True)]
)
def test_a_validator_that_needs_an_option_is_absent_without_it(node, validate, tmp_path, arguments, shown):
    text = "validator = Validator(enabled_by='load-test')\n@check()\ndef fine():\n    yield Measurement('a', 1, 's')\n"
    outcome = validate(node.healthy(gpus=1), *validator_directory(tmp_path, checks=text), *arguments.split())
    assert ("acme" in outcome.text) == shown, outcome
    assert ({"name": "a", "value": 1, "unit": "s", "subject": "node"} in outcome.report["measurements"]) == shown


def test_a_wait_also_waits_for_a_warning_that_time_heals(node, validate, tmp_path):
    text = f"""
        validator = Validator(watches=["/up"])
        @check()
        def port(node):
            if not node.stat("/up"):
                open("{node.root}/up", "w").close()
                yield Caution("Still starting", [], "Wait", heals=True, action="wait")
    """
    outcome = validate(node.healthy(gpus=1), *validator_directory(tmp_path, checks=text), "--only=acme", "--wait=1m")
    assert (outcome.status, outcome.warnings) == (0, []), outcome
