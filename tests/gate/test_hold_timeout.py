"""A new node that never passes gets the taint of a failure, since Karpenter overlooks a startup taint."""

import json

import pytest

from gpuvalidate.gate.kubernetes.gating import Gate
from gpuvalidate.gate.policy import Policy
from gpuvalidate.kube.nodes import HOLD, MIG_STATE, RECORD, UPGRADE_STATE
from gpuvalidate.report.model import Report
from tests.support.gpu_reports import run_on
from tests.support.marks import reasons, record_in, requested, shown

UNDECIDED = Report(node="gpu-7", verdict="undecided", problems=["could not look"])


@pytest.fixture
def gate(api):
    return lambda **options: Gate(api, publish=True, taint=True, hold=True, request_repairs=True, **options)


@pytest.fixture
def new(booted, gate):
    booted["spec"]["taints"] = [{"key": HOLD, "effect": "NoSchedule"}]
    gate().apply(UNDECIDED)
    return booted


def held_for(member, seconds):
    record = record_in(member)
    record["closed"][HOLD] -= seconds
    member["metadata"]["annotations"][RECORD] = json.dumps(record)


@pytest.mark.parametrize("patterns", [(), ("driver",)])
def test_it_fails_after_the_timeout_and_reopens_on_a_pass(new, gate, patterns):
    gate = gate(policy=Policy(patterns))
    held_for(new, 1700)
    gate.apply(UNDECIDED)
    assert shown(new) == "Unknown pending"
    held_for(new, 100)
    gate.apply(UNDECIDED)
    assert (shown(new), requested(new)) == ("Unknown failed pending", "")
    assert record_in(new)["tainting"] == ["cluster.held-too-long"]
    gate.apply(run_on("gpu-7"))
    assert shown(new) == "True"


def test_work_of_the_operator_that_never_ends_counts_too(new, gate):
    new["metadata"]["labels"][MIG_STATE] = "pending"
    held_for(new, 1800)
    gate().review(new)
    assert shown(new) == "Unknown failed pending"


def test_the_cap_stops_an_autoscaler_from_buying_ever_more_bad_nodes(server, new, gate):
    held_for(new, 1800)
    gate(cap="0").apply(UNDECIDED)
    assert (shown(new), reasons(server).count("GPUTaintWithheld")) == ("Unknown pending", 1)
    gate().apply(UNDECIDED)
    assert shown(new) == "Unknown failed pending"


def test_0_turns_it_off(new, gate):
    held_for(new, 99999)
    gate(policy=Policy(hold_timeout=0)).apply(UNDECIDED)
    assert shown(new) == "Unknown pending"


def test_a_long_upgrade_of_a_node_in_service_is_no_failure(new, gate):
    gate().apply(run_on("gpu-7"))
    new["metadata"]["labels"][UPGRADE_STATE] = "drain-required"
    gate().review(new)
    held_for(new, 7200)
    gate().review(new)
    assert shown(new) == "Unknown pending"
