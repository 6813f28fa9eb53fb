"""Verified, timed copies between the host and a device, and between devices. This runs only in a probe's child."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_int, c_void_p

from gpuvalidate.load.context import DEFAULT_STREAM, GIGA, Context, steady_rate
from gpuvalidate.load.found import Found
from gpuvalidate.load.patterns import COMPLEMENT, Buffer, Patterns, new_seed
from gpuvalidate.load.results import DeviceRun, HostCopies, Link, PeerCopies, PeerCopy, Target
from gpuvalidate.load.sensors import Sensors
from gpuvalidate.load.steps import DONE, READY, Steps
from gpuvalidate.node.probes.cuda import OUT_OF_MEMORY
from gpuvalidate.node.probes.cuda_calls import Caller
from gpuvalidate.node.probes.probe import Probe

COPY_BYTES = 128 << 20  # more than an L2 cache holds
LINK_COPY_BYTES = 8 << 20  # all GPUs pin this much at once
HOST_SAMPLE_SECONDS, PEER_SAMPLE_SECONDS = 0.02, 0.005
MOST_COPIES = 32  # in one sample
PERFORMANCE_RANK, NATIVE_ATOMICS = 1, 3  # attributes of a pair; only NVLink carries atomics


def host_copies(patterns: Patterns, sensors: Sensors, found: Found[DeviceRun]) -> None:
    """Copy a pattern to pinned host memory, overwrite it on the device, copy it back and check it."""
    context, cuda = patterns.context, patterns.context.cuda
    buffer, seed = patterns.buffer(COPY_BYTES), new_seed()
    host = cuda.get(c_void_p, "cuMemHostAlloc", buffer.size, 0)
    download = functools.partial(cuda, "cuMemcpyDtoHAsync_v2", host, buffer.address, buffer.size, DEFAULT_STREAM)
    upload = functools.partial(cuda, "cuMemcpyHtoDAsync_v2", buffer.address, host, buffer.size, DEFAULT_STREAM)

    patterns.fill(buffer, seed)
    to_host = _bandwidth(context, download, buffer.size, HOST_SAMPLE_SECONDS)
    patterns.fill(buffer, seed, COMPLEMENT)
    to_device = _bandwidth(context, upload, buffer.size, HOST_SAMPLE_SECONDS)
    context.timed(upload, meanwhile=sensors.read_link)
    patterns.verify(buffer, seed)
    found.add(host_copies=HostCopies(to_device, to_host, patterns.mismatch(), sensors.link))

    cuda("cuMemFreeHost", host)
    cuda("cuMemFree_v2", buffer.address)


def link_during_a_copy(context: Context, spare: Buffer, sensors: Sensors) -> Link | None:
    """Return the PCIe link as it is under traffic now, if that can be had. Heat may have made it fall back."""
    cuda, size, host = context.cuda, min(spare.size, LINK_COPY_BYTES), c_void_p()
    if not cuda.succeeds("cuMemHostAlloc", byref(host), size, 0, unless=OUT_OF_MEMORY):
        return None

    def upload() -> None:
        for _ in range(MOST_COPIES):
            cuda("cuMemcpyHtoDAsync_v2", spare.address, host, size, DEFAULT_STREAM)

    context.timed(upload)  # a link that saves power has woken after this
    context.timed(upload, meanwhile=sensors.read_link)
    cuda("cuMemFreeHost", host)
    return sensors.link


def _bandwidth(context: Context, copy: Callable[[], None], size: int, sample_seconds: float) -> float:
    """Return the GB/s of `copy`, which enqueues one copy of `size` bytes."""

    def enqueue(count: int) -> None:
        for _ in range(count):
            copy()

    def run(count: int) -> float:
        return context.timed(functools.partial(enqueue, count))

    return steady_rate(run, sample_seconds, MOST_COPIES) * size / GIGA


class Peer:
    """One of several devices in one process."""

    def __init__(self, cuda: Caller, ordinal: int, target: Target) -> None:
        cuda.about = f" for GPU {target.index}"
        self.target = target
        self.context = Context(cuda, ordinal)
        self.patterns = Patterns(self.context)


def open_peers(cuda: Caller, targets: Sequence[Target]) -> list[Peer]:
    """`targets` are in the order of CUDA_VISIBLE_DEVICES."""
    cuda("cuInit", 0)
    return [Peer(cuda, ordinal, target) for ordinal, target in enumerate(targets)]


def buffer_on_each(peers: list[Peer], at_most: int) -> dict[Peer, Buffer]:
    """Buffers of one size."""
    buffers = {}
    for peer in peers:
        peer.context.enter()
        buffers[peer] = peer.patterns.buffer(at_most)
    size = min(buffer.size for buffer in buffers.values())
    return {peer: buffer._replace(size=size) for peer, buffer in buffers.items()}


def peer_copies(probe: Probe, found: Found[PeerCopies], targets: Sequence[Target], steps: Steps) -> None:
    """Copy each way between every two devices that can reach each other, one copy at a time."""
    cuda = Caller(probe)
    peers = open_peers(cuda, targets)
    buffers = buffer_on_each(peers, COPY_BYTES)
    pairs = [(one, other) for one, other in itertools.combinations(peers, 2) if _can_reach(cuda, one, other)]
    steps.reach(0, READY)
    for one, other in pairs:
        for copy in _both_ways(cuda, one, other, buffers):
            found.add(copies=[*found.so_far.copies, copy])
    steps.reach(0, DONE)
    cuda.about = ""
    for peer in peers:
        peer.context.release()


def _can_reach(cuda: Caller, one: Peer, other: Peer) -> bool:
    ways = itertools.permutations((one.context.device, other.context.device))
    return all(cuda.get(c_int, "cuDeviceCanAccessPeer", *way) for way in ways)


def _both_ways(cuda: Caller, one: Peer, other: Peer, buffers: dict[Peer, Buffer]) -> Iterator[PeerCopy]:
    """Copy between two GPUs in each direction, with peer access on.

    Without peer access a copy would go through the host. It is taken back, since a GPU may have only 8 peers.
    """
    cuda.about = f" between GPU {one.target.index} and GPU {other.target.index}"
    ways = [(one, other), (other, one)]
    for source, destination in ways:
        source.context.enter()
        cuda("cuCtxEnablePeerAccess", destination.context.handle, 0)
    for source, destination in ways:
        yield _one_way(cuda, source, destination, buffers)
    for source, destination in ways:
        source.context.enter()
        cuda("cuCtxDisablePeerAccess", destination.context.handle)


def _one_way(cuda: Caller, source: Peer, destination: Peer, buffers: dict[Peer, Buffer]) -> PeerCopy:
    """Time a copy from one GPU to the other, and check what arrived."""
    sent, received, seed = buffers[source], buffers[destination], new_seed()

    def copy() -> None:
        to, origin = destination.context.handle, source.context.handle
        cuda("cuMemcpyPeerAsync", received.address, to, sent.address, origin, sent.size, DEFAULT_STREAM)

    # The seed is new, so nothing that the destination held before can pass. Both devices are idle here.
    source.context.enter()
    source.patterns.fill(sent, seed)
    bandwidth = _bandwidth(source.context, copy, sent.size, PEER_SAMPLE_SECONDS)
    devices = (source.context.device, destination.context.device)
    nvlink = bool(cuda.get(c_int, "cuDeviceGetP2PAttribute", NATIVE_ATOMICS, *devices))
    rank = cuda.get(c_int, "cuDeviceGetP2PAttribute", PERFORMANCE_RANK, *devices)
    destination.context.enter()
    destination.patterns.verify(received, seed)
    mismatch = destination.patterns.mismatch()
    return PeerCopy(source.target.name, destination.target.name, bandwidth, mismatch, nvlink, rank)
