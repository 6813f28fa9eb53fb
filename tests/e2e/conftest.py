"""Fixtures for tests on a real kubelet, containerd and API server. See tests/e2e/cluster/README.md."""

import itertools
import json
import os

import pytest

from gpuvalidate.kube.nodes import UPGRADE_STATE
from tests.e2e.gated import Gated
from tests.e2e.kube import Cluster, wait_for
from tests.support.command import COMMAND

_namespace_numbers = itertools.count(1)


@pytest.fixture(scope="session")
def tools():
    """The cluster script, with no cluster running: enough to build and inspect images."""
    handle = Cluster()
    if reason := handle.missing():
        pytest.skip(reason)
    return handle


@pytest.fixture(scope="session")
def built_image(tools):
    """The name of the project's image, built from this tree."""
    if name := os.environ.get("E2E_IMAGE"):
        return name
    if tools.script("buildah", "inspect", "--type", "image", "localhost/base:latest", check=False).returncode:
        pytest.skip("run tests/e2e/cluster/cluster base-image")
    name = f"localhost/gpuvalidate:{tools.name}"
    tools.script("build", "--layers", "-t", name, ".", timeout=1800)
    return name


@pytest.fixture(scope="session")
def cluster(tools):
    """A fresh running cluster. A test undoes what it does to the node, such as labels and taints."""
    tools.script("down")
    try:
        tools.script("up")
        yield tools
    finally:
        tools.script("down")


@pytest.fixture(scope="session")
def image(built_image, cluster):
    """The name of the project's image, present on the node."""
    cluster.script("import", built_image)
    return built_image


@pytest.fixture
def namespace(cluster):
    """A namespace for one test."""
    name = f"test-{next(_namespace_numbers)}"
    cluster.kubectl("create", "namespace", name)
    wanted = ["serviceaccount/default", "configmap/kube-root-ca.crt"]
    wait_for(lambda: not cluster.run("kubectl", "get", "-n", name, *wanted, check=False).returncode, f"no {wanted}")
    yield name
    # A namespace takes a while to go, and the next test's gate would ask its DaemonSets for tolerations.
    cluster.kubectl("delete", "daemonsets", "--all", "-n", name, "--wait=false")
    cluster.kubectl("delete", "namespace", name, "--wait=false")


@pytest.fixture
def gated(cluster, image, namespace, node, tmp_path):
    (tmp_path / "log").touch()
    cluster.kubectl("delete", "events", "--all", "-n", "default")
    handle = Gated(cluster, image, namespace, node.healthy(gpus=2), tmp_path / "log")
    yield handle
    cluster.kubectl("delete", "daemonsets,pods", "--all", "-n", namespace)
    handle.label(f"{UPGRADE_STATE}-")
    cluster.kubectl("uncordon", cluster.node)
    cluster.run(COMMAND, "ungate", "--all")


@pytest.fixture
def gpu_node(cluster, node):
    """A simulated node with as many GPUs as the cluster's offers."""
    cluster.kubectl("label", "node", cluster.node, "nvidia.com/gpu.present=true")
    yield node.healthy(gpus=8)
    cluster.kubectl("label", "node", cluster.node, "nvidia.com/gpu.present-")
    cluster.run(COMMAND, "ungate", "--all")


@pytest.fixture
def release(gpu_node, cluster, image, namespace):
    """release(**values) installs or upgrades the chart, and gives Helm's outcome."""
    repository, _, tag = image.rpartition(":")

    def upgrade(chart="k8s/chart", **values):
        values.setdefault("image", {"repository": repository, "tag": tag})
        command = ["helm", "upgrade", "--install", "gpuvalidate", chart, "-n", namespace, "-f", "-"]
        return cluster.run(*command, stdin=json.dumps(values), check=False)

    def pods_are_gone():
        owners = cluster.get("daemonsets,cronjobs,jobs", "-n", namespace)["items"]
        return not any("deletionTimestamp" in owner["metadata"] for owner in owners)

    yield upgrade
    # Helm's own --wait sometimes gives up at once, on an object that is still being deleted.
    cluster.helm("uninstall", "gpuvalidate", "-n", namespace, "--cascade=foreground", "--ignore-not-found")
    wait_for(pods_are_gone, lambda: cluster.describe(namespace))
