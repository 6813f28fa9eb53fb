import pytest

from gpuvalidate.gate.kubernetes.gating import Gate
from gpuvalidate.gate.kubernetes.steady_gate import SteadyGate
from gpuvalidate.kube.api import Api
from gpuvalidate.kube.maintenance import work_in_progress
from gpuvalidate.kube.nodes import CONDITION, HOLD, TAINT, UPGRADE_STATE, condition_of, taints_of
from gpuvalidate.report.model import Finding, Report
from tests.support.apiserver import ApiServer, gpu_node
from tests.support.gpu_reports import run_on
from tests.support.marks import shown as marks_of

CAUSE = Finding("driver.nvml", "driver", "node", "NVML fails", [], "Reboot")
REPORTS = {
    "p": Report(node="gpu-7", verdict="pass"),
    "f": Report(node="gpu-7", verdict="fail", causes=[CAUSE]),
    "?": Report(node="gpu-7", verdict="undecided", problems=["could not look"]),
    "w": run_on("gpu-7", wrong=[0]),
    "b": run_on("gpu-7", busy=[0]),
    "k": run_on("gpu-7"),
}


@pytest.fixture
def server(tmp_path):
    with ApiServer(tmp_path) as server:
        server.add("nodes", gpu_node("gpu-7"))
        yield server


@pytest.fixture
def new_gate(server):
    with Api(str(server.kubeconfig), retry_seconds=0) as api:
        yield lambda: SteadyGate(Gate(api, publish=True, taint=True), "gpu-7")


def feed(gate, server, verdicts):
    """After each run, the condition's first letter, in capitals while the node is tainted."""
    shown = ""
    for verdict in verdicts:
        gate.busy()
        gate.add(REPORTS[verdict])
        node = server.node("gpu-7")
        letter = condition_of(node, CONDITION).get("status", "-")[0]
        shown += letter if TAINT in [taint["key"] for taint in taints_of(node)] else letter.lower()
    return shown


@pytest.mark.parametrize(
    ("verdicts", "shown"),
    [
        ("pffppp", "ttFFFt"),
        ("fpfpfp", "-ttttt"),
        ("ffppfppfp", "-FFFFFFFF"),
        ("p??p", "ttut"),
        ("ff??ppp", "-FFUUUt"),
        ("pf?f", "tttF"),
        ("ffwbbbk", "-FFFFFt"),
        ("kwbbw", "ttttF"),
        ("kwbkw", "ttttt"),
        ("kwbf", "tttt"),
    ],
)
def test_marks_follow_only_a_lasting_verdict(server, new_gate, verdicts, shown):
    assert feed(new_gate(), server, verdicts) == shown


@pytest.mark.parametrize(("runs", "last"), [("bk", "2 of 2"), ("bbb", "1 of 2")])
def test_a_hold_outlasts_a_gpu_that_is_busy_for_a_moment(server, new_gate, runs, last):
    node, gate = server.node("gpu-7"), new_gate()
    node["spec"]["taints"] = [{"key": HOLD, "effect": "NoSchedule"}]
    feed(gate, server, runs[:-1])
    assert marks_of(node) == "Unknown pending"
    feed(gate, server, runs[-1])
    assert marks_of(node) == "True"
    assert server.all("events")[-1]["message"].endswith(f"{last} GPUs ran a kernel")


def test_a_restart_clears_nothing_early(server, new_gate):
    feed(new_gate(), server, "ff")
    assert feed(new_gate(), server, "ppp") == "FFt"


def test_a_refusal_is_shown_and_the_next_run_tries_again(server, new_gate):
    gate, server.allow = new_gate(), {"get nodes"}
    assert (feed(gate, server, "ff"), gate.trouble) == ("--", True)
    server.allow = None
    assert (feed(gate, server, "f"), gate.trouble) == ("F", False)


def test_a_failure_that_met_an_api_error_is_not_forgotten(server, new_gate):
    gate = new_gate()
    feed(gate, server, "ff")
    server.allow = set()
    feed(gate, server, "w")
    server.allow = None
    assert feed(gate, server, "bbbk") == "FFFt"


def test_work_stays_in_progress_while_the_api_is_away(server, new_gate):
    gate = new_gate()
    feed(gate, server, "pf")
    labels = server.node("gpu-7")["metadata"]["labels"]
    labels[UPGRADE_STATE] = "drain-required"
    assert gate.busy()
    server.faults = [503]
    assert gate.busy()
    labels[UPGRADE_STATE] = "upgrade-done"
    assert feed(gate, server, "f") == "u", "neither the pass nor the failure before the upgrade counts"


@pytest.mark.parametrize(
    ("label", "busy", "at_rest"),
    [
        (UPGRADE_STATE, ["cordon-required", "validation-required", "new"], ["upgrade-required", "upgrade-failed", ""]),
        ("nvidia.com/mig.config.state", ["pending", "rebooting"], ["success", "failed"]),
        ("nvidia.com/gpu.deploy.operator-validator", ["paused-for-driver-upgrade"], ["true", "false"]),
        ("nvidia.com/gpu.deploy.dra-validator", ["paused-for-driver-upgrade"], ["true", "false"]),
        ("nvidia.com/gpu.deploy.dra-driver", ["yes_paused-for-driver-upgrade"], ["true"]),
        ("nvidia.com/gpu.deploy.sandbox-validator", ["paused-for-driver-upgrade"], ["true"]),
    ],
)
def test_labels_that_show_work_in_progress(label, busy, at_rest):
    said = {value: work_in_progress(gpu_node("gpu-7", labels={label: value})) for value in busy + at_rest}
    assert said == {value: f"{label}={value}" for value in busy} | dict.fromkeys(at_rest, "")
