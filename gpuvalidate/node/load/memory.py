"""The memory test: nearly all that is free is written, and only then read back. This runs only in a probe's child."""

import statistics
import time
from collections.abc import Callable
from ctypes import byref, c_uint64

from gpuvalidate.node.load.context import GIGA
from gpuvalidate.node.load.patterns import (
    BLOCK_BYTES,
    CELL_BYTES,
    COMPLEMENT,
    PLAIN,
    Buffer,
    Patterns,
    new_seed,
    whole_blocks,
)
from gpuvalidate.node.load.results import MemoryTest, Mismatch
from gpuvalidate.node.probes.cuda import OUT_OF_MEMORY

SHARE = 0.95  # the driver needs some for its page tables
INTEGRATED_SHARE, MOST_INTEGRATED = 0.1, 1 << 30  # its memory is the host's
LARGEST_BUFFER = 2 << 30  # one launch covers one, far within a display's watchdog


class Memory:
    """Takes the memory at once, and holds it until the context is released."""

    def __init__(self, patterns: Patterns, integrated: bool) -> None:
        self._patterns, self._context = patterns, patterns.context
        self._free_bytes = self._context.free_bytes()
        wanted = self._free_bytes * SHARE
        if integrated:
            wanted = min(self._free_bytes * INTEGRATED_SHARE, MOST_INTEGRATED)
        self._buffers = self._take(whole_blocks(wanted))
        self._size = sum(buffer.size for buffer in self._buffers)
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
        while self._buffers and not self._mismatch:
            self._seed = new_seed()
            for flip in (PLAIN, COMPLEMENT):
                self._flip = flip
                seconds = self._timed(self._patterns.fill) + self._timed(self._patterns.verify)
                self._bandwidths.append(2 * self._size / seconds / GIGA)
                self._collect()
            if time.monotonic() >= until:
                return

    def read_again(self) -> None:
        """Check that the last pattern is still there."""
        self._timed(self._patterns.verify)
        self._collect()

    def result(self) -> MemoryTest:
        if not self._bandwidths:
            return MemoryTest(self._free_bytes, self._size)
        return MemoryTest(self._free_bytes, self._size, statistics.median(self._bandwidths), self._mismatch)

    def _collect(self) -> None:
        found = self._patterns.mismatch()
        self._mismatch = self._mismatch or found

    def _timed(self, kernel: Callable[[Buffer, int, int], None]) -> float:
        """Run the fill or the verify kernel on every buffer, and return the seconds that it took."""

        def on_every_buffer() -> None:
            seed = self._seed
            for buffer in self._buffers:
                kernel(buffer, seed, self._flip)
                seed += buffer.size // CELL_BYTES  # so that no two cells of the device hold the same

        return self._context.timed(on_every_buffer)
