"""The chart and `kubectl apply -k k8s`, with no rights but their own."""

import json

import pytest
import yaml

from tests.e2e.kube import PROJECT, finished, overlay, ready, wait_for
from tests.e2e.releases import gate, marks, message, pointed_at
from tests.support.baseline import SHORT_LOAD_TEST, write_baseline
from tests.support.command import COMMAND

pytestmark = pytest.mark.e2e

PENDING = "gpuvalidate.io/pending"


def test_the_fleet_job_gates_an_upgrade_and_lifts_its_taint(cluster, namespace, release, gpu_node):
    fleet = {"nodeArgs": pointed_at(gpu_node), "publish": True, "taint": True, "maxTainted": 1, "expectNodes": 1}
    assert release(fleet=fleet).returncode == 0, cluster.describe(namespace)
    assert gate(cluster) == ("True", False)

    assert release(fleet=fleet, config={"expect-gpus": 9}).returncode
    assert "Expected 9 GPUs" in message(cluster, namespace, "fleet")
    assert gate(cluster) == ("False", True)
    events = cluster.get("events", "-n", "default", f"--field-selector=involvedObject.name={cluster.node}")["items"]
    assert any("Expected 9 GPUs" in event["message"] for event in events)

    assert release(fleet=fleet, config={"expect-gpus": 8}).returncode == 0, cluster.describe(namespace)
    assert gate(cluster) == ("True", False)
    wait_for(lambda: len(cluster.get("jobs", "-n", namespace)["items"]) == 1, "a per-node Job was left behind")


def test_the_node_job_may_ask_the_api_and_start_its_workload_pod(cluster, namespace, release, gpu_node):
    job = {"enabled": True, "nodeName": cluster.node, "args": [*pointed_at(gpu_node), "--json=-", "--log-format=json"]}
    release(fleet={"enabled": False}, nodeJob=job, workloadPod={"enabled": True})
    log = cluster.kubectl("logs", "-n", namespace, "job/gpuvalidate-node")
    report = json.loads(log)
    statuses = [check["status"] for check in report["checks"] if check["validator"] == "device-plugin"]
    assert "passed" in statuses
    assert "error" not in statuses, log
    # This machine has no GPU to give that pod, and the pod's own run says so.
    assert [cause["validator"] for cause in report["causes"]] == ["device-plugin"], log
    wait_for(lambda: len(cluster.get("pods", "-n", namespace)["items"]) == 1, "the workload pod was left behind")


def test_watch_serves_metrics_and_follows_the_node(cluster, namespace, release, gpu_node):
    watch = {"enabled": True, "interval": "2s", "publish": True, "taint": True, "maxTainted": 1, "taintGrace": 0}
    installed = release(fleet={"enabled": False}, watch=watch | {"args": pointed_at(gpu_node)})
    assert (installed.returncode, "matches no node" in installed.stdout) == (0, False), installed
    name = cluster.wait_for_pod(namespace, ready)["metadata"]["name"]

    def reaches(state):
        wait_for(lambda: gate(cluster) == state, lambda: cluster.describe(namespace))
        return cluster.kubectl("get", "--raw", f"/api/v1/namespaces/{namespace}/pods/{name}:9405/proxy/metrics")

    assert "driver." not in reaches(("True", False))
    gpu_node.remove("/dev/nvidiactl")
    gpu_node.write("/dev/nvidiactl")
    assert 'code="driver.' in reaches(("False", True))
    gpu_node.devices()
    reaches(("True", False))
    assert "forbidden" not in cluster.kubectl("logs", "-n", namespace, name).lower()


def test_the_plain_manifests_validate_the_fleet(cluster, image, gpu_node, tmp_path):
    path = "/spec/template/spec/containers/0/args/-"
    patch = [{"op": "add", "path": path, "value": word} for word in ["--", *pointed_at(gpu_node)]]
    folder = overlay(
        tmp_path / "overlay", ".", image, patches=[{"target": {"kind": "Job"}, "patch": json.dumps(patch)}]
    )
    cluster.kubectl("apply", "-k", folder)
    try:
        assert message(cluster, "gpuvalidate", "fleet").startswith("PASS"), cluster.describe("gpuvalidate")
    finally:
        cluster.kubectl("delete", "-k", folder)


def test_a_plain_job_fails_alone_and_uninstalling_removes_every_mark(cluster, namespace, release, gpu_node):
    gating = {"publish": True, "taint": True, "maxTainted": 1, "taintGrace": 0}
    values = {
        "fleet": gating | {"mode": "job", "nodeArgs": pointed_at(gpu_node)},
        "watch": gating | {"enabled": True, "interval": "2s", "args": pointed_at(gpu_node)},
        "ungate": {"onUninstall": True},
        "config": {"expect-gpus": 9},
        "commonLabels": {"team": "gpu"},
    }
    assert release(**values).returncode == 0
    pod = cluster.wait_for_pod(namespace, finished, "-l", "team=gpu,app.kubernetes.io/component=fleet")
    assert pod["status"]["phase"] == "Failed"
    assert gate(cluster) == ("False", True)
    assert release(**values | {"commonLabels": {"team": "other"}}).returncode == 0  # a Job cannot be changed

    cluster.wait_for_pod(namespace, ready, "-l", "team=other,app.kubernetes.io/component=watch")
    cluster.helm("uninstall", "gpuvalidate", "-n", namespace)
    watchers = ("pods", "-n", namespace, "-l", "app.kubernetes.io/component=watch")
    wait_for(lambda: not cluster.get(*watchers)["items"], "a watcher is still there")
    assert marks(cluster) == set()
    assert cluster.get("clusterroles,clusterrolebindings", "-l", "team=other")["items"] == []


