"""The commands of docs/start/kubernetes.md as they are printed, and what a watcher's token can do."""

import json
import re
import sys

import pytest
import yaml

from gpuvalidate.kube.nodes import HOLD, OUR_CONDITIONS, RECORD, TAINT, UPGRADE_STATE, condition_of
from tests.e2e.gated import pause
from tests.e2e.kube import PROJECT, ready, wait_for
from tests.e2e.releases import marks, pointed_at
from tests.support.marks import shown

pytestmark = pytest.mark.e2e

# Of the GPU Operator's chart, two DaemonSets with the values that they take there. They fit no node.
OPERATOR = """
{{- range $name, $values := dict "nvidia-driver-daemonset" .Values.daemonsets
      "gpu-operator-node-feature-discovery-worker" (index .Values "node-feature-discovery").worker }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
spec:
  selector: {matchLabels: {app: {{ $name }}}}
  template:
    metadata: {labels: {app: {{ $name }}}}
    spec:
      nodeSelector: {absent: "true"}
      tolerations: {{ toJson $values.tolerations }}
      containers: [{name: main, image: pause}]
{{- end }}
"""


class Reader:
    """Follows the page in a directory that has the clone's k8s, with one namespace for ours and the operator's."""

    def __init__(self, cluster, directory, namespace):
        self.cluster, self.directory, self.namespace = cluster, directory, namespace
        (directory / "k8s").symlink_to(PROJECT / "k8s")

    def follow(self, heading):
        """Run that section's commands. The status is that of the last one that failed."""
        page = (PROJECT / "docs/start/kubernetes.md").read_text()
        (section,) = [part for part in page.split("\n## ") if part.startswith(heading)]
        commands = "".join(re.findall(r"(?s)```sh\n(.*?)```", section))
        commands = re.sub(r"(-n|namespace) (gpuvalidate|gpu-operator)\b", rf"\1 {self.namespace}", commands)
        script = f"exec 2>&1; cd {self.directory}; status=0; trap 'status=$?' ERR\n{commands}exit $status"
        return self.cluster.run("bash", "-c", script, check=False)

    def install_operator(self):
        chart = self.directory / "nvidia/gpu-operator"
        (chart / "templates").mkdir(parents=True)
        (chart / "Chart.yaml").write_text("{apiVersion: v2, name: gpu-operator, version: v26.7.0}")
        (chart / "values.yaml").write_text("{daemonsets: {}, node-feature-discovery: {worker: {}}}")
        (chart / "templates/all.yaml").write_text(OPERATOR)
        self.cluster.helm("install", "gpu-operator", chart, "-n", self.namespace)

    def simulate(self, image, node):
        """Add to site.yaml what only a simulated node needs, and shorten the waits."""
        site = yaml.safe_load((self.directory / "site.yaml").read_text())
        site["image"]["repository"], _, site["image"]["tag"] = image.rpartition(":")
        site["fleet"] = {"nodeArgs": pointed_at(node)}
        site["watch"] = {"args": pointed_at(node), "interval": "1s", "stateDir": str(self.directory / "state")}
        (self.directory / "site.yaml").write_text(json.dumps(site))


@pytest.fixture
def reader(cluster, gpu_node, tmp_path):
    yield Reader(cluster, tmp_path, "day-one")
    cluster.helm("uninstall", "gpuvalidate", "gpu-operator", "-n", "day-one", "--ignore-not-found", "--no-hooks")
    cluster.kubectl("delete", "namespace", "day-one", "--wait=false", "--ignore-not-found")
    cluster.kubectl("label", "node", cluster.node, f"{UPGRADE_STATE}-")


def set_fabric(node, up):
    node.nvml(fabric_state=3 if up else 2)
    node.cuda(init=0 if up else 802)


def test_the_page_leads_to_a_cluster_in_which_no_pod_starts_on_a_broken_fabric(cluster, image, gpu_node, reader):
    namespace = reader.namespace

    def reaches(state):
        wait_for(lambda: shown(cluster.get("node", cluster.node)) == state, lambda: cluster.describe(namespace))

    assert reader.follow("2.").returncode == 0
    reader.install_operator()
    reader.simulate(image, gpu_node)

    set_fabric(gpu_node, up=False)
    look = reader.follow("3.")
    assert ("cuda.fabric-not-ready" in look.stdout, "spare 1" in look.stdout) == (True, True), look.stdout
    assert (look.returncode, marks(cluster)) == (1, set())
    set_fabric(gpu_node, up=True)

    too_soon = reader.follow("5.").stdout
    for said in (TAINT, HOLD, f"{namespace}/nvidia-driver-daemonset", "node-feature-discovery.worker.tolerations"):
        assert said in too_soon
    assert 'daemonsets.apps "gpuvalidate-watch" not found' in too_soon

    for step in ("4.", "5."):
        done = reader.follow(step)
        assert done.returncode == 0, done.stdout
    assert cluster.node in done.stdout.partition("successfully rolled out")[2], done.stdout
    reaches("True")

    cluster.kubectl("label", "node", cluster.node, f"{UPGRADE_STATE}=cordon-required")
    reaches("Unknown pending")
    set_fabric(gpu_node, up=False)
    spec = {"containers": [pause(resources={"limits": {"nvidia.com/gpu": 1}})]}
    cluster.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "job"}, "spec": spec}, namespace=namespace)
    cluster.kubectl("label", "--overwrite", "node", cluster.node, f"{UPGRADE_STATE}=upgrade-done")
    reaches("False pending")
    assert condition_of(cluster.get("pod", "job", "-n", namespace), "PodScheduled")["reason"] == "Unschedulable"
    set_fabric(gpu_node, up=True)
    cluster.wait_for_pod(namespace, ready, "--field-selector=metadata.name=job")
    assert "cannot" not in cluster.kubectl("logs", "-n", namespace, "daemonset/gpuvalidate-watch")

    assert reader.follow("To remove").returncode == 0
    assert marks(cluster) == set()
    assert cluster.get("validatingadmissionpolicies,validatingadmissionpolicybindings")["items"] == []


