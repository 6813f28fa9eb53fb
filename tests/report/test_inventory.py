"""A site's keys live beside ours."""

import json

import pytest

from gpuvalidate.inventory import Inventory
from gpuvalidate.report.model import Report
from tests.support.command import run_main

SITES_KEYS = {"rack": {"row": 7}, "gpus": "eight", "workload": ["training"], "driver": 550, "history": None}


def test_a_key_of_another_type_hides_none_of_the_others():
    report = Report(node="a", verdict="pass", inventory={"kernel": "6.1.0", **SITES_KEYS})
    assert report.seen == Inventory(kernel="6.1.0")


@pytest.mark.parametrize(
    "keys",
    [SITES_KEYS, {"gpus": [{"name": "H100", "slot": 3}]}, {"caf\udce9": 1, "gpus": "caf\udce9"}],
    ids=["other types", "within ours", "not UTF-8"],
)
def test_a_sites_keys_survive_a_run_and_two_merges(node, validate, tmp_path, keys):
    (site := tmp_path / "acme").mkdir()
    source = f"from gpuvalidate import Note, check\n@check()\ndef rack():\n    yield Note('row 7', {keys!r})\n"
    (site / "checks.py").write_text(source)
    outputs = [f"--html={tmp_path / 'a.html'}", f"--textfile={tmp_path / 'a.prom'}"]
    outcome = validate(node.healthy(), "--check-dirs", site, "--only=acme,driver", *outputs)
    assert outcome.status == 0, outcome
    (tmp_path / "0.json").write_text(json.dumps(outcome.report))
    for number in (0, 1):
        assert run_main("merge", tmp_path / f"{number}.json", "--json", tmp_path / f"{number + 1}.json").status == 0
    [merged] = json.loads((tmp_path / "2.json").read_text())["nodes"]
    assert merged["inventory"] == outcome.report["inventory"] | keys
