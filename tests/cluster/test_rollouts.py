import time

import pytest

from gpuvalidate.gate.kubernetes.gating import Gate
from gpuvalidate.kube.nodes import UPGRADE_STATE
from tests.cluster.test_cluster import Cluster, groups
from tests.support.gpu_reports import WRONG, run_on
from tests.support.marks import shown


@pytest.fixture
def cluster(server, tmp_path):
    return Cluster(server, tmp_path)


def arguments_of(job):
    return job["spec"]["template"]["spec"]["containers"][0]["args"]


def test_max_failed_stops_early_and_still_gates(cluster, server):
    cluster.add("a", "b", "c", "d")
    cluster.answers = {name: run_on(wrong=[0]) for name in "abcd"}
    outcome = cluster.run("--max-failed=2", "--parallel=1", "--taint", "--max-tainted=4")
    assert (outcome.status, cluster.visited) == (1, ["a", "b"])
    assert outcome.report["problems"] == ["The run stopped early at --max-failed 2"]
    assert [node["verdict"] for node in outcome.report["nodes"]] == ["fail", "fail", "undecided", "undecided"]
    assert [shown(node) for node in server.all("nodes")] == ["- failed", "- failed", "-", "-"]
    assert f"FAIL b: {WRONG}: GPU 0 is faulty\n" in outcome.log


def test_an_upgrade_that_fails_during_the_run_counts_towards_max_failed(cluster, server):
    def fail_the_upgrade(_):
        server.node("b")["metadata"]["labels"][UPGRADE_STATE] = "upgrade-failed"
        for name in "bc":
            server.add("nodes", server.node(name))
        return run_on()

    cluster.add("a")
    cluster.add("b", labels={UPGRADE_STATE: "pod-restart-required"})
    cluster.add("c", labels={UPGRADE_STATE: "upgrade-failed"})
    cluster.answers["a"] = fail_the_upgrade
    outcome = cluster.run("--max-failed=1", "--expect-driver=550", "--wait=30s")
    assert groups(outcome) == {"cluster.upgrade-unfinished": ["b"]}, outcome
    assert outcome.report["problems"] == ["The run stopped early at --max-failed 1"]


def test_nodes_that_are_left_out_are_listed_and_not_waited_for(cluster, server):
    cluster.add("sound", "cordoned")
    cluster.add("down", ready=False)
    server.node("cordoned")["spec"]["unschedulable"] = True
    outcome = cluster.run("--leave-out=cordoned,NotReady", "--wait=1h", "--expect-nodes=3")
    assert (outcome.status, cluster.visited) == (0, ["sound"]), outcome
    assert outcome.report["left_out"] == {"cordoned": ["cordoned"], "not Ready": ["down"]}
    assert "2 left out" in outcome.text
    assert cluster.run("--leave-out=not-ready", "--nodes=down").report["problems"] == ["Every node was left out"]


@pytest.mark.parametrize("state", ["pod-restart-required", "upgrade-failed"])
def test_a_node_that_its_upgrade_cordoned_is_not_left_out(cluster, server, state):
    cluster.add("a", labels={UPGRADE_STATE: state})
    server.node("a")["spec"]["unschedulable"] = True
    assert groups(cluster.run("--leave-out=cordoned", "--expect-driver=550")) == {"cluster.upgrade-unfinished": ["a"]}


def test_a_full_node_is_busy_and_keeps_its_condition(cluster, server):
    cluster.add("a")
    cluster.run("--publish")
    cluster.answers["a"] = {"phase": "Failed", "reason": "OutOfpods", "message": "Node didn't have enough resource"}
    outcome = cluster.run("--publish", "--taint")
    assert (outcome.status, outcome.codes, shown(server.node("a"))) == (3, [], "True")
    assert "busy" in outcome.text


def test_strict_goes_to_the_nodes_and_a_less_strict_run_does_not_reopen_them(cluster, server):
    cluster.add("a")
    report = cluster.answers["a"] = run_on(ecc=[0])
    report.causes[0].tuned = "warn -> fail"
    assert (cluster.run("--strict", "--taint").status, shown(server.node("a"))) == (1, "- failed")
    assert any(argument.startswith("--strict") for argument in arguments_of(cluster.last_job))
    report.warnings, report.causes, report.verdict, report.checks[0].status = report.causes, [], "pass", "warned"
    assert (cluster.run("--taint").status, shown(server.node("a"))) == (0, "- failed")


def test_a_job_cannot_undo_what_a_watcher_found_while_it_ran(cluster, server, api):
    def watcher(call):
        if call == "get pods/log":
            Gate(api, publish=True, taint=True).apply(run_on("a", wrong=[0]))
            time.sleep(0.3)  # for the watch to tell of it

    cluster.add("a")
    cluster.answers["a"], server.before = run_on(), watcher
    outcome = cluster.run("--publish", "--taint")
    assert shown(server.node("a")) == "False failed"
    assert "not yet proven" in outcome.text


def test_a_node_in_its_upgrade_turns_unknown_while_the_run_waits(cluster, server):
    def operator(call):
        if call == "create events" and shown(node) == "Unknown":
            node["metadata"]["labels"][UPGRADE_STATE] = "upgrade-done"
            server.add("nodes", node)

    cluster.add("a")
    cluster.run("--publish")
    node, server.before = server.node("a"), operator
    node["metadata"]["labels"][UPGRADE_STATE] = "drain-required"
    assert (cluster.run("--publish", "--wait=30s").status, shown(node)) == (0, "True")


def test_the_load_test_reaches_the_nodes_with_time_for_it(cluster):
    cluster.add("a")
    cluster.run("--load-test=1h", "--expect-ports=8")
    assert {"--load-test=3600.0", "--expect-ports=8"} <= set(arguments_of(cluster.last_job))
    assert cluster.last_job["spec"]["activeDeadlineSeconds"] > 3600 + 900
    assert "limits" not in cluster.last_job["spec"]["template"]["spec"]["containers"][0]["resources"]


@pytest.mark.parametrize("source", ["flag", "flag and a mistake", "variable"])
def test_the_baseline_is_never_overwritten(cluster, tmp_path, monkeypatch, source):
    cluster.add("a")
    earlier = cluster.run().report
    arguments = ["--baseline", tmp_path / "fleet.json", *["--paralel=1"] * ("mistake" in source)]
    if source == "variable":
        monkeypatch.setenv("GPUVALIDATE_BASELINE", str(arguments.pop()))
        arguments = []
    outcome = cluster.run(*arguments)
    assert (outcome.status, outcome.report) == (2, earlier)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--max-failed=0"], "must not be 0"),
        (["--leave-out=cordned"], "did you mean 'cordoned'"),
        (["--taint-on=cuda.wrong-reslt"], f"did you mean '{WRONG}'"),
        (["--load-test=1h", "--node-timeout=1h"], "--node-timeout is too short"),
        (["--", "--load-test=1h", "--timeout=5m"], "--timeout is too short"),
    ],
)
def test_wrong_usage(cluster, arguments, words):
    outcome = cluster.run(*arguments)
    assert (outcome.status, cluster.server.calls) == (2, [])
    assert words in outcome.log