# kubectl would first read the status, which a watcher may not.
TRY_A_PATCH = """
import json, sys
from gpuvalidate.kube.api import NODES, Api, ApiError
kubeconfig, node, patch = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
try:
    Api(kubeconfig).patch(NODES, node, patch, "status" if "status" in patch else "")
except ApiError as error:
    print(error.status, error)
"""


@pytest.fixture
def other_node(cluster):
    cluster.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "other"}})
    yield "other"
    cluster.kubectl("delete", "node", "other")


def test_a_watcher_may_change_only_our_marks_on_its_own_node(cluster, namespace, release, other_node, tmp_path):
    watch = {"enabled": True, "publish": True, "taint": True, "args": ["--help"]}  # its pod marks nothing itself
    assert release(fleet={"enabled": False}, watch=watch).returncode == 0
    pod = cluster.wait_for_pod(namespace, lambda pod: pod["spec"].get("nodeName"))["metadata"]["name"]
    config = yaml.safe_load(cluster.kubeconfig.read_text())
    administrator = config["users"][0]["user"]

    def token(*binding):
        return {"token": cluster.kubectl("create", "token", "gpuvalidate-watch", "-n", namespace, *binding).strip()}

    def kubeconfig_of(user):
        config["users"][0]["user"] = user
        (tmp_path / "config").write_text(json.dumps(config))
        return tmp_path / "config"

    def refusal(user, node, patch):
        return cluster.run(sys.executable, "-c", TRY_A_PATCH, kubeconfig_of(user), node, json.dumps(patch)).stdout

    def tainted(node, key, effect="NoSchedule"):
        taints = cluster.get("node", node)["spec"].get("taints", [])
        return {"spec": {"taints": [*taints, {"key": key, "effect": effect}]}}

    watcher = token("--bound-object-kind=Pod", f"--bound-object-name={pod}")
    conditions = {"status": {"conditions": [{"type": kind, "status": "True"} for kind in OUR_CONDITIONS]}}
    record = {"metadata": {"labels": {TAINT: "true"}, "annotations": {RECORD: "{}"}}}
    wait_for(lambda: refusal(watcher, other_node, record), "the policy is not in force", timeout=30)
    for ours in (tainted(cluster.node, TAINT), conditions, record):
        assert refusal(watcher, cluster.node, ours) == ""
        assert "only the node that its pod runs on" in refusal(watcher, other_node, ours)
    for foreign in (
        tainted(cluster.node, "dedicated"),
        tainted(cluster.node, TAINT, "NoExecute"),
        {"spec": {"unschedulable": True}},
        {"metadata": {"labels": {"nvidia.com/gpu.present": None}}},
        {"metadata": {"annotations": {"note": "x"}}},
        {"metadata": {"finalizers": ["example.com/keep"]}},
        {"status": {"conditions": [{"type": "Ready", "status": "False"}]}},
        {"status": {"capacity": {"nvidia.com/gpu": "9"}}},
    ):
        assert "only gpuvalidate's own marks" in refusal(watcher, cluster.node, foreign), foreign

    outdated = {"metadata": {"resourceVersion": "1"}, **tainted(cluster.node, "dedicated")}
    assert refusal(watcher, cluster.node, outdated).startswith("409")  # so the gate reads the Node and tries again

    assert "only the node that its pod runs on" in refusal(token(), cluster.node, record)
    # What a pod's token says in a cluster that leaves the node's name out.
    nameless = {"as": f"system:serviceaccount:{namespace}:gpuvalidate-watch"}
    nameless["as-user-extra"] = {"authentication.kubernetes.io/pod-name": [pod]}
    label = ["kubectl", f"--kubeconfig={kubeconfig_of(administrator | nameless)}", "label", "node", cluster.node]
    assert "labeled" in cluster.run(*label, f"{TAINT}-").stdout
    assert "own marks" in cluster.run(*label, "pool=a", check=False).stderr
