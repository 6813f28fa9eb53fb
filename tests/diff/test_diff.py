"""gpuvalidate diff."""

import json
import os
import re

import pytest

from gpuvalidate.commands.shared.replaying import load_built_in_validators
from gpuvalidate.diff.changes import Change
from gpuvalidate.diff.differences import compare
from gpuvalidate.report.model import Report
from tests.support.captures import capture, content
from tests.support.command import run_main
from tests.support.node import BOOTED, MULTIARCH, Node

EMPTY = Report(node="a", verdict="pass")


class Sibling(Node):
    """Built like any other node, but with its own name, GPUs, file times and process ids."""

    hostname = "gpu-8"
    mtime = Node.mtime - 999

    def uuid(self, index, instance=None):
        return super().uuid(index, instance).replace("c0ffee00", "decaf000")

    def process(self, pid, *argv, **more):
        super().process(pid if pid == 1 else pid + 50, *argv, **more)


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    folder = tmp_path_factory.mktemp("good")
    return capture(Node(folder / "host").healthy(), folder / "good.json.gz", "-m", "not workload")


def fact_changes(name, before, after, *arguments):
    label = json.dumps([name, "", *arguments])
    return compare(EMPTY, EMPTY, {label: {"value": before}}, {label: {"value": after}}).sections["facts"]


def test_two_nodes_built_alike_do_not_differ(good, tmp_path):
    other = capture(Sibling(tmp_path / "host").healthy(), tmp_path / "other", "-m", "not workload")
    outcome = run_main("diff", good, other)
    assert (outcome.status, outcome.text.splitlines()[2:]) == (0, ["", "No difference"]), outcome
    everything = run_main("diff", good, other, "--all")
    assert (everything.status, "host_name: gpu-7 -> gpu-8" in everything.text) == (1, True), everything


def test_an_upgrade_without_a_reboot(good, node, tmp_path):
    node.healthy().set(mtime=BOOTED + 60)
    node.remove(f"{MULTIARCH}/*.550.90.12")
    node.userspace("550.127.05")
    node.module_files(version="550.127.05")
    node.nvml("550.127.05", init=18)
    node.log("NVRM: API mismatch: the client has the version 550.127.05")
    bad = capture(node, tmp_path / "bad", "-m", "not workload")
    outcome = run_main("diff", good, bad)
    assert outcome.status == 1, outcome
    for line in ("verdict: pass -> fail", "driver.version-mismatch: passed -> failed"):
        assert line in outcome.text, outcome
    assert "libcuda.so.550.90.12 -> libcuda.so.550.127.05" in outcome.text, outcome
    assert re.search(r"\+ cause .*550.127.05.*driver.version-mismatch", outcome.text), outcome
    assert re.search(r"- cause .*driver.version-mismatch", run_main("diff", bad, good).text)


def test_a_report_is_compared_with_a_capture_and_its_text_stays_text(good, tmp_path):
    report = content(good)["report"]
    report["inventory"]["kernel"] = "6.8\x1b[2J"
    (tmp_path / "report.json").write_text(json.dumps(report, indent=2), encoding="utf-16", newline="\r\n")
    outcome = run_main("diff", good, tmp_path / "report.json")
    assert "kernel: 6.1.0-28-amd64 -> 6.8\\x1b[2J" in outcome.text, outcome
    assert "only between two captures" in outcome.text


def test_list_items_are_paired_by_their_address_not_their_place():
    before = [{"address": "1a", "driver": "nvidia"}, {"address": "28", "driver": "nvidia"}]
    assert fact_changes("devices", before, [{"address": "28", "driver": "nouveau"}]) == [
        Change("devices 1a", "nvidia", None),
        Change("devices 28 driver", "nvidia", "nouveau"),
    ]


def test_a_daemons_facts_are_paired_whatever_its_process_id():
    load_built_in_validators()
    a, b = (
        {json.dumps(["containerd_engine", "", {"pid": pid}]): {"value": {"pid": pid, "default": default}}}
        for pid, default in ((810, "nvidia"), (77, "runc"))
    )
    assert compare(EMPTY, EMPTY, a, b).sections["facts"] == [Change("containerd_engine default", "nvidia", "runc")]


def test_each_gpu_keeps_its_own_entry_though_uuids_are_left_out(node):
    before, after = {node.uuid(0): "ok", node.uuid(1): "ok"}, {node.uuid(5): "wrong", node.uuid(6): "ok"}
    assert fact_changes("launches", before, after) == [Change("launches GPU-0", "ok", "wrong")]


def test_the_order_of_a_list_counts():
    assert fact_changes("folders", ["/a", "/b"], ["/b", "/a"]) == [Change("folders", "/a, /b", "/b, /a")]


def test_a_mode_is_shown_in_octal():
    changes = fact_changes("stat", {"mode": 0o666, "mtime": 1}, {"mode": 0o600, "mtime": 2}, "/dev/nvidia0")
    assert changes == [Change("stat /dev/nvidia0 mode", "0666", "0600")]


def test_a_fact_that_only_one_run_read_is_no_difference():
    assert not compare(EMPTY, EMPTY, {'["a", ""]': {"value": 1}}, {'["b", ""]': {"value": 2}})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not from gpuvalidate"),
        ("[]", "seems to be JSON of another kind"),
        ('{"schema": 9}', "newer"),
        (None, "cannot read"),
    ],
)
def test_a_bad_file_is_a_usage_error(good, tmp_path, text, message):
    if text is not None:
        (tmp_path / "bad").write_text(text)
    outcome = run_main("diff", good, tmp_path / "bad")
    assert (outcome.status, message in outcome.log, os.fspath(tmp_path / "bad") in outcome.log) == (2, True, True)
