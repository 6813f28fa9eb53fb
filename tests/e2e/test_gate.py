"""The gate on a real API server, scheduler and kubelet. The GPUs are simulated, and the GPU Operator is its labels."""

import json
import re
import sys
import time

import pytest

from gpuvalidate.cluster.job import JobSettings, node_job
from gpuvalidate.kube.nodes import HOLD, RECORD, TAINT, UPGRADE_STATE, condition_of
from tests.e2e.gated import CHECKS, GPU_POD, is_unschedulable, pause
from tests.e2e.kube import PROJECT, ready, wait_for
from tests.support.command import COMMAND
from tests.support.marks import EXISTS, record_in
from tests.support.node import Node

pytestmark = pytest.mark.e2e


@pytest.fixture(scope="module")
def workload_image(cluster, image, tmp_path_factory):
    """Our image with a simulated driver inside, since this kernel has none and a restricted pod can mount none."""
    root = Node(tmp_path_factory.mktemp("image"))
    Node(root / "/healthy", gpus=1).healthy()
    name = f"{image}-workload"
    container = cluster.script("buildah", "from", "--pull-never", image).stdout.strip()
    cluster.script("buildah", "add", "--quiet", container, root.root, "/")
    cluster.script("buildah", "config", "--env", "GPUVALIDATE_HOST_ROOT=/healthy", container)
    cluster.script("buildah", "commit", "--quiet", "--rm", container, name)
    cluster.script("import", name)
    cluster.script("buildah", "rmi", name)
    return name


@pytest.fixture
def granted(cluster):
    """The device plugin opens the device cgroup for the simulated GPU, as a real one would."""
    folder = Node(cluster.devices, gpus=1)
    for name, numbers in folder.device_numbers().items():
        folder.mknod(name, *numbers)
    yield
    folder.remove("*")


def test_only_a_kernel_on_the_faulty_gpu_reopens_the_node(gated, node):
    node.cuda(wrong_result={1: True})
    outcome = gated.sweep()
    assert (outcome.codes, gated.state()) == (["cuda.wrong-result"], "False failed"), outcome
    assert f"FAIL {gated.cluster.node}: cuda.wrong-result: " in outcome.log
    [event] = gated.cluster.get("events", "-n", "default", "--field-selector=reason=GPUValidationFailed")["items"]
    assert event["action"] == "reset-gpu"
    with gated.watch():
        gated.await_runs(4)
        assert (gated.state(), gated.metric("gpuvalidate_gate_unproven")) == ("False failed", 1)
    node.nvml(processes={1: 1})
    with gated.watch("--workload"):
        gated.await_runs(4)
        assert gated.state() == "False failed"
        node.cuda()
        node.nvml()
        gated.reaches("True")


def test_an_old_taint_and_a_check_that_the_config_skips_need_no_proof(gated, node, tmp_path):
    node.cuda(wrong_result={1: True})
    gated.sweep()
    assert gated.state() == "False failed"
    (tmp_path / "config.yaml").write_text("skip: [cuda.kernel]")
    with gated.watch("--config", tmp_path / "config.yaml"):
        gated.reaches("True")
    gated.cluster.kubectl("annotate", "node", gated.cluster.node, f"{RECORD}-")
    gated.cluster.kubectl("taint", "node", gated.cluster.node, f"{TAINT}:NoSchedule")
    with gated.watch():
        gated.reaches("True")


def test_a_pass_on_busy_gpus_says_that_no_kernel_ran(gated, node):
    node.cuda(wrong_result={1: True})
    node.nvml(processes=1)
    outcome = gated.sweep()
    assert outcome.status == 0, outcome
    assert "kernel" in outcome.log.strip().splitlines()[-1]


def test_a_queued_pod_waits_through_an_upgrade_until_a_kernel_passes(gated, node):
    cluster = gated.cluster
    with gated.watch("--hold"):
        gated.reaches("True")
        gated.label(f"{UPGRADE_STATE}=cordon-required")
        gated.reaches("Unknown pending")
        node.cuda(wrong_result={1: True})
        gated.add("Pod", "queued", GPU_POD)
        gated.label(f"{UPGRADE_STATE}=upgrade-done")
        gated.reaches("False failed pending")
        cluster.wait_for_pod(gated.namespace, is_unschedulable)
        node.cuda()
        gated.reaches("True")
        cluster.wait_for_pod(gated.namespace, ready)

    # After a reboot, the pods that are bound to the node take every GPU again.
    node.nvml(processes=1)
    gated.edit_record(boot="the-boot-before")
    with gated.watch("--hold"):
        wait_for(lambda: gated.events().count("GPUNodeReleased") == 2, gated.describe)
    assert (gated.state(), gated.events().count("GPUValidationStale")) == ("True", 2)


