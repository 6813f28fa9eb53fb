"""Undoing a wrong expectation reopens a node. Dropping a right one does not."""

import json

import pytest

from gpuvalidate.gate.kubernetes.record import stored_record
from gpuvalidate.gate.policy import Policy
from gpuvalidate.kube.nodes import RECORD
from tests.support.history import remove_gpu
from tests.support.marks import record_in, shown
from tests.support.network import add_adapters, port_down

CLOSED, OPEN = "False failed", "True"


@pytest.fixture
def after(booted, node, gate_by_a_run, tmp_path):
    """after(config, *arguments) gates the node by a run with that config, or with none, and returns its marks."""
    node.healthy(gpus=2)

    def run(config, *arguments, name="config.yaml"):
        if config is not None:
            (tmp_path / name).write_text(config)
            arguments = (*arguments, "--config", tmp_path / name)
        gate_by_a_run("--only=driver,network", *arguments, policy=Policy(grace=0))
        return shown(booted)

    return run


@pytest.mark.parametrize(
    "mistake", ["expect-ports: 9", "expect-gpus: 3", "expect-modules: [gdrcopy]", "cuda-version: 99.0"]
)
def test_a_mistake_is_undone_with_its_config(node, after, mistake):
    add_adapters(node)
    assert after("") == OPEN
    assert after(mistake) == CLOSED
    assert after("") == OPEN


def test_a_run_that_merely_lacks_the_expectation_undoes_nothing(after):
    assert after("expect-gpus: 3") == CLOSED
    assert after(None) == CLOSED
    assert after("", name="other.yaml") == CLOSED
    assert after("expect-gpus: 3", "--skip=driver.expected-gpus") == CLOSED
    assert after("") == OPEN


def test_an_expectation_from_a_flag_or_a_variable_needs_proof(after, monkeypatch):
    assert after("expect-gpus: 2", "--expect-gpus=3") == CLOSED
    assert after("") == CLOSED
    with monkeypatch.context() as patch:
        patch.setenv("GPUVALIDATE_EXPECT_GPUS", "3")
        assert after("expect-gpus: 2") == CLOSED
    assert after("") == CLOSED
    assert after("expect-gpus: 2") == OPEN


@pytest.mark.parametrize("before", ["expect-ports: 8", ""])
def test_a_node_that_once_had_its_ports_needs_proof(node, after, before):
    ports = add_adapters(node)
    assert after(before) == OPEN
    port_down(node, ports[0])
    assert after("expect-ports: 8") == CLOSED
    assert after("") == CLOSED


def test_a_port_that_only_warns_does_not_keep_a_mistake_from_being_undone(node, after):
    ports = add_adapters(node)
    assert after("") == OPEN
    port_down(node, ports[0])
    assert after("expect-ports: 9") == CLOSED
    assert after("") == OPEN


def test_a_mistake_does_not_cover_up_a_loss(node, after):
    assert after("expect-gpus: 2") == OPEN
    remove_gpu(node)
    assert after("expect-gpus: 2") == CLOSED
    assert after("expect-gpus: 3") == CLOSED
    assert after("") == CLOSED


def test_an_earlier_release_did_not_note_what_the_node_had_met(booted, after):
    assert after("expect-gpus: 3") == CLOSED
    record = record_in(booted)
    del record["met"], record["flaws"][0]["expected"], record["flaws"][0]["config"]
    booted["metadata"]["annotations"][RECORD] = json.dumps(record)
    assert [after("expect-gpus: 3") for _ in range(2)] == [CLOSED, CLOSED]
    assert not stored_record(booted).flaws_for("service")
    assert after("") == CLOSED
