import itertools
import json
import os
import random
import signal
import subprocess
import tracemalloc
from xml.etree import ElementTree

import pytest

from gpuvalidate import writers
from gpuvalidate.errors import UsageError
from gpuvalidate.fleet.summary import summarize
from gpuvalidate.writers.json import find_report, render
from tests.support.command import COMMAND, run_main
from tests.support.nvidia_files import REMAP_PENDING
from tests.support.reports import report_of

NOISE = ['{"time": "x", "message": "a"}', "Traceback (most recent call last):", '  File "a.py", line 1', "ok    driver"]


def save(folder, *reports):
    for number, report in enumerate(reports):
        (folder / f"{number}.json").write_text(render(report))
    return folder


def merged(*arguments):
    outcome = run_main("merge", *arguments, "--json", "-")
    return outcome._replace(report=json.loads(outcome.text or "null"))


def test_a_report_is_found_among_any_stderr_lines():
    report, chance = report_of("gpu-1", "} fell off {"), random.Random(1)
    lines = render(report).splitlines()
    for _ in range(100):
        mixed = lines[:]
        for _ in range(6):
            mixed.insert(chance.randrange(len(mixed) + 1), chance.choice(NOISE))
        assert find_report("\r\n".join(mixed).encode(), "log") == report
    with pytest.raises(UsageError, match="no whole report"):
        find_report("\n".join(lines[:-1]).encode(), "log")


def test_real_reports_merge(node, validate, tmp_path):
    for name, arguments in [("a", []), ("b", ["--expect-gpus=8"])]:
        report = validate(node if name == "b" else node.healthy(), "--only=driver", "--node-name", name, *arguments)
        (tmp_path / f"{name}.json").write_text(json.dumps(report.report))
    outcome = merged(*tmp_path.glob("*.json"), "--expect-driver", node.version)
    assert (outcome.status, [cause["nodes"] for cause in outcome.causes]) == (1, [["b"]]), outcome
    assert node.version in outcome.log


@pytest.mark.parametrize(
    ("reports", "arguments", "status"),
    [
        ([report_of("a"), report_of("b", driver="535.1")], [], 0),
        ([report_of("a"), report_of("b", driver="535.1")], ["--expect-driver=550"], 1),
        ([report_of("a"), report_of("b", verdict="undecided")], [], 3),
        ([report_of("a", "broken"), report_of("b", verdict="undecided")], [], 1),
        ([report_of("a", "broken"), report_of("a")], [], 1),
        ([report_of("a"), report_of("a")], ["--expect-nodes=2"], 1),
        ([], [], 3),
    ],
)
def test_the_verdict_and_its_junit(tmp_path, reports, arguments, status):
    assert merged(save(tmp_path, *reports), *arguments, "--junit-xml", tmp_path / "j.xml").status == status
    junit = ElementTree.parse(tmp_path / "j.xml")
    assert bool(junit.findall(".//failure") + junit.findall(".//error")) == bool(status)


def test_an_even_split_has_no_odd_node(tmp_path):
    skew = merged(save(tmp_path, report_of("a"), report_of("b", driver="535.1"))).report["skew"]
    assert skew == [{"key": "driver", "versions": {"550.90.12": ["a"], "535.1": ["b"]}, "odd": []}]


def test_a_large_fleet_fits_a_screen(tmp_path):
    reports = [report_of(f"gpu-{n}", f"GPU {n % 8} fell off the bus" if n % 10 == 0 else "") for n in range(200)]
    text = run_main("merge", save(tmp_path, *reports)).text
    assert len(text.splitlines()) < 15
    assert "on 20 nodes: gpu-0, gpu-10," in text


def test_files_as_they_really_arrive(tmp_path):
    (tmp_path / "bom.json").write_text(render(report_of("a")), "utf-8-sig", newline="\r\n")
    (tmp_path / "srun.json").write_text(f"srun: job 7 queued\n{render(report_of('b'))}PASS  b\n")
    (tmp_path / "gpu-9.json").touch()
    outcome = merged(tmp_path, tmp_path / "bom.json")
    assert [(n["node"], n["verdict"]) for n in outcome.report["nodes"]] == [
        ("a", "pass"),
        ("b", "pass"),
        ("gpu-9", "fail"),
    ]


def test_our_own_output_merges_but_not_into_itself(tmp_path):
    fleet = save(tmp_path, report_of("a"), report_of("b", "broken")) / "fleet.json"
    for _ in range(2):
        assert run_main("merge", tmp_path, "--json", fleet).status == 1
        assert len(merged(fleet).report["nodes"]) == 2
    assert run_main("merge", tmp_path, "--json", tmp_path / "0.json").status == 2
    assert json.loads((tmp_path / "0.json").read_text())["node"] == "a"


@pytest.mark.parametrize("content", ['{"schema": 1, "node"', "[]", '{"schema": 2}', '{"schema": 1}', "\0\1"])
def test_a_file_that_is_no_report_is_named_and_no_old_pass_stays(tmp_path, content):
    assert run_main("merge", save(tmp_path, report_of("a")), "--json", tmp_path / "out").status == 0
    (tmp_path / "bad.json").write_text(content)
    outcome = run_main("merge", tmp_path, "--json", tmp_path / "out")
    assert (outcome.status, "bad.json" in outcome.log) == (2, True)
    assert json.loads((tmp_path / "out").read_text())["verdict"] == "undecided"


