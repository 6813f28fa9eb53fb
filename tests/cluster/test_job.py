"""The Job that `cluster` creates is the one in k8s/."""

from pathlib import Path

import pytest
import yaml

from gpuvalidate.cluster.job import JobSettings, node_job
from gpuvalidate.kube.nodes import GPU_LABELS, is_gpu_node
from tests.cluster.test_cluster import Cluster

SHIPPED = Path(__file__).parents[2] / "k8s/node-job/job.yaml"


def test_the_pod_is_the_shipped_one_bound_to_a_node():
    shipped = yaml.safe_load(SHIPPED.read_text())["spec"]["template"]["spec"]
    settings = JobSettings(
        image=shipped["containers"][0]["image"],
        namespace="gpuvalidate",
        service_account="gpuvalidate-node",
        config_map="gpuvalidate-config",
    )
    del shipped["affinity"]
    shipped["nodeName"] = "gpu-1"
    shipped["containers"][0]["args"] += ["--json=-", "--log-format=json"]
    assert node_job(settings, "run", "job", "gpu-1", [])["spec"]["template"]["spec"] == shipped


def test_every_node_that_the_shipped_job_accepts_is_found():
    affinity = yaml.safe_load(SHIPPED.read_text())["spec"]["template"]["spec"]["affinity"]["nodeAffinity"]
    for term in affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]:
        labels = {rule["key"]: rule.get("values", ["any"])[0] for rule in term["matchExpressions"]}
        assert is_gpu_node({"metadata": {"labels": labels}}), labels


@pytest.mark.parametrize("options", [["--load-test=30s"], ["--", "--load-test=30s"], []])
def test_only_a_load_test_gets_the_hosts_network_and_more_shared_memory(server, tmp_path, options):
    cluster = Cluster(server, tmp_path)
    cluster.add("a")
    cluster.run(*options)
    pod = cluster.last_job["spec"]["template"]["spec"]
    mounted = [mount["mountPath"] for mount in pod["containers"][0]["volumeMounts"]]
    assert pod.get("hostNetwork", False) == ("/dev/shm" in mounted) == bool(options)


def test_a_killed_runs_job_expires():
    spec = node_job(JobSettings(image="i", namespace="n", seconds=60), "run", "job", "gpu-1", [])["spec"]
    assert 60 < spec["activeDeadlineSeconds"] + spec["ttlSecondsAfterFinished"] < 600


def test_the_chart_knows_gpu_nodes_by_the_same_labels():
    values = yaml.safe_load((Path(__file__).parents[2] / "k8s/chart/values.yaml").read_text())
    assert {term["key"]: term.get("values", [None])[0] for term in values["gpuNodeLabels"]} == GPU_LABELS


@pytest.mark.parametrize(("options", "directory"), [([], "/var/lib/gpuvalidate"), (["--state-dir=/srv/h"], "/srv/h")])
def test_the_job_is_told_of_the_nodes_history_and_can_write_nowhere(server, tmp_path, options, directory):
    cluster = Cluster(server, tmp_path)
    cluster.add("a")
    outcome = cluster.run(*options)
    [container] = cluster.last_job["spec"]["template"]["spec"]["containers"]
    assert f"--state-dir={directory}" in container["args"]
    assert container["securityContext"]["readOnlyRootFilesystem"]
    assert all(mount["readOnly"] for mount in container["volumeMounts"])
    assert ("no node has a history" in outcome.log) == bool(options)
