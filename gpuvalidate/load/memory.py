"""The memory test: nearly all that is free is written, and only then read back. This runs only in a probe's child."""

import itertools
import statistics
import time
from collections.abc import Callable
from ctypes import byref, c_uint, c_uint64

from gpuvalidate.load.context import GIGA
from gpuvalidate.load.patterns import (
    BLOCK_BYTES,
    CELL_BYTES,
    COMPLEMENT,
    PLAIN,
    Buffer,
    Patterns,
    new_seed,
    whole_blocks,
)
from gpuvalidate.load.results import MemoryTest, Mismatch
from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.probes.cuda import OUT_OF_MEMORY

SHARE = 0.95  # the driver needs some for its page tables
INTEGRATED_SHARE, MOST_INTEGRATED = 0.1, 1 << 30  # its memory is the host's
LARGEST_BUFFER = 2 << 30  # one launch covers one, far within a display's watchdog


class Memory:
    """Takes the memory at once, and holds it until the context is released."""

    def __init__(self, patterns: Patterns, free_bytes: int, sharing: int, integrated: bool) -> None:
        """`sharing` devices, this one among them, each take their part of `free_bytes`."""
        self._patterns, self._context = patterns, patterns.context
        self._free_bytes, self._sharing = free_bytes, sharing
        wanted = free_bytes * SHARE / sharing
        if integrated:
            wanted = min(free_bytes * INTEGRATED_SHARE, MOST_INTEGRATED)
        self.buffers = self._take(whole_blocks(wanted))
        if not self.buffers:
            raise Unreadable("none of its memory could be had")
        self._size = sum(buffer.size for buffer in self.buffers)
        # A smaller one may fit in the L2 cache.
        self._streamed = itertools.cycle(each for each in self.buffers if each.size == self.buffers[0].size)
        self._seed, self._flip = 0, PLAIN
        self._bandwidths: list[float] = []
        self._mismatch: Mismatch | None = None

    def _take(self, wanted: int) -> list[Buffer]:
        """Buffers of this size in all, or as many as can be had."""
        buffers = []
        size, smallest = LARGEST_BUFFER, max(wanted // 1024, BLOCK_BYTES)
        while (size := min(size, wanted)) >= smallest:
            address = c_uint64()
            if self._context.cuda.succeeds("cuMemAlloc_v2", byref(address), size, unless=OUT_OF_MEMORY):
                buffers.append(Buffer(address.value, size))
                wanted -= size
            else:
                size = whole_blocks(size / 2)
        return buffers

    def sweep(self, until: float) -> None:
        """Test fresh patterns until this monotonic time, each with its complement so that every bit is 0 and 1."""
        while not self._bandwidths or time.monotonic() < until:
            self._seed = new_seed()
            for flip in (PLAIN, COMPLEMENT):
                self._flip = flip
                seconds = self._timed(self._patterns.fill) + self._timed(self._patterns.verify)
                self._bandwidths.append(2 * self._size / seconds / GIGA)
                if self.mismatch():
                    return

    def next_stream(self) -> tuple[c_uint | c_uint64, ...]:
        """Return the parameters with which an arithmetic launch checks the last pattern. The buffers take turns."""
        buffer = next(self._streamed)
        return self._patterns.stream(buffer, self._seed_of(buffer), self._flip)

    def read_again(self) -> None:
        """Check that the last pattern is still there."""
        self._timed(self._patterns.verify)

    def mismatch(self) -> Mismatch | None:
        """Return the wrong cells that the kernels have found until now."""
        # The latest counts: the arithmetic reads a cell many times, and `read_again` once.
        self._mismatch = self._patterns.mismatch() or self._mismatch
        return self._mismatch

    def result(self) -> MemoryTest:
        bandwidth = statistics.median(self._bandwidths)
        return MemoryTest(self._free_bytes, self._size, bandwidth, self.mismatch(), self._sharing)

    def _seed_of(self, buffer: Buffer) -> int:
        """Return a seed with which no two cells of the device hold the same."""
        return self._seed + buffer.address // CELL_BYTES

    def _timed(self, kernel: Callable[[Buffer, int, int], None]) -> float:
        """Run the fill or the verify kernel on every buffer, and return the seconds that it took."""

        def on_every_buffer() -> None:
            for buffer in self.buffers:
                kernel(buffer, self._seed_of(buffer), self._flip)

        return self._context.timed(on_every_buffer)
