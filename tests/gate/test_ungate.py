import json
import time

import pytest
from msgspec.structs import replace

from gpuvalidate.gate.kubernetes.gating import Gate
from gpuvalidate.kube.nodes import HOLD, RECORD, REPAIR_CONDITIONS, TAINT, condition_of
from tests.support.apiserver import gpu_node
from tests.support.command import run_main
from tests.support.gpu_reports import ECC_ERRORS, WRONG, run_on
from tests.support.marks import record_in, shown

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


@pytest.fixture
def mixed(server, api, ungate):
    """Beside `a` and `b`, which are held too: a node with another cause, and one with both."""
    server.allow = None
    for name, faults in {"wrong": {"wrong": [0]}, "ecc": {"ecc": [1]}, "both": {"wrong": [0], "ecc": [1]}}.items():
        server.add("nodes", gpu_node(name, labels={"pool": "mixed"}, taints=[THEIRS]))
        report = run_on(name, **faults)
        report.causes = [replace(cause, action="reset-gpu") for cause in report.causes]
        Gate(api, publish=True, taint=True, cap="9", request_repairs=True).apply(report)
    return lambda: {node["metadata"]["name"]: shown(node) for node in server.all("nodes")}


def asks_for_a_reboot(node):
    return condition_of(node, REPAIR_CONDITIONS["reboot"])["status"] == "True"


@pytest.mark.parametrize("codes", [WRONG, "cuda", "cuda.wrong*", "CUDA.WRONG_RESULT"])
def test_codes_alone_are_forgotten_on_every_node_and_the_rest_stays(server, ungate, mixed, codes):
    outcome = ungate("--codes", codes)
    assert (outcome.status, outcome.log) == (0, "")
    assert outcome.text.splitlines() == [
        f"a: forgot {WRONG}; it stays held until it passes",
        f"b: forgot {WRONG}; it stays held until it passes",
        f"wrong: forgot {WRONG}; it is open",
        f"both: forgot {WRONG}; it stays closed for {ECC_ERRORS}",
        "Still closed, without such a cause: ecc",
        "Forgot causes on 4 of 6 nodes",
    ]
    assert list(mixed().values()) == ["- pending", "- pending", "-", "-", "False failed", "False failed"]
    opened = server.node("wrong")
    assert (opened["spec"]["taints"], TAINT in opened["metadata"]["labels"]) == ([THEIRS], False)
    assert [asks_for_a_reboot(server.node(name)) for name in ("wrong", "both")] == [False, True]
    assert WRONG not in run_main("status", "--kubeconfig", server.kubeconfig).text


@pytest.mark.parametrize(
    ("choice", "changed"),
    [("--nodes=a,ecc", ["a"]), ("--selector=pool=mixed", ["wrong"]), ("--all", ["a", "b", "wrong"])],
)
def test_codes_go_with_a_choice_of_nodes(ungate, mixed, choice, changed):
    before = mixed()
    assert ungate("--codes", WRONG, choice).status == 0
    assert [name for name, marks in mixed().items() if marks != before[name]] == changed


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([f"--codes={ECC_ERRORS},cuda.wrong-reslut"], f"did you mean '{WRONG}'"),
        (["--codes=cdua"], "did you mean 'cuda'"),
        (["--codes=cdua.*", "--all"], "unknown finding code"),
        (["--codes=", "--all"], "must not be empty"),
        (["--codes=cuda", "--nodes="], "choose the nodes"),
        (["--codes=cuda", "--only-passes"], "cannot go with"),
    ],
)
def test_wrong_codes_change_no_node(ungate, mixed, arguments, said):
    before = mixed()
    outcome = ungate(*arguments)
    assert (outcome.status, said in outcome.log, mixed()) == (2, True, before), outcome


@pytest.mark.parametrize("arguments", [[], ["--all"]])
def test_only_a_flag_gives_codes(ungate, mixed, monkeypatch, arguments):
    before = mixed()
    monkeypatch.setenv("GPUVALIDATE_CODES", WRONG)
    assert (ungate(*arguments).status, mixed()) == (2, before)


def test_a_code_that_no_node_has_is_said_and_patches_none(server, ungate):
    server.allow = {"list nodes"}
    outcome = ungate("--codes=network,cluster.held-too-long")
    assert (outcome.status, "has recorded network, cluster.held-too-long" in outcome.log) == (0, True), outcome


def test_the_code_of_a_check_that_only_the_nodes_have_is_known_from_their_records(server, ungate):
    annotations = server.node("a")["metadata"]["annotations"]
    annotations[RECORD] = annotations[RECORD].replace(WRONG, "acme.fan[\\u001b]")
    outcome = ungate("--codes=acme.fan")
    assert (outcome.status, shown(server.node("a")), "\x1b" in outcome.text) == (0, "- pending", False), outcome


@pytest.mark.parametrize("patch", [1, 2, 3])
def test_a_conflict_at_any_patch_leaves_no_job_half_done(server, ungate, mixed, patch):
    def change_the_node(call):
        if call.startswith("patch") and sum(each.startswith("patch") for each in server.calls) == patch:
            server.add("nodes", server.node("wrong"))

    server.calls.clear()
    server.before = change_the_node
    outcome = ungate("--codes", WRONG, "--nodes=wrong")
    assert (outcome.status, "get nodes" in server.calls, "on 1 of 1 node" in outcome.text) == (0, True, True)
    assert (mixed()["wrong"], asks_for_a_reboot(server.node("wrong"))) == ("-", False)


def test_a_hold_that_is_first_seen_here_begins_now(server, ungate):
    node = server.node("a")
    node["metadata"]["annotations"][RECORD] = json.dumps(record_in(node) | {"closed": {TAINT: 1}})
    ungate("--codes", WRONG)
    assert record_in(server.node("a"))["closed"] == {HOLD: pytest.approx(time.time(), abs=600)}


def test_a_cause_for_which_no_run_asked_for_the_taint_keeps_it_too(server, api, ungate, mixed):
    Gate(api, publish=True, taint=False).apply(run_on("ecc", wrong=[0], ecc=[1]))
    outcome = ungate("--codes", ECC_ERRORS, "--nodes=ecc")
    assert outcome.text.splitlines()[0] == f"ecc: forgot {ECC_ERRORS}; it stays closed for {WRONG}"
    assert mixed()["ecc"] == "False failed"
