"""A load test on a live cluster: the real scheduler keeps new pods off its node, and only while it runs."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gpuvalidate.kube.exclusion import WELCOME_LABEL
from gpuvalidate.kube.nodes import condition_of
from tests.e2e.gated import pause
from tests.e2e.kube import ready, wait_for
from tests.e2e.releases import marks, pointed_at

pytestmark = pytest.mark.e2e

NODE_PODS = "app.kubernetes.io/component=node"


@pytest.fixture
def others(cluster):
    """others(name) makes a pod in another namespace that requests a GPU and tolerates every taint."""

    def add(name, **labels):
        spec = {
            "containers": [pause(resources={"limits": {"nvidia.com/gpu": 1}})],
            "tolerations": [{"operator": "Exists"}],
        }
        metadata = {"name": name, "labels": {"other": name, **labels}}
        cluster.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}, namespace="default")

    # When a pod ends, the scheduler retries those that some node had no room for. The rest wait five minutes.
    cluster.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "full"}})
    yield add
    cluster.kubectl("delete", "node", "full")
    cluster.kubectl("delete", "pods", "-n", "default", "-l", "other")


def add_daemon_set(cluster, namespace):
    labels = {"app": "driver"}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [pause()]}}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    daemon_set = {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "driver"}, "spec": spec}
    cluster.apply(daemon_set, namespace=namespace)


def kill(pod):
    """End each process of the pod's container, as the OOM killer does."""
    container = pod["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
    for cgroup in Path("/proc").glob("[0-9]*/cgroup"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if container in cgroup.read_text():
                os.kill(int(cgroup.parent.name), signal.SIGKILL)


@pytest.mark.parametrize("workload", ["fleet", "nodeJob"])
def test_a_gpu_pod_waits_until_the_load_test_has_ended(cluster, namespace, release, gpu_node, others, workload):
    def until(state, name):
        return cluster.wait_for_pod("default", state, "-l", f"other={name}")

    def is_under_load(pod):
        return ready(pod) and "round 1" in cluster.kubectl("logs", "-n", namespace, pod["metadata"]["name"])

    arguments = [*pointed_at(gpu_node), "--only=load", "--gpus=0"]
    values = {
        "fleet": {"fleet": {"nodeArgs": arguments}},
        "nodeJob": {"fleet": {"enabled": False}, "nodeJob": {"enabled": True, "args": arguments}},
    }
    others("earlier")
    until(ready, "earlier")
    with ThreadPoolExecutor() as background:
        background.submit(release, config={"load-test": "3m"}, **values[workload])
        loading = cluster.wait_for_pod(namespace, is_under_load, "-l", NODE_PODS)
        try:
            others("later")
            others("welcome", **{WELCOME_LABEL: "true"})
            add_daemon_set(cluster, namespace)
            refusal = wait_for(lambda: condition_of(until(bool, "later"), "PodScheduled"), "it was not tried")
            assert "existing pods anti-affinity" in refusal.get("message", ""), refusal
            until(ready, "welcome")
            cluster.wait_for_pod(namespace, ready, "-l", "app=driver")
            assert "nodeName" not in until(bool, "later")["spec"]
        finally:
            kill(loading)
    until(ready, "later")
    assert until(ready, "earlier")["status"]["containerStatuses"][0]["restartCount"] == 0
    assert marks(cluster) == set()
