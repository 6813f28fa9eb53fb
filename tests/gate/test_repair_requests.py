"""What a repair engine is asked for, and that it is never asked twice."""

import copy
import json
import subprocess

import pytest
from msgspec.structs import replace

from gpuvalidate.gate.kubernetes.forgetting import Forgetting
from gpuvalidate.gate.kubernetes.gating import Gate
from gpuvalidate.gate.kubernetes.marks import Marks
from gpuvalidate.gate.kubernetes.status import status_of
from gpuvalidate.gate.kubernetes.steady_gate import SteadyGate
from gpuvalidate.gate.policy import Policy
from gpuvalidate.kube.api import ApiError
from gpuvalidate.kube.nodes import OUR_CONDITIONS, RECORD, REPAIR_CONDITIONS, condition_of
from gpuvalidate.report.model import Report
from tests.support.apiserver import gpu_node
from tests.support.command import run_main
from tests.support.gpu_reports import WRONG, run_on
from tests.support.history import DAY, remove_gpu
from tests.support.marks import reasons, record_in, requested, shown
from tests.support.paths import PROJECT

REBOOT, SERVICE = REPAIR_CONDITIONS.values()
UNDECIDED = Report(node="gpu-7", verdict="undecided", problems=["could not look"])


@pytest.fixture
def gate(api, booted):
    return lambda **options: Gate(api, **{"publish": True, "taint": True, "request_repairs": True, **options})


def failing(action="reset-gpu", heals=False, node="gpu-7", **faults):
    report = run_on(node, **(faults or {"wrong": [1]}))
    report.causes = [replace(cause, action=action, heals=heals) for cause in report.causes]
    return report


def passing(**options):
    return run_on("gpu-7", **options)


def reboot(member):
    member["status"]["nodeInfo"]["bootID"] += "+"


def backdate_reboots(member, seconds):
    record = record_in(member)
    for each in record["reboots"]:
        each["time"] -= seconds
    member["metadata"]["annotations"][RECORD] = json.dumps(record)


@pytest.mark.parametrize(
    ("action", "repair"),
    [
        ("reboot", "reboot"),
        ("reset-gpu", "reboot"),
        ("inspect-hardware", "service"),
        ("reconfigure", ""),
        ("restart-service", ""),
        (None, ""),
    ],
)
def test_the_action_chooses_the_request(booted, gate, action, repair):
    gate().apply(failing(action))
    assert (shown(booted), requested(booted)) == ("False failed", repair)
    assert {condition_of(booted, kind)["status"] for kind in (REBOOT, SERVICE)} <= {"True", "False"}


def test_without_the_option_there_are_no_such_conditions(booted, gate):
    gate(request_repairs=False).apply(failing())
    assert not condition_of(booted, REBOOT)
    assert not condition_of(booted, SERVICE)


def test_a_request_stays_until_proof(server, booted, gate):
    gate().apply(failing())
    condition_of(booted, REBOOT)["lastTransitionTime"] = "2026-01-01T00:00:00Z"
    for report in (UNDECIDED, passing(kernel=False), passing(busy=[1]), failing()):
        gate().apply(report)
        assert requested(booted) == "reboot"
    reboot(booted)
    gate().review(booted)
    for report in (UNDECIDED, passing(kernel=False)):
        gate().apply(report)
        assert requested(booted) == "reboot"
    assert condition_of(booted, REBOOT)["lastTransitionTime"] == "2026-01-01T00:00:00Z"
    assert "has rebooted, and waits for cuda.kernel" in condition_of(booted, REBOOT)["message"]
    gate().apply(passing())
    assert (shown(booted), condition_of(booted, REBOOT)["status"]) == ("True", "False")
    assert reasons(server).count(REBOOT) == 1


