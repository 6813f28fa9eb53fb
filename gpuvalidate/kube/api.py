"""Get, list, create, patch and delete Kubernetes objects, as plain JSON."""

# Why not the kubernetes client's own calls and Watch? With kubernetes 37, loading CoreV1Api takes 0.68 s of CPU, which
# each node's run would pay. Listing 1,000 nodes (60 labels and 50 images each) takes 0.58 s of CPU as its models, and
# 0.12 s as JSON; its Watch builds the same models for each event. So the client only finds the credentials.

import json
from collections.abc import Iterator

from msgspec.structs import replace

from gpuvalidate.kube.connection import ApiError, Connection, Request
from gpuvalidate.kube.resources import DAEMON_SETS, EVENTS, JOBS, NODES, PODS, RUNTIME_CLASSES, Object, Resource

__all__ = [
    "DAEMON_SETS",
    "EVENTS",
    "JOBS",
    "NODES",
    "PODS",
    "RUNTIME_CLASSES",
    "Api",
    "ApiError",
    "Object",
    "Request",
    "Resource",
]

PAGE_SIZE = 250
METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"


class Api(Connection):
    """Use it in a `with` block. Raises NoCredentials, and each call may raise ApiError. Threads may share one."""

    def __enter__(self) -> "Api":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def get(self, resource: Resource, name: str) -> Object | None:
        """Return the object, or None if it does not exist."""
        try:
            return self._fetch(Request("get", resource, name))
        except ApiError as error:
            if error.status != 404:
                raise
        return None

    def pages(self, resource: Resource, labels: str = "", fields: str = "", brief: bool = False) -> Iterator[Object]:
        """Yield each page of a list. With `brief`, the items hold only their metadata."""
        query = {"labelSelector": labels, "fieldSelector": fields, "limit": PAGE_SIZE}
        request = Request("list", resource, query=query)
        if brief:
            request = replace(request, accept=METADATA_ONLY)
        while True:
            page = self._fetch(request)
            yield page
            token = page["metadata"].get("continue")
            if not token:
                return
            request = replace(request, query=query | {"continue": token})

    def list(self, resource: Resource, labels: str = "", fields: str = "", brief: bool = False) -> Iterator[Object]:
        for page in self.pages(resource, labels, fields, brief):
            yield from page.get("items") or ()

    def create(self, resource: Resource, body: Object) -> None:
        """Create an object. Give it a unique name, so that a retry after a lost answer does no harm."""
        try:
            self.send(Request("create", resource, body=body))
        except ApiError as error:
            if error.status != 409 or "already exists" not in str(error):
                raise

    def patch(self, resource: Resource, name: str, body: Object, part: str = "") -> Object:
        """Apply a strategic merge patch. One that holds a stale metadata.resourceVersion fails with status 409."""
        return self._fetch(Request("patch", resource, name, part, body=body))

    def delete(self, resource: Resource, name: str) -> None:
        """Delete an object and what it owns. It is no error if it is gone already."""
        try:
            self.send(Request("delete", resource, name, body={"propagationPolicy": "Background"}))
        except ApiError as error:
            if error.status != 404:
                raise

    def _fetch(self, request: Request) -> Object:
        """Send the request, and return the Kubernetes object in the answer. Raises ApiError."""
        try:
            found = json.loads(self.send(request).data)
        except ValueError:
            found = None
        if not isinstance(found, dict) or "metadata" not in found:
            raise ApiError(f"{self.host} does not answer as a Kubernetes API server does")
        return found
