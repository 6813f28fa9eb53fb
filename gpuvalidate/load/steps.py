"""How far each of several processes has come, so that they can wait for each other."""

import ctypes
import mmap
import time

from gpuvalidate.node.probes.probe import Probe

# Only a device's own work has COPIED: its host copies are over. After DONE, a process only closes what it opened.
STARTING, READY, COPIED, DONE = range(4)
POLL_SECONDS = 0.01


class Steps:
    """The step that each process has reached, in memory that is shared with every process forked later.

    It needs no lock, so a process that is killed cannot block the others.
    """

    def __init__(self, count: int) -> None:
        kind = ctypes.c_int * count
        self._steps = kind.from_buffer(mmap.mmap(-1, ctypes.sizeof(kind)))

    def reach(self, position: int, step: int) -> None:
        """Note that process number `position` has reached this step."""
        self._steps[position] = step

    def has_reached(self, position: int, step: int) -> bool:
        return bool(self._steps[position] >= step)

    def all_reached(self, step: int, before: int | None = None) -> bool:
        """Whether all processes, or those with a lower number than `before`, have reached this step."""
        return all(reached >= step for reached in self._steps[:before])

    @property
    def are_at_work(self) -> bool:
        """Whether all have started, and not all are closing."""
        return self.all_reached(READY) and not self.all_reached(DONE)

    def wait(self, probe: Probe, step: int, before: int | None = None) -> None:
        """In a probe's child: wait for `all_reached`. The parent marks a child that hangs or dies as DONE."""
        while not self.all_reached(step, before):
            probe.calling("waiting for the other GPUs")
            time.sleep(POLL_SECONDS)
