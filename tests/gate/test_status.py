import json
import re
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from gpuvalidate.fleet.status import as_timestamp
from gpuvalidate.gate.kubernetes.gating import Gate
from gpuvalidate.kube.nodes import CONDITION, HOLD, RECORD, TAINT, UPGRADE_STATE, condition_of
from gpuvalidate.report.model import Finding, Report
from tests.support.apiserver import gpu_node
from tests.support.command import run_main
from tests.support.gpu_reports import ECC_ERRORS, WRONG, run_on
from tests.support.marks import EXISTS, add_daemon_set, record_in

STORED = Path(__file__).parents[1] / "stored/closed-by-8a3c90c"
HOUR = 3600


@pytest.fixture
def status(server, tmp_path):
    def run(*arguments):
        calls = len(server.calls)
        file = tmp_path / "status.json"
        outcome = run_main("status", "--kubeconfig", server.kubeconfig, "--json", file, *arguments)
        assert set(server.calls[calls:]) <= {"list nodes", "list daemonsets"}
        return outcome._replace(report=json.loads(file.read_text()) if file.exists() else None)

    return run


@pytest.fixture
def gated(server, api):
    """gated(name, wrong=[0]) adds a node, lets the real gate mark it after that run, and gives the Node."""

    def add(name="gpu-1", taint=True, cap="100%", taints=(), report=None, **faults):
        node = gpu_node(name, labels={"pool": name}, taints=taints)
        node["status"]["nodeInfo"] = {"bootID": "first"}
        server.add("nodes", node)
        Gate(api, publish=True, taint=taint, cap=cap).apply(report or run_on(name, **faults))
        return server.node(name)

    return add


def ours(key):
    return {"key": key, "effect": "NoSchedule"}


def edit_record(node, **changes):
    node["metadata"]["annotations"][RECORD] = json.dumps(record_in(node) | changes)


def published(node, seconds_ago):
    condition_of(node, CONDITION)["lastHeartbeatTime"] = as_timestamp(time.time() - seconds_ago)


def copies(server, node, prefix, count):
    for number in range(count):
        server.add("nodes", node | {"metadata": node["metadata"] | {"name": f"{prefix}-{number}"}})


def rows(outcome):
    table = outcome.text[outcome.text.index("NODE") :].partition("\n\n")[0]
    return [re.split(r"  +", line) for line in table.splitlines()[1:]]


def only(outcome):
    [node] = outcome.report["nodes"]
    return node


def test_a_closed_node_has_its_cause_action_age_and_what_it_waits_for(gated, status):
    gated("sound")
    node = gated(wrong=[1])
    [flaw] = record_in(node)["flaws"]
    flaw |= {"action": "inspect-hardware", "serial": "1650123"}
    edit_record(node, flaws=[flaw], closed={TAINT: time.time() - 3 * HOUR})
    outcome = status()
    assert rows(outcome) == [
        ["gpu-1", "closed", "3 h", "0 min", WRONG, "inspect-hardware", "cuda.kernel to pass on gpu 0000:01:00.0"],
        ["sound", "passed", "0 min", "0 min", "-", "-", "-"],
    ]
    assert "gpu-1: GPU 1 is faulty (serial 1650123)\n      fix: Reset it" in outcome.text
    assert (outcome.status, outcome.text.splitlines()[-1]) == (1, "FAIL  2 nodes: 1 closed, 1 passed")
    assert (outcome.report["verdict"], outcome.report["counts"]) == ("fail", {"closed": 1, "passed": 1})
    closed = outcome.report["nodes"][0]
    assert (closed["taints"], closed["causes"][0]["uuid"], closed["notes"]) == ([TAINT], "GPU-b", [])


def test_a_pass_shows_what_its_condition_says(gated, status):
    with_kernel, without = gated("a"), gated("b", kernel=False)
    outcome = status()
    assert outcome.status == 0, outcome
    for node, shown in zip((with_kernel, without), outcome.report["nodes"], strict=True):
        assert shown["message"] == condition_of(node, CONDITION)["message"]
        assert f"passed: {shown['message']} [{shown['node']}]" in outcome.text


