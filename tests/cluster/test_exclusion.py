"""The pod of a load test keeps new pods off its node. tests/e2e shows that the real scheduler obeys."""

import pytest

from gpuvalidate.cluster.fleet_run import FleetRun
from gpuvalidate.kube.exclusion import affinity_against_new_pods
from gpuvalidate.kube.nodes import CONDITION, HOSTNAME_LABEL, condition_of
from gpuvalidate.kube.pods import ending
from gpuvalidate.node.access.facts import Facts
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.usage.allocations import gpus_of_pods
from tests.cluster.test_cluster import Cluster
from tests.support.kubelet import OTHER_POD, POD, give_to_pod, run_pod
from tests.support.reports import report_of

RELEASED_RIGHTS = {"create jobs", "delete jobs", "get pods/log"}
RELEASED_RIGHTS |= {f"{verb} {kind}" for verb in ("list", "watch") for kind in ("nodes", "pods", "events")}


@pytest.fixture
def cluster(server, tmp_path):
    running = Cluster(server, tmp_path)
    running.add("a", labels={HOSTNAME_LABEL: "a"})
    return running


def configure(server, text):
    server.add("configmaps", {"metadata": {"name": "config"}, "data": {"config.yaml": text}}, "gpuvalidate")


def keeps_pods_off(cluster):
    return cluster.last_job["spec"]["template"]["spec"].get("affinity") == affinity_against_new_pods()


@pytest.mark.parametrize("options", [["--load-test=30s"], ["--", "--load-test=30s"], []])
def test_a_load_test_keeps_pods_off_with_no_further_right(cluster, server, options):
    server.allow = RELEASED_RIGHTS
    outcome = cluster.run(*options)
    assert (outcome.status, keeps_pods_off(cluster)) == (0, bool(options)), outcome


@pytest.mark.parametrize(
    ("config", "options", "seconds"),
    [
        ("load-test: 2h", [], 7200),
        ("load_test: 60", [], 60),
        ("load-test: 2h", ["--load-test=1m"], 60),
        ("load-test: 2h", ["--", "--load-test=0"], 0),
        ("load-test: 0", [], 0),
        ("load-test: long", [], 0),
        ("load-test: [1, 2]", [], 0),
        ("expect-gpus: 8", [], 0),
        ("{", [], 0),
    ],
)
def test_a_load_test_in_the_config_map_keeps_pods_off_and_gets_its_time(cluster, server, config, options, seconds):
    cluster.run()
    usual = cluster.last_job["spec"]["activeDeadlineSeconds"]
    configure(server, config)
    outcome = cluster.run("--config-map=config", *options)
    assert (outcome.status, keeps_pods_off(cluster)) == (0, bool(seconds)), outcome
    assert seconds <= cluster.last_job["spec"]["activeDeadlineSeconds"] - usual <= seconds + 10


@pytest.mark.parametrize("had_load_test", [True, False])
def test_the_right_to_read_the_config_is_named_where_a_load_test_went_without_it(cluster, server, had_load_test):
    server.allow = RELEASED_RIGHTS
    cluster.answers["a"] = report_of("a")
    if had_load_test:
        cluster.answers["a"].inventory["load_test"] = {"calibrated": False}
    outcome = cluster.run("--config-map=config")
    assert (outcome.status, "may not get configmaps" in outcome.log) == (0, had_load_test), outcome


