"""One device's share of a round: host copies, memory and arithmetic. This runs only in a probe's child.

Each device has a process of its own, since a process sees only one MIG instance.
"""

import contextlib
import os
import time
from typing import Any, NamedTuple

from gpuvalidate.node.load.arithmetic import Multiplier
from gpuvalidate.node.load.context import Context
from gpuvalidate.node.load.copies import host_copies
from gpuvalidate.node.load.memory import Memory
from gpuvalidate.node.load.patterns import Patterns
from gpuvalidate.node.load.problems import FP32, TENSOR
from gpuvalidate.node.load.results import DeviceRun
from gpuvalidate.node.load.sensors import Sensors, start_nvml
from gpuvalidate.node.load.steps import DONE, READY, Steps
from gpuvalidate.node.probes.answers import CallFailed
from gpuvalidate.node.probes.cuda_calls import Caller
from gpuvalidate.node.probes.probe import Probe

# The shares of the time after the copies at which these end. The tensor cores, which draw most power, get the rest.
MEMORY_ENDS, FP32_ENDS = 0.25, 0.5


class Task(NamedTuple):
    position: int  # in `steps`, where DONE means that its host copies are over
    steps: Steps
    seconds: float  # from when all devices are ready
    nvml_index: int | None
    cpus: set[int]  # those next to the GPU
    copies: bool


def run_device(probe: Probe, task: Task) -> DeviceRun:
    """All that was found, also if a call fails on the way."""
    found: dict[str, Any] = {}
    try:
        _work(probe, task, found)
    except CallFailed as failed:
        return DeviceRun(**found, failure=failed.failure)
    return DeviceRun(**found)


def _work(probe: Probe, task: Task, found: dict[str, Any]) -> None:
    """In the probe's child: run one device's round, and put each result into `found` as soon as it is known."""
    # Linux takes pinned memory from the NUMA node of the CPU that asks. A cpuset may forbid all of these.
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, task.cpus)
    cuda = Caller(probe)
    cuda("cuInit", 0)
    context = Context(cuda, 0)
    specs = found["specs"] = context.specs()
    patterns = Patterns(context)
    multipliers = {"fp32": Multiplier(context, FP32, specs.sms)}
    if specs.has_tensor_cores:
        multipliers["tensor"] = Multiplier(context, TENSOR, specs.sms)
    sensors = _sensors(probe, task.nvml_index)

    task.steps.reach(task.position, READY)
    task.steps.wait(probe, READY)
    end = time.monotonic() + task.seconds

    # One GPU at a time, because GPUs behind one PCIe switch share its uplink.
    task.steps.wait(probe, DONE, before=task.position)
    if task.copies:
        cuda.about = " in the host copies"
        found["host_copies"] = host_copies(patterns, sensors)
    task.steps.reach(task.position, DONE)
    task.steps.wait(probe, DONE)

    cuda.about = " in the memory test"
    memory = Memory(patterns, specs.integrated)
    _burn(cuda, memory, multipliers, sensors, end, found)
    cuda.about = ""
    context.release()


def _burn(
    cuda: Caller,
    memory: Memory,
    multipliers: dict[str, Multiplier],
    sensors: Sensors,
    end: float,
    found: dict[str, Any],
) -> None:
    """Test the memory and the arithmetic until the monotonic time `end`. All devices do this at the same time."""
    start = time.monotonic()
    memory.sweep(until=start + MEMORY_ENDS * (end - start))
    found["memory"] = memory.result()

    ends = dict.fromkeys(multipliers, end)
    if "tensor" in multipliers:
        ends["fp32"] = start + FP32_ENDS * (end - start)
    for name, multiplier in multipliers.items():
        cuda.about = f" in the {name} arithmetic"
        found[name] = multiplier.run(ends[name], meanwhile=sensors.sample)
    found["conditions"] = sensors.conditions()

    cuda.about = " in the memory test"
    memory.read_again()  # a weak cell may lose its bit only when it is hot
    found["memory"] = memory.result()


def _sensors(probe: Probe, index: int | None) -> Sensors:
    if index is not None and start_nvml(probe):
        return Sensors(probe, index)
    return Sensors(probe, None)
