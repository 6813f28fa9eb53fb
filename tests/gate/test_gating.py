from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuvalidate.gate.kubernetes.gating import Gate
from gpuvalidate.kube.nodes import CONDITION, TAINT, condition_of
from gpuvalidate.report.model import Finding, Report
from tests.support.apiserver import gpu_node

OURS, THEIRS = {"key": TAINT, "effect": "NoSchedule"}, {"key": "team", "value": "ml", "effect": "NoExecute"}


def verdict(word, node="gpu-1", summary="The GPU fell off the bus"):
    causes = [Finding("health.xid", "health", "node", summary, [], "Reboot", action="reboot")] if word == "fail" else []
    return Report(node=node, verdict=word, causes=causes)


def tainted(server):
    return [node["metadata"]["name"] for node in server.all("nodes") if OURS in node["spec"]["taints"]]


def test_the_taint_follows_the_verdict_and_others_stay(server, api):
    node = server.add("nodes", gpu_node("gpu-1", taints=[THEIRS]))
    gate = Gate(api, publish=False, taint=True)
    for word, taints in [("undecided", []), ("fail", [OURS]), ("fail", [OURS]), ("undecided", [OURS]), ("pass", [])]:
        gate.apply(verdict(word))
        assert node["spec"]["taints"] == [THEIRS, *taints], word
    assert node["metadata"]["labels"] == {}
    assert not condition_of(node, CONDITION)


def test_a_taint_that_another_adds_meanwhile_stays(server, api):
    server.add("nodes", gpu_node("gpu-1", taints=[OURS]))

    def interfere(call):
        if server.calls == ["get nodes", "patch nodes"]:
            server.add("nodes", gpu_node("gpu-1", taints=[OURS, THEIRS]))

    server.before = interfere
    Gate(api, publish=False, taint=True).apply(verdict("pass"))
    assert server.node("gpu-1")["spec"]["taints"] == [THEIRS]


def test_the_condition_is_kept_current_and_only_news_is_an_event(server, api):
    node = server.add("nodes", gpu_node("gpu-1"))
    server.allow = {"get nodes", "patch nodes/status", "create events"}
    gate = Gate(api, publish=True, taint=False)
    gate.apply(verdict("fail", summary="Xid 79, 3 minutes ago"))
    gate.apply(verdict("fail", summary="Xid 79, 4 minutes ago"))
    assert condition_of(node, CONDITION)["message"] == "Xid 79, 4 minutes ago [health.xid]. Fix: Reboot"
    for word, status in [("fail", "False"), ("undecided", "Unknown"), ("pass", "True"), ("pass", "True")]:
        gate.apply(verdict(word))
        assert condition_of(node, CONDITION)["status"] == status
    assert [event["type"] for event in server.all("events")] == ["Warning", "Warning", "Normal"]
    assert condition_of(node, "Ready")


def test_a_failures_event_names_the_action(server, api):
    server.add("nodes", gpu_node("gpu-1"))
    Gate(api, publish=True, taint=False).apply(verdict("fail", summary="A long summary. " * 100))
    [event] = server.all("events")
    assert event["action"] == "reboot"
    assert event["message"].endswith("(action: reboot)")


@pytest.mark.parametrize(("cap", "most"), [("10%", 3), ("1%", 1), ("0%", 0), ("5", 5)])
def test_the_cap_holds_when_every_node_fails_at_once(server, api, cap, most):
    names = [f"gpu-{number}" for number in range(30)]
    for name in names:
        server.add("nodes", gpu_node(name))
        server.add("nodes", gpu_node(f"cpu-{name}", resource=None))

    def fail(name):
        return Gate(api, publish=False, taint=True, cap=cap).apply(verdict("fail", name))

    with ThreadPoolExecutor(30) as pool:
        list(pool.map(fail, names))
    assert len(tainted(server)) <= most
    assert sum("cap of" in fail(name).withheld for name in names) == 30 - most
    assert len(tainted(server)) == most == sum(TAINT in node["metadata"]["labels"] for node in server.all("nodes"))


@pytest.mark.parametrize(
    ("name", "toleration", "refused"),
    [
        ("nvidia-driver-daemonset", {"key": "nvidia.com/gpu", "operator": "Exists"}, True),
        ("nvidia-driver-daemonset", {"operator": "Exists", "effect": "NoExecute"}, True),
        ("nvidia-driver-daemonset", {"key": TAINT, "value": "yes"}, True),
        ("nvidia-driver-daemonset", {"operator": "Exists"}, False),
        ("nvidia-driver-daemonset", {"key": TAINT, "operator": "Exists", "effect": "NoSchedule"}, False),
        ("fluentd", {"key": "other", "operator": "Exists"}, False),
    ],
)
def test_a_taint_that_would_shut_out_the_repair_is_refused(server, api, name, toleration, refused):
    server.add("nodes", gpu_node("gpu-1"))
    spec = {"template": {"spec": {"tolerations": [toleration]}}}
    server.add("daemonsets", {"metadata": {"name": name}, "spec": spec}, "gpu-operator")
    withheld = Gate(api, publish=False, taint=True).apply(verdict("fail")).withheld
    assert tainted(server) == ([] if refused else ["gpu-1"])
    assert (f"gpu-operator/{name}" in withheld and f"key: {TAINT}, operator: Exists" in withheld) == refused
