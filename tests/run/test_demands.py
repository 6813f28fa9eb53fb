"""A run passes only if it answered what it was asked: by an expectation, or by name in a replay."""

import json
import shlex

import pytest

from gpuvalidate import Settings
from gpuvalidate.run.engine.catalog import Catalog
from gpuvalidate.run.expectations import _checks_by_option
from tests.support.captures import capture, content, findings, replay, save
from tests.support.command import run_main
from tests.support.nvidia_files import SOUND, bug_report, smi_text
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


def unanswered(outcome):
    return outcome.status, outcome.report["inventory"].get("unanswered")


@pytest.mark.parametrize(
    ("config", "arguments", "option"),
    [
        ("only: [glibc]", "--load-test=1s", "load-test"),
        ("markers: glibc and not workload", "--load-test=1s", "load-test"),
        ("keywords: own-libc\nload-test: 1s", "", "load-test"),
        ("only: [glibc]", "--load-test=1s --skip=load", "load-test"),
        ("only: [glibc]\nload-test: 1s", "--skip=load", None),
        ("only: [glibc]\nskip: [driver]", "--expect-gpus=8", "expect-gpus"),
        ("only: [glibc]", "--expect-gpus=8 --skip=driver", None),
        ("only: [devchar]", "--container-root={root}", "container-root"),
        ("only: [devchar]\ncontainer-root: {root}", "--fix", None),
        ("only: [glibc]", "--container-root={root}", None),
        ("only: [devchar]", "--pid=77", "pid"),
        ("only: [glibc]", "--library-path=/opt/lib", "library-path"),
        ("only: [glibc]\nlibrary-path: /opt/lib", "", None),
        ("only: [glibc]", "--workload-image=gv:1", "workload-image"),
        ("only: [glibc]", "--workload-image=gv:1 --scope=container", "workload-image"),
    ],
)
def test_an_option_whose_checks_are_left_out_is_undecided(node, validate, tmp_path, config, arguments, option):
    node.healthy(gpus=1).process(77, "python3")
    (tmp_path / "c.yaml").write_text(config.format(root=node.root))
    outcome = validate(node, "--config", tmp_path / "c.yaml", *arguments.format(root=node.root).split())
    assert unanswered(outcome) == ((3, [option]) if option else (0, None)), outcome


def test_a_pod_that_was_asked_for_needs_the_api(node, validate):
    outcome = validate(node.healthy(gpus=1), "--only=glibc,device-plugin", "--workload-image=gv:1")
    assert unanswered(outcome) == (3, ["workload-image"]), outcome


@pytest.mark.parametrize(
    ("given", "readers"),
    [
        ({"pid": (77,)}, {"driver.stubs", "driver.stale-process", "driver.container-devices", "cuda.variables"}),
        ({"container_root": ("/j",)}, {"driver.version-mismatch", "driver.container-devices", "cuda.version"}),
        ({"library_path": "/lib"}, {"driver.stubs", "driver.version-mismatch", "cuda.version"}),
        ({"workload_image": "gv:1"}, {"device-plugin.workload-pod"}),
    ],
)
def test_an_option_is_asked_of_the_checks_that_read_it_or_take_a_fixture_that_does(given, readers):
    settings = Settings(**given)
    (checks,) = _checks_by_option(settings, Catalog(settings)).values()
    ids = {check.id for check in checks}
    assert readers <= ids
    assert "driver.nvml" not in ids


@pytest.mark.parametrize("asked", ["load-test=1s", "pid=77", "container-root=/srv/jail", "workload-image=gv:1"])
def test_no_kind_of_file_passes_what_it_cannot_answer(node, tmp_path, asked):
    (tmp_path / "smi").write_text(SOUND)
    (tmp_path / "bug").write_bytes(bug_report())
    capture(node.healthy(gpus=1), tmp_path / "capture", "--skip=toolkit,network,health,cuda")
    for name in ("smi", "bug", "capture"):
        assert replay(tmp_path / name, f"--{asked}").status == 3, name


def test_a_capture_answers_for_its_own_root_only(node, tmp_path):
    root = node.healthy(gpus=1).container().root
    path = capture(node, tmp_path / "c", "--only=driver,glibc", "--container-root", root)
    assert replay(path, "--container-root", root).status == 0
    assert replay(path, "--only=driver.module-loaded").status == 0
    assert unanswered(replay(path, "--container-root", root, "--container-root=/other")) == (3, ["container-root"])
    assert unanswered(replay(path, "--library-path=/opt/lib")) == (3, ["library-path"])


def test_a_capture_keeps_its_verdict_on_what_was_left_out(node, tmp_path):
    stored = content(capture(node.healthy(gpus=1), tmp_path / "c", "--only=glibc", "--load-test=1s"))
    outcome = replay(tmp_path / "c")
    assert (outcome.status, findings(outcome.report)) == (3, findings(stored["report"])), outcome
    stored["report"] |= {"verdict": "pass", "problems": [], "inventory": {}}  # as release 0.1.0 wrote it
    assert replay(save(tmp_path / "old", stored)).status == 0
    assert replay(tmp_path / "old", "--load-test=1s").status == 3


def test_text_that_stops_after_the_seventh_gpu_cannot_show_eight(tmp_path):
    (cut := tmp_path / "cut").write_text(smi_text(7, attached=8))
    assert unanswered(replay(cut, "--expect-gpus=8")) == (3, ["expect-gpus"])
    assert unanswered(replay(cut, "--expect-idle")) == (3, ["expect-idle"])
    assert run_main("merge", cut, "--expect-gpus=8").status == 3
    assert replay(cut, "--expect-gpus=9").status == 1


BLIND = """
@check(required=False)
def blind():
    raise Unreadable("no access")
@check()
def fine():
    yield Note()
"""


def test_strict_needs_every_check_to_look_on_a_live_node(node, validate, tmp_path):
    site = [*validator_directory(tmp_path, checks=BLIND), "--only=acme"]
    lenient = validate(node.healthy(gpus=1), *site)
    assert (lenient.status, lenient.check("acme.blind")["unchecked"]) == (0, True)
    strict = validate(node, *site, "--strict")
    assert (strict.status, statuses(strict)["acme.blind"]) == (3, "error"), strict
    assert validate(node, *site, "--strict", "--skip=acme.blind").status == 0
    (tmp_path / "node.json").write_text(json.dumps(lenient.report))
    assert [run_main("merge", tmp_path / "node.json", *more).status for more in ([], ["--strict"])] == [0, 3]
    assert replay(capture(node, tmp_path / "strict", *site, "--strict"), *site).status == 3
    assert replay(capture(node, tmp_path / "lenient", *site), *site, "--strict").status == 0


def test_strict_passes_a_sound_node_and_a_file_that_shows_little(node, validate, tmp_path):
    outcome = validate(node.healthy(gpus=1), "--strict")
    assert outcome.status == 0, outcome
    (tmp_path / "smi").write_text(SOUND)
    assert replay(tmp_path / "smi", "--strict").status == 0
    assert run_main("merge", tmp_path / "smi", "--strict").status == 0
