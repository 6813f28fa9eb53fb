"""The framework itself computes, in a real Python, with a stand-in for PyTorch."""

import os
import pwd
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.support import elf
from tests.support.apps import Venv
from tests.support.captures import capture, replay
from tests.support.twins import twins

NOBODY = 65534


@pytest.fixture
def python(tmp_path):
    """python(product="raise ...") makes an environment whose torch does that at this step. Gives the arguments."""

    def make(directory=tmp_path / "venv", cuda="12.4", **behaviour):
        start_up = elf.source_of("torch.py").replace("BEHAVIOUR = {}", f"BEHAVIOUR = {behaviour!r}")
        return ["--python", Venv.real(directory).torch(cuda, start_up=start_up).local]

    return make


def compute(validate, node, *arguments):
    return validate(node, "--only", "app", *arguments)


def test_each_free_gpu_computes_without_preallocation_and_nothing_is_left(node, validate, python, tmp_path):
    node.healthy(gpus=3).nvml(processes={1: 1})
    note = f"""
open('{tmp_path}/seen', 'a').write(f"{{device}} {{os.environ['XLA_PYTHON_CLIENT_PREALLOCATE']}} {{os.getcwd()}}\\n")
open(os.path.expanduser('~/cache'), 'w')"""
    outcome = compute(validate, node, *python(start=note))
    assert (outcome.status, "torch computed on 2 GPUs, 1 left out or busy" in outcome.text) == (0, True), outcome
    seen = {tuple(line.split()) for line in (tmp_path / "seen").read_text().splitlines()}
    assert {row[:2] for row in seen} == {(node.uuid(0), "false"), (node.uuid(2), "false")}
    assert not any(os.path.exists(row[2]) for row in seen)
    assert not list(tmp_path.glob("venv/**/__pycache__"))


@twins("app.framework-failed", clues=["torch 2.5.1.* in a convolution: OSError: cuDNN is odd", "GPU 1"], workload=True)
def test_an_error_that_no_rule_knows_is_quoted(node, broken, python):
    node.healthy()
    return python(convolution="raise OSError('cuDNN is odd')" * broken)


@twins("app.wrong-result", clues=["matrix product", "element 0, 0"], fix="--load-test", workload=True)
def test_a_wrong_result(node, broken, python):
    node.healthy()
    return python(product="off = float('nan')" if broken else "off = 0.001")


@pytest.mark.parametrize(
    ("behaviour", "words"),
    [
        ({"import": "import nothing"}, "in its import: ModuleNotFoundError"),
        ({"import": "print('last words', flush=True); os.abort()"}, "killed by SIGABRT\n      | last words"),
        ({"import": "os.no_OutOfMemoryError"}, "in its import: AttributeError"),
        ({"add": "os.system('sleep 9 &'); os.abort()"}, "killed by SIGABRT"),
        ({"add": "os._exit(0)"}, "in its own kernel: Python ended without an answer: exit status 0"),
        ({"start": "raise SystemExit('token=hunter2')"}, "SystemExit: token=..."),
    ],
)
def test_any_other_end_is_a_cause(node, validate, python, behaviour, words):
    outcome = compute(validate, node.healthy(), *python(**behaviour))
    assert (outcome.codes, words in outcome.text) == (["app.framework-failed"], True), outcome


def test_it_folds_under_the_cause_in_the_files(node, validate, python):
    outcome = compute(validate, node.healthy(), *python(cuda="13.0", start="raise RuntimeError('too old')"))
    assert (outcome.codes, outcome.causes[0]["explains"]) == (["app.driver-too-old"], ["app.compute"]), outcome


def test_a_broken_gpu_is_not_held_against_the_application(node, validate, python):
    node.healthy().cuda(wrong_result={1: True})
    outcome = validate(node, *python(product=f"off = device == '{node.uuid(1)}'"))
    assert outcome.codes == ["cuda.wrong-result"], outcome


def test_out_of_memory_means_busy(node, validate, python):
    arguments = python(start="raise RuntimeError('CUDA error: out of memory')")
    outcome = compute(validate, node.healthy(), *arguments)
    assert (outcome.status, outcome.check("app.compute")["status"]) == (0, "skipped"), outcome
    assert validate(node, *arguments, "--require-workload").status == 3


