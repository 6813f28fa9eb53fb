"""--reboot. The ECC errors of the `hooks` fixture ask for a reset, which a reboot includes."""

import time

import pytest

from gpuvalidate.gate.flaws import Flaw
from gpuvalidate.gate.repairs import Target
from gpuvalidate.gate.slurm.memory import Memory
from gpuvalidate.gate.slurm.rebooting import targets_of_a_reboot
from tests.support.history import DAY, reboot

ECC = "gpuvalidate: health.ecc-errors: GPU 0 has uncorrectable ECC errors"


@pytest.fixture
def asked(hooks):
    """The node is drained, and Slurm has been asked to reboot it."""
    hooks.configure({"reboot": True})
    outcome = hooks.run("health-check")
    assert hooks.calls("reboot") == ["reboot gpu-7"], outcome
    return hooks


def test_it_is_opt_in_and_waits_for_the_health_check(hooks):
    hooks.run("prolog", "--reboot")
    hooks.run("health-check")
    assert (hooks.is_drained, hooks.calls("reboot")) == (True, [])


def test_a_fault_that_outlasts_its_reboot_needs_service(asked, node):
    reboot(node)
    asked.show("IDLE+DRAIN", f"{ECC} : reboot issued")
    for _ in range(2):
        asked.run("health-check")
        assert asked.reason.startswith("gpuvalidate: needs service, a reboot did not help: health.ecc-errors")
    assert len(asked.calls("reboot")) == 1
    node.nvml()
    assert "is resumed" in asked.run("health-check").text


@pytest.mark.parametrize(("later", "reboots"), [(600, 1), (2 * DAY, 2)])
def test_a_fault_that_is_soon_back_gets_no_second_reboot(asked, node, monkeypatch, later, reboots):
    reboot(node).nvml()
    assert "is resumed" in asked.run("health-check").text
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + later)
    node.nvml(ecc_errors={0: 4})
    asked.run("health-check")
    assert (len(asked.calls("reboot")), "needs service" in asked.reason) == (reboots, reboots == 1)


def test_a_reboot_that_was_cancelled_is_not_asked_for_again(asked):
    assert asked.run("health-check").text == ""
    assert (len(asked.calls("reboot")), asked.reason) == (1, ECC)


def test_nor_after_an_administrator_has_also_resumed_the_node(asked):
    asked.show("IDLE", "")
    asked.run("health-check")
    assert (len(asked.calls("reboot")), asked.reason) == (1, ECC)


def test_the_same_fault_on_another_gpu_gets_its_own_reboot(asked, node):
    reboot(node).nvml()
    assert "is resumed" in asked.run("health-check").text
    node.nvml(ecc_errors={1: 4})
    asked.run("health-check")
    assert (len(asked.calls("reboot")), "needs service" in asked.reason) == (2, False)


def test_a_request_that_slurm_refused_is_repeated(hooks):
    (hooks.directory / "reboot-fails").touch()
    assert "is not rebooted: scontrol reboot gpu-7 failed" in hooks.run("health-check", "--reboot").text
    (hooks.directory / "reboot-fails").unlink()
    assert "Slurm will reboot" in hooks.run("health-check", "--reboot").text


@pytest.mark.parametrize("obstacle", ["over the cap", "another's drain", "no memory", "no boot id"])
def test_no_reboot_that_is_unsafe(hooks, node, obstacle):
    hooks.run("prolog")
    if obstacle == "over the cap":
        hooks.show("IDLE+DRAIN", ECC, name="gpu-8")
    elif obstacle == "another's drain":
        hooks.show("IDLE+DRAIN", "new fans")
    elif obstacle == "no memory":
        (hooks.state / "slurm/memory.json").unlink(missing_ok=True)
        (hooks.state / "slurm/memory.json").mkdir()
    else:
        node.remove("/proc/sys/kernel/random/boot_id")
    outcome = hooks.run("health-check", "--reboot")
    assert (hooks.is_drained, hooks.calls("reboot")) == (True, [])
    assert ("is not rebooted" in outcome.text) == (obstacle != "another's drain"), outcome


def test_only_a_fault_that_a_reboot_can_fix_gets_one():
    lost = Flaw(code="driver.gpu-count", subject="node", action="reboot", expected="expect-gpus=8")
    worn = Flaw(code="health.memory-worn-out", subject="node", action="inspect-hardware")
    setting = Flaw(code="health.compute-mode", subject="node", action="reconfigure")
    had_eight = Memory(met=["expect-gpus=8"])
    assert targets_of_a_reboot([lost, setting], had_eight) == (Target("driver.gpu-count"),)
    assert targets_of_a_reboot([lost], Memory(met=["expect-gpus=4"])) == ()
    assert targets_of_a_reboot([lost, worn], had_eight) == ()


@pytest.mark.parametrize(("errors", "state"), [(0, "IDLE"), (4, "DOWN+DRAIN")])
def test_a_node_whose_boot_outlasts_resume_timeout_is_resumed_only_on_proof(asked, node, errors, state):
    asked.show("DOWN", f"{ECC} : reboot issued : reboot timed out")
    reboot(node).nvml(ecc_errors={0: errors})
    asked.run("health-check")
    assert asked.shown.read_text().split()[0] == f"State={state}"


def test_a_node_that_is_down_without_our_reboot_stays_down(hooks, node):
    hooks.run("health-check")
    hooks.show("DOWN+DRAIN", ECC)
    reboot(node).nvml()
    assert (hooks.run("health-check", "--reboot").text, hooks.is_drained) == ("", True)