def without_heartbeat(node):
    del condition_of(node, CONDITION)["lastHeartbeatTime"]


@pytest.mark.parametrize(
    ("change", "state", "said"),
    [
        (lambda node: node["status"]["nodeInfo"].update(bootID="second"), "stale", "the node has rebooted"),
        (lambda node: node["metadata"]["labels"].update({UPGRADE_STATE: "drain-required"}), "stale", "drain-required"),
        (lambda node: condition_of(node, CONDITION).update(status="Unknown", reason="Stale"), "stale", "a new pass"),
        (lambda node: published(node, 3 * HOUR), "old", "no run has published in the last 60 min"),
        (lambda node: published(node, -3 * HOUR), "old", "old: An earlier run said: "),
        (without_heartbeat, "old", "--max-age"),
        (lambda node: node["status"]["conditions"].pop(), "unvalidated", "a run with --publish"),
        (lambda node: condition_of(node, "Ready").update(status="Unknown"), "not-ready", "the node to be Ready"),
        (lambda node: node["spec"]["taints"].append(ours(HOLD)), "held", "a pass with cuda.kernel"),
        (lambda node: node["metadata"]["annotations"].update({RECORD: "{"}), "undecided", "is damaged"),
        (lambda node: edit_record(node, flaws=3), "undecided", "is damaged"),
        (lambda node: node["metadata"]["annotations"].update({RECORD: '{"a":' + "[" * 99999}), "undecided", "damaged"),
    ],
)
def test_what_is_no_fresh_pass_is_undecided(gated, status, change, state, said):
    change(gated())
    outcome = status()
    assert (outcome.status, only(outcome)["state"], said in outcome.text, outcome.log) == (3, state, True, ""), outcome


def test_a_nightly_run_may_allow_more_age(gated, status):
    published(gated(), 20 * HOUR)
    outcome = status("--max-age=25h")
    assert (outcome.status, rows(outcome)[0][3]) == (0, "20 h")


def test_an_undecided_run_gives_its_reason_and_hides_no_cause(gated, api, status):
    gated("a", report=Report(node="a", verdict="undecided", problems=["NVML hangs"]))
    outcome = status()
    assert (outcome.status, "undecided: NVML hangs [a]" in outcome.text) == (3, True)
    gated("b", wrong=[0], taint=False)
    Gate(api, publish=True, taint=False).apply(Report(node="b", verdict="undecided", problems=["NVML hangs"]))
    outcome = status()
    assert (outcome.status, rows(outcome)[0][:2], rows(outcome)[0][4]) == (1, ["b", "failing"], WRONG)


def test_a_held_node_with_a_cause_fails(gated, status):
    gated(wrong=[0], cap="0", taints=[ours(HOLD)])
    outcome = status()
    assert (outcome.status, only(outcome)["state"], only(outcome)["taints"]) == (1, "held", [HOLD])
    assert only(outcome)["waits_for"] == ["cuda.kernel to pass on gpu 0000:00:00.0"]


def test_a_withheld_taint_comes_before_a_closed_node(server, gated, status):
    gated("a", wrong=[0])
    gated("capped", wrong=[0], cap="1")
    add_daemon_set(server, "nvidia-driver", [])
    gated("untolerated", wrong=[0])
    outcome = status()
    assert [row[:2] for row in rows(outcome)] == [["capped", "failing"], ["untolerated", "failing"], ["a", "closed"]]
    assert [node["withheld"] for node in outcome.report["nodes"]] == [{TAINT: "cap"}, {TAINT: "toleration"}, {}]
    assert f"note: {TAINT} is withheld: --max-tainted is reached [capped]" in outcome.text


def test_a_repair_request_is_followed_through_a_reboot_that_did_not_help(server, api, gated, status):
    def fail():
        report = run_on(wrong=[0])
        report.causes = [replace(cause, action="reset-gpu") for cause in report.causes]
        Gate(api, publish=True, taint=True, request_repairs=True).apply(report)

    def shown():
        node = only(status())
        return node["repair"], node["waits_for"], node["notes"]

    proof = "cuda.kernel to pass on gpu 0000:00:00.0"
    gated()
    fail()
    assert shown() == ("reboot", ["a reboot", proof], [])
    server.node("gpu-1")["status"]["nodeInfo"]["bootID"] = "second"
    assert shown() == ("reboot", [proof], ["it has had the reboot that was requested"])
    fail()
    assert shown() == ("service", ["hardware service", proof], [f"a reboot did not fix {WRONG}"])


