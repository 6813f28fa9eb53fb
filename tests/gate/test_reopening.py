"""What closes a node and what reopens it, through the Node object."""

import copy
import json

import pytest
from msgspec.structs import replace

from gpuvalidate.fleet.expectations import hold_strictly, hold_to_driver
from gpuvalidate.gate.kubernetes.gating import Gate
from gpuvalidate.gate.kubernetes.steady_gate import SteadyGate
from gpuvalidate.gate.policy import Policy
from gpuvalidate.kube.nodes import CONDITION, HOLD, RECORD, TAINT, UPGRADE_STATE, condition_of
from tests.support.apiserver import gpu_node
from tests.support.gpu_reports import ECC_ERRORS, WRONG, run_on, subject
from tests.support.marks import EXISTS, add_daemon_set, reasons, record_in, shown
from tests.support.node import A100

DRIVER_LABEL = "nvidia.com/cuda.driver-version.full"


@pytest.fixture
def member(server):
    node = gpu_node("gpu-1", labels={DRIVER_LABEL: "550.90.12"})
    node["status"]["nodeInfo"] = {"bootID": "first"}
    return server.add("nodes", node)


@pytest.fixture
def gate(api):
    """gate(**options) makes a new Gate each time, as each run and each restart does."""
    return lambda **options: Gate(api, **{"publish": True, "taint": True, **options})


def healing(report):
    report.causes = [replace(cause, heals=True) for cause in report.causes]
    return report


def backdate(node, seconds):
    record = record_in(node)
    for flaw in record.get("flaws", ()):
        flaw["since"] -= seconds
    record["closed"] = {key: since - seconds for key, since in record.get("closed", {}).items()}
    node["metadata"]["annotations"][RECORD] = json.dumps(record)


def test_only_the_closing_check_on_the_same_gpu_reopens(server, member, gate):
    gate().apply(run_on(wrong=[1]))
    for report in (run_on(kernel=False), run_on(busy=[1]), run_on(busy=[1], released=True)):
        result = gate().apply(report)
        assert shown(member) == "False failed"
        assert result.notes == [f"not yet proven: waiting for cuda.kernel to pass on {subject(1)}"]
    assert f"GPU 1 is faulty [{WRONG}]. Fix: Reset it" in condition_of(member, CONDITION)["message"]
    gate().apply(run_on(busy=[0]))
    assert (shown(member), TAINT in member["metadata"]["labels"]) == ("True", False)
    assert reasons(server) == ["GPUValidationFailed", "GPUValidationPassed"]


@pytest.mark.parametrize(
    ("only", "allowed", "closed", "reopened"),
    [
        ("publish", {"patch nodes/status", "create events"}, "False", "True"),
        ("taint", {"list nodes", "patch nodes", "list daemonsets"}, "- failed", "-"),
    ],
)
def test_either_mark_needs_no_new_permission(server, member, gate, only, allowed, closed, reopened):
    server.allow = {"get nodes", *allowed}
    options = {"publish": False, "taint": False, only: True}
    for report, state in [(run_on(wrong=[1]), closed), (run_on(kernel=False), closed), (run_on(), reopened)]:
        gate(**options).apply(report)
        assert shown(member) == state


def test_a_pass_that_began_before_the_failure_reopens_nothing(member, gate):
    before = copy.deepcopy(member)
    gate().apply(run_on(wrong=[1]))
    gate().apply(run_on(), before, before)
    assert shown(member) == "False failed"


@pytest.mark.parametrize("record", [None, "{not json"])
def test_a_taint_without_a_record_is_lifted_by_any_pass(member, gate, record):
    member["spec"]["taints"] = [{"key": TAINT, "effect": "NoSchedule"}]
    if record:
        member["metadata"]["annotations"] = {RECORD: record}
    gate().apply(run_on(kernel=False))
    assert shown(member) == "True"


def test_a_taint_that_was_removed_by_hand_stays_away(member, gate):
    gate().apply(run_on(wrong=[1]))
    member["spec"]["taints"] = []
    gate().apply(run_on(kernel=False))
    assert (shown(member), TAINT in member["metadata"]["labels"]) == ("True", False)


def test_another_driver_version_taints_only_when_it_is_named(member, gate):
    report = run_on()
    hold_to_driver(report, "570")
    assert gate().apply(report).notes == ["not tainted: the node only has another driver version"]
    assert shown(member) == "False"
    gate().apply(run_on())
    assert shown(member) == "True"
    gate(policy=Policy(("cluster.other-driver",))).apply(report)
    assert shown(member) == "False failed"


