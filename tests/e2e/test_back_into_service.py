"""From a fault back to an open node with no person, on a real API server, scheduler and kubelet."""

import json

import pytest

from gpuvalidate.kube.nodes import HOLD, REPAIR_CONDITIONS, TAINT, condition_of
from tests.e2e.gated import GPU_POD, is_unschedulable
from tests.e2e.kube import CLUSTER_DIR, ready, wait_for
from tests.support.kubelet import CHECKPOINT, kubelet
from tests.support.marks import record_in, requested

pytestmark = pytest.mark.e2e


def await_request(gated, repair):
    wait_for(lambda: requested(gated.node()) == repair, gated.describe)


def test_a_reboot_is_asked_for_once_and_reopens_the_node(gated, node):
    """The test is the repair engine. The machine's boot id cannot change, so a reboot changes the recorded one."""
    options = ("--workload", "--hold", "--request-repairs")
    node.cuda(wrong_result={1: True})
    with gated.watch(*options):
        await_request(gated, "reboot")
        gated.add("Pod", "queued", GPU_POD)
        gated.cluster.wait_for_pod(gated.namespace, is_unschedulable)
    gated.edit_record(boot="the-boot-before")
    node.cuda()
    with gated.watch(*options):
        gated.cluster.wait_for_pod(gated.namespace, ready)
        await_request(gated, "")
        assert gated.state() == "True"

        node.cuda(wrong_result={1: True})  # the reboot helped only for a while
        await_request(gated, "service")
    assert condition_of(gated.node(), REPAIR_CONDITIONS["reboot"])["status"] == "False"
    assert [gated.events().count(kind) for kind in REPAIR_CONDITIONS.values()] == [1, 1]


def test_helm_rollback_reopens_the_nodes_that_a_wrong_expectation_closed(gated, gpu_node, release):
    arguments = [f"--host-root=/host{gpu_node.root}", "--only=driver,network"]
    watch = {
        "enabled": True,
        "publish": True,
        "taint": True,
        "interval": "500ms",
        "taintGrace": "0s",
        "args": arguments,
    }
    values = {"fleet": {"enabled": False}, "watch": watch | {"requestRepairs": True}}
    assert release(**values).returncode == 0
    assert release(**values, config={"expect-ports": 9}).returncode == 0
    gated.reaches("False failed")
    assert (record_in(gated.node())["tainting"], requested(gated.node())) == (["network.port-count"], "")
    gated.cluster.helm("rollback", "gpuvalidate", "-n", gated.namespace)
    gated.reaches("True")


def test_the_pod_that_holds_the_faulty_gpu_gets_an_event(gated, node):
    gated.add("Pod", "holder", GPU_POD)
    gated.cluster.wait_for_pod(gated.namespace, ready)
    # The real kubelet's checkpoint, with the simulated GPU's name for the fake plugin's.
    checkpoint = (CLUSTER_DIR / "run" / gated.cluster.name / CHECKPOINT.removeprefix("/var/")).read_text()
    uid = gated.cluster.get("pod", "holder", "-n", gated.namespace)["metadata"]["uid"]
    [entry] = [each for each in json.loads(checkpoint)["Data"]["PodDeviceEntries"] if each["PodUID"] == uid]
    [[device]] = entry["DeviceIDs"].values()
    kubelet(node).write(CHECKPOINT, checkpoint.replace(f'"{device}"', f'"{node.uuid(1)}"'))
    node.nvml(ecc_errors={1: 1})
    gated.sweep(on_node=["--only=health.ecc"])
    described = gated.cluster.kubectl("describe", "pod", "holder", "-n", gated.namespace)
    assert "GPUFaulty" in described
    assert "[health.ecc-errors]" in described


def test_a_new_node_that_never_passes_gets_a_taint_that_is_no_startup_taint(gated, node):
    gated.cluster.kubectl("taint", "node", gated.cluster.node, f"{HOLD}:NoSchedule")
    node.nvml(processes=1)
    with gated.watch("--hold", "--require-workload", "--hold-timeout=2s"):
        gated.reaches("Unknown failed pending")
        assert TAINT in gated.node()["metadata"]["labels"]
        node.nvml()
        gated.reaches("True")
