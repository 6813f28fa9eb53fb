"""One fault is one finding, whether the node or its peers show it. And wear is named, also below a warning."""

import json

import pytest

from gpuvalidate import writers
from gpuvalidate.api.findings import SOME_GPU, Measurement
from gpuvalidate.api.settings import Settings
from gpuvalidate.fleet import codes, wear
from gpuvalidate.fleet.outliers import explained
from gpuvalidate.fleet.summary import summarize
from gpuvalidate.report.model import Finding
from gpuvalidate.run.engine.catalog import Catalog
from gpuvalidate.writers.json import report_from
from tests.support.command import validate
from tests.support.measured import nodes, scale, subject
from tests.support.network import add_adapters, port_down


def warn(report, code, about):
    report.warnings.append(Finding(code, code.partition(".")[0], about, "Any words", [], "Any fix"))


def warning_codes(reports):
    return [group.code for group in summarize(reports).warnings]


def test_every_code_that_the_fleet_knows_exists():
    tables = [*explained.OF_THE_INVENTORY.values(), *explained.OF_ONE_SPEED.values(), explained.OF_ANY_SPEED]
    known = {code for table in (*tables, wear.CODES) for code in table}
    assert known <= {*Catalog(Settings()).codes, *(code.name for code in codes.CODES)}


@pytest.mark.parametrize("strict", [False, True])
def test_a_real_nodes_faults_are_told_once_in_every_format(node, strict):
    ports = add_adapters(node.healthy(), 4)
    sound = validate(node, "--only=driver.nvml,health,network").report
    port_down(node, ports[0])
    node.nvml(power_limit=250)
    bad = validate(node, "--only=driver.nvml,health,network").report
    reports = [json.loads(json.dumps(each)) | {"node": f"n{n}"} for n, each in enumerate([bad, *[sound] * 5])]
    fleet = summarize([report_from(each, "a test") for each in reports], strict=strict)
    told = {"network.port-down", "health.power-limit"}
    assert {outlier.explained_by for outlier in fleet.outliers} == told
    assert {group.code for group in fleet.causes + fleet.warnings if group.nodes == ["n0"]} == told
    assert (fleet.nodes[0].verdict == "fail") == strict
    for writer in ("fleet_terminal", *(writer for _, writer in writers.formats(for_fleet=True))):
        assert "cluster.outlier" not in writers.render(writer, fleet)


@pytest.mark.parametrize(
    ("code", "about", "is_the_same"),
    [
        ("load.slow", subject(2), True),
        ("health.pcie-width", subject(2), True),
        ("health.slowdown", SOME_GPU, True),
        ("load.slow", subject(3), False),
        ("health.nvlink-down", subject(2), False),
    ],
)
def test_only_a_finding_of_that_kind_on_that_gpu_explains_a_slow_copy(code, about, is_the_same):
    reports = nodes(6)
    scale(reports[0], 2, 0.5)
    warn(reports[0], code, about)
    assert ("cluster.outlier" not in warning_codes(reports)) == is_the_same


def test_a_slow_gpu_does_not_explain_a_slow_disk():
    reports = nodes(6)
    for report, speed in zip(reports, [1, *[5] * 5], strict=True):
        report.measurements.append(Measurement("disk", speed, "GB/s"))
    warn(reports[0], "load.slow", subject(0))
    assert warning_codes(reports) == ["load.slow", "cluster.outlier"]


def test_one_dead_port_does_not_explain_two():
    reports = nodes(6)
    for adapter in reports[0].inventory["adapters"]:
        adapter["ports"][0]["state"] = "DOWN"
    warn(reports[0], "network.port-down", "port mlx5_0/1")
    assert "cluster.outlier" in warning_codes(reports)
    warn(reports[0], "network.port-down", "port mlx5_1/1")
    assert "cluster.outlier" not in warning_codes(reports)


@pytest.mark.parametrize("counter", wear.COUNTERS)
def test_wear_is_named_unless_the_node_warns_of_it(counter):
    reports = nodes(3)
    for report, count in zip(reports, [2, 5, 70], strict=True):
        report.inventory["gpus"][1]["counters"] = {counter: count}
    warn(reports[2], "health.remapped-rows", subject(1))
    fleet = summarize(reports)
    assert [(each.node, each.count) for each in fleet.wear] == [("gpu-1", 5), ("gpu-0", 2)]
    assert f"{wear.COUNTERS[counter]}: 5 on gpu-1 {subject(1)}" in writers.render("fleet_terminal", fleet)
    assert wear.COUNTERS[counter] in writers.render("fleet_html", fleet)
