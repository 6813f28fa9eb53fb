"""Read our marks on a Node, and arrange what they depend on."""

import json

from gpuvalidate.kube.nodes import CONDITION, HOLD, RECORD, REPAIR_CONDITIONS, TAINT, condition_of, taints_of

EXISTS = [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in (TAINT, HOLD)]


def shown(node):
    """Such as `False failed`: the condition's status, or `-`, and then our taints."""
    taints = sorted(taint["key"].partition("/")[2] for taint in taints_of(node) if taint["key"] in (TAINT, HOLD))
    return " ".join([condition_of(node, CONDITION).get("status", "-"), *taints])


def requested(node):
    """The repair conditions that are True, such as `reboot`."""
    return " ".join(
        name for name, kind in REPAIR_CONDITIONS.items() if condition_of(node, kind).get("status") == "True"
    )


def record_in(node):
    return json.loads(node["metadata"].get("annotations", {}).get(RECORD, "{}"))


def reasons(server):
    return [event["reason"] for event in server.all("events")]


def add_daemon_set(server, name, tolerations):
    spec = {"template": {"spec": {"tolerations": tolerations}}}
    server.add("daemonsets", {"metadata": {"name": name}, "spec": spec}, "gpu-operator")
