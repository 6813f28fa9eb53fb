"""Other people's validators: the example as a package and as a folder, and ones that misbehave."""

import ast
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import threading

import pytest
from junitparser import JUnitXml

import gpuvalidate
from tests.support.captures import capture, content, findings, replay
from tests.support.command import run_main
from tests.support.paths import PROJECT
from tests.support.sites import statuses, validator_directory

EXAMPLE = PROJECT / "examples/site-validator"
SOCKET = "/run/nvidia-persistenced/socket"
OURS = "driver.module-loaded"
FINE = "@check()\ndef fine():\n    yield Note('fine')\n"


@pytest.fixture(scope="module")
def installed_example(tmp_path_factory):
    if not all(map(importlib.util.find_spec, ("pip", "setuptools"))):
        pytest.skip("pip and setuptools are needed to install the example")
    folder = tmp_path_factory.mktemp("example")
    source = shutil.copytree(EXAMPLE, folder / "source")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "-t", folder / "site", source], check=True)
    return folder / "site"


@pytest.fixture
def package(installed_example, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(installed_example)
    monkeypatch.setenv("PYTHONPATH", str(installed_example), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    return []


@pytest.fixture
def config_map(tmp_path):
    """The example's module as the kubelet mounts a ConfigMap, named in a config."""
    folder = tmp_path / "acme"
    (folder / "..2025_01_01").mkdir(parents=True)
    shutil.copy(EXAMPLE / "acme/checks.py", folder / "..2025_01_01")
    (folder / "..data").symlink_to("..2025_01_01")
    (folder / "checks.py").symlink_to("..data/checks.py")
    (tmp_path / "config.yaml").write_text(f"check-dirs: [{folder}]\n")
    return ["--config", tmp_path / "config.yaml"]


@pytest.fixture(params=["package", "config_map"])
def acme(request):
    """The arguments that bring the example in."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def site(node):
    """A node that has all that the example asks for."""
    node.machine()
    node.load_driver()
    node.mount("/scratch", "cifs", "rw,password=hunter2")
    node.socket(SOCKET)
    return node


def test_the_example_uses_only_the_public_api():
    tree = ast.parse((EXAMPLE / "acme/checks.py").read_text())
    imports = [line for line in ast.walk(tree) if isinstance(line, ast.ImportFrom)]
    assert [line.module for line in imports] == ["gpuvalidate"]
    assert {alias.name for alias in imports[0].names} <= set(gpuvalidate.__all__)


def test_its_name_and_its_own_marks_are_markers(acme, site, validate):
    both = validate(site, *acme, "-m", "acme")
    assert statuses(both) == {"acme.scratch-mounted": "passed", "acme.persistence-daemon": "passed"}, both
    assert (both.status, both.report["inventory"]) == (0, {"scratch": "cifs"})
    assert list(statuses(validate(site, *acme, "-m", "storage"))) == ["acme.scratch-mounted"]


def test_it_gets_site_settings_and_its_findings_can_be_tuned(package, site, validate, tmp_path):
    (tmp_path / "c.toml").write_text('only = "acme"\n[site]\nscratch = "/local"\n')
    assert validate(site, "--config", "c.toml").causes[0]["summary"] == "/local is not mounted"
    tuned = validate(site, "--config", "c.toml", "--findings", "acme.scratch-mounted=warn")
    assert (tuned.status, tuned.warning_codes) == (0, ["acme.scratch-mounted"]), tuned


def test_it_is_listed_and_explained(acme):
    assert "acme.scratch-mounted" in run_main("list", *acme).text
    assert "their scratch file system" in run_main("explain", "acme.scratch-mounted", *acme).text


def test_its_fault_is_waited_for(config_map, site, validate):
    (late := threading.Timer(1.5, site.mount, ["/late", "xfs"])).start()
    outcome = validate(site, *config_map, "--only", "acme", "--site", "scratch=/late", "--wait", "25s", installed=True)
    late.join()
    assert outcome.status == 0, outcome
    assert outcome.report["seconds"] < 25, "the change of a watched path ends the wait"


@pytest.mark.parametrize("workers", [0, 2])
def test_its_symptom_folds_under_our_cause(acme, node, validate, workers):
    node.machine()
    outcome = validate(node, *acme, "--only", f"acme,{OURS}", "-n", workers, installed=True)
    assert outcome.codes == ["driver.module-not-loaded", "acme.scratch-mounted"], outcome
    assert outcome.causes[0]["explains"] == ["acme.persistence-daemon"]


def test_it_replays_and_what_it_read_on_the_way_is_not_captured(acme, site, tmp_path):
    site.remove(SOCKET)
    path = capture(site, tmp_path / "c", *acme, "--only", "acme")
    site.remove("/proc")
    outcome = replay(path, *acme)
    assert outcome.codes == ["acme.persistence-daemon"], outcome
    assert findings(outcome.report) == findings(content(path)["report"])
    assert "hunter2" not in json.dumps(content(path))


def test_a_replay_says_which_validator_and_settings_it_lacks(config_map, site, tmp_path):
    arguments = ["--site", "token=hunter2", "--skip", "acme.persistence-daemon", "-k", "scratch or module-loaded"]
    path = capture(site, tmp_path / "c", *config_map, *arguments, "--findings", "acme.scratch-mounted=warn")
    outcome = replay(path)
    assert outcome.status == 0, outcome
    assert "not replayed: acme" in outcome.log and "give them again: token" in outcome.log
    assert "hunter2" not in json.dumps(content(path))


def test_its_cause_is_in_every_report(package, site, validate, tmp_path):
    site.remove(SOCKET)
    formats = ("junit-xml", "html", "textfile", "termination-log")
    outcome = validate(site, "--only", "acme", *(f"--{name}={tmp_path / name}" for name in formats))
    assert (outcome.codes, "systemctl enable" in outcome.text) == (["acme.persistence-daemon"], True), outcome
    for name in formats:
        assert "acme.persistence-daemon" in (tmp_path / name).read_text(), name
    assert {suite.name: suite.failures for suite in JUnitXml.fromfile(str(tmp_path / "junit-xml"))}["acme"] == 1
    assert "nvidia-persistenced is not running" in validate(site, "--only", "acme", "--format", "npd").text


DO_NOT_LOAD = {
    "import error": ("import no_such_module", "no_such_module"),
    "syntax error": ("def (", "SyntaxError"),
    "exit": ("raise SystemExit(0)", "SystemExit"),
    "skip": ("import pytest; pytest.importorskip('no_such_module')", "no_such_module"),
    "hang": ("time.sleep(600)", "gave no answer"),
    "crash": ("os.abort()", "SIGABRT"),
    "no check": ("", "no function marked with @check"),
}


@pytest.mark.parametrize("kind", DO_NOT_LOAD)
def test_one_that_does_not_load_is_named_and_the_others_run(site, validate, tmp_path, kind):
    text, reason = DO_NOT_LOAD[kind]
    folders = [*validator_directory(tmp_path, "bad", checks=text), *validator_directory(tmp_path, "good", checks=FINE)]
    outcome = validate(site, *folders, "--only", f"bad,good,{OURS}", "--probe-timeout", "0.3s")
    assert statuses(outcome) == {OURS: "passed", "good.fine": "passed", "bad.load": "error"}, outcome
    assert (outcome.status, reason in outcome.check("bad.load")["reason"]) == (3, True), outcome


DO_NOT_ANSWER = {
    "hang": ("time.sleep(600)", "gave no answer"),
    "crash": ("os.abort()", "SIGABRT"),
    "exit": ("raise SystemExit(0)", "SystemExit"),
    "exception": ("1 / 0", "ZeroDivisionError"),
    "false": ("return False", "returned a bool"),
    "wrong yield": ("yield 'broken'", "not str"),
}


@pytest.mark.parametrize("kind", DO_NOT_ANSWER)
def test_a_check_that_gives_no_answer_is_named_and_the_others_run_and_are_captured(site, tmp_path, kind):
    text, reason = DO_NOT_ANSWER[kind]
    folder = validator_directory(tmp_path, "bad", checks=f"@check()\ndef first():\n    {text}\n{FINE}")
    path = capture(site, tmp_path / "c", *folder, "--only", f"bad,{OURS}", "--probe-timeout", "0.3s")
    checks = {check["id"]: check for check in content(path)["report"]["checks"]}
    assert [checks[name]["status"] for name in (OURS, "bad.first", "bad.fine")] == ["passed", "error", "passed"]
    assert reason in checks["bad.first"]["reason"]
    assert replay(path, "--only", OURS).status == 0


def test_a_fixture_that_hangs_at_its_end_is_its_checks_hang(site, validate, tmp_path):
    text = "import pytest\n@pytest.fixture\ndef stuck():\n    yield\n    time.sleep(600)\n"
    folder = validator_directory(tmp_path, "bad", checks=f"{text}@check()\ndef first(stuck):\n    yield Note()\n{FINE}")
    outcome = validate(site, *folder, "--only", "bad", "--probe-timeout", "0.3s", "--timeout", "1m")
    assert statuses(outcome) == {"bad.first": "error", "bad.fine": "passed"}, outcome


def test_a_number_that_json_lacks_becomes_null(site, validate, tmp_path):
    folder = validator_directory(tmp_path, "odd", checks=f"{FINE}    yield Note('', {{'watts': float('nan')}})\n")
    assert validate(site, *folder, "--only", "odd").report["inventory"] == {"watts": None}


def test_what_a_check_prints_stays_out_of_a_report_on_stdout(site, tmp_path):
    folder = validator_directory(
        tmp_path, "loud", checks=f"print('hello', flush=True)\n{FINE}    os.write(1, b'again')\n"
    )
    assert json.loads(run_main("--host-root", site.root, *folder, "--only", "loud", "--json", "-").text)["checks"]


def test_two_files_of_one_name_both_run_each_with_its_own_facts_and_fixtures(site, tmp_path):
    text = (
        "import pytest\n@fact\ndef read(root: Root) -> str:\n    return {0!r}\n"
        "@pytest.fixture\ndef mine():\n    return {0!r}\n"
        "@check()\ndef same(node, mine):\n    yield Note(read(node) + ' ' + mine)\n"
    )
    folders = [
        word for name in ("one", "two") for word in validator_directory(tmp_path, name, checks=text.format(name))
    ]
    outcome = replay(capture(site, tmp_path / "c", *folders, "--only", "one,two"), *folders)
    assert [outcome.check(f"{name}.same")["notes"] for name in ("one", "two")] == [["one one"], ["two two"]]


def test_a_sites_fixture_does_not_replace_ours_in_our_checks(node, validate, tmp_path):
    node.machine()
    folder = validator_directory(
        tmp_path, "site", checks=f"import pytest\n@pytest.fixture\ndef module():\n    return None\n{FINE}"
    )
    assert validate(node, *folder, "--only", f"site,{OURS}").codes == ["driver.module-not-loaded"]


def test_a_duplicate_id_or_name_is_an_error(site, validate, tmp_path):
    outcome = validate(site, *validator_directory(tmp_path, "twice", a=FINE, b=FINE), "--only", "twice")
    assert (outcome.status, "two checks have the id twice.fine" in outcome.text) == (3, True), outcome
    (tmp_path / "other").mkdir()
    same_name = [*validator_directory(tmp_path, a=FINE), *validator_directory(tmp_path / "other", a=FINE)]
    outcome = validate(site, *same_name)
    assert (outcome.status, "two validators are named 'acme'" in outcome.log) == (2, True), outcome


@pytest.mark.parametrize("name", ["driver", "network", "load"])
def test_the_name_of_a_built_in_validator_is_refused(site, validate, tmp_path, name):
    outcome = validate(site, *validator_directory(tmp_path, name, a=FINE))
    assert (outcome.status, f"such as to site-{name}" in outcome.log) == (2, True), outcome


def test_a_team_runs_the_checks_beside_its_own_tests(package, site, tmp_path):
    site.remove(SOCKET)
    (tmp_path / "team").mkdir()
    (tmp_path / "team/test_own.py").write_text(
        "def test_own(node):\n    assert node.value('/etc/hostname') == 'gpu-7'\n"
    )
    options = f"--gpuvalidate=--host-root {site.root} --only acme,{OURS}"
    command = [sys.executable, "-m", "pytest", "-p", "gpuvalidate.pytest_plugin", options, "--strict-markers"]
    done = subprocess.run(command, cwd=tmp_path / "team", capture_output=True, text=True)
    assert "1 failed, 3 passed" in done.stdout, done.stdout + done.stderr
    assert "Fix: systemctl enable --now nvidia-persistenced" in done.stdout
