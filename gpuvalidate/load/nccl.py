"""A verified all-reduce over all GPUs, through ctypes. This runs only in a probe's child."""

import ctypes
import functools
import math
import time
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from gpuvalidate.load.context import DEFAULT_STREAM, GIGA, steady_rate
from gpuvalidate.load.copies import Peer, buffer_on_each, open_peers
from gpuvalidate.load.found import Found
from gpuvalidate.load.patterns import new_seed
from gpuvalidate.load.results import HANG_SECONDS, AllReduce, Target
from gpuvalidate.load.steps import DONE, READY, Steps
from gpuvalidate.node.probes.answers import CallFailed, Failure
from gpuvalidate.node.probes.cuda_calls import Caller
from gpuvalidate.node.probes.probe import Probe

MESSAGE_BYTES = 256 << 20
SAMPLE_SECONDS, MOST_IN_A_SAMPLE = 0.03, 20
POLL_SECONDS = 0.001
FLOAT32, SUM = 7, 0  # as in nccl-tests; NVSwitches add whole numbers more slowly
CUDA_NOT_READY = 600

SIGNATURES: dict[str, list[Any]] = {
    "ncclGetVersion": [c_void_p],
    "ncclGetErrorString": [c_int],
    "ncclGetLastError": [c_void_p],
    "ncclCommInitAll": [c_void_p, c_int, c_void_p],
    "ncclGroupStart": [],
    "ncclAllReduce": [c_uint64, c_uint64, c_size_t, c_int, c_int, c_void_p, c_void_p],
    "ncclGroupEnd": [],
    "ncclCommGetAsyncError": [c_void_p, c_void_p],
    "ncclCommDestroy": [c_void_p],
}


class Nccl:
    """Calls a function of libnccl by name. Raises CallFailed."""

    def __init__(self, probe: Probe, path: str) -> None:
        self._probe = probe
        probe.calling("dlopen(libnccl)")
        try:
            self._library = ctypes.CDLL(path)
        except OSError as error:
            raise CallFailed(Failure("dlopen", None, str(error))) from None

    def __call__(self, call: str, *arguments: Any) -> None:
        self._probe.calling(call)
        if not (function := getattr(self._library, call, None)):
            raise CallFailed(Failure("dlopen", None, f"the library lacks {call}"))
        function.argtypes = SIGNATURES[call]
        self.require_success(call, function(*arguments))

    def require_success(self, call: str, code: int) -> None:
        if code:
            texts = [self._text("ncclGetErrorString", code), self._text("ncclGetLastError", None)]
            raise CallFailed(Failure(call, code, ": ".join(filter(None, texts))))

    def _text(self, call: str, argument: int | None) -> str:
        if not (function := getattr(self._library, call, None)):  # ncclGetLastError came with 2.13
            return ""
        function.argtypes, function.restype = SIGNATURES[call], c_char_p
        return " ".join((function(argument) or b"").decode(errors="replace").split())


class AllReduceGroup:
    """The GPUs of one all-reduce, each with its communicator and its two buffers."""

    def __init__(self, cuda: Caller, nccl: Nccl, peers: list[Peer]) -> None:
        self._cuda, self._nccl, self._peers = cuda, nccl, peers
        self._sent = buffer_on_each(peers, MESSAGE_BYTES)
        self._received = buffer_on_each(peers, MESSAGE_BYTES)
        self.size = min(self._sent[peers[0]].size, self._received[peers[0]].size)
        self._seed = 0
        handles = (c_void_p * len(peers))()
        nccl("ncclCommInitAll", handles, len(peers), None)  # no list means the first devices, in order
        self._communicators = dict(zip(peers, handles, strict=True))

    def fill(self) -> None:
        """Give every GPU new numbers, so that no earlier result can pass for the next."""
        self._seed = new_seed()
        for rank, peer in enumerate(self._peers):
            peer.context.enter()
            peer.patterns.fill_terms(self._sent[peer], self._seed, rank, len(self._peers))
            peer.context.wait()

    def verify(self, found: Found[AllReduce]) -> None:
        """Check the sums that each GPU received."""
        for peer in self._peers:
            peer.context.enter()
            peer.patterns.verify_sum(self._received[peer]._replace(size=self.size), self._seed, len(self._peers))
            if mismatch := peer.patterns.mismatch():
                found.add(mismatches=found.so_far.mismatches | {peer.target.name: mismatch})

    def timed(self, count: int, limit: float = math.inf) -> float:
        """The seconds that so many all-reduces take on the first GPU. They hang after `limit` or the probe's limit."""
        first = self._peers[0].context
        first.enter()
        first.mark(first.start_event)
        for _ in range(count):
            self._enqueue()
        for peer in self._peers:
            peer.context.enter()
            peer.context.mark(peer.context.end_event)
        self._await_all(limit)
        first.enter()
        return first.elapsed()

    def close(self) -> None:
        for communicator in self._communicators.values():
            self._nccl("ncclCommDestroy", communicator)
        for peer in self._peers:
            peer.context.release()

    def _enqueue(self) -> None:
        count = self.size // ctypes.sizeof(c_float)
        self._nccl("ncclGroupStart")
        for peer, communicator in self._communicators.items():
            sent, received = self._sent[peer].address, self._received[peer].address
            self._nccl("ncclAllReduce", sent, received, count, FLOAT32, SUM, communicator, DEFAULT_STREAM)
        self._nccl("ncclGroupEnd")

    def _await_all(self, limit: float) -> None:
        """Poll, because after a network error NCCL's kernels wait for ever and only the communicator tells why."""
        self._cuda.probe.calling("ncclAllReduce", limit)
        limit, began = self._cuda.probe.current_limit, time.monotonic()
        for peer in self._peers:
            peer.context.enter()
            while not self._cuda.succeeds("cuEventQuery", peer.context.end_event, unless=CUDA_NOT_READY):
                self._raise_any_error()
                if time.monotonic() - began > limit:
                    raise CallFailed(Failure("ncclAllReduce", None, f"no answer in {limit:g} s", hung=True))
                time.sleep(POLL_SECONDS)

    def _raise_any_error(self) -> None:
        for communicator in self._communicators.values():
            code = c_int()
            self._nccl("ncclCommGetAsyncError", communicator, byref(code))
            self._nccl.require_success("ncclAllReduce", code.value)


def all_reduce(probe: Probe, found: Found[AllReduce], targets: Sequence[Target], steps: Steps, library: str) -> None:
    """Run, check and time all-reduces."""
    nccl, cuda, version = Nccl(probe, library), Caller(probe), c_int()
    nccl("ncclGetVersion", byref(version))
    found.add(version=version.value)
    peers = open_peers(cuda, targets)
    cuda.about = ""
    group = AllReduceGroup(cuda, nccl, peers)

    group.fill()
    first_seconds = group.timed(1)  # NCCL connects the GPUs at first use, so this belongs to its start
    steps.reach(0, READY)
    found.add(connected=True)
    group.verify(found)

    group.fill()
    # Through one slow adapter, a sound all-reduce takes many seconds.
    timed = functools.partial(group.timed, limit=HANG_SECONDS + 2 * first_seconds)
    bytes_a_second = steady_rate(timed, SAMPLE_SECONDS, MOST_IN_A_SAMPLE) * group.size
    group.verify(found)
    found.add(bus_bandwidth=bytes_a_second * 2 * (len(peers) - 1) / len(peers) / GIGA)
    steps.reach(0, DONE)
    group.close()
