"""What we write fits the published schema, and has no key that it does not describe."""

import gzip
import json
from typing import get_args

import jsonschema
import msgspec
import pytest

from gpuvalidate import Measurement
from gpuvalidate.api.findings import Kind
from gpuvalidate.fleet.schema import report_schema
from gpuvalidate.fleet.summary import summarize
from gpuvalidate.report.model import SkipKind
from tests.support.load import ONLY_LOAD
from tests.support.network import add_adapters
from tests.support.paths import STORED
from tests.support.reports import report_of

SCHEMA = report_schema()


def assert_fits(content, name):
    closed = {key: {**table, "additionalProperties": False} for key, table in SCHEMA["$defs"].items()}
    jsonschema.Draft202012Validator({"$ref": f"#/$defs/{name}", "$defs": closed}).validate(content)
    assert jsonschema.Draft202012Validator(SCHEMA).is_valid(content)


def test_it_is_a_schema_and_describes_every_key():
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    for name, table in SCHEMA["$defs"].items():
        assert table.get("description"), name
        assert [key for key, value in table["properties"].items() if not value.get("description")] == [], name


@pytest.mark.parametrize(("name", "key", "values"), [("Finding", "kind", Kind), ("CheckResult", "skip_kind", SkipKind)])
def test_it_says_what_each_kind_means(name, key, values):
    description = SCHEMA["$defs"][name]["properties"][key]["description"]
    assert [value for value in get_args(values) if f"`{value}`: " not in description] == [""]


def test_a_whole_node_fits(node, validate, tmp_path):
    add_adapters(node.healthy(), 1)
    node.nvml(ecc_errors={1: 4})
    report = validate(node, "--state-dir", tmp_path / "state", "--gpus=0,1").report
    assert report["causes"]
    assert {"gpus", "adapters", "workload", "history", "selected_gpus"} <= report["inventory"].keys()
    assert_fits(report, "Report")


def test_a_load_test_fits(node, validate):
    node.healthy(gpus=1).cuda(sm=60)
    report = validate(node, *ONLY_LOAD).report
    assert report["measurements"]
    assert_fits(report, "Report")


def test_a_replayed_bug_report_fits(validate):
    report = validate(None, "--replay", STORED / "release-0.1.0/safe-mode.json.gz").report
    assert report["excerpt"]
    assert_fits(report, "Report")


def test_a_fleet_fits():
    reports = [report_of("a"), report_of("b"), report_of("c"), report_of("d"), report_of("e", "Xid 79", driver="570.1")]
    for report, gigabytes in zip(reports, (50, 50, 50, 50, 20), strict=True):
        report.inventory["gpus"] = [{"address": "0000:10:00.0", "name": "H100"}]
        report.measurements = [Measurement("copy", gigabytes, "GB/s")]
    fleet = msgspec.to_builtins(summarize(reports))
    assert all(fleet[key] for key in ("causes", "skew", "outliers", "spreads"))
    assert_fits(fleet, "Fleet")


def test_the_reports_of_earlier_releases_fit():
    assert_fits(json.loads((STORED / "format-1/report.json").read_text()), "Report")
    assert_fits(json.loads((STORED / "release-0.1.0/fleet.json").read_text()), "Fleet")
    assert_fits(json.loads(gzip.decompress((STORED / "closed-by-8a3c90c/report.json.gz").read_bytes())), "Report")


@pytest.mark.parametrize("change", [{"verdict": "fine"}, {"node": None}, {"inventory": {"gpus": [{"index": "0"}]}}])
def test_a_wrong_report_does_not_fit(change):
    validator = jsonschema.Draft202012Validator(SCHEMA)
    report = msgspec.to_builtins(report_of("a"))
    assert validator.is_valid(report | {"later": 1, "inventory": {"rack": 7}})
    assert not validator.is_valid(report | change)


@pytest.mark.parametrize("key", ["schema", "verdict", "causes", "warnings", "checks", "nodes"])
def test_a_report_without_a_key_of_the_contract_does_not_fit(key):
    validator = jsonschema.Draft202012Validator(SCHEMA)
    for report in msgspec.to_builtins([report_of("a"), summarize([report_of("a")])]):
        whole = report.pop(key, None) is None
        assert validator.is_valid(report) == whole