@pytest.mark.parametrize(
    ("reason", "status", "codes"),
    [
        ("PreemptionByScheduler", 3, []),
        ("PreemptionByKubeScheduler", 3, []),
        ("EvictionByEvictionAPI", 1, ["cluster.pod-cannot-start"]),
    ],
)
def test_a_node_is_not_blamed_when_its_test_gives_way_to_a_more_important_pod(cluster, server, reason, status, codes):
    start = server.on_create["jobs"]

    def start_and_delete(job):
        job["spec"]["template"]["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
        start(job)

    server.on_create["jobs"] = start_and_delete
    cluster.answers["a"] = {"phase": "Running", "conditions": [{"type": "DisruptionTarget", "reason": reason}]}
    outcome = cluster.run("--load-test=30s", "--publish", "--taint")
    assert (outcome.status, outcome.codes) == (status, codes), outcome
    assert bool(condition_of(server.node("a"), CONDITION)) == bool(codes)


def test_a_pod_that_the_kubelet_ends_for_a_critical_one_found_the_node_busy():
    assert ending({"status": {"phase": "Failed", "reason": "Preempting"}}).kind == "busy"


def test_a_limit_that_would_cut_the_config_maps_test_short_is_named(cluster, server):
    configure(server, "load-test: 2h")
    outcome = cluster.run("--config-map=config", "--node-timeout=1h")
    assert outcome.status == 0, outcome
    assert "--node-timeout is too short" in outcome.log


@pytest.mark.parametrize(
    "why",
    [
        "insufficient quota to match these scopes: [{CrossNamespacePodAffinity Exists []}]",
        "exceeded quota: no-affinity, requested: pods=1, used: pods=0, limited: pods=0",
    ],
)
def test_a_quota_that_forbids_the_rule_is_named_at_once_and_taints_nothing(cluster, server, why):
    def refuse(job):
        event = {"type": "Warning", "reason": "FailedCreate", "message": f"Error creating: {why}"}
        server.add("events", {"metadata": {"name": "e"}, "involvedObject": job["metadata"], **event}, "gpuvalidate")

    server.on_create["jobs"] = refuse
    outcome = cluster.run("--load-test=1s", "--node-timeout=2m", "--taint")
    assert outcome.codes == ["cluster.pod-cannot-start"], outcome
    assert "in the scope CrossNamespacePodAffinity" in outcome.causes[0]["fix"]
    assert not server.node("a")["spec"]["taints"]


@pytest.mark.parametrize(
    ("options", "cordoned", "at_once"),
    [
        (["--load-test=1s"], False, 2),
        (["--load-test=1s", "--parallel=5"], False, 5),
        (["--load-test=1s"], True, 12),
        ([], False, 12),
    ],
)
def test_a_load_test_closes_a_tenth_of_the_open_nodes_at_a_time(
    cluster, server, monkeypatch, options, cordoned, at_once
):
    for number in range(11):
        cluster.add(f"n{number}")
    for name in ["a", *(f"n{number}" for number in range(11))]:
        server.node(name)["spec"]["unschedulable"] = cordoned
    running, start = [], FleetRun._start_job
    monkeypatch.setattr(FleetRun, "_start_job", lambda run, node: (start(run, node), running.append(len(run.running))))
    assert cluster.run(*options).status == 0
    assert max(running) == at_once


def test_a_node_that_the_rule_cannot_close_is_named(cluster):
    cluster.add("unlabelled")
    warnings = [line for line in cluster.run("--load-test=30s").log.splitlines() if HOSTNAME_LABEL in line]
    assert ["unlabelled lacks" in line for line in warnings] == [True]
    assert HOSTNAME_LABEL not in cluster.run().log


def test_a_pod_that_came_just_before_and_waits_for_its_volumes_holds_its_gpu(node):
    give_to_pod(node.healthy(), [node.uuid(1)])
    run_pod(node, OTHER_POD)
    node.mkdir(f"/var/lib/kubelet/pods/{POD}/volumes/kubernetes.io~projected")  # it failed before it started
    assert gpus_of_pods(Root(str(node.root), Facts())) == {}
    node.write(f"/var/lib/kubelet/pods/{POD}/volumes/kubernetes.io~projected/kube-api-access-x/token")
    assert gpus_of_pods(Root(str(node.root), Facts())) == {node.uuid(1): f"pod {POD}"}
    node.write(f"/var/lib/kubelet/pods/{POD}/containers/main/1a2b")  # it has run, and ended
    assert gpus_of_pods(Root(str(node.root), Facts())) == {}
