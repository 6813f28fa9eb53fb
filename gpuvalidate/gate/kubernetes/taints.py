"""Our two taints on a Node, and the DaemonSets that they would keep off it."""

import re
import time
from collections.abc import Callable
from typing import TypeVar

from gpuvalidate.kube.api import DAEMON_SETS, Api, ApiError, Object
from gpuvalidate.kube.nodes import HOLD, labels_of, read_node, taints_of

Result = TypeVar("Result")
NVIDIA_DAEMON_SET = re.compile(r"nvidia|gpu-feature-discovery|dcgm")
# A new node gets no driver before it has its labels, nor with GPUDirect RDMA before it has the adapters' driver.
# HOLD is the taint that keeps a new node closed until its first pass. Only our watcher lifts it.
NEEDED_TO_LIFT_A_HOLD = re.compile(r"node-feature-discovery|nfd-worker|mofed|gpuvalidate")
CONFLICT = 409
TRIES_AFTER_CONFLICT = 8
TOLERATIONS_SECONDS = 60  # for how long the list of DaemonSets is reused


def has_taint(node: Object, key: str) -> bool:
    """Return whether the Node has a NoSchedule taint with this key."""
    return any(_is_ours(taint, key) for taint in taints_of(node))


def taints_without(node: Object, *keys: str) -> list[Object]:
    """Return the Node's other taints. A patch replaces the whole list, so it must name the resourceVersion."""
    return [taint for taint in taints_of(node) if not any(_is_ours(taint, key) for key in keys)]


def despite_conflicts(api: Api, node: Object, change: Callable[[Object], Result]) -> Result:
    """Call `change` with the Node. If another has changed the Node meanwhile, read it again and start over."""
    import tenacity

    for attempt in tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, ApiError) and error.status == CONFLICT),
        stop=tenacity.stop_after_attempt(TRIES_AFTER_CONFLICT),
        reraise=True,
    ):
        with attempt:
            if attempt.retry_state.attempt_number > 1:
                node = read_node(api, node["metadata"]["name"])
            result = change(node)
    return result


class Tolerations:
    """Tells whether the DaemonSets that repair a node tolerate a taint of ours. If not, it must not be set."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._blocked: dict[str, list[str]] = {}  # by taint
        self._expires: dict[str, float] = {}

    def refusal(self, key: str) -> str:
        """Return why no node may have this taint, or an empty text."""
        if key not in self._expires or time.monotonic() > self._expires[key]:
            self._blocked[key] = _blocked_daemon_sets(self._api, key)
            self._expires[key] = time.monotonic() + TOLERATIONS_SECONDS
        if not self._blocked[key]:
            return ""
        return (
            f"the taint {key} would keep these DaemonSets off the node that needs them:"
            f" {', '.join(self._blocked[key])}. Add this toleration to them (the GPU Operator's value is"
            f" daemonsets.tolerations): {{key: {key}, operator: Exists, effect: NoSchedule}}"
        )


def _blocked_daemon_sets(api: Api, key: str) -> list[str]:
    """Return NAMESPACE/NAME for each DaemonSet that a closed node needs, and that does not tolerate the taint."""
    blocked = []
    for daemon_set in api.list(DAEMON_SETS):
        tolerations = daemon_set["spec"]["template"]["spec"].get("tolerations") or []
        if _is_needed(daemon_set, key) and not any(_tolerates(toleration, key) for toleration in tolerations):
            blocked.append(f"{daemon_set['metadata']['namespace']}/{daemon_set['metadata']['name']}")
    return blocked


def _is_ours(taint: Object, key: str) -> bool:
    return taint["key"] == key and taint.get("effect") == "NoSchedule"


def _is_needed(daemon_set: Object, key: str) -> bool:
    """Return whether a node with this taint needs the DaemonSet in order to become healthy and lose the taint."""
    name = daemon_set["metadata"]["name"]
    owners = {owner["kind"] for owner in daemon_set["metadata"].get("ownerReferences") or ()}
    if owners & {"ClusterPolicy", "NVIDIADriver"} or NVIDIA_DAEMON_SET.search(name):
        return True
    application = labels_of(daemon_set).get("app.kubernetes.io/name", "")
    return key == HOLD and bool(NEEDED_TO_LIFT_A_HOLD.search(f"{name} {application}"))


def _tolerates(toleration: Object, key: str) -> bool:
    """Return whether the toleration matches our taint with this key, by Kubernetes' rules."""
    if toleration.get("effect", "") not in ("", "NoSchedule"):
        return False
    if toleration.get("operator") == "Exists":
        return toleration.get("key", "") in ("", key)
    # A startup taint may have any value, so only Exists is sure to match it.
    return key != HOLD and toleration.get("key") == key and not toleration.get("value")
