"""Our two taints on a Node, and the DaemonSets that they would keep off it."""

import time
from collections.abc import Callable
from typing import TypeVar

from gpuvalidate.gate.kubernetes.needed import place_to_tolerate
from gpuvalidate.kube.api import DAEMON_SETS, Api, ApiError, Object
from gpuvalidate.kube.nodes import HOLD, read_node, taints_of

Result = TypeVar("Result")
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
        self._blocked: dict[str, dict[str, list[str]]] = {}  # by taint
        self._expires: dict[str, float] = {}

    def refusal(self, key: str) -> str:
        """Return why no node may have this taint, or an empty text."""
        if key not in self._expires or time.monotonic() > self._expires[key]:
            self._blocked[key] = _blocked_daemon_sets(self._api, key)
            self._expires[key] = time.monotonic() + TOLERATIONS_SECONDS
        if not self._blocked[key]:
            return ""
        advice = [f"For {', '.join(names)}, add it to {place}" for place, names in sorted(self._blocked[key].items())]
        return (
            f"the taint {key} would keep DaemonSets off the node that needs them."
            f" Give them the toleration {{key: {key}, operator: Exists, effect: NoSchedule}}. {'. '.join(advice)}"
        )


def _blocked_daemon_sets(api: Api, key: str) -> dict[str, list[str]]:
    """Return NAMESPACE/NAME for each needed DaemonSet that does not tolerate the taint, by where to change that."""
    blocked: dict[str, list[str]] = {}
    for daemon_set in api.list(DAEMON_SETS):
        metadata = daemon_set["metadata"]
        tolerations = daemon_set["spec"]["template"]["spec"].get("tolerations") or []
        place = place_to_tolerate(daemon_set, key)
        if place and not any(_tolerates(toleration, key) for toleration in tolerations):
            blocked.setdefault(place, []).append(f"{metadata['namespace']}/{metadata['name']}")
    return blocked


def _is_ours(taint: Object, key: str) -> bool:
    return taint["key"] == key and taint.get("effect") == "NoSchedule"


def _tolerates(toleration: Object, key: str) -> bool:
    """Return whether the toleration matches our taint with this key, by Kubernetes' rules."""
    if toleration.get("effect", "") not in ("", "NoSchedule"):
        return False
    if toleration.get("operator") == "Exists":
        return toleration.get("key", "") in ("", key)
    # A startup taint may have any value, so only Exists is sure to match it.
    return key != HOLD and toleration.get("key") == key and not toleration.get("value")
