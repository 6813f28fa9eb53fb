"""Events and conditions that tell of a node."""

import logging
import os
import time

from gpuvalidate.kube.api import EVENTS, Api, ApiError, Object
from gpuvalidate.kube.nodes import condition_of
from gpuvalidate.text import printable

log = logging.getLogger(__name__)
MESSAGE_LIMIT = 1000
# Kubernetes accepts a node's events only in this namespace.
NODE_EVENTS = EVENTS.within("default")


def new_condition(node: Object, kind: str, status: str, reason: str, message: str) -> Object:
    """Return a condition for this Node. Engines count from its transition, so only a new status moves that time."""
    condition = {
        "type": kind,
        "status": status,
        "reason": reason,
        "message": printable(message)[:MESSAGE_LIMIT],
        "lastHeartbeatTime": timestamp(),
        "lastTransitionTime": timestamp(),
    }
    before = condition_of(node, kind)
    if before.get("status") == status and "lastTransitionTime" in before:
        condition["lastTransitionTime"] = before["lastTransitionTime"]
    return condition


def node_event(node: Object, reason: str, message: str, kind: str = "Warning") -> Object:
    """Return the manifest of an Event about this Node."""
    event = event_about(node, "Node", node["metadata"]["name"], reason, message, os.urandom(8).hex())
    return event | {"type": kind}


def event_about(item: Object, kind: str, node: str, reason: str, message: str, token: str) -> Object:
    """Return the manifest of a warning about a Node or a Pod. The token makes its name unique."""
    identity = {key: item["metadata"][key] for key in ("name", "namespace", "uid") if key in item["metadata"]}
    now = timestamp()
    return {
        "metadata": {"name": f"{identity['name'][:200].rstrip('.-')}.{token}"},
        "involvedObject": {"apiVersion": "v1", "kind": kind, **identity},
        "type": "Warning",
        "reason": reason,
        "message": printable(message)[:MESSAGE_LIMIT],
        "source": {"component": "gpuvalidate", "host": node},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }


def try_event(api: Api, node: Object, reason: str, message: str, kind: str = "Warning") -> None:
    try_to_create(api, node_event(node, reason, message, kind))


def try_to_create(api: Api, event: Object) -> None:
    """Create an event, or log why not. A refused event must not keep the taint off a broken node."""
    try:
        api.create(NODE_EVENTS, event)
    except ApiError as error:
        log.warning("cannot create the event %s for %s: %s", event["reason"], event["involvedObject"]["name"], error)


def timestamp() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