@pytest.mark.parametrize(("had", "doubted"), [(8, True), (9, False)])
def test_an_expectation_that_the_node_never_met_is_doubted(gated, status, had, doubted):
    node = gated(wrong=[0])
    [flaw] = record_in(node)["flaws"]
    edit_record(node, flaws=[flaw | {"expected": "expect-ports=9"}], met=[f"expect-ports={had}"])
    assert ("Correct expect-ports=9, which the node has never met" in status().text) == doubted


def test_a_taint_without_a_record_has_no_made_up_age(server, status):
    server.add("nodes", gpu_node("gpu-1", taints=[ours(TAINT)]))
    outcome = status()
    assert (outcome.status, rows(outcome)) == (1, [["gpu-1", "closed", "-", "-", "-", "-", "a pass with --taint"]])
    assert "has no recorded cause" in outcome.text


def test_a_damaged_record_leaves_the_taint_and_the_condition_to_show(gated, status):
    gated(wrong=[0])["metadata"]["annotations"][RECORD] = "null"
    outcome = status()
    assert (outcome.status, only(outcome)["state"], len(only(outcome)["notes"])) == (1, "closed", 1)
    assert f"closed: GPU 0 is faulty [{WRONG}]" in outcome.text


def test_a_taint_that_was_removed_by_hand_is_no_pass(gated, status):
    gated(wrong=[0])["spec"]["taints"] = []
    outcome = status()
    assert (outcome.status, only(outcome)["state"], only(outcome)["waits_for"]) == (1, "failing", ["a new pass"])
    assert "removed by hand" in outcome.text


def test_a_cause_that_needs_no_proof_is_shown(gated, status):
    cause = Finding("driver.unexpected-version", "driver", "node", "It has 550", [], "Upgrade", kind="other-version")
    gated(report=Report(node="gpu-1", verdict="fail", causes=[cause]))
    outcome = status()
    assert (outcome.status, rows(outcome)[0][4:]) == (1, [cause.code, "reconfigure", "a new pass"])
    assert "It has 550" in outcome.text


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("gpu-count", ["driver.gpu-count", "inspect-hardware", "driver.expected-gpus to pass"]),
        ("wrong-result", [WRONG, "reset-gpu", "cuda.kernel to pass on gpu 0000:28:00.0"]),
    ],
)
def test_the_record_of_an_earlier_release_gets_its_codes_usual_action(server, status, name, cells):
    server.add("nodes", json.loads((STORED / f"{name}.node.json").read_text()))
    outcome = status()
    assert (outcome.status, rows(outcome)[0][4:], only(outcome)["since"]) == (1, cells, "2027-01-01T00:00:57Z")


def test_many_like_nodes_bury_no_other(server, gated, status):
    copies(server, gated("sound"), "sound", 499)
    copies(server, gated("ecc", ecc=[0]), "ecc", 399)
    gated("odd", wrong=[0])
    server.add("nodes", gpu_node("young"))
    outcome = status()
    assert [(row[0], row[1], row[4]) for row in rows(outcome)] == [
        ("odd", "closed", WRONG),
        ("ecc and 399 more", "closed", ECC_ERRORS),
        ("young", "unvalidated", "-"),
        ("sound and 499 more", "passed", "-"),
    ]
    assert len(outcome.text.splitlines()) < 20
    assert [node["node"] for node in outcome.report["nodes"]] == [row[0] for row in rows(status("--all"))]
    assert len(outcome.report["nodes"]) == 902


def test_a_wording_for_each_node_does_not_flood_the_page(gated, status):
    for number in range(15):
        gated(f"gpu-{number}", gpus={number: "GPU-a"}, wrong=[number])
        name = f"slow-{number}"
        gated(name, report=Report(node=name, verdict="undecided", problems=[f"No answer from {name}"]))
    brief, whole = status().text, status("--all").text
    assert (brief.count("is faulty"), brief.count("No answer"), brief.count("and 10 more with --all")) == (5, 5, 2)
    assert (whole.count("is faulty"), whole.count("No answer")) == (15, 15)


