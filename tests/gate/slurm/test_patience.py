"""What the hooks do short of a drain: the grace, warnings, and a wrong expectation that is taken back."""

import time

import pytest

from tests.support.history import remove_gpu
from tests.support.network import add_adapters, port_down, port_up


@pytest.fixture
def ports(hooks, node):
    """Four sound ports, and sound GPUs."""
    node.nvml()
    hooks.only = "network,driver.nvml"
    return add_adapters(node, 4)


@pytest.fixture
def lost_port(hooks, node, ports):
    hooks.configure({"expect-ports": 4})
    assert hooks.run("health-check")[::2] == (0, "")
    port_down(node, ports[1])
    return ports[1]


def let_pass(monkeypatch, seconds):
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + seconds)


def test_a_cause_that_can_heal_requeues_jobs_and_drains_only_when_it_lasts(hooks, lost_port, monkeypatch):
    outcome = hooks.run("prolog")
    assert (outcome.status, "--drain-grace" in outcome.text, hooks.calls("requeue")) == (0, True, ["requeue 42"])
    let_pass(monkeypatch, 200)
    assert hooks.run("health-check")[::2] == (0, "")
    let_pass(monkeypatch, 101)
    assert (hooks.run("prolog").status, hooks.is_drained, len(hooks.calls("requeue"))) == (1, True, 1)


def test_a_cause_that_has_healed_gets_a_new_grace(hooks, node, lost_port, monkeypatch):
    hooks.run("prolog")
    port_up(node, lost_port)
    hooks.run("prolog")
    let_pass(monkeypatch, 301)
    port_down(node, lost_port)
    assert (hooks.run("health-check").status, hooks.is_drained) == (0, False)


def test_a_job_that_cannot_be_requeued_starts(hooks, lost_port):
    (hooks.directory / "requeue-fails").touch()
    outcome = hooks.run("prolog")
    assert (outcome.status, "is not requeued" in outcome.text) == (0, True), outcome


@pytest.mark.parametrize("config", [{"expect-ports": 9}, {"expect-ports": 4, "max-drained": 0}])
def test_no_job_is_requeued_for_an_expectation_that_may_be_wrong_or_at_the_cap(hooks, lost_port, config):
    hooks.configure(config)
    outcome = hooks.run("prolog")
    assert (outcome.status, "NOT DRAINED" in outcome.text, hooks.calls("requeue")) == (0, True, []), outcome


def test_there_is_no_grace_whose_start_cannot_be_stored(hooks, ports):
    hooks.state.write_text("a file")
    assert (hooks.run("prolog", "--expect-ports=5").status, hooks.is_drained) == (1, True)


def test_another_driver_version_still_drains(hooks, ports):
    assert hooks.run("health-check", "--expect-driver=999", "--drain-grace=0").status == 1


def test_a_warning_is_logged_and_kept_once_each_time_that_it_comes(hooks, node, ports):
    port_down(node, ports[1])
    first = hooks.run("prolog")
    ((warning,),) = [report["warnings"] for report in hooks.reports]
    assert (first.status, "WARNING network.port-down" in first.text, warning["fix"] in first.text) == (0, True, True)
    hooks.only = "driver.nvml"  # a run that does not look
    hooks.run("health-check")
    hooks.only = "network,driver.nvml"
    assert hooks.run("epilog").text == hooks.run("health-check").text == ""
    port_up(node, ports[1])
    assert "network.port-down" not in hooks.run("epilog").text
    port_down(node, ports[1])
    assert "WARNING network.port-down" in hooks.run("health-check").text


@pytest.mark.parametrize("undo", ["remove the key", "remove the file"])
def test_taking_back_an_expectation_that_was_never_met_resumes_the_node(hooks, ports, undo):
    hooks.configure({"expect-ports": 9, "drain-grace": 0})
    assert hooks.run("prolog").status == 1
    hooks.configure({})
    if undo == "remove the file":
        hooks.config.unlink()
    assert "is resumed" in hooks.run("health-check").text
    assert not hooks.is_drained


def test_a_run_that_only_lacks_the_config_or_the_flag_resumes_nothing(hooks, ports):
    elsewhere = hooks.directory / "other.yaml"
    elsewhere.write_text("expect-ports: 9")
    assert hooks.run("prolog", f"--config={elsewhere}", "--expect-gpus=9").status == 1
    text = hooks.run("health-check").text
    assert "stays drained for network.port-count" in text
    assert "stays drained for driver.gpu-count" in text


def test_a_node_that_once_met_the_expectation_needs_proof(hooks, node):
    node.nvml()
    hooks.configure({"expect-gpus": 2})
    hooks.run("prolog")
    remove_gpu(node)
    assert hooks.run("health-check").status == 1
    hooks.configure({})
    assert "stays drained for driver.gpu-count" in hooks.run("health-check").text


def test_a_withdrawn_expectation_that_never_drained_keeps_no_later_drain(hooks, node, lost_port):
    hooks.run("health-check")
    hooks.configure({})
    hooks.run("health-check")
    hooks.only = "network,health"
    node.nvml(ecc_errors={0: 4})
    assert hooks.run("health-check").status == 1
    node.nvml()
    assert "is resumed" in hooks.run("health-check").text