def test_text_from_a_node_stays_text(tmp_path):
    nasty = "\x1b[2J<b>&\0\udc80"
    save(tmp_path, report_of(nasty, nasty, driver=nasty), report_of("b"))
    outputs = [f"--{kind}={tmp_path / kind}" for kind in ("junit-xml", "html", "termination-log", "json")]
    outcome = run_main("merge", tmp_path, *outputs)
    assert outcome.status == 1
    assert "\x1b" not in outcome.text + (tmp_path / "termination-log").read_text()
    assert ElementTree.parse(tmp_path / "junit-xml").getroot().get("failures") == "1"


BROKEN, SOUND = render(report_of("a", "broken")), render(report_of("b"))


@pytest.mark.parametrize(
    "joined",
    [
        BROKEN + SOUND,
        BROKEN.rstrip() + SOUND,
        f"\ufeff{BROKEN}srun: done\n\ufeff{SOUND}",
        "\n".join(json.dumps(json.loads(text)) for text in (BROKEN, SOUND)),
        writers.render("fleet_json", summarize([report_of("a", "broken")])) + SOUND,
        BROKEN + render(report_of("a")),
    ],
    ids=["cat", "no line end", "marks and a log line", "a line each", "a fleet first", "one node twice"],
)
def test_every_report_in_a_joined_file_counts(tmp_path, joined):
    (tmp_path / "all").write_text(joined)
    outcome = merged(tmp_path / "all")
    assert (outcome.status, len({node["node"] for node in outcome.report["nodes"]})) == (1, 2), outcome


@pytest.mark.parametrize(
    "joined",
    [
        BROKEN[:200] + SOUND,
        SOUND + BROKEN[:200],
        json.dumps(json.loads(BROKEN), indent=4) + SOUND,
    ],
    ids=["first cut", "last cut", "other indent"],
)
def test_a_joined_file_with_a_part_that_cannot_be_read_is_refused(tmp_path, joined):
    (tmp_path / "all").write_text(joined)
    assert merged(tmp_path / "all").status == 2


@pytest.mark.parametrize(
    "prefix",
    ["[pod/gv-{}/main] ", "[pod/gv-{}/main] 2026-01-02T03:04:05.123456789Z ", "  {}: ", "gpu-{}.example: "],
    ids=["kubectl", "with times", "srun", "pdsh"],
)
def test_labelled_lines_of_two_nodes_may_take_turns(tmp_path, prefix):
    logs = [
        [f"{prefix.format(number)}{line}\n" for line in [*NOISE, *text.splitlines()]]
        for number, text in enumerate((BROKEN, SOUND))
    ]
    lines = [line for pair in itertools.zip_longest(*logs, fillvalue="srun: waiting\n") for line in pair]
    (tmp_path / "all").write_text("".join(lines))
    outcome = merged(tmp_path / "all")
    assert (outcome.status, len(outcome.report["nodes"])) == (1, 2), outcome
    (tmp_path / "all").write_text("".join(logs[0][:-3] + logs[1]))
    assert merged(tmp_path / "all").status == 2


def test_a_log_with_a_time_on_each_line_is_read(tmp_path):
    (tmp_path / "log").write_text("".join(f"2026-01-02T03:04:05.1+01:00 {line}\n" for line in BROKEN.splitlines()))
    assert merged(tmp_path / "log").status == 1


@pytest.mark.parametrize(
    ("log", "status"),
    [(REMAP_PENDING + SOUND, 0), (SOUND + REMAP_PENDING, 0), (REMAP_PENDING + BROKEN + REMAP_PENDING, 1)],
    ids=["before", "after", "around"],
)
def test_our_report_counts_in_a_log_that_also_holds_nvidia_smis_output(tmp_path, log, status):
    (tmp_path / "job.out").write_text(log)
    outcome = merged(tmp_path / "job.out")
    assert (outcome.status, len(outcome.report["nodes"])) == (status, 1), outcome
    assert "which is not judged" in outcome.log


@pytest.mark.parametrize("command", [["merge", "-"], ["merge", "pipe"], ["diff", "pipe", "-"], ["--replay", "-"]])
def test_ctrl_c_ends_the_wait_for_input(tmp_path, command):
    os.mkfifo(tmp_path / "pipe")
    with (
        open(tmp_path / "pipe", "r+b", buffering=0) as pipe,
        subprocess.Popen(
            [COMMAND, *command],
            stdin=pipe,
            stderr=subprocess.PIPE,
            cwd=tmp_path,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process,
    ):
        try:
            pipe.write(b" " * 100_000)  # more than a pipe holds, so this returns once the command is reading
            process.send_signal(signal.SIGINT)
            assert b"ended by SIGINT" in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode in (2, 3)


@pytest.mark.parametrize(
    ("before", "piece", "after", "status"),
    [
        ("", "a\n", SOUND, 0),
        ("[", "{},", "{}]", 2),
        ("", "{}", "", 2),
        ('{"schema": 1, "kind": "fleet", "verdict": "pass", "nodes": [{"inventory": {"a": [', "{},", "{}]}}]}", 2),
    ],
    ids=["log", "list", "joined", "fleet"],
)
def test_memory_stays_near_the_size_of_the_input(tmp_path, before, piece, after, status):
    size = 4_000_000
    (tmp_path / "large").write_text(before + piece * (size // len(piece)) + after)
    merged(save(tmp_path, report_of("a")))  # so that imports are not counted
    tracemalloc.start()
    try:
        assert merged(tmp_path / "large").status == status
        assert tracemalloc.get_traced_memory()[1] < 4 * size
    finally:
        tracemalloc.stop()
