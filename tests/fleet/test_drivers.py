"""A node with another driver than its peers."""

import pytest

from gpuvalidate import writers
from gpuvalidate.fleet.summary import summarize
from tests.fleet.test_merge import merged, save
from tests.support.measured import A100, nodes

OLD, NEW = "550.90.12", "570.124.06"


def with_drivers(*drivers, prefix="gpu"):
    reports = nodes(len(drivers), prefix)
    for report, driver in zip(reports, drivers, strict=True):
        report.inventory["driver"] = driver
    return reports


def failed(fleet):
    return [report.node for report in fleet.nodes if report.verdict == "fail"]


@pytest.mark.parametrize(
    ("drivers", "odd"),
    [
        ([OLD, *[NEW] * 7], ["gpu-0"]),
        ([NEW, OLD, OLD], ["gpu-0"]),
        ([OLD, NEW], []),
        ([OLD, OLD, NEW, NEW, NEW], []),
        (["535.1", OLD, OLD, NEW, NEW, NEW], ["gpu-0"]),
    ],
)
def test_strict_fails_the_nodes_that_are_clearly_outvoted(drivers, odd):
    assert failed(summarize(with_drivers(*drivers), strict=True)) == odd


def test_it_is_told_once_with_and_without_strict(tmp_path):
    folder = save(tmp_path, *with_drivers(OLD, NEW, NEW))
    lax, strict = merged(folder), merged(folder, "--strict")
    assert (lax.status, lax.warnings, "the odd one out: gpu-0" in lax.log) == (0, [], True)
    assert (strict.status, strict.codes, "skew" in strict.log) == (1, ["cluster.outlier"], False)
    assert f"{OLD}, where its peers show {NEW}" in strict.causes[0]["evidence"][0]


def test_another_gpu_model_may_have_another_driver():
    reports = with_drivers(OLD, NEW, NEW)
    for gpu in reports[0].inventory["gpus"]:
        gpu["name"] = A100
    assert failed(summarize(reports, strict=True)) == []


def test_the_baseline_outranks_the_peers():
    baseline = with_drivers(NEW, prefix="earlier")
    assert failed(summarize(with_drivers(OLD, OLD, NEW), baseline=baseline, strict=True)) == ["gpu-0", "gpu-1"]
    fleet = summarize(with_drivers(OLD), baseline=baseline)
    assert (fleet.verdict, "where the baseline shows" in writers.render("fleet_terminal", fleet)) == ("pass", True)


def test_the_expected_driver_outranks_both():
    fleet = summarize(with_drivers(OLD, OLD, NEW), expect_driver="570", baseline=with_drivers(OLD), strict=True)
    assert ([cause.code for cause in fleet.causes], failed(fleet)) == (["cluster.other-driver"], ["gpu-0", "gpu-1"])
