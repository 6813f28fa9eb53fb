"""Let the real gate work on a copy of the Nodes, so that a dry run says just what a real one would do."""

import threading
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

from gpuvalidate.gate.kubernetes.taints import CONFLICT
from gpuvalidate.kube.api import NODES, Api, ApiError, Object, Request, Resource
from gpuvalidate.kube.nodes import labels_of

READING_VERBS = ("get", "list", "watch")
NOT_FOUND = 404


class DryRunApi(Api):
    """It reads from the cluster, and sends no write. A Node that it has patched is read back with those patches.

    `nodes` are the real Nodes, by name. The caller keeps them up to date.
    """

    def __init__(self, api: Api, nodes: Mapping[str, Object]) -> None:
        vars(self).update(vars(api))  # the same connection
        self._nodes = nodes
        self._patches: dict[str, list[Object]] = {}  # by the node's name
        self._lock = threading.RLock()

    def send(self, request: Request, retry_seconds: float | None = None) -> Any:
        if request.verb in READING_VERBS:
            return super().send(request, retry_seconds)
        return None

    def get(self, resource: Resource, name: str) -> Object | None:
        if resource == NODES:
            return self._copy_of(name)
        return super().get(resource, name)

    def list(self, resource: Resource, labels: str = "", fields: str = "", brief: bool = False) -> Iterator[Object]:
        found = super().list(resource, labels, fields, brief)
        if resource != NODES:
            return found
        nodes = {node["metadata"]["name"]: node for node in found}
        with self._lock:
            for name in self._patches:
                nodes.pop(name, None)
                if (copy := self._copy_of(name)) and _has_labels(copy, labels):
                    nodes[name] = copy
        return iter(nodes.values())

    def patch(self, resource: Resource, name: str, body: Object, part: str = "") -> Object:
        if resource != NODES:
            return body
        with self._lock:
            node = self._copy_of(name)
            if not node:
                raise ApiError(f"the cluster has no node named {name}", NOT_FOUND)
            version = body.get("metadata", {}).get("resourceVersion")
            if version not in (None, node["metadata"]["resourceVersion"]):
                raise ApiError(f"the node {name} has changed", CONFLICT)
            self._patches.setdefault(name, []).append(body)
            return self._copy_of(name) or node

    def _copy_of(self, name: str) -> Object | None:
        """Return the real Node as it is now, with our patches. Each of them gives it a new version."""
        with self._lock:
            node, patches = self._nodes.get(name), self._patches.get(name)
            if not node or not patches:
                return node
            version = f"{node['metadata']['resourceVersion']}+{len(patches)}"
            return reduce(_patched, [*patches, {"metadata": {"resourceVersion": version}}], node)


def _patched(item: Object, patch: Object) -> Object:
    """Return a copy after a strategic merge patch. Conditions merge by type, and other lists are replaced."""
    item = dict(item)
    for key, value in patch.items():
        if value is None:
            item.pop(key, None)
        elif key == "conditions":
            item[key] = _patched_conditions(item.get(key) or [], value)
        elif isinstance(value, dict):
            item[key] = _patched(item.get(key) or {}, value)
        else:
            item[key] = value
    return item


def _patched_conditions(conditions: list[Object], patches: list[Object]) -> list[Object]:
    by_type = {condition["type"]: condition for condition in conditions}
    for patch in patches:
        by_type[patch["type"]] = _patched(by_type.get(patch["type"], {}), patch)
        if patch.get("$patch") == "delete":
            del by_type[patch["type"]]
    return list(by_type.values())


def _has_labels(node: Object, selector: str) -> bool:
    """Whether the node matches a selector whose terms are KEY or KEY=VALUE."""
    labels = labels_of(node)
    has = {*labels, *(f"{key}={value}" for key, value in labels.items())}
    return has.issuperset(filter(None, selector.split(",")))
