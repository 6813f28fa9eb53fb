import signal

import pytest
from msgspec.structs import replace

from gpuvalidate import Unreadable, signals
from gpuvalidate.kube.facts.workload import Workload, run_workload
from tests.support.apiserver import exited, waiting

WORKLOAD = Workload(node="gpu-1", namespace="ops", image="gpuvalidate:1", resource="nvidia.com/gpu", seconds=0.2)
UNSCHEDULABLE = {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable", "message": "Insufficient gpu"}]}


def rejected(message):
    return {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": message}


@pytest.mark.parametrize(
    ("status", "kind", "words"),
    [
        (exited(0, "PASS"), "exited", "PASS"),
        (exited(1, "FAIL cuda.init"), "exited", "FAIL cuda.init"),
        (exited(128, "nvidia-container-cli: driver error", "StartError"), "refused", "driver error"),
        (waiting("CreateContainerError", "unresolvable CDI devices"), "refused", "CDI"),
        (waiting("CreateContainerError", "context deadline exceeded"), "timeout", "deadline exceeded"),
        (waiting("ImagePullBackOff", "not found"), "image", "not found"),
        (waiting("ContainerCreating"), "timeout", "ContainerCreating"),
        (UNSCHEDULABLE, "busy", "Insufficient"),
        (rejected("Allocate failed due to requested number of devices unavailable"), "busy", "unavailable"),
        (rejected("Allocate failed due to no healthy devices present"), "refused", "no healthy devices"),
    ],
)
def test_each_ending_with_rights_on_pods_alone(server, api, status, kind, words):
    server.allow = {f"{verb} pods" for verb in ("create", "get", "list", "delete")}
    server.on_create["pods"] = lambda pod: pod.update(status=status)
    end = run_workload(api, WORKLOAD)
    assert (end.kind, end.passed) == (kind, words == "PASS")
    assert words in end.description
    assert server.all("pods") == []


@pytest.mark.parametrize(("count", "kind"), [(1, "timeout"), (3, "refused")])
def test_a_slow_sandbox_is_given_more_tries(server, api, count, kind):
    def slow(pod):
        event = {"reason": "FailedCreatePodSandBox", "message": "failed to reserve sandbox name", "count": count}
        server.add("events", {"metadata": {"name": "e"}, "involvedObject": pod["metadata"], **event}, "ops")

    server.on_create["pods"] = slow
    assert run_workload(api, WORKLOAD).kind == kind


def test_a_signal_removes_the_pod(server, api):
    with signals.deferred(), pytest.raises(Unreadable, match="SIGTERM"):
        signal.raise_signal(signal.SIGTERM)
        run_workload(api, WORKLOAD)
    assert "create pods" in server.calls
    assert server.all("pods") == []


def test_a_killed_runs_pod_is_removed_and_a_live_one_is_not(server, api):
    for name, created in [("left", "2020-01-01T00:00:00Z"), ("live", "2999-01-01T00:00:00Z")]:
        metadata = {"name": name, "labels": {"app": WORKLOAD.app}, "creationTimestamp": created}
        server.add("pods", {"metadata": metadata, "spec": {"nodeName": "gpu-1"}}, "ops")
    server.on_create["pods"] = lambda pod: pod.update(status=exited(0))
    run_workload(api, WORKLOAD)
    assert [pod["metadata"]["name"] for pod in server.all("pods")] == ["live"]


def test_a_claim_fits_an_older_api_and_a_killed_runs_claim_is_removed(server, api):
    def older_api(call):
        if call == "create resourceclaims" and server.calls.count(call) < 3:
            server.faults.append(404)

    created = []
    left = {"name": "left", "labels": {"app": WORKLOAD.app}, "creationTimestamp": "2020-01-01T00:00:00Z"}
    server.add("resourceclaims", {"metadata": left}, "ops")
    server.before = older_api
    server.on_create = {"resourceclaims": created.append, "pods": lambda pod: pod.update(status=exited(0))}
    assert run_workload(api, replace(WORKLOAD, resource="gpu.nvidia.com", seconds=60)).passed
    assert created[0]["apiVersion"] == "resource.k8s.io/v1beta1"
    assert created[0]["spec"]["devices"]["requests"] == [{"name": "gpu", "deviceClassName": "gpu.nvidia.com"}]
    assert server.all("resourceclaims") == []