def test_a_fault_that_outlasts_its_reboot_needs_service(booted, gate):
    gate().apply(failing())
    reboot(booted)
    assert gate().apply(failing()).changes == [f"set {REBOOT}=False", f"set {SERVICE}=True"]
    assert condition_of(booted, SERVICE)["message"].startswith("A reboot did not help: GPU 1 is faulty")
    [cause] = status_of(booted, max_age=3600).causes
    assert (cause.action, "serviced" in cause.fix) == ("inspect-hardware", True)
    reboot(booted)
    backdate_reboots(booted, 2 * DAY)
    for report in (UNDECIDED, passing(kernel=False), failing()):
        gate().apply(report)
        assert requested(booted) == "service"
    gate().apply(passing(gpus={0: "GPU-a", 1: "GPU-new"}))
    assert (shown(booted), requested(booted)) == ("True", "")


@pytest.mark.parametrize(("seconds", "repair"), [(3600, "service"), (2 * DAY, "reboot")])
def test_a_fault_that_returns_soon_gets_no_second_reboot(booted, gate, seconds, repair):
    gate().apply(failing())
    reboot(booted)
    gate().apply(passing())
    assert requested(booted) == ""
    backdate_reboots(booted, seconds)
    gate().apply(passing())
    gate().apply(failing())
    assert requested(booted) == repair


def test_another_fault_gets_its_own_reboot_only_after_the_request_has_ended(booted, gate):
    gate().apply(failing(ecc=[0]))
    reboot(booted)
    still_asked = copy.deepcopy(booted)
    gate().apply(passing())
    gate().apply(failing())
    assert requested(booted) == "reboot"

    booted.update(still_asked)
    gate().apply(failing())
    assert requested(booted) == "reboot"  # a driver that is starting may give an error once
    backdate_reboots(booted, 301)
    gate().apply(failing())
    assert requested(booted) == "service"


def test_a_cause_that_can_heal_gets_its_grace_again_after_the_reboot(booted, gate):
    gate(policy=Policy(grace=0)).apply(failing("reboot", heals=True))
    reboot(booted)
    gate().apply(failing("reboot", heals=True))
    assert requested(booted) == "reboot"
    backdate_reboots(booted, 301)
    gate().apply(failing("reboot", heals=True))
    assert requested(booted) == "service"


def test_a_run_from_before_the_reboot_does_not_judge_it(booted, gate):
    gate().apply(failing())
    before = copy.deepcopy(booted)
    reboot(booted)
    gate().apply(failing(), before=before)
    assert requested(booted) == "reboot"


def test_no_reboot_for_a_node_that_also_needs_service(booted, gate):
    gate().apply(failing())
    gate().apply(failing("inspect-hardware", ecc=[0], kernel=False))
    assert requested(booted) == "service"


def test_a_detour_through_service_brings_no_second_reboot(server, booted, gate):
    gate().apply(failing())
    reboot(booted)
    gate().apply(failing("inspect-hardware", ecc=[0], kernel=False))
    gate().apply(passing(kernel=False))
    assert requested(booted) == "service"
    gate().apply(passing())
    assert (requested(booted), reasons(server).count(REBOOT)) == ("", 1)


def test_a_dead_port_that_looks_as_if_it_were_starting_keeps_its_request(booted, gate):
    gate().apply(failing("inspect-hardware"))
    reboot(booted)
    gate().apply(failing("wait", heals=True))
    assert requested(booted) == "service"


def test_a_gpu_that_does_not_come_back_from_the_reboot_needs_service(booted, gate):
    gate().apply(failing())
    reboot(booted)
    gate().review(booted)
    backdate_reboots(booted, 301)
    gate().apply(passing(gpus={0: "GPU-a"}))
    assert requested(booted) == "service"


@pytest.mark.parametrize(("slot", "driver"), [(0, "550.90.12"), (1, "570.86.15")])
def test_the_same_code_on_another_gpu_or_driver_is_another_fault(booted, gate, slot, driver):
    gate().apply(failing())
    reboot(booted)
    gate().apply(passing())
    report = failing(wrong=[slot])
    report.inventory["driver"] = driver
    gate().apply(report)
    assert requested(booted) == "reboot"


