"""Outliers in a fleet: the rules, and merge's options for them."""

import json
import random
import re
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace

from gpuvalidate.errors import UsageError
from gpuvalidate.fleet.outliers.comparison import NOT_IN_BASELINE, NOT_MEASURED, TOO_FEW_PEERS
from gpuvalidate.fleet.outliers.readings import NodeValue
from gpuvalidate.fleet.outliers.rules import slow_ones
from gpuvalidate.fleet.summary import summarize
from gpuvalidate.inputs import opening, reading
from gpuvalidate.inputs.kind import Shows
from gpuvalidate.inputs.kinds import fleet_report
from tests.fleet.test_merge import merged, save
from tests.support.command import run_main
from tests.support.measured import A100, H100, adapter, nodes, scale, subject


def found(reports, **options):
    return [(each.node, each.subject, each.name) for each in summarize(reports, **options).outliers]


def series(chance, count, gpus, noise):
    return [
        NodeValue(f"n{node}", f"g{gpu}", chance.gauss(50, 50 * noise)) for node in range(count) for gpu in range(gpus)
    ]


def test_a_thousand_sound_nodes_have_no_outlier_and_one_slow_gpu_is_the_only_one():
    reports = nodes(1000)
    assert found(reports) == []
    scale(reports[617], 5, 0.85)
    assert found(reports) == [("gpu-617", subject(5), "host-to-device")]


@pytest.mark.parametrize(
    ("count", "gpus", "rounds"), [(1000, 8, 10), (1000, 1, 30), (16, 8, 200), (5, 8, 300), (8, 1, 300)]
)
def test_the_guarantees_hold_for_every_seed(count, gpus, rounds):
    for seed in range(rounds):
        chance = random.Random(seed)
        readings = series(chance, count, gpus, noise=0.01)
        assert list(slow_ones(readings, readings, "GB/s")) == [], seed
        place = chance.randrange(len(readings))
        readings[place] = readings[place]._replace(value=readings[place].value * 0.85)
        assert [odd for odd, _ in slow_ones(readings, readings, "GB/s")] == [readings[place]], seed


def test_a_noisy_measurement_needs_a_larger_shortfall():
    readings = series(random.Random(0), 1000, 8, noise=0.06)
    readings[0] = readings[0]._replace(value=25)
    assert [odd for odd, _ in slow_ones(readings, readings, "GB/s")] == [readings[0]]


def test_many_stragglers_and_a_dead_one_do_not_hide_each_other():
    reports = nodes(16) + nodes(4, "slow", speed=0.85) + nodes(1, "dead", speed=0)
    assert {name for name, _, _ in found(reports)} == {"slow-0", "slow-1", "slow-2", "slow-3", "dead-0"}


@pytest.mark.parametrize("count", [4, 7, 40])
def test_one_unusually_fast_node_makes_no_outliers(count):
    reports = nodes(count) + nodes(1, "fast", speed=2)
    assert found(reports) == []


def test_half_of_a_fleet_takes_twice_the_time():
    reports = nodes(4) + nodes(4, "slow", speed=2)
    for report in reports:
        report.measurements = [replace(each, unit="us") for each in report.measurements]
    assert {name for name, _, _ in found(reports)} == {f"slow-{number}" for number in range(4)}


def test_a_fleet_may_have_nodes_of_two_sizes():
    assert found(nodes(6) + nodes(6, "small", gpus=1, nvlinks_up=0)) == []


def test_most_of_a_fleet_was_not_measured():
    reports = nodes(2) + [replace(report, measurements=[]) for report in nodes(6, "idle")]
    assert len(summarize(reports).not_compared[NOT_MEASURED]) == 6


def test_more_is_better_except_of_a_time():
    reports = nodes(8)
    scale(reports[1], 0, 1.5)
    scale(reports[2], 0, 0.5)
    assert [name for name, _, _ in found(reports)] == ["gpu-2"]
    for report in reports:
        report.measurements = [replace(each, unit="us") for each in report.measurements]
    assert [name for name, _, _ in found(reports)] == ["gpu-1"]


def test_a_slot_that_is_slower_on_every_node_is_compared_with_itself():
    reports = nodes(8)
    for report in reports:
        scale(report, 7, 0.5)
    assert found(reports) == []
    scale(reports[3], 7, 0.85)
    assert found(reports) == [("gpu-3", subject(7), "host-to-device")]


@pytest.mark.parametrize(
    ("other", "names"),
    [
        ({"name": A100, "power_limit_watts": 400}, set()),
        ({"mig": "enabled", "nvlinks_up": 0}, set()),
        ({"gpus": 4}, {"gpu-count"}),
        ({"power_limit_watts": 500}, {"power-limit"}),
    ],
)
def test_only_like_nodes_are_compared(other, names):
    reports = nodes(20)
    unlike = nodes(5, "other", speed=0.6)
    for report in unlike:
        count = other.get("gpus", 8)
        report.inventory["gpus"] = [gpu | other for gpu in report.inventory["gpus"][:count]]
        report.measurements = report.measurements[: 2 * count]
    assert {name for _, _, name in found(reports + unlike)} == names
    scale(unlike[1], 2, 0.85)
    slow = [each for each in found(reports + unlike) if each[2] not in names]
    assert slow == [("other-1", subject(2), "host-to-device")]


