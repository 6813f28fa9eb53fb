"""`status` and `ungate --codes` on a real API server and scheduler. The GPUs are simulated."""

import json

import pytest

from gpuvalidate.kube.nodes import HOLD, TAINT, UPGRADE_STATE, condition_of
from tests.e2e.gated import pause
from tests.e2e.kube import ready
from tests.support.command import COMMAND, Outcome

pytestmark = pytest.mark.e2e


def status(cluster):
    done = cluster.run(COMMAND, "status", "--nodes", cluster.node, "--json=-", check=False)
    return Outcome(done.returncode, json.loads(done.stdout), done.stderr, "")


def shown(outcome):
    [node] = outcome.report["nodes"]
    return outcome.status, node["state"], [(cause["code"], cause["action"]) for cause in node["causes"]]


def test_status_follows_a_node_from_before_its_first_run_to_its_fault(gated, node):
    cluster = gated.cluster
    gated.add_daemon_set("nvidia-driver", {"containers": [pause()], "nodeSelector": {"on": "no-node"}})
    outcome = status(cluster)
    assert shown(outcome) == (3, "unvalidated", [])
    for key, warning in zip((TAINT, HOLD), outcome.report["warnings"], strict=True):
        assert f"{gated.namespace}/nvidia-driver" in warning and key in warning
    cluster.kubectl("delete", "daemonset", "nvidia-driver", "-n", gated.namespace)

    with gated.watch("--workload"):
        gated.reaches("True")
    outcome = status(cluster)
    assert (shown(outcome), outcome.report["warnings"]) == ((0, "passed", []), [])
    gated.label(f"{UPGRADE_STATE}=drain-required")  # no watcher is there to withdraw the pass
    before = condition_of(gated.node(), "GPUValidated")
    assert (shown(status(cluster)), condition_of(gated.node(), "GPUValidated")) == ((3, "stale", []), before)
    gated.label(f"{UPGRADE_STATE}-")

    node.cuda(wrong_result={1: True})
    with gated.watch("--workload"):
        gated.reaches("False failed")
    outcome = status(cluster)
    assert shown(outcome) == (1, "closed", [("cuda.wrong-result", "reset-gpu")])
    assert "cuda.kernel to pass on gpu 0000:28:00.0" in outcome.text


def test_ungate_forgets_one_cause_and_the_node_opens_with_the_last(gated, node):
    cluster = gated.cluster
    node.cuda(wrong_result={1: True})
    with gated.watch("--workload", "--expect-gpus=3"):
        gated.reaches("False failed")
    gated.add("Pod", "queued", {"containers": [pause(resources={"limits": {"nvidia.com/gpu": 1}})]})

    said = cluster.run(COMMAND, "ungate", "--codes=driver.gpu-count").stdout
    assert "forgot driver.gpu-count; it stays closed for cuda.wrong-result" in said
    assert shown(status(cluster)) == (1, "closed", [("cuda.wrong-result", "reset-gpu")])
    assert "nodeName" not in cluster.get("pod", "queued", "-n", gated.namespace)["spec"]

    cluster.run(COMMAND, "ungate", "--codes=cuda")
    cluster.wait_for_pod(gated.namespace, ready)
    assert gated.state() == "-"
