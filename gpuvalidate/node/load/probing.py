"""Start the probes of one round, and collect their answers before the time runs out."""

import contextlib
import functools
import math
import re
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from gpuvalidate.node.facts import Unreadable
from gpuvalidate.node.kernel.pci import DEVICES
from gpuvalidate.node.load.context import HANG_SECONDS
from gpuvalidate.node.load.copies import peer_copies
from gpuvalidate.node.load.device_run import Task, run_device
from gpuvalidate.node.load.nccl import all_reduce
from gpuvalidate.node.load.nccl_setup import nccl_file, nccl_variables, rdma_devices
from gpuvalidate.node.load.results import NCCL, AllReduce, DeviceRun, Order, Part, PeerCopies, Target
from gpuvalidate.node.load.steps import DONE, POLL_SECONDS, READY, Steps
from gpuvalidate.node.probes.answers import Failure
from gpuvalidate.node.probes.probe import Probe
from gpuvalidate.node.root import Root

P = TypeVar("P", bound=Part)
GRACE_SECONDS = 7.5  # the last readings and the report follow, all within 10 s of the duration
ONLY_ENQUEUE = ("cuLaunchKernel", "cuEventRecord")  # on a sound GPU, these calls return at once
HOW_TO_GET_NCCL = (
    f"{NCCL} was not found: install it (pip install nvidia-nccl-cu12, or the libnccl2 package), or name it with"
    " --nccl-library"
)


class Clock:
    """The load test's time. It starts when CUDA has started on every device, however long that takes."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.end = math.inf

    def start(self) -> None:
        self.end = min(self.end, time.monotonic() + self._seconds)

    @property
    def left(self) -> float:
        return min(self._seconds, self.end - time.monotonic())

    @property
    def cutoff(self) -> float:
        return self.end + GRACE_SECONDS


class Prober:
    def __init__(self, node: Root, order: Order, clock: Clock) -> None:
        self._node, self._order, self._clock = node, order, clock
        self._library = order.cuda
        if order.nvml:  # the sensors and NCCL ask for it by name
            self._library = replace(order.cuda, files=order.nvml.files + order.cuda.files)
        self._whole_gpus = [target for target in order.targets if not target.mig]
        self._nccl = nccl_file(node, order)
        self._rdma_devices = rdma_devices(node)

    def not_applicable(self) -> dict[str, str]:
        """The parts of a round that this node cannot have, each with the reason."""
        reasons = {}
        if len(self._whole_gpus) < 2:
            parts = ("peer_copies", "all_reduce", "rdma_all_reduce")
            return dict.fromkeys(parts, "it needs two free GPUs that are not in MIG mode")
        if not self._nccl:
            reasons = dict.fromkeys(("all_reduce", "rdma_all_reduce"), HOW_TO_GET_NCCL)
        if not self._rdma_devices:
            reasons["rdma_all_reduce"] = "no RDMA adapter with an active port is in sight"
        return reasons

    def devices(self, seconds: float) -> dict[str, DeviceRun]:
        """Work all devices together for this long."""
        targets = self._order.targets
        steps = Steps(len(targets))

        def follow(over: Sequence[int]) -> None:
            for position in over:
                steps.reach(position, DONE)
            if steps.all_reached(READY):
                self._clock.start()

        with contextlib.ExitStack() as cleanup:
            probes = []
            for position, target in enumerate(targets):
                ask = functools.partial(run_device, task=self._task(position, steps, seconds))
                probes.append(self._start(cleanup, ask, [target], {}))
            answers = self._answers(probes, DeviceRun, follow)
        return {target.name: answer for target, answer in zip(targets, answers, strict=True)}

    def peer_copies(self) -> PeerCopies:
        # It stops by itself a little early, and so keeps what it has found.
        ask = functools.partial(peer_copies, targets=self._whole_gpus, until=self._clock.cutoff - 1)
        return self._on_whole_gpus(ask, PeerCopies, {})

    def all_reduce(self, rdma: bool) -> AllReduce:
        assert self._nccl
        ask = functools.partial(all_reduce, targets=self._whole_gpus, library=self._nccl, until=self._clock.cutoff - 1)
        return self._on_whole_gpus(ask, AllReduce, nccl_variables(rdma))

    def _task(self, position: int, steps: Steps, seconds: float) -> Task:
        target, earlier = self._order.targets[position], self._order.targets[:position]
        nvml_index = None
        if self._order.nvml:
            nvml_index = target.index
        first_of_its_gpu = all(other.index != target.index for other in earlier)
        return Task(position, steps, seconds, nvml_index, _local_cpus(self._node, target), copies=first_of_its_gpu)

    def _on_whole_gpus(self, ask: Callable[[Probe], P], kind: type[P], variables: dict[str, str]) -> P:
        if time.monotonic() >= self._clock.cutoff:
            return kind(cut_short="it had not begun")
        with contextlib.ExitStack() as cleanup:
            probe = self._start(cleanup, ask, self._whole_gpus, variables)
            return self._answers([probe], kind, lambda _: None)[0]

    def _start(
        self,
        cleanup: contextlib.ExitStack,
        ask: Callable[[Probe], Part],
        targets: list[Target],
        variables: dict[str, str],
    ) -> Probe:
        """Start a child that sees only these GPUs and runs `ask`. `cleanup` kills it."""
        environment = variables | {"CUDA_VISIBLE_DEVICES": ",".join(target.name for target in targets)}
        seconds = self._order.seconds + GRACE_SECONDS
        probe = Probe(self._node, self._library, ask, environment, seconds=seconds, more_devices=self._rdma_devices)
        cleanup.callback(probe.child.kill)
        return probe

    def _answers(self, probes: list[Probe], kind: type[P], follow: Callable[[Sequence[int]], None]) -> list[P]:
        """Each probe's answer. `follow` is told again and again which of them are over."""
        answers: dict[int, P] = {}
        while len(answers) < len(probes):
            time.sleep(POLL_SECONDS)
            for position, probe in enumerate(probes):
                if position in answers:
                    continue
                if probe.is_over():
                    answers[position] = _answer_of(probe, kind)
                elif time.monotonic() >= self._clock.cutoff:
                    answers[position] = _stopped(probe, kind)
            follow(list(answers))
        return [answers[position] for position in range(len(probes))]


def _answer_of(probe: Probe, kind: type[P]) -> P:
    """A probe that could not judge must not take the other probes' results with it."""
    try:
        return probe.answer(kind)
    except Unreadable as reason:
        return kind(unreadable=str(reason))


def _stopped(probe: Probe, kind: type[P]) -> P:
    """Return the result of a probe that is still at work when the time runs out."""
    call, seconds = probe.current_call, probe.seconds_in_call
    if call.startswith(ONLY_ENQUEUE) and seconds >= HANG_SECONDS:
        return kind(failure=Failure(call, None, f"no answer in {seconds:.0f} s", hung=True))
    return kind(cut_short=f"it was in {call}")


def _local_cpus(node: Root, target: Target) -> set[int]:
    """The CPUs next to the GPU, from a list such as 0-31,64-95."""
    cpus: set[int] = set()
    with contextlib.suppress(Unreadable):
        text = node.value(f"{DEVICES}/{target.address}/local_cpulist") or ""
        for first, last in re.findall(r"(\d{1,5})(?:-(\d{1,5}))?", text):
            cpus.update(range(int(first), int(last or first) + 1))
    return cpus