@pytest.mark.parametrize(("count", "outliers"), [(1, 0), (4, 0), (5, 2)])
def test_too_few_peers_give_no_verdict_and_the_report_says_so(count, outliers):
    reports = nodes(count)
    scale(reports[0], 0, 0.5)
    reports[0].inventory["gpus"][0]["vbios"] = "1"
    fleet = summarize(reports, strict=True)
    assert (len(fleet.outliers), TOO_FEW_PEERS in fleet.not_compared) == (outliers, not outliers)


@pytest.mark.parametrize(
    ("keys", "value", "expected"),
    [
        (["gpu_count"], 7, ("node", "gpu-count", 7, 8)),
        (["gpus", 0, "name"], A100, (subject(0), "model", A100, H100)),
        (["gpus", 1, "vbios"], "96.00.30.00.01", (subject(1), "vbios", "96.00.30.00.01", "96.00.74.00.01")),
        (["gpus", 2, "power_limit_watts"], 500.0, (subject(2), "power-limit", 500, 700)),
        (["gpus", 3, "nvlinks_up"], 0, (subject(3), "nvlinks", 0, 18)),
        (["adapters", 1, "firmware"], "28.36.1010", ("adapter mlx5_1", "firmware", "28.36.1010", "28.39.1002")),
        (["adapters", 1, "ports", 0, "state"], "DOWN", ("node", "active-ports", 1, 2)),
        (["adapters", 0, "ports", 0, "rate"], 200, ("port mlx5_0/1", "port-rate", 200, 400)),
    ],
)
def test_an_odd_inventory_names_its_part_and_the_usual_value(keys, value, expected):
    reports = nodes(6)
    holder = reports[4].inventory
    for key in keys[:-1]:
        holder = holder[key]
    holder[keys[-1]] = value
    fleet = summarize(reports)
    assert [(each.node, (each.subject, each.name, each.value, each.usual)) for each in fleet.outliers] == [
        ("gpu-4", expected)
    ]
    assert [(group.nodes, bool(group.action)) for group in fleet.warnings] == [(["gpu-4"], True)]


def test_what_every_node_has_and_a_rollout_halfway_are_no_outliers():
    reports = nodes(10) + nodes(6, "flashed", vbios="96.00.99.00.01")
    for report in reports:
        report.inventory["gpus"][0] |= {"name": "NVIDIA T400", "vbios": "90.17", "nvlinks_up": 0}
        report.inventory["adapters"].append(adapter(2) | {"board": "storage", "firmware": "22.1"})
        report.inventory["adapters"][0]["ports"][0]["rate"] = 100
    assert found(reports) == []


@pytest.mark.parametrize("junk", [None, 3, "a", [], [3], {}, [{"name": [], "ports": 3}], [{"name": H100, "vbios": {}}]])
def test_an_inventory_of_any_shape_is_read(junk, tmp_path):
    reports = nodes(6)
    reports[0].inventory = dict.fromkeys(("gpus", "adapters", "gpu_count", "workload", "load_test"), junk)
    scale(reports[1], 0, float("nan"))
    outputs = [f"--{kind}={tmp_path / kind}" for kind in ("junit-xml", "html", "termination-log")]
    outcome = merged(save(tmp_path, *reports), *outputs)
    assert (outcome.status, [each for each in outcome.report["outliers"] if each["measured"]]) == (0, []), outcome


def test_a_power_limit_that_no_float_holds_counts_as_unknown():
    reports = nodes(6)
    reports[0].inventory["gpus"][0]["power_limit_watts"] = 10**400
    assert found(reports) == []


def test_reports_with_only_the_contracts_keys_are_compared(tmp_path):
    for number, value in enumerate([54, 54.2, 53.9, 54.1, 45]):
        report = {"schema": 1, "node": f"n{number}", "verdict": "pass", "causes": [], "warnings": [], "checks": []}
        report["inventory"] = {
            "gpus": [{"index": 0, "address": f"0000:1{number}:00.0", "name": H100, "mig": "disabled"}]
        }
        report["measurements"] = [{"name": "any", "subject": f"gpu 0000:1{number}:00.0", "value": value, "unit": "x"}]
        (tmp_path / f"{number}.json").write_text(json.dumps(report))
    (outlier,) = merged(tmp_path).report["outliers"]
    assert (
        outlier.items()
        >= {"node": "n4", "subject": "gpu 0000:14:00.0", "name": "any", "value": 45, "usual": 54}.items()
    )


@pytest.fixture
def earlier(tmp_path_factory):
    """The report of a fleet with one straggler, merged under --strict."""
    reports = nodes(8)
    scale(reports[3], 2, 0.8)
    folder = save(tmp_path_factory.mktemp("earlier"), *reports)
    assert run_main("merge", folder, "--strict", "--json", folder / "fleet").status == 1
    return folder / "fleet"