@pytest.mark.parametrize(
    ("statement", "words"),
    [("while True: print('.' * 99)", "did not finish a matrix product"), ("os.kill(os.getpid(), 9)", "was killed")],
)
def test_running_out_of_time_or_being_killed_is_undecided(node, validate, python, statement, words):
    outcome = compute(validate, node.healthy(gpus=1), *python(product=statement), "--probe-timeout", "5s")
    assert (outcome.status, words in outcome.text) == (3, True), outcome


def test_a_slow_framework_leaves_the_run_time_to_judge_the_node(node, validate, python):
    outcome = validate(node.healthy(gpus=1), *python(add="import time; time.sleep(99)"), "--timeout", "10s")
    assert [problem.partition(":")[0] for problem in outcome.report["problems"]] == ["app.compute"], outcome


def test_nothing_is_run_without_workloads_or_against_a_file(node, validate, python, tmp_path):
    arguments = python(**{"import": f"open('{tmp_path}/ran', 'w')"})
    assert validate(node.healthy(), *arguments, "-m", "not workload").status == 0
    assert replay(capture(node, tmp_path / "node.json.gz"), *arguments).status == 0
    assert not (tmp_path / "ran").exists()


def test_a_capture_replays_the_trial(node, python, tmp_path):
    file = capture(node.healthy(), tmp_path / "node.json.gz", *python(add="1 / 0"))
    shutil.rmtree(tmp_path / "venv")
    assert replay(file).codes == ["app.framework-failed"]


def as_root():
    if os.geteuid():
        pytest.skip("needs root")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda venv, _: os.chown(next(venv.glob("lib/*/*/torch/version.py")), NOBODY, 0),
        lambda venv, _: os.chmod(next(venv.glob("lib/*/*/nvidia")), 0o777),
        lambda venv, _: os.chown(venv.parent, NOBODY, 0),
        lambda venv, theirs: (venv / "lib/linked.py").symlink_to(theirs),
        lambda venv, theirs: (next(venv.glob("lib/*/site-packages")) / "more.pth").write_text(str(theirs)),
        lambda venv, theirs: (next(venv.glob("lib/*/site-packages")) / "a.pth").write_text(f"{theirs}/some.zip"),
        lambda venv, theirs: (next(venv.glob("lib/*/site-packages")) / "a.pth").write_text(
            f"import x; x.add('{theirs}')"
        ),
    ],
    ids=["file", "directory", "parent", "link", "pth", "zip", "code"],
)
def test_root_runs_nothing_that_another_user_can_change(node, validate, python, tmp_path, monkeypatch, spoil):
    as_root()
    monkeypatch.delenv("SUDO_UID", raising=False)
    arguments = python(tmp_path / "home/venv", **{"import": f"open('{tmp_path}/ran', 'w')"})
    (tmp_path / "theirs").mkdir()
    os.chown(tmp_path / "theirs", NOBODY, 0)
    spoil(tmp_path / "home/venv", tmp_path / "theirs")
    outcome = compute(validate, node.healthy(), *arguments)
    assert (outcome.status, outcome.check("app.compute")["unchecked"]) == (0, True), outcome
    assert ("another user can change" in outcome.text, (tmp_path / "ran").exists()) == (True, False)


def test_under_sudo_it_runs_as_the_caller(node, validate, python, monkeypatch):
    as_root()
    monkeypatch.setenv("SUDO_UID", str(pwd.getpwuid(NOBODY).pw_uid))
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, NOBODY, NOBODY)
        node.root = Path(home, "host")
        node.healthy(gpus=1)
        arguments = python(Path(home, "venv"), start=f"assert os.getuid() == os.getgid() == {NOBODY}")
        Path(home, "venv/bin/python").unlink()  # the tests' own may lie in root's home
        Path(home, "venv/bin/python").symlink_to("/usr/bin/python3")
        Path(home, "venv/pyvenv.cfg").write_text("home = /usr/bin\n")
        release = Path("/usr/bin/python3").resolve().name
        next(Path(home, "venv/lib").iterdir()).rename(Path(home, "venv/lib", release))
        outcome = compute(validate, node, *arguments)
    assert (outcome.status, outcome.check("app.compute")["status"]) == (0, "passed"), outcome


def test_a_python_of_the_node_starts_in_its_root(node, validate):
    as_root()
    Venv.within(node.healthy()).torch()
    node.program("/usr/bin/python3.12", "started in the node")
    outcome = compute(validate, node, "--python", "/opt/venv")
    assert (outcome.codes, "| started in the node" in outcome.text) == (["app.framework-failed"], True), outcome
