"""The recommended values, the tolerations that an install demands, and where the watchers are confined."""

import json
import shutil

import pytest
import yaml

from gpuvalidate.gate.kubernetes.taints import Tolerations
from gpuvalidate.kube.nodes import HOLD, TAINT
from tests.shipping.test_chart_values import arguments, parsed
from tests.shipping.test_manifests import K8S, chart, objects, rights, tool

POLICY = ("ValidatingAdmissionPolicy", "gpuvalidate-watch")
OPERATORS = "the GPU Operator's value daemonsets.tolerations"
WORKERS = "node-feature-discovery.worker.tolerations"

# A DaemonSet's name and owner, the taints that it must tolerate, and where.
DAEMON_SETS = [
    ("nvidia-driver-daemonset", "ClusterPolicy/cluster-policy", (TAINT, HOLD), OPERATORS),
    ("nvidia-dra-driver-kubelet-plugin", "GPUCluster/gpu-cluster", (TAINT, HOLD), OPERATORS),
    ("nvidia-gpu-driver-ubuntu22.04-7d", "NVIDIADriver/default", (TAINT, HOLD), OPERATORS),
    ("nvidia-gpu-driver-ubuntu22.04-9f", "NVIDIADriver/default-h100", (TAINT, HOLD), "of the NVIDIADriver"),
    ("gpu-operator-node-feature-discovery-worker", "", (HOLD,), WORKERS),
    ("nvidia-gpu-operator-node-feature-discovery-worker", "", (HOLD,), WORKERS),
    ("nvidia-gpu-operator-node-feature-discovery-topology-updater", "", (), ""),
    ("mofed-ubuntu22.04-ds", "NicClusterPolicy/nic-cluster-policy", (HOLD,), "NicClusterPolicy"),
    ("nvidia-dra-driver-gpu-kubelet-plugin", "", (TAINT, HOLD), "kubeletPlugin.tolerations"),
    ("nvdp-nvidia-device-plugin", "", (TAINT, HOLD), "chart or manifest"),
    ("kube-multus-ds", "NicClusterPolicy/nic-cluster-policy", (), ""),
    ("fluentd", "", (), ""),
]
TOLERATIONS = [
    {"operator": "Exists"},
    {"operator": "Exists", "effect": "NoExecute"},
    {"key": "nvidia.com/gpu", "operator": "Exists"},
    *({"key": key, **more} for key in (TAINT, HOLD) for more in ({}, {"value": "yes"}, {"operator": "Exists"})),
]


def daemon_set(name, owner="", tolerations=None):
    metadata = {"name": name, "namespace": "gpu"}
    if owner:
        metadata["ownerReferences"] = [dict(zip(("kind", "name"), owner.split("/"), strict=True))]
    pod = {"tolerations": tolerations} if tolerations else {}
    return {"metadata": metadata, "spec": {"template": {"spec": pod}}}


class Listing:
    """As much of an Api as Tolerations uses."""

    def __init__(self, *daemon_sets):
        self.daemon_sets = daemon_sets

    def list(self, resource):
        return self.daemon_sets


def production(*options):
    values = K8S / "chart/values-production.yaml"
    return objects(tool("helm"), "template", "gpuvalidate", K8S / "chart", "-n", "gpuvalidate", "-f", values, *options)


@pytest.mark.parametrize(("name", "owner", "taints", "place"), DAEMON_SETS)
def test_a_refusal_names_the_value_for_each_daemon_set(name, owner, taints, place):
    tolerations = Tolerations(Listing(daemon_set(name, owner)))
    assert tuple(key for key in (TAINT, HOLD) if tolerations.refusal(key)) == taints
    for key in taints:
        assert place in tolerations.refusal(key).partition(f"For gpu/{name}, add it to ")[2]


@pytest.mark.parametrize("key", [TAINT, HOLD])
def test_an_install_says_what_the_gate_would(tmp_path, key):
    found = [daemon_set(name, owner) for name, owner, _, _ in DAEMON_SETS]
    found += [daemon_set(f"nvidia-{number}", tolerations=[each]) for number, each in enumerate(TOLERATIONS)]
    copy = shutil.copytree(K8S / "chart", tmp_path / "chart")
    (copy / "templates/said.yaml").write_text(
        "kind: Said\nmetadata: {name: it}\n"
        f'text: {{{{ include "gpuvalidate.missingTolerations" (list (list "{key}") .Values.global.found) | toJson }}}}'
    )
    rendered = objects(tool("helm"), "template", copy, f"--set-json=global.found={json.dumps(found)}")

    def words(text):
        return [word.removesuffix(".") for word in text.lower().split()]

    assert words(rendered["Said", "it"]["text"]) == words(Tolerations(Listing(*found)).refusal(key)) != []


def test_the_operators_values_let_every_part_past_both_taints_and_keep_its_defaults():
    values = yaml.safe_load((K8S / "gpu-operator-values.yaml").read_text())
    discovery = values["node-feature-discovery"]
    control_plane = "node-role.kubernetes.io/control-plane"
    for part, defaults in [
        (values["daemonsets"], {"nvidia.com/gpu"}),
        (values["operator"], {control_plane}),
        (discovery["worker"], {"nvidia.com/gpu", control_plane}),
        (discovery["master"], {control_plane}),
        (discovery["gc"], set()),
    ]:
        tolerations = Tolerations(Listing(daemon_set("nvidia-part", tolerations=part["tolerations"])))
        assert (tolerations.refusal(TAINT), tolerations.refusal(HOLD)) == ("", "")
        assert {each["key"] for each in part["tolerations"]} >= defaults


def test_the_recommended_values_gate_but_ask_for_no_repair_and_no_prometheus_operator():
    rendered = production()
    watch = parsed([word for word in arguments(rendered, "watch") if "--config" not in word], "watch")
    fleet = parsed(arguments(rendered, "fleet"), "cluster")
    assert all(watch[name] for name in ("publish", "taint", "hold", "workload"))
    assert (fleet["tolerate"], fleet["state_dir"]) == ("5%", watch["state_dir"])
    assert "request_repairs" not in watch | fleet
    assert "monitoring.coreos.com" not in str(rendered)


def test_a_dry_run_may_read_the_tolerations():
    assert "list daemonsets" in rights(chart("fleet.dryRun=true"), "fleet")


@pytest.mark.parametrize(
    ("option", "confined"),
    [
        ("--kube-version=1.30.2-eks-1", True),
        ("--kube-version=1.29.9", False),
        ("--api-versions=v1/Node", False),  # a real cluster, which does not list the policy's kind
        ("--set=watch.confine=null", True),
        ("--set=watch.confine=false", False),
        ("--set=watch.taint=false,watch.hold=false", True),
        ("--set=watch.taint=false,watch.hold=false,watch.publish=false", False),
    ],
)
def test_watchers_that_mark_nodes_are_confined_where_the_cluster_can(option, confined):
    assert (POLICY in production("--kube-version=1.34.0", option)) == confined