def test_a_cronjob_writes_its_reports_to_a_volume(cluster, namespace, release, gpu_node, tmp_path):
    reports = tmp_path / "reports"
    reports.mkdir()
    reports.chmod(0o777)  # the kubelet gives a hostPath no fsGroup
    fleet = {"mode": "cronjob", "reportsVolume": {"hostPath": {"path": str(reports)}}, "nodeArgs": pointed_at(gpu_node)}
    fleet |= {"strict": True, "maxFailed": 1, "leaveOut": ["not-ready"], "schedule": "@yearly"}
    assert release(fleet=fleet).returncode == 0
    cluster.kubectl("create", "job", "-n", namespace, "--from=cronjob/gpuvalidate-fleet", "now")
    name = cluster.wait_for_pod(namespace, finished, "-l", "job-name=now")["metadata"]["name"]
    assert sorted(path.name for path in reports.iterdir()) == [f"{name}.{kind}" for kind in ("html", "json", "xml")]
    assert json.loads((reports / f"{name}.json").read_text())["verdict"] == "pass", cluster.describe(namespace)


def test_the_hold_lifts_a_startup_taint_and_the_history_is_on_the_node(cluster, namespace, release, gpu_node, tmp_path):
    cluster.kubectl("taint", "node", cluster.node, f"{PENDING}:NoSchedule")
    watch = {"enabled": True, "taint": True, "hold": True, "stateDir": str(tmp_path / "state")}
    watch |= {"args": pointed_at(gpu_node), "tolerations": [{"key": "dedicated", "operator": "Exists"}]}
    assert release(fleet={"enabled": False}, watch=watch).returncode == 0
    wait_for(lambda: PENDING not in marks(cluster), lambda: cluster.describe(namespace))
    assert list((tmp_path / "state").iterdir())
    cluster.wait_for_pod(namespace, ready)  # the kubelet gives no log before it has seen the container start
    assert "forbidden" not in cluster.kubectl("logs", "-n", namespace, "daemonset/gpuvalidate-watch").lower()


@pytest.mark.parametrize(
    "values",
    [
        {"gpuNodeLabels": [{"key": "nvidia.com/gpu.present", "operator": "In", "values": ["yes"]}]},
        {"watch": {"enabled": True, "nodeSelector": {"pool": "typo"}}},
    ],
)
def test_a_watch_that_matches_no_node_is_noticed(release, values):
    assert "matches no node" in release(**{"fleet": {"enabled": False}, "watch": {"enabled": True}, **values}).stdout


def test_a_job_whose_init_container_fails_gives_up_its_gpus(cluster, image, namespace):
    spec = yaml.safe_load((PROJECT / "k8s/init-container/whole-gpu.yaml").read_text())["spec"]
    for container in spec["initContainers"] + spec["containers"]:
        container |= {"image": image, "resources": {"limits": {"nvidia.com/gpu": 8}}}
    job = {"backoffLimit": 1, "template": {"spec": spec | {"restartPolicy": "Never"}}}
    cluster.apply(
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "a"}, "spec": job}, namespace=namespace
    )

    def failed_twice():
        pods = cluster.get("pods", "-n", namespace)["items"]
        return len(pods) == 2 and all(map(finished, pods)) and pods

    # Each asks for all of the node's GPUs, so the second could start only because the first gave them up.
    for pod in wait_for(failed_twice, lambda: cluster.describe(namespace)):
        assert pod["status"]["initContainerStatuses"][0]["state"]["terminated"]["exitCode"] == 1


def test_a_new_node_is_uncordoned_only_once_it_is_accepted(cluster, image, namespace, node, tmp_path):
    write_baseline(node.healthy(), tmp_path / "baseline.json")

    def accept(gpus):
        script = [PROJECT / "examples/accept/kubernetes.sh", gpus, cluster.node]
        script += [f"--image={image}", f"--namespace={namespace}", "--", *pointed_at(node)]
        variables = f"PATH={COMMAND.parent}:$PATH GPUVALIDATE_BASELINE=baseline.json {SHORT_LOAD_TEST}"
        shell = f'cd {tmp_path} && {variables} exec "$@"'
        done = cluster.run("sh", "-c", shell, "sh", *script, check=False)
        return done, cluster.get("node", cluster.node)["spec"].get("unschedulable", False)

    try:
        done, cordoned = accept(gpus=3)
        assert (done.returncode, cordoned, "Expected 3 GPUs" in done.stdout) == (1, True, True), done
        node.cuda(host_gbs=20)  # all of its GPUs are slow alike, which only the baseline can show
        done, cordoned = accept(gpus=2)
        assert (done.returncode, cordoned, "[cluster.outlier" in done.stdout) == (1, True, True), done
        node.cuda()
        done, cordoned = accept(gpus=2)
        assert (done.returncode, cordoned) == (0, False), done
    finally:
        cluster.kubectl("uncordon", cluster.node)
