"""Start the probes of one round, and collect their answers before the time runs out."""

import contextlib
import functools
import re
import time
from collections.abc import Callable

from msgspec.structs import replace

from gpuvalidate.load.clock import GRACE_SECONDS, Clock
from gpuvalidate.load.copies import peer_copies
from gpuvalidate.load.device_run import Task, run_device
from gpuvalidate.load.found import Found, P, run_part
from gpuvalidate.load.guard import Guard
from gpuvalidate.load.nccl import all_reduce
from gpuvalidate.load.nccl_setup import nccl_file, nccl_variables, rdma_devices
from gpuvalidate.load.results import HANG_SECONDS, NCCL, AllReduce, DeviceRun, Order, PeerCopies, Target
from gpuvalidate.load.steps import DONE, POLL_SECONDS, READY, Steps
from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.kernel.pci import DEVICES
from gpuvalidate.node.probes.answers import Failure
from gpuvalidate.node.probes.probe import Probe

Work = Callable[[Probe, Found[P]], None]
ONLY_ENQUEUE = ("cuLaunchKernel", "cuEventRecord")  # on a sound GPU, these calls return at once
HOW_TO_GET_NCCL = (
    f"{NCCL} was not found: install it (pip install nvidia-nccl-cu12, or the libnccl2 package), or name it with"
    " --nccl-library"
)


class Prober:
    def __init__(self, node: Root, order: Order, clock: Clock, guard: Guard) -> None:
        self._node, self._order, self._clock, self._guard = node, order, clock, guard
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
        jobs: list[tuple[Work[DeviceRun], list[Target]]] = [
            (functools.partial(run_device, task=self._task(position, steps, seconds)), [target])
            for position, target in enumerate(targets)
        ]
        answers = self._run(DeviceRun, jobs, steps, {})
        return {target.name: answer for target, answer in zip(targets, answers, strict=True)}

    def peer_copies(self) -> PeerCopies:
        steps = Steps(1)
        work = functools.partial(peer_copies, targets=self._whole_gpus, steps=steps)
        return self._run(PeerCopies, [(work, self._whole_gpus)], steps, {})[0]

    def all_reduce(self, rdma: bool) -> AllReduce:
        assert self._nccl
        steps = Steps(1)
        work = functools.partial(all_reduce, targets=self._whole_gpus, steps=steps, library=self._nccl)
        return self._run(AllReduce, [(work, self._whole_gpus)], steps, nccl_variables(rdma))[0]

    def _task(self, position: int, steps: Steps, seconds: float) -> Task:
        target, earlier = self._order.targets[position], self._order.targets[:position]
        nvml_index = None
        if self._order.nvml:
            nvml_index = target.index
        first_of_its_gpu = all(other.index != target.index for other in earlier)
        cpus = _local_cpus(self._node, target)
        return Task(position, steps, seconds, nvml_index, cpus, copies=first_of_its_gpu, sharing=target.sharing)

    def _run(
        self, kind: type[P], jobs: list[tuple[Work[P], list[Target]]], steps: Steps, variables: dict[str, str]
    ) -> list[P]:
        """Run each work in a child that sees only its GPUs, and return what each found."""
        if reason := self._guard.reason_to_stop():
            return [kind(unreadable=reason)] * len(jobs)
        if self._clock.is_over:
            return [kind(cut_short="it had not begun")] * len(jobs)
        with contextlib.ExitStack() as cleanup:
            probes = []
            for work, targets in jobs:
                try:
                    probes.append(self._start(functools.partial(run_part, kind=kind, work=work), targets, variables))
                except Unreadable as refusal:  # what the parts before this one found still counts
                    return [kind(unreadable=str(refusal))] * len(jobs)
                cleanup.callback(probes[-1].child.kill)
            return self._answers(probes, kind, steps)

    def _start(self, ask: Callable[[Probe], P], targets: list[Target], variables: dict[str, str]) -> Probe:
        environment = variables | {"CUDA_VISIBLE_DEVICES": ",".join(target.name for target in targets)}
        seconds = self._order.seconds + GRACE_SECONDS
        return Probe(self._node, self._library, ask, environment, seconds=seconds, more_devices=self._rdma_devices)

    def _answers(self, probes: list[Probe], kind: type[P], steps: Steps) -> list[P]:
        """Follow the probes until each has answered or been stopped, and keep the clock meanwhile."""
        answers: dict[int, P] = {}
        while len(answers) < len(probes):
            time.sleep(POLL_SECONDS)
            self._clock.tick(steps.are_at_work)
            for position, probe in enumerate(probes):
                if position not in answers and (answer := self._end_of(probe, kind, steps, position)):
                    answers[position] = answer
                    probe.child.interrupt()  # all first: to wait for each to die would leave the others at work
                    steps.reach(position, DONE)
        self._clock.tick(at_work=False)
        return [answers[position] for position in range(len(probes))]

    def _end_of(self, probe: Probe, kind: type[P], steps: Steps, position: int) -> P | None:
        """Return the probe's result if it is over or must be stopped, and None while it may go on."""
        if probe.is_over():
            return _answer_of(probe, kind)
        if reason := self._guard.reason_to_stop():
            return replace(probe.child.so_far(kind), unreadable=reason)
        is_at_work = steps.all_reached(READY) and not steps.has_reached(position, DONE)
        if is_at_work and self._clock.is_over:
            return _stopped(probe, kind)
        return None


def _answer_of(probe: Probe, kind: type[P]) -> P:
    """A probe that could not judge must not take its earlier results, or those of the other probes, with it."""
    try:
        return probe.answer(kind)
    except Unreadable as reason:
        return replace(probe.child.so_far(kind), unreadable=str(reason))


def _stopped(probe: Probe, kind: type[P]) -> P:
    """Return the result of a probe that is still at work when the time runs out."""
    so_far, call, seconds = probe.child.so_far(kind), probe.current_call, probe.seconds_in_call
    if call.startswith(ONLY_ENQUEUE) and seconds >= HANG_SECONDS:
        return replace(so_far, failure=Failure(call, None, f"no answer in {seconds:.0f} s", hung=True))
    return replace(so_far, cut_short=f"it was in {call}")


def _local_cpus(node: Root, target: Target) -> set[int]:
    """The CPUs next to the GPU, from a list such as 0-31,64-95."""
    cpus: set[int] = set()
    with contextlib.suppress(Unreadable):
        text = node.value(f"{DEVICES}/{target.address}/local_cpulist") or ""
        for first, last in re.findall(r"(\d{1,5})(?:-(\d{1,5}))?", text):
            cpus.update(range(int(first), int(last or first) + 1))
    return cpus
