"""An output replaces only an empty file or an earlier output of its own kind, and never an input."""

import gzip
import json
import os
import stat
from pathlib import Path

import junit_xml
import pytest

from gpuvalidate import Settings, writers
from gpuvalidate.commands.capture import SIGNATURE as CAPTURE
from gpuvalidate.fleet.summary import Fleet, summarize
from gpuvalidate.report.model import Report
from gpuvalidate.writers.files import why_not_replaced
from tests.support.command import run_installed, run_main
from tests.support.nvidia_files import SOUND, bug_report
from tests.support.paths import STORED
from tests.support.reports import report_of

OF_A_NODE = {option.field: writers.signature_of(writer) for option, writer in writers.formats()}
OF_A_FLEET = {option.field: writers.signature_of(writer) for option, writer in writers.formats(for_fleet=True)}
TERMINATION = OF_A_NODE["termination_log"]
KINDS = {*OF_A_NODE.values(), *OF_A_FLEET.values(), CAPTURE} - {TERMINATION}
REPORT = writers.render("json", report_of("a", "broken"))
REPLAY = ("--replay", "smi.txt", "--only", "health.ecc")


@pytest.fixture(autouse=True)
def _in_a_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("smi.txt").write_text(SOUND)
    Path("a.json").write_text(REPORT)
    Path("fleet.json").write_text(writers.render("fleet_json", summarize([report_of("a", "broken")])))


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def replaced_by(content):
    Path("file").write_bytes(content.encode() if isinstance(content, str) else content)
    return {kind for kind in KINDS if not why_not_replaced("file", kind)}


def own_outputs():
    undecided = Report(node='a "b" <c>\\', verdict="undecided", problems=["killed"])
    timed = report_of("gpu-1.example")
    timed.started, timed.notices = "2026-01-02T03:04:05Z", ["a note"]
    for report in (undecided, timed, report_of("b", "broken")):
        for option, writer in writers.formats():
            yield OF_A_NODE[option.field], writers.render(writer, report).encode()
    for fleet in (Fleet(verdict="undecided", problems=["killed"]), summarize([timed, report_of("b", "broken")])):
        for option, writer in writers.formats(for_fleet=True):
            yield OF_A_FLEET[option.field], writers.render(writer, fleet).encode()
    yield OF_A_NODE["json"], (STORED / "format-1/report.json").read_bytes()
    yield OF_A_FLEET["json"], (STORED / "release-0.1.0/fleet.json").read_bytes()
    for file in STORED.glob("*/*.json.gz"):
        if "capture" in json.loads(gzip.decompress(file.read_bytes())):
            yield CAPTURE, file.read_bytes()
    for file in (STORED / "outputs").iterdir():
        kinds = {"node": OF_A_NODE, "fleet": OF_A_FLEET}[file.name.split(".")[1]]
        yield kinds[file.name.split(".")[2]], gzip.decompress(file.read_bytes())


