"""Fill device memory with a random pattern that depends on the address, and check it. See kernels/memory.cu."""

import secrets
from ctypes import c_uint, c_uint64
from typing import NamedTuple

from gpuvalidate.load import kernels
from gpuvalidate.load.context import Context
from gpuvalidate.load.results import Mismatch
from gpuvalidate.node.access.facts import Unreadable

THREADS, CELL_BYTES = 256, 16
BLOCK_BYTES = THREADS * 4 * CELL_BYTES
FLOAT_BITS = 24
PLAIN, COMPLEMENT = 0, (1 << 64) - 1
NO_MISMATCHES = bytes((c_uint64 * 3)(0, COMPLEMENT, 0))


class Buffer(NamedTuple):
    """A range of device memory."""

    address: int
    size: int  # a multiple of BLOCK_BYTES


def new_seed() -> int:
    return secrets.randbits(64)


def whole_blocks(size: float) -> int:
    """Round a size in bytes down to a multiple of BLOCK_BYTES."""
    return int(size) // BLOCK_BYTES * BLOCK_BYTES


def _shift_for(ranks: int) -> int:
    """Return how many bits a signed word must lose, so that the sum of this many fits a float exactly."""
    return 31 - FLOAT_BITS + (ranks - 1).bit_length()


class Patterns:
    """The pattern kernels of one context, which must be the current one. Only `mismatch` waits for them."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._fill, self._verify, self._fill_terms, self._verify_sum = context.kernels(
            kernels.ptx("memory"), "fill", "verify", "fill_terms", "verify_sum"
        )
        self._mismatches = context.allocate(len(NO_MISMATCHES))
        context.upload(self._mismatches, NO_MISMATCHES)
        self._prove_that_it_can_fail()

    def buffer(self, at_most: int) -> Buffer:
        """A buffer for copies, which is smaller on a device that has little memory."""
        size = max(whole_blocks(min(at_most, self.context.free_bytes() / 8)), BLOCK_BYTES)
        return Buffer(self.context.allocate(size), size)

    def fill(self, buffer: Buffer, seed: int, flip: int = PLAIN) -> None:
        """Write the seed's pattern into the buffer. The bits that are set in `flip` are inverted."""
        self._launch(self._fill, buffer, seed, flip)

    def verify(self, buffer: Buffer, seed: int, flip: int = PLAIN) -> None:
        """Compare the buffer with what `fill` writes. `mismatch` tells the result."""
        self._launch(self._verify, buffer, seed, flip, self._mismatches)

    def fill_terms(self, buffer: Buffer, seed: int, rank: int, ranks: int) -> None:
        """Write the floats that GPU number `rank` gives to an all-reduce."""
        self._launch(self._fill_terms, buffer, seed, rank, _shift_for(ranks))

    def verify_sum(self, buffer: Buffer, seed: int, ranks: int) -> None:
        """Like `verify`, for the sum of all GPUs' terms."""
        self._launch(self._verify_sum, buffer, seed, ranks, _shift_for(ranks), self._mismatches)

    def stream(self, buffer: Buffer, seed: int, flip: int) -> tuple[c_uint | c_uint64, ...]:
        """Return the parameters with which an arithmetic kernel verifies the buffer, or its first half or more."""
        cells = 2 ** ((buffer.size // CELL_BYTES).bit_length() - 1)
        return c_uint64(buffer.address), c_uint(cells - 1), c_uint64(seed), c_uint64(flip), c_uint64(self._mismatches)

    def mismatch(self) -> Mismatch | None:
        """Return the wrong cells that were found since the last call, or None."""
        found = (c_uint64 * 3)()
        self.context.download(self._mismatches, found)
        cells, first_address, bits = found
        if not cells:
            return None
        self.context.upload(self._mismatches, NO_MISMATCHES)
        return Mismatch(cells, first_address, bits)

    def _launch(self, kernel: int, buffer: Buffer, *numbers: int) -> None:
        """Start a kernel on the whole buffer. `numbers` are its parameters after the buffer's address."""
        parameters = map(c_uint64, (buffer.address, *numbers))  # which wraps a seed around
        self.context.launch(kernel, buffer.size // BLOCK_BYTES, THREADS, *parameters)

    def _prove_that_it_can_fail(self) -> None:
        """Verify wrong data on purpose, and raise Unreadable if that goes unnoticed.

        A device that dropped the launches would find no mismatch either.
        """
        buffer, seed = Buffer(self.context.allocate(BLOCK_BYTES), BLOCK_BYTES), new_seed()
        self.fill(buffer, seed, COMPLEMENT)
        self.verify(buffer, seed)
        if not self.mismatch():
            raise Unreadable("a GPU did not notice data that was wrong on purpose, so its checks would prove nothing")
