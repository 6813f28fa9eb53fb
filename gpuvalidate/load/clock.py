"""The load test's time. Starting and closing CUDA and NCCL puts no load on a GPU, so it uses none of the duration."""

import time

GRACE_SECONDS = 7.5  # for work that is still under way at the end
MOST_EXTENSION = 300  # every round starts them again, and a burn-in must not overrun by hours


class Clock:
    """It moves only at a `tick`."""

    def __init__(self, seconds: float) -> None:
        self.left = seconds
        self._last_tick, self._was_at_work = time.monotonic(), False
        self._extension_left: float = MOST_EXTENSION
        self._allowance = 0.0  # what this round's starts took of `left`, once the extension was used up

    def begin_round(self) -> None:
        self._allowance = 0

    def tick(self, at_work: bool) -> None:
        """Count the time since the last tick: as work if the GPUs had work at both, and otherwise as a start."""
        now = time.monotonic()
        seconds = now - self._last_tick
        if not (at_work and self._was_at_work):
            excused = min(seconds, self._extension_left)
            self._extension_left -= excused
            seconds -= excused
            self._allowance += seconds
        self.left -= seconds
        self._last_tick, self._was_at_work = now, at_work

    @property
    def is_over(self) -> bool:
        """Whether work that is still under way must be stopped. No start brings that nearer."""
        return self.left + self._allowance + GRACE_SECONDS <= 0