def test_all_that_a_new_node_needs_gets_past_the_hold(gated, node, workload_image, granted):
    """The watcher is a pod here, and the node has no driver until NVIDIA's DaemonSets run."""
    cluster, namespace = gated.cluster, gated.namespace
    node = gated.tree = Node(node.root.with_name("new")).installed(gpus=2)
    cluster.kubectl("taint", "node", cluster.node, f"{HOLD}=true:NoSchedule")
    gated.add("Pod", "queued", GPU_POD)
    operands = ["nvidia-driver-daemonset", "nvidia-device-plugin-daemonset", "nvidia-operator-validator"]
    for name in operands:
        gated.add_daemon_set(name, {"containers": [pause()], "tolerations": EXISTS})

    admin = ["--clusterrole=cluster-admin", f"--serviceaccount={namespace}:default"]
    cluster.kubectl("create", "clusterrolebinding", namespace, *admin)
    settings = JobSettings(image=gated.image, namespace=namespace, service_account="default")
    pod = node_job(settings, "", "", "", [])["spec"]["template"]["spec"]
    del pod["nodeName"], pod["restartPolicy"]
    gating = ["--publish", "--taint", "--taint-grace=1h", "--hold", "--interval=1s"]
    pod["containers"][0]["args"] = ["watch", f"--host-root=/host{node.root}", CHECKS, *gating]
    gated.add_daemon_set("gpuvalidate-watch", pod)
    for name in operands:
        cluster.wait_for_pod(namespace, ready, "-l", f"app={name}")
    gated.reaches("False pending")  # a missing module may heal, so it does not taint yet
    cluster.wait_for_pod(namespace, is_unschedulable, "--field-selector=metadata.name=queued")

    sound = Node(node.root.with_name("sound")).healthy(gpus=1)
    place = ["--host-root", sound.root, "--node-name", cluster.node, "--namespace", namespace]
    done = cluster.run(COMMAND, "--only=device-plugin.workload-pod", "--workload-image", workload_image, *place)
    assert "a GPU pod passed" in done.stdout
    assert gated.state() == "False pending"

    node.start()
    gated.reaches("True")
    cluster.wait_for_pod(namespace, ready, "--field-selector=metadata.name=queued")


def test_a_hold_ends_where_every_gpu_is_for_virtual_machines(gated, node):
    node = gated.tree = Node(node.root.with_name("new")).installed(gpus=2)
    for address in node.addresses:
        node.bind(address, "vfio-pci")
    gated.cluster.kubectl("taint", "node", gated.cluster.node, f"{HOLD}:NoSchedule")
    with gated.watch("--hold"):
        gated.reaches("True")


def test_what_is_withheld_or_closed_for_long_has_a_metric_and_an_event(gated, node):
    node.cuda(wrong_result={1: True})
    assert "the cap of 0" in gated.sweep("--max-tainted=0").log
    with gated.watch("--max-tainted=0", "--workload"):
        wait_for(lambda: gated.metric("gpuvalidate_actions", action="reset-gpu"), gated.describe)
        wait_for(lambda: gated.metric("gpuvalidate_gate_withheld", reason="cap"), gated.describe)
    assert (gated.state(), gated.events().count("GPUTaintWithheld")) == ("False", 1)

    gated.add_daemon_set("nvidia-driver-daemonset", {"containers": [pause()]})
    gated.cluster.kubectl("taint", "node", gated.cluster.node, f"{HOLD}:NoSchedule")
    with gated.watch("--hold"):
        for taint in ("failed", "pending"):
            labels = {"taint": taint, "reason": "toleration"}
            wait_for(lambda labels=labels: gated.metric("gpuvalidate_gate_withheld", **labels), gated.describe)
    assert (gated.state(), "GPUHoldWithheld" in gated.events()) == ("False", True)

    gated.cluster.kubectl("delete", "daemonsets", "--all", "-n", gated.namespace)
    with gated.watch():
        gated.reaches("False failed")
        gated.edit_record(closed={TAINT: time.time() - 7200})
        wait_for(lambda: "GPUNodeClosedLong" in gated.events(), gated.describe)
        wait_for(lambda: gated.metric("gpuvalidate_gate_closed_seconds", taint="failed") > 7200, gated.describe)


def test_no_taint_for_another_driver_a_code_that_was_not_chosen_or_a_full_node(gated, node):
    outcome = gated.sweep("--expect-driver=505")
    assert (outcome.status, gated.state()) == (1, "False"), outcome
    node.cuda(wrong_result={1: True})
    assert (gated.sweep("--taint-on=health").codes, gated.state()) == (["cuda.wrong-result"], "False")

    every_cpu = gated.node()["status"]["allocatable"]["cpu"]
    gated.add("Pod", "large", {"containers": [pause(resources={"requests": {"cpu": every_cpu}})]})
    gated.cluster.wait_for_pod(gated.namespace, ready, "--field-selector=metadata.name=large")
    outcome = gated.sweep()
    assert (outcome.status, outcome.codes, "is busy" in outcome.log) == (3, [], True), outcome


