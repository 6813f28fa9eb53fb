import pytest

from gpuvalidate.gate.kubernetes.gating import Gate
from gpuvalidate.kube.nodes import HOLD
from tests.support.apiserver import gpu_node
from tests.support.command import run_main
from tests.support.gpu_reports import run_on
from tests.support.marks import shown

THEIRS = {"key": "team", "effect": "NoSchedule"}


@pytest.fixture
def ungate(server, api):
    for name in ("a", "b"):
        server.add("nodes", gpu_node(name, labels={"pool": name}, taints=[THEIRS, {**THEIRS, "key": HOLD}]))
        Gate(api, publish=True, taint=True, cap="2").apply(run_on(name, wrong=[0]))
    server.add("nodes", gpu_node("unmarked"))
    server.allow = {"list nodes", "get nodes", "patch nodes", "patch nodes/status"}
    return lambda *arguments: run_main("ungate", "--kubeconfig", server.kubeconfig, *arguments)


@pytest.mark.parametrize(
    ("choice", "other", "said"),
    [
        ("--all", "-", "2 of 3 nodes"),
        ("--nodes=a", "False failed pending", "1 of 1 node"),
        ("--selector=pool=a", "False failed pending", "1 of 1 node"),
    ],
)
def test_every_mark_goes_and_nothing_else(server, ungate, choice, other, said):
    outcome = ungate(choice)
    node = server.node("a")
    assert (outcome.status, shown(server.node("b")), said in outcome.text) == (0, other, True), outcome
    assert (node["metadata"]["labels"], node["metadata"]["annotations"]) == ({"pool": "a"}, {})
    assert (node["spec"]["taints"], [each["type"] for each in node["status"]["conditions"]]) == ([THEIRS], ["Ready"])


def test_a_wrong_name_or_a_refusal_is_named(server, ungate):
    outcome = ungate("--nodes=a,bb")
    assert (outcome.status, shown(server.node("a"))) == (3, "-")
    assert "did you mean 'b'" in outcome.log
    server.allow.remove("patch nodes/status")
    assert "may not patch nodes/status" in ungate("--all").log


@pytest.mark.parametrize("arguments", [[], ["--nodes="], ["--selector="], ["--no-all"], ["--all", "--nodes=a"]])
def test_only_a_flag_chooses_nodes(server, ungate, monkeypatch, arguments):
    monkeypatch.setenv("GPUVALIDATE_ALL", "true")
    assert (ungate(*arguments).status, shown(server.node("a"))) == (2, "False failed pending")


def test_only_passes_leaves_what_marks_a_broken_node(server, api, ungate):
    server.add("nodes", gpu_node("sound"))
    server.allow.add("create events")
    Gate(api, publish=True, taint=False, cap="2").apply(run_on("sound"))
    assert shown(server.node("sound")) == "True"
    server.allow.remove("patch nodes")
    outcome = ungate("--all", "--only-passes")
    assert (outcome.status, "1 of 4 nodes" in outcome.text) == (0, True), outcome
    assert [shown(server.node(name)) for name in ("sound", "a")] == ["-", "False failed pending"]
