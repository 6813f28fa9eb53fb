"""`cluster --dry-run` foretells what the real gate does, and writes nothing."""

import copy

import pytest

from gpuvalidate.kube.nodes import HOLD, TAINT, taints_of
from tests.cluster.test_cluster import Cluster
from tests.support.marks import add_daemon_set
from tests.support.reports import report_of

WITHOUT_WRITING = {
    *(f"{verb} {resource}" for verb in ("list", "watch") for resource in ("nodes", "pods", "events")),
    *("create jobs", "delete jobs", "get pods/log", "list daemonsets"),
}


@pytest.fixture
def cluster(server, tmp_path):
    cluster = Cluster(server, tmp_path)
    cluster.add("a", "b", "c", "d", "e")
    return cluster


def break_only(cluster, *names):
    cluster.answers = {name: report_of(name, "A GPU fell off the bus") for name in names}


def closed(server):
    return [node["metadata"]["name"] for node in server.all("nodes") if taints_of(node)]


def dry_run(cluster, *options):
    server = cluster.server
    before = copy.deepcopy([server.all("nodes"), server.all("events")])
    server.calls.clear()
    outcome = cluster.run("--dry-run", "--parallel=1", *options)
    assert set(server.calls) <= WITHOUT_WRITING
    assert [server.all("nodes"), server.all("events")] == before
    assert outcome.report["problems"] == []
    return outcome


@pytest.mark.parametrize("options", [[], ["--taint"], ["--publish", "--request-repairs"]])
def test_it_says_which_nodes_would_close(cluster, options):
    break_only(cluster, "b")
    outcome = dry_run(cluster, *options)
    assert (outcome.status, outcome.report["dry_run"]) == (
        1,
        {"close": ["b"], "reopen": [], "stay_closed": [], "spare": []},
    )
    assert f"would have added the taint {TAINT} [b]" in outcome.text
    assert "dry run: it would close 1 node, reopen 0" in " ".join(outcome.text.split())


def test_it_foretells_the_real_run(cluster):
    """The cap is full at first. The node that heals comes last, and makes room for one of the two that broke."""
    options = ["--taint", "--publish", "--max-tainted=2"]
    break_only(cluster, "d", "e")
    cluster.run(*options)
    break_only(cluster, "a", "b", "d")
    foretold = dry_run(cluster, *options).report
    plan = foretold["dry_run"]
    assert (plan["reopen"], plan["stay_closed"], len(plan["close"])) == (["e"], ["d"], 1)
    assert sorted(plan["close"] + plan["spare"]) == ["a", "b"]

    real = cluster.run("--parallel=1", *options).report
    assert closed(cluster.server) == [*plan["close"], "d"]
    assert {text.removeprefix("would have "): nodes for text, nodes in foretold["gating"].items()} == real["gating"]
    assert real["dry_run"] is None


def test_a_node_that_stays_held_is_not_said_to_reopen(cluster):
    cluster.add("held", taints=[{"key": HOLD, "effect": "NoSchedule"}])
    assert dry_run(cluster, "--nodes=held").report["dry_run"]["stay_closed"] == ["held"]


@pytest.mark.parametrize("broken", [[], ["b"]])
def test_a_missing_toleration_is_said_also_if_no_node_fails(cluster, broken):
    add_daemon_set(cluster.server, "nvidia-driver-daemonset", [])
    break_only(cluster, *broken)
    outcome = dry_run(cluster, "--taint")
    assert (outcome.report["dry_run"]["close"], outcome.report["dry_run"]["spare"]) == ([], broken)
    assert "gpu-operator/nvidia-driver-daemonset" in outcome.text


def test_a_tolerated_node_is_still_gated(cluster):
    break_only(cluster, "b")
    outcome = cluster.run("--taint", "--tolerate=20%")
    assert (outcome.status, outcome.report["tolerance"]["nodes"], closed(cluster.server)) == (0, ["b"], ["b"])
    assert cluster.run("--tolerate=20%", "--max-failed=1").status == 1


def test_a_cause_that_can_heal_counts_as_one_that_stays(cluster):
    break_only(cluster, "a")
    cluster.answers["a"].causes[0].heals = True
    assert dry_run(cluster).report["dry_run"]["close"] == ["a"]
