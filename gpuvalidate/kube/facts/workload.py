"""Run container scope in a pod on one node, and remove that pod whatever happens.

It needs create, get, list and delete on pods in one namespace, and under DRA create, list and delete on
resourceclaims. Where it may also list events, it learns at once of a sandbox that cannot start.
"""

import contextlib
import logging
import os
import time

from msgspec import Struct

from gpuvalidate import signals
from gpuvalidate.kube.api import EVENTS, PODS, Api, ApiError, Object, Resource
from gpuvalidate.kube.exclusion import WELCOME_LABEL
from gpuvalidate.kube.facts import claims
from gpuvalidate.kube.nodes import condition_of
from gpuvalidate.kube.pods import CLAIM_ERROR, SANDBOX_ERROR, PodEnd, ending, refusal_in, state_of
from gpuvalidate.node.access.facts import Unreadable

log = logging.getLogger(__name__)
RESTRICTED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
    "runAsNonRoot": True,
    "runAsUser": 65534,
    "seccompProfile": {"type": "RuntimeDefault"},
}


class Workload(Struct, frozen=True, kw_only=True):
    node: str
    namespace: str
    image: str
    resource: str | None = None  # the pod requests one of these, or claims one device of this DeviceClass
    app: str = "gpuvalidate-workload"  # its `app` label, and the start of its name
    arguments: tuple[str, ...] = ()  # after --scope=container
    runtime_class: str | None = None
    seconds: float = 300
    beside_load_test: bool = False  # its own run has one, and would keep it off the node
    # Keys that replace ours in the pod's metadata, its spec and its one container.
    metadata: Object = {}
    spec: Object = {}
    container: Object = {}


def manifest(workload: Workload, name: str) -> Object:
    """Return the pod that runs `gpuvalidate --scope=container` on the workload's node."""
    container: Object = {
        "name": "gpuvalidate",
        "image": workload.image,
        "imagePullPolicy": "IfNotPresent",
        "args": ["--scope=container", "--termination-log=/dev/termination-log", *workload.arguments],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": RESTRICTED,
    }
    spec: Object = {
        "restartPolicy": "Never",
        "activeDeadlineSeconds": int(workload.seconds) + 30,  # frees the GPU even if we are killed
        "terminationGracePeriodSeconds": 5,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "tolerations": [{"operator": "Exists"}],
    }
    if workload.resource in claims.DEVICE_CLASSES.values():
        spec["resourceClaims"] = [{"name": claims.REQUEST, "resourceClaimName": name}]
        container["resources"] = {"claims": [{"name": claims.REQUEST}]}
    elif workload.resource:
        container["resources"] = {"limits": {workload.resource: "1"}}
    if workload.resource:
        # Through the scheduler: with nodeName, we could take a GPU that it has just promised to another pod.
        here = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [workload.node]}]}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [here]}}
        spec["affinity"] = {"nodeAffinity": required}
    else:
        spec["nodeName"] = workload.node
    if workload.runtime_class:
        spec["runtimeClassName"] = workload.runtime_class
    labels = {"app": workload.app}
    if workload.beside_load_test:
        labels[WELCOME_LABEL] = "true"
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": labels, **workload.metadata},
        "spec": {**spec, "containers": [container | workload.container], **workload.spec},
    }


def run_workload(api: Api, workload: Workload) -> PodEnd:
    """Run the pod, and return how it ended. Call it within `signals.deferred()`.

    Raises Unreadable when the API refuses or a signal arrives.
    """
    pods = PODS.within(workload.namespace)
    name = f"{workload.app}-{os.urandom(4).hex()}"
    _remove_leftovers(api, pods, workload.app, workload.seconds, f"spec.nodeName={workload.node}")
    pod = manifest(workload, name)
    with contextlib.ExitStack() as cleanup:
        if workload.resource and workload.resource in claims.DEVICE_CLASSES.values():
            claimed = claims.create_claim(api, workload.namespace, pod["metadata"], workload.resource)
            cleanup.callback(_delete, api, claimed, name)
            _remove_leftovers(api, claimed, workload.app, 2 * workload.seconds)
        cleanup.callback(_delete, api, pods, name)
        api.create(pods, pod)
        return _await_end(api, workload, name)


def _delete(api: Api, resource: Resource, name: str) -> None:
    try:
        api.delete(resource, name)
    except ApiError as error:
        log.warning("%s may be left behind among the %s: %s", name, resource.describe(), error)


def own_pod_as_owner(api: Api, node: str) -> list[Object]:
    """Return ownerReferences that make Kubernetes remove a pod in our own namespace together with ours."""
    with contextlib.suppress(ApiError):
        pod = api.namespace and api.get(PODS.within(api.namespace), os.uname().nodename)
        if pod and pod["spec"].get("nodeName") == node:
            return [{"apiVersion": "v1", "kind": "Pod", "name": pod["metadata"]["name"], "uid": pod["metadata"]["uid"]}]
    return []


def _remove_leftovers(api: Api, resource: Resource, app: str, seconds: float, fields: str = "") -> None:
    """Delete what a killed run left. A pod or claim younger than `seconds` may belong to a run that still goes on."""
    oldest = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - seconds))
    for item in api.list(resource, f"app={app}", fields, brief=True):
        if item["metadata"]["creationTimestamp"] < oldest:
            api.delete(resource, item["metadata"]["name"])


def _await_end(api: Api, workload: Workload, name: str) -> PodEnd:
    """Poll the pod until it ends. A watch would need a permission that the nodes' account does not have."""
    import tenacity

    pod = _Pod(api, workload.namespace, name)

    def sleep(seconds: float) -> None:
        if not api.sleep(seconds):
            raise Unreadable(f"the workload pod was given up on {signals.received()}")

    polling = tenacity.Retrying(
        retry=tenacity.retry_if_result(lambda end: end is None),
        wait=tenacity.wait_exponential(multiplier=0.05, exp_base=1.2, max=2),
        stop=tenacity.stop_after_delay(workload.seconds),
        sleep=sleep,
        retry_error_callback=lambda _: None,
    )
    return polling(pod.poll) or PodEnd("timeout", pod.state, f"the pod did not end within {workload.seconds:g} s")


class _Pod:
    def __init__(self, api: Api, namespace: str, name: str) -> None:
        self.state = ""  # at the last poll
        self._api = api
        self._namespace = namespace
        self._name = name
        self._may_list_events = True

    def poll(self) -> PodEnd | None:
        """Return how the pod ended, or None if it has not."""
        pod = self._api.get(PODS.within(self._namespace), self._name)
        if not pod:
            raise Unreadable(f"the pod {self._name} was deleted before it ended")
        self.state = state_of(pod)
        if end := ending(pod):
            return end
        scheduled = condition_of(pod, "PodScheduled")
        if scheduled.get("reason") == "Unschedulable":
            return PodEnd("busy", "Unschedulable", scheduled.get("message", ""))
        if self._may_list_events and condition_of(pod, "PodReadyToStartContainers").get("status") != "True":
            return self._sandbox_refusal()
        return None

    def _sandbox_refusal(self) -> PodEnd | None:
        """Return the failure, if an Event says that the pod's sandbox or its DRA claim could not be prepared."""
        fields = f"involvedObject.name={self._name}"
        try:
            for event in self._api.list(EVENTS.within(self._namespace), fields=fields):
                if event.get("reason") in (SANDBOX_ERROR, CLAIM_ERROR) and (end := refusal_in(event)):
                    return end
        except ApiError:
            self._may_list_events = False
        return None
