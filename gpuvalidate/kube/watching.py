"""Follow a resource with one watch, through expiry and restarts of the API server."""

import json
import logging
import time
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from gpuvalidate.kube.api import Api, ApiError, Object, Request, Resource

log = logging.getLogger(__name__)
WATCH_SECONDS = 120
EXPIRED = 410


class WatchEvent(NamedTuple):
    """`listed` comes after each whole list, and has no name or object. `gone` has no object."""

    kind: Literal["seen", "gone", "listed"]
    name: str = ""
    object: Object = {}


def follow(api: Api, resource: Resource, labels: str = "", fields: str = "") -> Iterator[WatchEvent]:
    """Yield every object, then every change, until the Api is closed. It blocks, so give it a thread."""
    watch = _Watch(api, resource, labels, fields)
    while not api.closed:
        try:
            yield from watch.list_all()
            yield from watch.changes()
            return
        except ApiError as error:
            if error.status != EXPIRED:
                raise
            log.info("the watch on %s expired: listing again", resource.name)
            if not api.sleep(0.2):
                return


class _Watch:
    def __init__(self, api: Api, resource: Resource, labels: str, fields: str) -> None:
        self._api = api
        self._resource = resource
        self._labels = labels
        self._fields = fields
        self._version = ""  # where the next watch resumes
        self._known: set[str] = set()

    def list_all(self) -> Iterator[WatchEvent]:
        """Yield each object, and then those that were deleted while nobody watched."""
        present = set()
        for page in self._api.pages(self._resource, self._labels, self._fields):
            self._version = page["metadata"]["resourceVersion"]
            for item in page.get("items") or ():
                present.add(item["metadata"]["name"])
                yield self._seen(item)
        for name in self._known - present:
            yield self._gone(name)
        yield WatchEvent("listed")

    def changes(self) -> Iterator[WatchEvent]:
        """Yield each change. When the connection ends, open another, at most once a second."""
        import urllib3

        while True:
            began = time.monotonic()
            response = self._api.send(self._request())
            try:
                yield from self._read(response)
            except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
                log.info("the watch on %s broke: %s", self._resource.name, error)
            finally:
                response.close()
            if not self._api.sleep(began + 1 - time.monotonic()):
                return

    def _request(self) -> Request:
        """Return the request that watches for changes after the last one that was seen."""
        query = {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "timeoutSeconds": WATCH_SECONDS,
            "labelSelector": self._labels,
            "fieldSelector": self._fields,
            "resourceVersion": self._version,
        }
        return Request("watch", self._resource, query=query, seconds=WATCH_SECONDS + 15)

    def _read(self, response: Any) -> Iterator[WatchEvent]:
        """Yield the changes in a watch's response, and remember how far it got. Raises ApiError."""
        for line in response:
            event = json.loads(line)
            item = event["object"]
            if event["type"] == "ERROR":  # whatever it is, a fresh list fixes it
                raise ApiError(item.get("message", ""), EXPIRED)
            self._version = item["metadata"]["resourceVersion"]
            if event["type"] == "DELETED":
                yield self._gone(item["metadata"]["name"])
            elif event["type"] != "BOOKMARK":
                yield self._seen(item)

    def _seen(self, item: Object) -> WatchEvent:
        name = item["metadata"]["name"]
        self._known.add(name)
        return WatchEvent("seen", name, item)

    def _gone(self, name: str) -> WatchEvent:
        self._known.discard(name)
        return WatchEvent("gone", name)