def test_a_cause_that_can_heal_gets_its_grace_once(member, gate):
    assert "--taint-grace" in gate().apply(healing(run_on(ecc=[0]))).notes[0]
    backdate(member, 290)
    gate().apply(healing(run_on(ecc=[0])))
    assert shown(member) == "False"
    backdate(member, 20)
    gate().apply(healing(run_on(ecc=[0])))
    assert shown(member) == "False failed"


@pytest.mark.parametrize(("pattern", "taints"), [("health", 1), ("health.ecc*", 1), (ECC_ERRORS, 1), ("cuda", 0)])
def test_a_site_chooses_the_codes_that_taint(member, gate, pattern, taints):
    gate(policy=Policy((pattern,))).apply(run_on(ecc=[0]))
    assert shown(member) == "False" + " failed" * taints


def test_a_chosen_kernel_fault_taints_although_it_was_folded_under_another_cause(member, gate):
    report = run_on(ecc=[1])
    report.checks[1].status, report.checks[1].codes = "blocked", [ECC_ERRORS]
    gate(policy=Policy((WRONG,))).apply(report)
    assert shown(member) == "False failed"


def test_a_refused_event_does_not_keep_the_taint_off(server, member, gate):
    server.allow = {"get nodes", "list nodes", "patch nodes", "patch nodes/status", "list daemonsets"}
    gate().apply(run_on(wrong=[1]))
    assert (shown(member), reasons(server)) == ("False failed", [])


def test_a_cause_that_does_not_taint_keeps_no_taint_and_lifts_none(member, gate):
    gate(policy=Policy(("cuda",))).apply(run_on(ecc=[0], wrong=[1]))
    gate(policy=Policy(("toolkit",))).apply(run_on(ecc=[0], kernel=False))
    assert shown(member) == "False failed"
    gate(policy=Policy(("cuda",))).apply(run_on(ecc=[0]))
    assert shown(member) == "False"


@pytest.mark.parametrize("reason", ["cap", "toleration"])
def test_a_withheld_taint_is_told_once_and_added_later(server, member, gate, reason):
    add_daemon_set(server, "nvidia-driver", EXISTS * (reason == "cap"))
    for report in (run_on(wrong=[1]), run_on(kernel=False)):
        assert gate(cap="0").apply(report).withheld
    assert (record_in(member)["withheld"], reasons(server).count("GPUTaintWithheld")) == ({TAINT: reason}, 1)
    add_daemon_set(server, "nvidia-driver", EXISTS)
    gate().apply(run_on(kernel=False))
    assert (shown(member), "withheld" in record_in(member)) == ("False failed", False)


def test_a_node_that_stays_closed_gets_an_event_each_hour(server, member, gate):
    gate().apply(run_on(wrong=[1]))
    gate().review(member)
    backdate(member, 3600)
    gate().review(member)
    gate().review(member)
    [event] = [event for event in server.all("events") if event["reason"] == "GPUNodeClosedLong"]
    assert f"60 minutes by {TAINT}, and waiting for cuda.kernel" in event["message"]


def reboot(node):
    node["status"]["nodeInfo"]["bootID"] = "second"


def upgrade(node):
    node["metadata"]["labels"][UPGRADE_STATE] = "cordon-required"


def relabel(node):
    node["metadata"]["labels"][DRIVER_LABEL] = "570.124.06"


@pytest.mark.parametrize("change", [reboot, upgrade, relabel])
@pytest.mark.parametrize("hold", [False, True])
def test_a_change_makes_the_last_pass_stale(member, gate, change, hold):
    stale = "Unknown" + " pending" * hold
    gate(hold=hold).apply(run_on(kernel=False))
    before = copy.deepcopy(member)
    assert shown(gate(hold=hold).review(member).node) == "True"
    change(member)
    assert shown(gate(hold=hold).review(member).node) == stale
    member["metadata"]["labels"].pop(UPGRADE_STATE, None)
    gate(hold=hold).apply(run_on(), before=before)
    assert shown(member) == stale, "that run began before the change"
    gate().apply(run_on(kernel=False))
    assert shown(member) == (stale if hold else "True")
    gate().apply(run_on())
    assert shown(member) == "True"


