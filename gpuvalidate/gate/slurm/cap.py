"""The limit on how many nodes we may have drained. Other people's drains do not count."""

import time
from typing import NamedTuple

from gpuvalidate.gate.policy import most_closed
from gpuvalidate.gate.slurm.controller import Controller
from gpuvalidate.text import counted

# How often a node counts again, and the pause before it, while it waits for its rivals to step back.
RECOUNTS = 5
SECONDS_BETWEEN_COUNTS = 0.5


class Count(NamedTuple):
    others: set[str]  # the other nodes that we have drained
    most: int
    limit: str  # --max-drained

    @property
    def has_room(self) -> bool:
        """Whether this node is within the cap when it is drained too."""
        return len(self.others) < self.most

    @property
    def refusal(self) -> str:
        return f"the cap of {counted(self.most, 'drained node')} is reached (--max-drained {self.limit})"


class Cap:
    """The cap as one node sees it. `limit` is a count, or a share such as `10%`. Its methods raise SlurmError."""

    def __init__(self, controller: Controller, name: str, limit: str) -> None:
        self._controller = controller
        self._name = name
        self._limit = limit

    def count(self) -> Count:
        nodes = self._controller.node_states()
        others = {name for name, state in nodes.items() if state.is_closed_by_us and name != self._name}
        gpu_nodes = sum(state.offers_gpus for state in nodes.values())
        return Count(others, most_closed(self._limit, gpu_nodes), self._limit)

    def keeps_its_place(self, before: Count) -> bool:
        """Return whether this node, which drained itself after that count, may stay drained.

        Many nodes may decide at once, and Slurm offers no lock. Each drains itself and then counts, so the last one
        to do so sees all the others. Lest they all step back, the first ones by name wait for the rest to do so.
        """
        for _ in range(RECOUNTS):
            now = self.count()
            if now.has_room:
                return True
            ahead = [name for name in now.others if name in before.others or name < self._name]
            if len(ahead) >= now.most:
                return False
            time.sleep(SECONDS_BETWEEN_COUNTS)
        return False