def test_an_output_is_of_its_own_kind_alone_also_when_cut_short():
    for kind, content in own_outputs():
        if kind == TERMINATION:
            continue
        assert replaced_by(content) == {kind}, content[:600]
        for length in (*range(1, 900, 7), len(content) // 2, len(content) - 3):
            assert kind.describes(content[:length]), content[:length]
    assert replaced_by("") == replaced_by("\n") == KINDS


@pytest.mark.parametrize(
    "content",
    [
        "notes",
        "old 1\n",
        "{}",
        '{"schema": 1, "node": "a", "role": "worker"}',
        '{"verdict": "pass"}',
        REPORT + REPORT,
        f"{REPORT}srun: done\n",
        f"{json.dumps(json.loads(REPORT))}\n" * 2,
        gzip.compress(REPORT.encode()),
        gzip.compress(bug_report()),
        b"\x1f\x8b not gzip at all",
        '<?xml version="1.0" encoding="utf-8"?><testsuites><testsuite name="pytest"/></testsuites>',
        junit_xml.to_xml_report_string(
            [junit_xml.TestSuite("play", [junit_xml.TestCase("task", "play")], hostname="a")], encoding="utf-8"
        ),
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><title>PASS gpuvalidate</title></html>',
        writers.render("prometheus", report_of("a")) + "backup_age_seconds 5\n",
        " " * 20_000 + "notes",
    ],
    ids=range(16),
)
def test_no_output_replaces_anybody_elses_file(content):
    assert replaced_by(content) == set()


@pytest.mark.parametrize(
    "arguments",
    [
        "--replay --json bug.log.gz",
        "--replay smi.txt --junit-xml bug.log.gz",
        "--replay smi.txt --html a.json",
        "--replay smi.txt --json fleet.json",
        "--replay smi.txt --textfile bug.log.gz",
        "--wait soon --textfile bug.log.gz",
        "--config html.yaml",
        "merge --json a.json fleet.json",
        "merge --json a.json",
        "merge fleet.json a.json --json fleet.json",
        "merge fleet.json a.json --json fleet.json --no-such-flag",
        "merge a.json --json link --baseline fleet.json",
        "merge hard a.json --json link",
        "merge empty --json empty",
        "merge . --termination-log a.json",
        "cluster --json a.json",
        "capture bug.log.gz --replay smi.txt",
        "capture html.yaml --config html.yaml",
        "capture empty --config empty --replay smi.txt",
        "capture c.json.gz --replay c.json.gz",
        "capture new --json new --replay smi.txt",
        "--kubeconfig empty --json empty",
        "watch --host-root /no/such --textfile a.json",
        "slurm prolog --json bug.log.gz",
    ],
)
def test_a_refused_output_changes_no_file(arguments):
    Path("bug.log.gz").write_bytes(gzip.compress(bug_report()))
    Path("c.json.gz").write_bytes((STORED / "format-1/capture.json.gz").read_bytes())
    Path("html.yaml").write_text("html: bug.log.gz\n")
    Path("empty").touch()
    Path("link").symlink_to("fleet.json")
    os.link("fleet.json", "hard")
    before = files()
    outcome = run_main(*arguments.split())
    assert (outcome.status, files()) == (2, before), outcome
    if arguments.startswith(("watch", "slurm", "cluster", "capture")):  # each has another reason to exit 2
        assert "would overwrite" in outcome.log or "both write to" in outcome.log


def test_a_variable_names_an_output_like_a_flag(monkeypatch):
    monkeypatch.setenv("GPUVALIDATE_JSON", "a.json")
    outcome = run_main("merge", "fleet.json")
    assert (outcome.status, "nor a fleet's JSON report" in outcome.log, Path("a.json").read_text()) == (2, True, REPORT)


def test_a_fleets_report_on_stdin_is_an_input():
    before = files()
    with open("fleet.json") as stdin:
        assert (run_installed("merge", "-", "--json", "fleet.json", stdin=stdin).status, files()) == (2, before)


def test_two_names_of_one_file_are_refused_and_no_old_pass_stays():
    Path("link").symlink_to("a.json")
    outcome = run_main(*REPLAY, "--json", "a.json", "--termination-log", "link")
    assert (outcome.status, "both write to" in outcome.log) == (2, True), outcome
    assert json.loads(Path("a.json").read_text())["verdict"] == "undecided"


def test_every_output_can_be_written_twice_and_keeps_its_mode():
    outputs = ["--json=j", "--junit-xml=x", "--html=h", "--textfile=t", "--termination-log=m"]
    for words in (["capture", "c", *outputs, *REPLAY], ["merge", "j", "--json=fj", "--junit-xml=fx", "--html=fh"]):
        before = files()
        assert run_main(*words).status == 0
        new = files().keys() - before.keys()
        for path in new:
            path.chmod(0o660)
        assert run_main(*words).status == 0
        assert {stat.S_IMODE(path.stat().st_mode) for path in new} == {0o660}


def test_a_link_stays_and_its_file_keeps_its_owner():
    Path("link").symlink_to("a.json")
    if os.geteuid() == 0:
        os.chown("a.json", 1234, 5678)
    before = os.stat("a.json")
    assert run_main(*REPLAY, "--json", "link").status == 0
    after = os.stat("a.json")
    assert (Path("link").is_symlink(), after.st_uid, after.st_gid) == (True, before.st_uid, before.st_gid)
    assert json.loads(Path("a.json").read_text())["verdict"] == "pass"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a link to another user")
def test_another_users_link_does_not_lead_a_report_elsewhere():
    Path("link").symlink_to("nologin")
    os.lchown("link", 1234, 1234)
    assert writers.write_files(report_of("a"), Settings(json="link"))
    assert not Path("nologin").exists()


def test_devices_and_the_termination_log_are_exempt():
    Path("message").write_text("from the container before")
    outcome = run_main(*REPLAY, "--json", os.devnull, "--html", os.devnull, "--termination-log", "message")
    assert (outcome.status, Path("message").read_text()[:4]) == (0, "PASS"), outcome


def test_a_file_that_appears_during_a_run_is_kept():
    assert not writers.write_files(report_of("a"), Settings(json="smi.txt"))
    assert Path("smi.txt").read_text() == SOUND
