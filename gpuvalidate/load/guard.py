"""What ends a load test at once, whatever its GPUs are doing."""

import time
from collections.abc import Callable

from gpuvalidate.node.access.root import Root

LOOK_SECONDS = 0.5
CLOSING_SECONDS = 5  # to end the probes, read the GPUs once more and write the report


class Guard:
    """`taken` says in words that a scheduler has given one of the GPUs to someone, or gives None."""

    def __init__(self, node: Root, taken: Callable[[], str | None]) -> None:
        self._node, self._taken = node, taken
        self._next_look = 0.0
        self.stopped = ""  # why

    def reason_to_stop(self) -> str:
        """Return why the test must end now, or "". It is cheap enough for a loop."""
        if not self.stopped and time.monotonic() >= self._next_look:
            self.stopped = self._look()
            self._next_look = time.monotonic() + LOOK_SECONDS
        return self.stopped

    def _look(self) -> str:
        # The end of the run would take all results with it.
        if run_ends_within(self._node, CLOSING_SECONDS):
            return "it was stopped before the run's timeout: give --timeout more"
        if taken := self._taken():
            return f"it was stopped, because {taken}"
        return ""


def run_ends_within(node: Root, seconds: float) -> bool:
    return node.deadline is not None and time.monotonic() + seconds >= node.deadline
