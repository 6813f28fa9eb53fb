"""A run passes only if it answered what it was asked: by an expectation, or by name in a replay."""

import shlex

import pytest

from tests.support.captures import capture, content, replay, save
from tests.support.sites import statuses, validator_directory


@pytest.mark.parametrize(
    ("selection", "unmet", "met", "check"),
    [
        ("--only glibc", "--expect-driver 999", "--expect-driver {version}", "driver.expected-driver"),
        ("-m glibc", "--expect-gpus 8", "--expect-gpus 2", "driver.expected-gpus"),
        ("-k own-libc", "--cuda-version 99.0", "--cuda-version 12.0", "cuda.version"),
        ("--only glibc", "--gpus 9", "--gpus 1", "driver.selection"),
    ],
)
def test_an_expectation_brings_its_check_along(node, validate, selection, unmet, met, check):
    node.healthy(gpus=2)
    outcome = validate(node, *selection.split(), *unmet.split())
    assert outcome.status != 0, outcome
    assert statuses(outcome)[check] in ("failed", "error")
    assert validate(node, *selection.split(), *met.format(version=node.version).split()).status == 0


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("--only glibc --skip driver", 0),
        ("--only glibc --skip driver.expected-gpus", 0),
        ("--only devchar --fix", 0),
        ("--only devchar", 1),
        ("--only devchar --fix --expect-gpus 8", 1),
        ("--only glibc --fix", 1),
        ("--only driver.module-loaded --fix", 1),
        ("-k own-libc -n 2", 1),
        ("-k nothing-has-this-name --expect-gpus 2", 3),
    ],
)
def test_who_is_held_to_a_shared_configs_expectation(node, validate, tmp_path, arguments, status):
    (config := tmp_path / "config.yaml").write_text("expect-gpus: 8\n")
    outcome = validate(
        node.healthy(gpus=2), "--config", config, *arguments.split(), installed="-n" in arguments.split()
    )
    assert outcome.status == status, outcome


@pytest.mark.parametrize(
    ("arguments", "status"), [("--only glibc", 0), ("-m 'not workload'", 3), ("--only glibc --skip cuda", 3)]
)
def test_a_required_workload_must_run(node, validate, arguments, status):
    outcome = validate(node.healthy(gpus=1), "--require-workload", *shlex.split(arguments))
    assert (outcome.status, "workload" in outcome.report["inventory"]) == (status, status == 0), outcome


@pytest.mark.parametrize("answer", ["raise NotApplicable('why')", "raise Unreadable('why')", "pytest.skip('why')"])
def test_an_expectation_without_an_answer_is_undecided(node, validate, tmp_path, answer):
    text = f"@check(required=False, expectations=['expect-gpus'])\ndef count():\n    {answer}\n"
    directory = validator_directory(tmp_path, checks=text)
    outcome = validate(node.healthy(gpus=1), *directory, "--only=glibc", "--skip=driver", "--expect-gpus=1")
    assert (outcome.status, outcome.report["problems"]) == (3, ["acme.count: --expect-gpus cannot be checked: why"])


@pytest.fixture
def older_capture(node, tmp_path):
    """A capture with `--only glibc,acme`, and the arguments for an acme that has since gained a check."""
    old = "@check()\ndef old():\n    raise NotApplicable('not here')\n"
    directory = validator_directory(tmp_path, checks=old)
    path = capture(node.healthy(gpus=1), tmp_path / "c", *directory, "--only=glibc,acme")
    with open(tmp_path / "acme/checks.py", "a") as file:
        file.write("@check()\ndef new(node):\n    yield Note(node.value('/new'))\n")
    return [path, *directory]


def test_a_newer_check_is_listed_as_not_checked(older_capture):
    outcome = replay(*older_capture)
    new = outcome.check("acme.new")
    assert (outcome.status, new["status"], new["unchecked"]) == (0, "skipped", True), outcome


@pytest.mark.parametrize("arguments", ["--only=glibc,acme.new", "--only=acme,glibc.own-libc", "-k=new"])
def test_a_replay_that_cannot_answer_what_was_asked_is_undecided(older_capture, arguments):
    assert replay(*older_capture, arguments).status == 3


def test_a_replay_that_cannot_answer_an_expectation_is_undecided(older_capture, tmp_path):
    outcome = replay(*older_capture, "--require-workload")
    assert (outcome.status, statuses(outcome)["cuda.kernel"]) == (3, "error"), outcome
    stored = content(older_capture[0])
    stored["options"]["require-workload"] = True
    assert replay(save(tmp_path / "stored", stored), *older_capture[1:]).status == 3
