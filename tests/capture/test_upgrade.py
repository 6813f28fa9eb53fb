"""A survey says what it asked, and an older capture is brought to today's form as it is opened."""

import json
from pathlib import Path

import msgspec
import pytest

from gpuvalidate.capture.file import capture_from
from gpuvalidate.capture.upgrade import upgraded_facts
from gpuvalidate.inputs.smi.fields import READERS
from gpuvalidate.node.access.facts import Facts
from gpuvalidate.node.access.programs import banner
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.kernel.module_rules import strongest_rule
from gpuvalidate.node.probes.nvml import Nvml
from tests.support.captures import capture, content, replay, save
from tests.support.machine import H100
from tests.support.nvidia_files import SOUND

STORED = Path(__file__).parents[1] / "stored"


def opened(facts):
    return Root("/", Facts(upgraded_facts(facts, "0.1.0", "node")))


def survey_in(facts):
    return next(entry["value"] for key, entry in facts.items() if key.startswith('["nvml_survey"'))


@pytest.mark.parametrize("was_asked", [True, False])
def test_a_field_that_was_not_asked_is_not_checked_unlike_one_that_no_gpu_has(node, tmp_path, was_asked):
    stored = content(capture(node.healthy(gpus=1), tmp_path / "c", "--only=health.compute-mode"))
    (gpu,) = survey_in(stored["facts"])["gpus"]
    del gpu["compute_mode"]
    if not was_asked:  # as in a capture from before the field
        gpu["asked"].remove("compute_mode")
    check = replay(save(tmp_path / "c", stored), "--only=health").check("health.compute-mode")
    assert (check["status"], check.get("unchecked", False)) == ("skipped", not was_asked)


def test_a_field_that_the_importer_does_not_read_is_not_checked(tmp_path, monkeypatch):
    (tmp_path / "smi").write_text(SOUND)
    assert replay(tmp_path / "smi").check("health.compute-mode")["status"] == "passed"
    monkeypatch.delitem(READERS, "compute_mode")
    assert replay(tmp_path / "smi").check("health.compute-mode")["unchecked"]


@pytest.mark.parametrize(
    ("file", "asked", "not_asked"),
    [
        ("release-0.1.0/capture.json.gz", "fabric_state", "power_limit_watts"),
        ("before-idle-use/graphics-job.json.gz", "fabric_health", "nvlink_errors"),
    ],
)
def test_a_stored_survey_is_told_what_its_release_asked(file, asked, not_asked):
    survey = msgspec.convert(survey_in(capture_from(content(STORED / file), file).facts), Nvml)
    assert survey.gpus
    assert all(asked not in gpu.unrecorded and not_asked in gpu.unrecorded for gpu in survey.gpus)


def test_a_printed_survey_keeps_what_it_lacked():
    key = '["printed_survey", ""]'
    facts = upgraded_facts({key: {"value": {"gpus": [{"unrecorded": ["mig"]}]}}}, "0.1.0", "node")
    (gpu,) = msgspec.convert(facts[key]["value"], Nvml).gpus
    assert "mig" in gpu.unrecorded
    assert "ecc_errors" in gpu.asked


def test_a_call_is_found_with_or_without_its_defaults():
    node = opened({'["banner", "", "/a", "--version", ""]': {"value": "a"}, '["banner", "", "/b"]': {"value": "b"}})
    assert [banner(node, "/a"), banner(node, "/b", "--version", "")] == ["a", "b"]


def test_the_strongest_rule_of_the_first_release_is_still_found():
    rule = {"path": "/etc/modprobe.d/a.conf", "line": "blacklist nvidia", "absolute": False}
    node = opened({'["blacklisting", "", "nvidia", true]': {"value": rule}})
    assert strongest_rule(node, "nvidia").line == "blacklist nvidia"
    assert strongest_rule(node, "nvidia", modprobe=False) is None


def test_a_stored_load_test_is_given_the_signal_that_killed_it():
    key = '["load_result", "", {}]'
    failure = {"call": "cuLaunchKernel", "detail": "killed by SIGKILL"}
    result = upgraded_facts({key: {"value": {"devices": [{"failure": failure}]}}}, "0.1.0", "node")[key]["value"]
    assert (result["devices"][0]["failure"]["signal"], result["survey_asked"]) == (9, False)


@pytest.mark.parametrize("value", [None, 7, "text", [7], {"gpus": 7, "survey": 7}, {"gpus": [7, {"instances": [7]}]}])
def test_damaged_facts_get_through_for_the_replay_to_refuse(value):
    names = ("nvml_survey", "load_result", "kernel_messages", "blacklisting", "banner", "docker_engine")
    for entry in (value, {"value": value}):
        facts = {json.dumps([name, ""]): entry for name in names}
        assert facts.keys() <= upgraded_facts(facts, "0.1.0", "node").keys()


@pytest.mark.parametrize("was_asked", [True, False])
@pytest.mark.parametrize(
    ("check", "field"),
    [
        ("health.vgpu-licence", "virtualization"),
        ("cuda.fabric-health", "fabric_state"),
        ("network.imex", "fabric_cluster"),
    ],
)
def test_a_field_that_was_not_asked_does_not_show_that_a_check_does_not_apply(node, tmp_path, check, field, was_asked):
    stored = content(capture(node.healthy(model=H100, gpus=1), tmp_path / "c", "-m", "not workload"))
    (gpu,) = survey_in(stored["facts"])["gpus"]
    gpu.pop(field, None)
    if not was_asked:
        gpu["asked"].remove(field)
    result = replay(save(tmp_path / "c", stored)).check(check)
    assert (result["status"], result["unchecked"]) == ("skipped", not was_asked)


def test_a_capture_that_cannot_be_upgraded_is_called_damaged(tmp_path):
    stored = content(STORED / "release-0.1.0/capture.json.gz")
    stored["facts"]['["kernel_messages", ""]'] = {"value": [{"seconds": "\ud800", "text": ""}]}
    outcome = replay(save(tmp_path / "c", stored))
    assert outcome.status == 2, outcome
    assert "is a damaged capture" in outcome.log