def test_a_driver_that_changed_without_labels_is_held_and_a_late_label_is_no_change(member, gate):
    def upgraded(**options):
        report = run_on(**options)
        report.inventory["driver"] = "570.124.06"
        return report

    gate(hold=True).apply(run_on())
    gate(hold=True).apply(upgraded(kernel=False))
    assert shown(member) == "Unknown pending"
    gate(hold=True).apply(upgraded())
    relabel(member)
    assert shown(gate(hold=True).review(member).node) == "True"


def test_a_hold_ends_where_no_gpu_is_free(member, gate):
    member["spec"]["taints"] = [{"key": HOLD, "value": "true", "effect": "NoSchedule"}]
    gate(hold=True).apply(run_on(busy=[0, 1]))
    assert shown(member) == "True"


def test_a_warning_that_a_strict_run_only_published_does_not_keep_the_hold(member, gate):
    def warned():
        report = run_on(ecc=[0])
        report.warnings, report.causes, report.verdict = report.causes, [], "pass"
        report.checks[0].status = "warned"
        return report

    strict = warned()
    hold_strictly(strict)
    gate(taint=False).apply(strict)
    reboot(member)
    gate(hold=True).review(member)
    assert shown(member) == "False pending"
    gate(hold=True).apply(warned())
    assert shown(member) == "False"


def test_a_wrong_result_that_was_only_published_keeps_the_hold(member, gate):
    gate(taint=False).apply(run_on(wrong=[1]))
    reboot(member)
    gate(hold=True).apply(run_on(busy=[1]))
    assert shown(member) == "False pending"
    gate(hold=True).apply(run_on())
    assert shown(member) == "True"


def test_passes_before_a_hold_do_not_help_to_end_it(member, gate):
    watcher = SteadyGate(gate(hold=True), "gpu-1")

    def shown_after(report):
        watcher.busy()
        watcher.begin_run()
        watcher.add(report)
        return shown(member)

    assert [shown_after(run_on(kernel=False)) for _ in range(3)] == ["True"] * 3
    relabel(member)
    assert [shown_after(run_on(busy=[0, 1])) for _ in range(3)] == ["Unknown pending", "Unknown pending", "True"]


def test_a_held_node_that_fails_stays_held_beyond_the_cap(member, gate):
    member["spec"]["taints"] = [{"key": HOLD, "effect": "NoSchedule"}]
    for report, state in [
        (run_on(wrong=[1]), "False pending"),
        (run_on(busy=[1]), "False pending"),
        (run_on(), "True"),
    ]:
        gate(hold=True, cap="0").apply(report)
        assert shown(member) == state


@pytest.mark.parametrize(
    "name",
    ["nvidia-operator-validator", "gpu-node-feature-discovery-worker", "mofed-ubuntu22.04-ds", "gpuvalidate-watch"],
)
@pytest.mark.parametrize("start", ["joined", "upgrade"])
def test_no_hold_keeps_away_what_the_node_needs_to_pass(server, member, gate, name, start):
    add_daemon_set(server, name, EXISTS[:1])
    if start == "joined":
        member["spec"]["taints"] = [{"key": HOLD, "effect": "NoSchedule"}]
    else:
        upgrade(member)
    assert name in gate(hold=True).review(member).withheld
    gate(hold=True).review(member)
    assert (member["spec"]["taints"], record_in(member)["withheld"]) == ([], {HOLD: "toleration"})
    assert reasons(server).count("GPUHoldWithheld") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "This node can run GPU work"),
        ({"busy": [1]}, "No fault was found, but only 1 of 2 GPUs ran a kernel"),
        ({"busy": [0, 1]}, "No fault was found, but no kernel ran"),
        ({"kernel": False}, "No fault was found, but no kernel ran"),
    ],
)
def test_a_pass_claims_only_what_a_kernel_showed(member, gate, options, message):
    gate().apply(run_on(**options))
    assert (shown(member), condition_of(member, CONDITION)["message"]) == ("True", message)


def test_a_fabric_that_only_cudas_error_showed_is_proven_when_cuda_starts(booted, node, gate_by_a_run):
    node.healthy(model=A100).cuda(init=802)
    gate_by_a_run("--only=cuda", policy=Policy(grace=0))
    assert (shown(booted), record_in(booted)["tainting"]) == ("False failed", ["cuda.fabric-not-ready"])
    node.cuda()
    gate_by_a_run("--only=cuda")
    assert shown(booted) == "True"