@pytest.mark.parametrize(("arguments", "status", "word"), [([], 0, "warn"), (["--strict"], 1, "fail")])
def test_an_outlier_warns_and_fails_under_strict_in_every_format(earlier, tmp_path, arguments, status, word):
    outputs = ["--junit-xml", tmp_path / "junit", "--termination-log", tmp_path / "message"]
    outcome = merged(earlier, *arguments, *outputs)
    assert (outcome.status, len(outcome.report["causes"] + outcome.report["warnings"])) == (status, 1), outcome
    assert f"gpu-3  {word}" in outcome.log
    assert outcome.log.count(f"gpu-3, {subject(2)}: ") == 1
    junit = ElementTree.parse(tmp_path / "junit")
    (case,) = junit.findall(".//testcase[@name='gpu-3/cluster.outlier']")
    assert len(case.findall("failure")) == len(junit.findall(".//failure")) == status
    assert f"{word.upper()} cluster.outlier" in (tmp_path / "message").read_text()


def test_a_repaired_node_is_judged_against_the_baseline(earlier, tmp_path):
    (repaired,) = nodes(1, seed=1)
    outcome = merged(save(tmp_path, repaired), "--baseline", earlier, "--strict")
    assert (outcome.status, len(outcome.report["nodes"]), outcome.report["not_compared"]) == (0, 1, {}), outcome
    assert re.search(r"HIGHEST +BASELINE .*\nhost-to-device +GB/s( +(49|5\d)[.\d]*){4} ", outcome.log), outcome
    scale(repaired, 2, 0.85)
    repaired.inventory["gpus"][2]["vbios"] = "1"
    outcome = merged(save(tmp_path, repaired), "--baseline", earlier, "--strict")
    assert (outcome.status, [each["name"] for each in outcome.report["outliers"]]) == (1, ["vbios", "host-to-device"])
    assert "where the baseline shows" in outcome.log


def test_a_whole_fleet_that_slowed_down_and_a_straggler_in_a_faster_one_are_found():
    assert len(found(nodes(6, speed=0.8), baseline=nodes(6))) == 6 * 8 * 2
    faster = nodes(6, speed=1.3)
    scale(faster[0], 0, 0.85)
    assert found(faster, baseline=nodes(6)) == [("gpu-0", subject(0), "host-to-device")]


def test_a_baseline_of_other_nodes_or_without_measurements_is_named():
    unmeasured = [replace(report, measurements=[]) for report in nodes(6)]
    for baseline in (nodes(3), nodes(6, gpus=4), unmeasured):
        assert summarize(nodes(1), baseline=baseline).not_compared[NOT_IN_BASELINE] == ["gpu-0"]


def test_a_node_or_gpu_that_was_not_measured_is_named():
    reports = nodes(8) + nodes(2, "other", gpus=4)
    reports[1].measurements = []
    reports[2].measurements = [each for each in reports[2].measurements if each.subject != subject(3)]
    reports[3].measurements.append(replace(reports[3].measurements[0], name="its own"))
    assert summarize(reports).not_compared[NOT_MEASURED] == ["gpu-1", "gpu-2"]
    assert summarize([reports[1]], baseline=nodes(6)).not_compared == {NOT_MEASURED: ["gpu-1"]}
    assert summarize([replace(report, measurements=[]) for report in nodes(6)]).not_compared == {}


@pytest.mark.parametrize("content", ["", "hello", '{"schema": 1, "kind": "fleet", "verdict": "undecided"}'])
def test_a_baseline_that_holds_no_fleet_is_refused(tmp_path, content):
    (tmp_path / "baseline").write_text(content)
    outcome = merged(save(tmp_path, *nodes(1)), "--baseline", tmp_path / "baseline")
    assert (outcome.status, "--baseline" in outcome.log) == (2, True), outcome


def test_a_fleets_report_may_be_larger_than_any_other_file(earlier, tmp_path, monkeypatch):
    size = earlier.stat().st_size
    monkeypatch.setattr(reading, "LOG_LIMIT", size // 2)
    assert len(opening.read(str(earlier), Shows.ANYTHING).data) == size
    monkeypatch.setattr(opening, "all_kinds", lambda: [replace(fleet_report.KIND, limit=size - 1)])
    with pytest.raises(UsageError, match="the limit for this kind of file"):
        opening.read(str(earlier), Shows.ANYTHING)


def test_the_baseline_is_never_overwritten(earlier, tmp_path):
    before = earlier.read_bytes()
    outcome = run_main("merge", save(tmp_path, *nodes(1)), "--baseline", earlier, "--json", earlier)
    assert (outcome.status, earlier.read_bytes() == before) == (2, True), outcome


def test_a_baseline_among_the_reports_is_not_merged(earlier, tmp_path):
    baseline = earlier.rename(tmp_path / "fleet.json")
    assert len(merged(save(tmp_path, *nodes(1)), "--baseline", baseline).report["nodes"]) == 1
