"""The kinds of Kubernetes objects that we use, and their paths on the API server."""

from typing import Any, NamedTuple
from urllib.parse import quote

Object = dict[str, Any]
"""A Kubernetes object, as plain JSON."""


class Resource(NamedTuple):
    name: str
    namespace: str = ""  # empty: the whole cluster
    api: str = "v1"

    def within(self, namespace: str) -> "Resource":
        return self._replace(namespace=namespace)

    def path(self, name: str = "", part: str = "") -> str:
        """Return the URL path of the collection, of one object in it, or of a part such as `status`."""
        words = [self.name, name, part]
        if self.namespace:
            words = ["namespaces", self.namespace, *words]
        rest = "/".join(quote(word, safe="") for word in words if word)
        if "/" in self.api:
            return f"/apis/{self.api}/{rest}"
        return f"/api/{self.api}/{rest}"

    def describe(self, part: str = "") -> str:
        """Return the name as RBAC rules write it, such as `jobs.batch in namespace ops`."""
        text = self.name
        if group := self.api.rpartition("/")[0]:
            text += f".{group}"
        if part:
            text += f"/{part}"
        if self.namespace:
            text += f" in namespace {self.namespace}"
        return text


NODES = Resource("nodes")
PODS = Resource("pods")
EVENTS = Resource("events")
CONFIG_MAPS = Resource("configmaps")
JOBS = Resource("jobs", api="batch/v1")
DAEMON_SETS = Resource("daemonsets", api="apps/v1")
RUNTIME_CLASSES = Resource("runtimeclasses", api="node.k8s.io/v1")