def test_a_node_is_not_reopened_while_its_request_cannot_be_ended(server, booted, gate):
    gate().apply(failing())
    only_taint = gate(publish=False, request_repairs=False)
    server.allow = {"get nodes", "patch nodes"}
    with pytest.raises(ApiError):
        only_taint.apply(passing())
    assert (shown(booted), requested(booted)) == ("False failed", "reboot")
    server.allow = None
    only_taint.apply(passing())
    assert (shown(booted), requested(booted)) == ("False", "")


def test_requests_obey_the_cap_and_the_grace(server, booted, gate):
    other = server.add("nodes", gpu_node("gpu-8"))
    gate().apply(failing("reboot", heals=True))
    assert (shown(booted), requested(booted)) == ("False", "")
    gate().apply(failing(node="gpu-8"))
    gate().apply(failing())
    assert (requested(other), requested(booted)) == ("reboot", "")


def test_too_few_gpus_ask_for_service_only_if_the_node_once_had_them(booted, node, gate_by_a_run):
    node.healthy(gpus=2)
    gate_by_a_run("--only=driver", "--expect-gpus=3", request_repairs=True)
    assert (shown(booted), requested(booted)) == ("False failed", "")
    remove_gpu(node)
    gate_by_a_run("--only=driver", "--expect-gpus=2", request_repairs=True)
    assert requested(booted) == "service"


def test_a_run_without_the_option_ends_a_request_but_makes_none(booted, gate):
    gate().apply(failing())
    reboot(booted)
    gate(request_repairs=False).apply(failing())
    assert requested(booted) == "reboot"
    gate(request_repairs=False).apply(passing())
    assert (shown(booted), requested(booted)) == ("True", "")


def test_reopening_by_hand_ends_the_request(api, booted, gate):
    gate().apply(failing())
    booted["spec"]["taints"] = []
    gate().review(booted)
    assert requested(booted) == ""
    gate().apply(failing())
    assert Forgetting([WRONG])(Marks(api, booted, now=0))
    assert (shown(booted), requested(booted)) == ("-", "")
    gate().apply(failing())
    Marks(api, booted, now=0).remove_all()
    assert not any(condition_of(booted, kind) for kind in OUR_CONDITIONS)


def test_the_manuals_command_for_kured_asks_for_one_reboot(booted, gate, tmp_path):
    manual = (PROJECT / "docs/how-to/repair-nodes.md").read_text()
    command = manual.partition("--reboot-sentinel-command=")[2].partition("\n")[0]
    boot_id = tmp_path / "boot_id"
    command = command.replace("/proc/sys/kernel/random/boot_id", str(boot_id))
    command = command.replace("/var/lib/gpuvalidate", str(tmp_path / "state"))

    def kured_reboots():
        boot_id.write_text(booted["status"]["nodeInfo"]["bootID"] + "\n")
        return subprocess.run(command.split(), capture_output=True).returncode == 0

    def watch(report, runs):
        steady = SteadyGate(gate(), "gpu-7", str(tmp_path / "state"))
        for _ in range(runs):
            steady.busy()
            steady.add(report)

    watch(passing(), 1)
    assert not kured_reboots()
    watch(failing(), 2)
    assert kured_reboots()
    reboot(booted)
    assert not kured_reboots()  # before the watcher is back
    watch(passing(kernel=False), 3)
    assert (requested(booted), kured_reboots()) == ("reboot", False)


@pytest.mark.parametrize("command", [["watch", "--node-name=gpu-7"], ["cluster", "--image=any"]])
def test_requests_need_both_marks(command):
    outcome = run_main(*command, "--taint", "--request-repairs")
    assert (outcome.status, outcome.log) == (2, "gpuvalidate: --request-repairs needs --publish and --taint\n")
