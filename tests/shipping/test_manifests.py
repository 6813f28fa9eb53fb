"""The chart and the plain manifests, as Helm and kustomize render them. tests/e2e runs them."""

import os
import runpy
import shutil
import subprocess

import pytest
import yaml

from gpuvalidate import __version__
from tests.e2e.kube import CLUSTER_DIR, PROJECT, overlay

K8S = PROJECT / "k8s"
EVERYTHING = ("nodeJob.enabled=true", "watch.enabled=true", "example.enabled=true")


def tool(name):
    found = shutil.which(name, path=f"{CLUSTER_DIR}/tools/bin:{os.environ.get('PATH', '')}")
    return found or pytest.skip(f"{name} is not installed")


def objects(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise ValueError(done.stderr)
    return {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(done.stdout) if o}


def chart(*values, namespace="gpuvalidate", path=K8S / "chart"):
    return objects(tool("helm"), "template", "gpuvalidate", path, "-n", namespace, *(f"--set={v}" for v in values))


def pod(workload):
    return workload["spec"]["template"]["spec"]


def rights(rendered, account):
    roles = [o for (kind, name), o in rendered.items() if kind.endswith("Role") and name == f"gpuvalidate-{account}"]
    return {f"{v} {r}" for role in roles for rule in role["rules"] for r in rule["resources"] for v in rule["verbs"]}


def test_the_plain_manifests_are_the_charts():
    script = runpy.run_path(str(K8S / "render.py"))
    for path, text in (script["table_of_daemon_sets"]() | script["render"](tool("helm"))).items():
        assert path.read_text() == text, "run k8s/render.py"


def test_the_chart_and_the_manifests_carry_the_projects_version():
    described = yaml.safe_load((K8S / "chart/Chart.yaml").read_text())
    tag = yaml.safe_load((K8S / "kustomization.yaml").read_text())["images"][0]["newTag"]
    assert described["version"] == described["appVersion"] == tag == __version__, "run k8s/render.py"


@pytest.mark.parametrize("base", [".", "fleet", "node-job", "watch", "init-container"])
def test_an_overlay_replaces_the_image_everywhere(tmp_path, base):
    text = yaml.dump(list(objects(tool("kubectl"), "kustomize", overlay(tmp_path, base, "example.com/gv:7")).values()))
    assert "example.com/gv:7" in text
    assert f"gpuvalidate:{__version__}" not in text


@pytest.mark.parametrize("workload", [("Job", "gpuvalidate-node"), ("DaemonSet", "gpuvalidate-watch")])
def test_pods_for_a_broken_node_ask_nothing_of_it(workload):
    spec = pod(chart(*EVERYTHING, "workloadPod.runtimeClass=nvidia")[workload])
    (container,) = spec["containers"]
    assert spec["tolerations"] == [{"operator": "Exists"}]
    assert "runtimeClassName" not in spec
    assert "nvidia.com" not in str(container["resources"])
    assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"} in container["env"]


@pytest.mark.parametrize("name", ["whole-gpu", "mig", "time-sliced", "dra", "app-image"])
def test_an_init_container_repeats_the_apps_gpu_and_reaches_nothing_else(name):
    documents = yaml.safe_load_all((K8S / f"init-container/{name}.yaml").read_text())
    spec = next(document for document in documents if document["kind"] == "Pod")["spec"]
    assert spec["initContainers"][-1]["resources"] == spec["containers"][0]["resources"] != {}
    assert spec["automountServiceAccountToken"] is False
    assert all("emptyDir" in volume for volume in spec.get("volumes", []))


def test_rights_to_change_anything_come_only_with_their_option():
    plain = chart(*EVERYTHING)
    for account in ("node", "watch"):
        assert {right.split()[0] for right in rights(plain, account)} <= {"get", "list", "watch"}
    assert not {"patch nodes", "patch nodes/status"} & rights(plain, "fleet")
    for account in ("fleet", "watch"):
        publishing = rights(chart(*EVERYTHING, f"{account}.publish=true"), account)
        assert "patch nodes/status" in publishing
        assert "patch nodes" not in publishing
        assert "patch nodes" in rights(chart(*EVERYTHING, f"{account}.taint=true"), account)
    assert "create pods" in rights(chart("workloadPod.enabled=true"), "node")


def test_releases_in_two_namespaces_share_no_cluster_wide_object():
    def cluster_wide(namespace):
        rendered = chart(*EVERYTHING, "watch.publish=true", namespace=namespace)
        return {key for key in rendered if key[0].startswith(("Cluster", "ValidatingAdmission"))}

    one, other = cluster_wide("a"), cluster_wide("b")
    assert one
    assert not one & other


def test_fleet_values_become_options():
    values = ["fleet.expectDriver=550", "fleet.expectNodes=12", "fleet.nodes={a,b}", "fleet.nodeArgs={--skip=cuda}"]
    args = pod(chart(*values, "workloadPod.enabled=true")["Job", "gpuvalidate-fleet"])["containers"][0]["args"]
    split = args.index("--")
    assert {"--expect-driver=550", "--expect-nodes=12", "--nodes=a,b"} <= set(args[:split])
    assert args[split + 1 :] == [f"--workload-image=gpuvalidate:{__version__}", "--skip=cuda"]


def test_a_misspelt_value_is_refused():
    with pytest.raises(ValueError, match="expectDrivr"):
        chart("fleet.expectDrivr=550")


def test_a_parent_chart_can_use_the_init_container(tmp_path):
    shutil.copytree(K8S / "chart", tmp_path / "charts/gpuvalidate")
    (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: app, version: 1.0.0}")
    (tmp_path / "templates").mkdir()
    (tmp_path / "templates/pod.yaml").write_text(
        "kind: Pod\nmetadata: {name: app}\nspec:\n  initContainers:\n"
        '    {{- include "gpuvalidate.initContainer"'
        ' (dict "root" .Subcharts.gpuvalidate "resources" .Values.resources) | nindent 4 }}\n'
    )
    rendered = chart(r"resources.limits.nvidia\.com/gpu=2", "gpuvalidate.image.tag=v7", path=tmp_path)
    (container,) = rendered["Pod", "app"]["spec"]["initContainers"]
    assert (container["image"], container["resources"]) == ("gpuvalidate:v7", {"limits": {"nvidia.com/gpu": 2}})


def test_the_alert_rules_reach_the_prometheus_rule_unchanged():
    monitoring = (
        "watch.prometheusRule.enabled=true",
        "watch.prometheusRule.labels.release=p",
        "watch.podMonitor.enabled=true",
    )
    rendered = chart(*EVERYTHING, *monitoring)
    rule, monitor, daemons = (
        rendered[kind, "gpuvalidate-watch"] for kind in ("PrometheusRule", "PodMonitor", "DaemonSet")
    )
    assert rule["spec"] == yaml.safe_load((K8S / "chart/files/alerts.yaml").read_text())
    assert rule["metadata"]["labels"]["release"] == "p"
    assert monitor["spec"]["selector"] == daemons["spec"]["selector"]
    assert monitor["spec"]["podMetricsEndpoints"][0]["port"] == pod(daemons)["containers"][0]["ports"][0]["name"]


def test_a_taint_cap_of_zero_is_not_taken_for_the_default():
    spec = pod(chart("fleet.taint=true", "fleet.maxTainted=0")["Job", "gpuvalidate-fleet"])
    assert "--max-tainted=0" in spec["containers"][0]["args"]
