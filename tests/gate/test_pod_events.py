"""The pods that hold a faulty GPU are told, and no others."""

import json

import pytest

from tests.support.kubelet import CHECKPOINT, kubelet
from tests.support.marks import shown

RUN = ("--only=driver,health", "--node-name=gpu-7")


@pytest.fixture
def give(server, node):
    """give(a=[DEVICE..], ..) starts a pod of each name, with those devices of the plugin."""
    kubelet(node.healthy(gpus=2))

    def give_to(**devices):
        entries = [
            {"PodUID": f"uid-{pod}", "ResourceName": "nvidia.com/gpu", "DeviceIDs": {"0": ids}}
            for pod, ids in devices.items()
        ]
        node.write(CHECKPOINT, json.dumps({"Data": {"PodDeviceEntries": entries}}))
        for pod in devices:
            server.add("pods", {"metadata": {"name": pod}, "spec": {"nodeName": "gpu-7"}}, "team")

    return give_to


def told(server):
    events = [event for event in server.all("events") if event["involvedObject"]["kind"] == "Pod"]
    assert all(event["metadata"]["namespace"] == "team" for event in events)
    return sorted(event["involvedObject"]["name"] for event in events)


@pytest.mark.parametrize("name", ["{uuid}", "{uuid}::3", "1", "nvidia1"])
def test_each_pod_on_the_faulty_gpu_is_told_once(server, node, give, gate_by_a_run, name):
    faulty = [name.format(uuid=node.uuid(1))]
    give(sound=[node.uuid(0)], first=faulty, second=faulty, ended=faulty, gone=faulty)
    server.objects["pods", "team", "ended"]["status"] = {"phase": "Succeeded"}
    server.remove("pods", "gone", "team")
    node.nvml(ecc_errors={1: 1})
    gate_by_a_run(*RUN)
    gate_by_a_run(*RUN)
    assert told(server) == ["first", "second"]
    assert "[health.ecc-errors]" in server.all("events")[-1]["message"]


def test_a_gpu_that_no_longer_tells_its_uuid(server, node, give, gate_by_a_run):
    give(sound=[node.uuid(0)], unlucky=[node.uuid(1)])
    information = f"/proc/driver/nvidia/gpus/{node.addresses[1]}/information"
    node.write(information, (node / information).read_text().replace(node.uuid(1), "GPU-????????"))
    node.nvml(nvmlDeviceGetHandleByIndex_v2={1: 15})
    gate_by_a_run(*RUN)
    assert set(told(server)) == {"unlucky"}


def test_the_pods_of_a_dra_claim(server, node, give, gate_by_a_run):
    give(sound=[], unlucky=[])
    claims = {
        pod: {
            "status": {"reservedFor": [{"resource": "pods", "name": pod, "uid": f"uid-{pod}"}]},
            "preparedDevices": [{"devices": [{"gpu": {"info": {"uuid": node.uuid(index)}}}]}],
        }
        for index, pod in enumerate(["sound", "unlucky"])
    }
    node.write(
        "/var/lib/kubelet/plugins/gpu.nvidia.com/checkpoint.json", json.dumps({"v2": {"preparedClaims": claims}})
    )
    node.nvml(ecc_errors={1: 1})
    gate_by_a_run(*RUN)
    assert told(server) == ["unlucky"]


@pytest.mark.parametrize("trouble", ["list pods", "create events", "checkpoint"])
def test_trouble_with_the_event_does_not_keep_the_node_open(server, booted, node, give, gate_by_a_run, trouble):
    give(unlucky=[node.uuid(1)])
    rights = {"get nodes", "list nodes", "patch nodes", "patch nodes/status", "list daemonsets"}
    server.allow = rights | {"list pods", "create events"} - {trouble}
    if trouble == "checkpoint":
        node.write(CHECKPOINT, "{not json")
    node.nvml(ecc_errors={1: 1})
    gate_by_a_run(*RUN)
    assert (shown(booted), told(server)) == ("False failed", [])
