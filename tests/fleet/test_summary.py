"""What a fleet's report says of warnings, of GPUs that ran no kernel, and of --expect-gpus."""

from xml.etree import ElementTree

import msgspec
import pytest

from gpuvalidate import writers
from gpuvalidate.fleet.summary import summarize
from gpuvalidate.report.model import CheckResult, Finding, Report
from gpuvalidate.writers import fleet_terminal
from gpuvalidate.writers.json import report_from
from tests.fleet.test_merge import merged, save
from tests.support.gpu_reports import without_new_keys
from tests.support.measured import nodes
from tests.support.reports import report_of


def with_warning(name):
    report = report_of(name)
    report.warnings = [Finding("health.xid", "health", "node", "An old Xid", [], "Watch it")]
    report.checks[0].status, report.checks[0].codes = "warned", ["health.xid"]
    return report


def test_a_node_with_warnings_is_no_plain_pass(tmp_path):
    outcome = merged(save(tmp_path, with_warning("a"), report_of("b")), "--html", tmp_path / "page")
    assert (outcome.status, [node["verdict"] for node in outcome.report["nodes"]]) == (0, ["pass", "pass"])
    assert [line.split()[:2] for line in outcome.log.splitlines()[1:3]] == [["a", "warn"], ["b", "pass"]]
    assert "1 with warnings" in outcome.log.splitlines()[-1]
    assert '<td class="warn">warn</td>' in (tmp_path / "page").read_text()


def test_strict_makes_a_warning_a_cause(tmp_path):
    outcome = merged(save(tmp_path, with_warning("a"), report_of("b")), "--strict", "--junit-xml", tmp_path / "junit")
    assert (outcome.status, [cause["nodes"] for cause in outcome.causes], outcome.report["warnings"]) == (
        1,
        [["a"]],
        [],
    )
    assert [node["verdict"] for node in outcome.report["nodes"]] == ["fail", "pass"]
    (failure,) = ElementTree.parse(tmp_path / "junit").findall(".//testcase[@name='a/health.xid']/failure")
    assert failure.get("message") == "An old Xid"


def test_every_format_shows_how_many_gpus_ran_a_kernel():
    reports = nodes(2)
    assert "kernel" not in fleet_terminal.render(summarize(reports)).splitlines()[-1]
    assert "16 of 16 GPUs ran a kernel" in writers.render("fleet_termination", summarize(reports))
    del reports[1].checks[0].subjects[5:]
    fleet = summarize(reports)
    text = fleet_terminal.render(fleet)
    assert text.splitlines()[-1] == "PASS  2 nodes: 2 passed; 2 not compared; 3 of 16 GPUs ran no kernel"
    assert "5 of 8" in text.splitlines()[2]
    for page in (text, writers.render("fleet_html", fleet), writers.render("fleet_junit", fleet)):
        assert "13 of 16 GPUs ran a kernel" in page
    assert "3 of 16 GPUs ran no kernel" in writers.render("fleet_termination", fleet)
    assert (fleet.kernels.ran, fleet.kernels.gpus, fleet.kernels.untested) == (13, 16, ["gpu-1"])


def test_a_node_that_gave_no_report_ran_no_kernel():
    fleet = summarize([*nodes(2), Report(node="full", verdict="undecided", problems=["The node is busy"])])
    assert fleet_terminal.render(fleet).endswith("; no kernel ran on 1 node\n")


@pytest.mark.parametrize(
    ("tested", "busy", "ran"), [(8, 0, 8), (5, 3, 5), (0, 8, 0), (2, 0, 2), (56, 0, 8), (55, 1, 7)]
)
def test_the_last_releases_reports_count_devices(tested, busy, ran):
    report = report_of("a")
    report.inventory["workload"] = {"tested": tested, "busy": busy}
    report.checks.append(CheckResult("cuda.kernel", "cuda", "passed"))
    old = without_new_keys(msgspec.to_builtins(report))
    assert report_from(old, "a.json").kernels == (ran, 8)


def test_a_real_run_counts_its_kernels(node, validate, tmp_path):
    report = validate(node.healthy(), "--only", "driver.nvml,cuda.kernel", "--gpus", "0", "--json", tmp_path / "0.json")
    assert report.status == 0, report
    assert merged(tmp_path / "0.json").report["kernels"] == {"gpus": 2, "ran": 1, "untested": ["gpu-7"]}


def test_nodes_that_were_left_out_are_listed_everywhere():
    fleet = summarize(nodes(1))
    fleet.left_out = {"cordoned": ["spare-9"]}
    assert (fleet.verdict, fleet.headline) == ("pass", "1 node: 1 passed, 1 left out")
    assert "spare-9" in fleet_terminal.render(fleet)
    assert all("spare-9" in writers.render(writer, fleet) for _, writer in writers.formats(for_fleet=True))


@pytest.mark.parametrize(
    ("inventory", "status", "warnings"),
    [
        ({"gpu_count": 8}, 0, 0),
        ({"gpus": [{}] * 8}, 0, 0),
        ({"gpu_count": 9, "gpus": [{}] * 8}, 0, 0),
        ({"gpu_count": 8, "gpus": [{}] * 7}, 1, 0),
        ({"gpu_count": 7}, 1, 0),
        ({"gpu_count": 9}, 0, 1),
        ({}, 3, 0),
    ],
)
def test_expect_gpus(tmp_path, inventory, status, warnings):
    outcome = merged(save(tmp_path, Report(node="a", verdict="pass", inventory=inventory)), "--expect-gpus", 8)
    assert (outcome.status, len(outcome.report["warnings"])) == (status, warnings), outcome