def test_text_from_a_node_stays_text_and_a_cut_fix_says_so(gated, status):
    node = gated(wrong=[0])
    [flaw] = record_in(node)["flaws"]
    flaw |= dict.fromkeys(("code", "subject", "summary", "action", "serial"), "\x1b[2J\nPASS") | {"fix": "x" * 300}
    edit_record(node, flaws=[flaw | {"since": 1e300}], closed={TAINT: -1}, withheld={"\x1b": "\x1b"})
    outcome = status()
    assert (outcome.status, "\x1b" in outcome.text, "\nPASS" in outcome.text) == (1, False, False)
    assert "x... (cut short" in outcome.text


def test_a_missing_toleration_is_said_first_while_every_node_passes(server, gated, status):
    gated()
    add_daemon_set(server, "nvidia-driver", EXISTS)
    assert status().report["warnings"] == []
    add_daemon_set(server, "nvidia-device-plugin", [])
    add_daemon_set(server, "nfd-worker", [])
    outcome = status()
    for_taint, for_hold = outcome.report["warnings"]
    assert (TAINT in for_taint, "nvidia-device-plugin" in for_taint, "nfd-worker" in for_taint) == (True, True, False)
    assert (HOLD in for_hold, "nfd-worker" in for_hold) == (True, True)
    assert (outcome.status, outcome.text.startswith("warn  --taint cannot work")) == (0, True)
    assert outcome.text.endswith("1 passed; a toleration is missing\n")


def test_what_may_not_be_listed_is_undecided(server, gated, status):
    gated()
    server.allow = {"list nodes"}
    outcome = status()
    assert (outcome.status, only(outcome)["state"]) == (3, "passed")
    assert "could not look for missing tolerations: missing permission: test may not list daemonsets" in outcome.text
    server.allow = set()
    outcome = status()
    assert (outcome.status, outcome.report["nodes"], "may not list nodes" in outcome.text) == (3, [], True)


def test_the_choice_of_nodes(server, gated, status):
    server.add("nodes", gpu_node("cpu", resource=None))
    assert (status().status, "no node has a GPU resource" in status().text) == (3, True)
    gated("sound")
    gated("lost", wrong=[0], taint=False)["status"]["capacity"] = {}
    assert [row[0] for row in rows(status())] == ["lost", "sound"]
    assert [status(choice).status for choice in ("--nodes=sound", "--selector=pool=sound", "--nodes=cpu")] == [0, 0, 3]
    outcome = status("--nodes=sound,lots")
    assert (outcome.status, only(outcome)["node"], "did you mean 'lost'" in outcome.text) == (3, "sound", True)
    assert "also unknown: f, g" in status("--nodes=a,b,c,d,e,f,g").text
    assert "no node has the labels pool=z" in status("--selector=pool=z").text


@pytest.mark.parametrize("wrong", ["--nodes=", "--selector=", "--max-age=0", "--kubeconfig=/none", "--config=/none"])
def test_wrong_usage_leaves_no_old_pass(gated, status, wrong):
    gated()
    assert status().report["verdict"] == "pass"
    outcome = status(wrong)
    assert (outcome.status, outcome.report["verdict"]) == (2, "undecided")


def test_json_goes_to_stdout_alone_and_replaces_no_other_file(server, gated, status, tmp_path, monkeypatch):
    gated()
    outcome = status("--json=-")
    assert (json.loads(outcome.text)["verdict"], "PASS" in outcome.log) == ("pass", True)
    config = server.kubeconfig.read_text()
    assert [status("--json", path).status for path in (server.kubeconfig, tmp_path / "no/file")] == [2, 2]
    assert server.kubeconfig.read_text() == config
    assert status("--json=/dev/full").status == 3
    monkeypatch.setenv("GPUVALIDATE_JSON", str(tmp_path / "report.json"))
    assert run_main("status", "--kubeconfig", server.kubeconfig).status == 0
    assert not (tmp_path / "report.json").exists()
