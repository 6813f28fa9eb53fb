import pytest

from gpuvalidate.dropin import workloads
from tests.support.apiserver import exited, waiting

IMAGE = {"VALIDATOR_IMAGE": "example/gpuvalidate:1"}
OWNER = {"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "name": "policy", "uid": "1", "controller": True}
TOLERATION = {"key": "nvidia.com/gpu", "operator": "Exists"}


@pytest.fixture
def pods(operator):
    """The pods that were created. Each ends with the status in operator.end."""
    template = {"spec": {"tolerations": [TOLERATION], "serviceAccountName": "nvidia-operator-validator"}}
    metadata = {"name": workloads.DAEMON_SET, "ownerReferences": [OWNER]}
    operator.api.add("daemonsets", {"metadata": metadata, "spec": {"template": template}}, operator.namespace)
    created, operator.end = [], exited(0)
    operator.api.on_create["pods"] = lambda pod: (created.append(pod), pod.update(status=operator.end))
    return created


def test_toolkit_stands_for_a_driver_in_its_own_container(node, operator):
    node.healthy()
    outcome = operator.run("toolkit", NODE_NAME="", OPERATOR_NAMESPACE="")
    assert (outcome.status, operator.files()) == (0, {"toolkit-ready": ""}), outcome

    node.remove(f"{node.libs}/libcuda*", f"{node.libs}/libnvidia-*")
    node.ldconfig()
    outcome = operator.run("toolkit", WITH_WAIT="true")  # waiting cannot inject it
    assert (outcome.status, operator.files()) == (1, {})
    assert "driver.not-injected" in outcome.log


def test_toolkit_is_not_held_up_by_one_sick_gpu(node, operator):
    node.healthy().nvml(lost={0: True})
    outcome = operator.run("toolkit")
    assert outcome.status == 0, outcome


def test_the_cuda_pod_is_shaped_like_the_operators(operator, pods):
    variables = {"VALIDATOR_IMAGE_PULL_POLICY": "Always", "VALIDATOR_IMAGE_PULL_SECRETS": "a, b"}
    variables |= {"VALIDATOR_RUNTIME_CLASS": "nvidia", "GPUVALIDATE_LOG_LEVEL": "debug"}
    assert (operator.run("cuda", **IMAGE, **variables).status, operator.files()) == (0, {"cuda-ready": ""})
    metadata, spec = pods[0]["metadata"], pods[0]["spec"]
    container = spec["containers"][0]
    assert (metadata["labels"], metadata["ownerReferences"]) == ({"app": "nvidia-cuda-validator"}, [OWNER])
    assert f"nvidia.cdi.k8s.io/container.{container['name']}" in metadata["annotations"]
    assert (spec["nodeName"], spec["runtimeClassName"], spec["tolerations"]) == ("gpu-7", "nvidia", [TOLERATION])
    assert spec["serviceAccountName"] == "nvidia-operator-validator"
    assert spec["imagePullSecrets"] == [{"name": "a"}, {"name": "b"}]
    assert (container["image"], container["imagePullPolicy"]) == ("example/gpuvalidate:1", "Always")
    assert container["securityContext"]["privileged"]
    assert "resources" not in container
    assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"} in container["env"]
    assert {"name": "GPUVALIDATE_LOG_LEVEL", "value": "debug"} in container["env"]


@pytest.mark.parametrize(("wrong", "status"), [({}, 0), ({1: True}, 0), ({0: True, 1: True}, 1)])
def test_the_pods_own_command_needs_a_gpu_that_computes(node, operator, pods, wrong, status):
    operator.run("cuda", **IMAGE)
    variables = {each["name"]: each["value"] for each in pods[0]["spec"]["containers"][0]["env"]}
    node.healthy().cuda(wrong_result=wrong)
    inside = operator.run(variables["COMPONENT"], **variables)
    assert inside.status == status, inside

    operator.end = exited(inside.status, operator.termination_log.read_text())
    outside = operator.run("cuda", **IMAGE)
    assert (outside.status, list(operator.files())) == (status, [] if status else ["cuda-ready"])
    assert ("cuda." in outside.log) == bool(wrong)


@pytest.mark.parametrize("component", ["cuda", "plugin"])
def test_a_pod_that_cannot_start_fails_at_once_with_the_reason(operator, pods, component):
    operator.end = waiting("ImagePullBackOff", "no such tag")
    outcome = operator.run(component, **IMAGE)
    assert (outcome.status, operator.files(), operator.api.all("pods")) == (1, {}, [])
    assert "ImagePullBackOff: no such tag" in outcome.log


def test_plugin_waits_for_capacity(operator, monkeypatch):
    capacity = operator.member["status"]["capacity"] = {"nvidia.com/gpu": "0"}
    with operator.start("plugin", WITH_WAIT="false", WITH_WORKLOAD="false") as step:
        step.says("waiting: The node's capacity holds no GPU")
        capacity["nvidia.com/gpu.shared"] = "8"
        assert step.process.wait(30) == 0
    assert operator.files() == {"plugin-ready": ""}

    capacity.clear()
    monkeypatch.setattr(workloads, "CAPACITY_SECONDS", 0)
    assert (operator.run("plugin", WITH_WORKLOAD="false").status, operator.files()) == (1, {})


def test_the_plugin_pod_takes_a_mig_device_first_and_a_full_node_is_not_broken(operator, pods):
    operator.member["status"]["allocatable"] |= {"nvidia.com/mig-1g.5gb": "0", "nvidia.com/mig-2g.10gb": "3"}
    operator.end = {"phase": "Failed", "reason": "OutOfnvidia.com/mig-2g.10gb"}
    outcome = operator.run("plugin", **IMAGE)
    assert (outcome.status, operator.files()) == (0, {"plugin-ready": ""})
    assert "no GPU is free" in outcome.log
    container = pods[0]["spec"]["containers"][0]
    assert container["resources"] == {"limits": {"nvidia.com/mig-2g.10gb": "1"}}
    assert not container["securityContext"].get("privileged")


def test_cuda_is_not_ready_when_its_pod_found_no_room(operator, pods):
    operator.end = {"phase": "Failed", "reason": "OutOfpods"}
    assert (operator.run("cuda", **IMAGE).status, operator.files()) == (1, {})