def test_a_cause_that_can_heal_taints_only_after_its_grace(gated, node):
    gated.tree = Node(node.root.with_name("new")).installed(gpus=2)
    outcome = gated.sweep("--taint-grace=1h")
    assert (outcome.codes, gated.state()) == (["driver.module-not-loaded"], "False"), outcome
    assert "--taint-grace" in outcome.log
    gated.sweep("--taint-grace=1s")
    assert gated.state() == "False failed"


def test_the_load_test_takes_no_gpu_that_the_kubelet_gave_to_a_pod(gated, node):
    node.process(900, "/usr/bin/kubelet")
    gated.add("Pod", "idle", {"containers": [pause(resources={"limits": {"nvidia.com/gpu": 8}})]})
    pod = gated.cluster.wait_for_pod(gated.namespace, ready)
    kubelet = "--mounts=/var/lib/kubelet=/host/var/lib/kubelet"
    outcome = gated.sweep("--load-test=1s", on_node=["--only=load", kubelet])
    [report] = outcome.report["nodes"]
    assert (outcome.status, gated.state()) == (3, "Unknown"), outcome
    assert report["problems"][0].count(f"allocated to pod {pod['metadata']['uid']}") == 2


def test_a_rollout_leaves_nodes_out_stops_early_and_strict_fails_a_warning(gated, node):
    cluster = gated.cluster
    down = {"name": "down", "labels": {"nvidia.com/gpu.present": "true"}}
    cluster.apply({"apiVersion": "v1", "kind": "Node", "metadata": down})
    try:
        node.cuda(wrong_result={1: True})
        warning = ["--findings=cuda.wrong-result=warn"]
        outcome = gated.sweep("--leave-out=not-ready", "--wait=1h", "--strict", on_node=warning)
        assert (outcome.codes, outcome.report["left_out"]) == (["cuda.wrong-result"], {"not Ready": ["down"]}), outcome
        outcome = gated.sweep("--leave-out=not-ready", on_node=warning)
        assert re.search(f"{cluster.node} +warn ", outcome.log), outcome
        outcome = gated.sweep("--max-failed=1", "--wait=1h")
        assert outcome.report["problems"] == ["The run stopped early at --max-failed 1"], outcome
        cluster.kubectl("cordon", cluster.node)
        outcome = gated.sweep("--leave-out=not-ready,cordoned", "--wait=1h")
        assert (outcome.status, outcome.report["left_out"]["cordoned"]) == (3, [cluster.node])
    finally:
        cluster.kubectl("delete", "node", "down")


def test_ungate_leaves_nothing_of_ours(gated, node):
    node.cuda(wrong_result={1: True})
    gated.cluster.kubectl("taint", "node", gated.cluster.node, f"{HOLD}:NoSchedule")
    gated.sweep()
    assert (gated.state(), len(record_in(gated.node())["flaws"])) == ("False failed pending", 1)
    gated.cluster.run(COMMAND, "ungate", "--nodes", gated.cluster.node)
    assert gated.state() == "-"
    assert "gpuvalidate.io" not in json.dumps(gated.node())
    assert condition_of(gated.node(), "Ready")["status"] == "True"


RUN_WORKLOAD = """
import sys
from gpuvalidate.kube.api import Api
from gpuvalidate.kube.facts.workload import Workload, run_workload
node, namespace, image = sys.argv[1:]
only = ("--only=cuda.kernel", "--require-workload")
workload = Workload(node=node, namespace=namespace, image=image, resource="gpu.nvidia.com", arguments=only, seconds=90)
print(run_workload(Api(), workload).description)
"""


def test_the_workload_pod_gets_its_gpu_through_a_claim(gated, workload_image):
    """The node has a device plugin too, which the check would prefer. So the pod is started without the check."""
    cluster, api = gated.cluster, {"apiVersion": "resource.k8s.io/v1", "metadata": {"name": "gpu.nvidia.com"}}
    pool = {"name": cluster.node, "generation": 1, "resourceSliceCount": 1}
    offered = {"driver": "gpu.nvidia.com", "nodeName": cluster.node, "pool": pool, "devices": [{"name": "gpu-0"}]}
    with gated.running("/usr/bin/python3", PROJECT / "tests/e2e/cluster/dra_driver.py"):
        cluster.apply({**api, "kind": "DeviceClass", "spec": {}}, {**api, "kind": "ResourceSlice", "spec": offered})
        try:
            done = cluster.run(sys.executable, "-c", RUN_WORKLOAD, cluster.node, gated.namespace, workload_image)
            assert done.stdout.startswith("Completed: PASS"), done.stdout + gated.describe()
            wait_for(lambda: not cluster.get("pods,resourceclaims", "-n", gated.namespace)["items"], gated.describe)
        finally:
            cluster.kubectl("delete", "--ignore-not-found", "deviceclass,resourceslice", "gpu.nvidia.com")
