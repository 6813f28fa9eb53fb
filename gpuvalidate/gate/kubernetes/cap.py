"""The limit on how many nodes may have the taint of a failure. Holds do not count."""

import threading
import time

from gpuvalidate.gate.kubernetes.marks import Marks
from gpuvalidate.gate.policy import most_closed
from gpuvalidate.kube.api import NODES, Api
from gpuvalidate.kube.nodes import TAINT, is_gpu_node
from gpuvalidate.options.commands import GatingSettings
from gpuvalidate.text import counted

DEFAULT_CAP = GatingSettings().max_tainted

# For how long an answer of the API server is reused.
FLEET_SIZE_SECONDS = 3600
REACHED_SECONDS = 10


class Cap:
    """`limit` is a count, or a share such as `10%`. Threads may share one."""

    def __init__(self, api: Api, limit: str) -> None:
        self._api = api
        self._limit = limit
        self._fleet_size = 0
        self._fleet_size_expires = -float("inf")
        self._reached_until = -float("inf")
        self._lock = threading.Lock()

    def set_fleet_size(self, gpu_nodes: int) -> None:
        """Say how many GPU nodes there are, so that they need not be listed."""
        self._fleet_size = gpu_nodes
        self._fleet_size_expires = time.monotonic() + FLEET_SIZE_SECONDS

    def note_reopened(self) -> None:
        self._reached_until = -float("inf")

    def taint(self, marks: Marks) -> str:
        """Taint the node, or return why the cap forbids it."""
        with self._lock:
            most = self._most_tainted()
            if self._take_a_place(marks, most):
                marks.add_taint(TAINT)
                return ""
        if marks.labelled:
            marks.set_label(None)
        return f"the cap of {counted(most, 'tainted node')} is reached (--max-tainted {self._limit})"

    def _take_a_place(self, marks: Marks, most: int) -> bool:
        """Label the node, and return whether it is within the cap.

        Many nodes may decide at once. Each first labels itself and then counts the labels, so the last one to do so
        sees all the others, and the cap holds without a lock. A node that counts too many removes its label again.
        """
        if time.monotonic() < self._reached_until:
            return False
        if not marks.labelled:
            if self._other_labelled_nodes(marks.name) >= most:
                self._reached_until = time.monotonic() + REACHED_SECONDS
                return False
            marks.set_label("true")
        return self._other_labelled_nodes(marks.name) < most

    def _other_labelled_nodes(self, name: str) -> int:
        return sum(node["metadata"]["name"] != name for node in self._api.list(NODES, TAINT, brief=True))

    def _most_tainted(self) -> int:
        """Return how many nodes may be tainted at once."""
        if self._limit.endswith("%") and time.monotonic() > self._fleet_size_expires:
            self.set_fleet_size(sum(map(is_gpu_node, self._api.list(NODES))))
        return most_closed(self._limit, self._fleet_size)
