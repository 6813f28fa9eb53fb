"""One device's share of a round: host copies, memory and arithmetic. This runs only in a probe's child.

Each device has a process of its own, since a process sees only one MIG instance.
"""

import contextlib
import os
import time
from typing import NamedTuple

from gpuvalidate.load.arithmetic import Multiplier
from gpuvalidate.load.context import Context
from gpuvalidate.load.copies import host_copies, link_during_a_copy
from gpuvalidate.load.found import Found
from gpuvalidate.load.memory import Memory
from gpuvalidate.load.patterns import Patterns
from gpuvalidate.load.problems import FP32, TENSOR
from gpuvalidate.load.results import DeviceRun
from gpuvalidate.load.sensors import Sensors, start_nvml
from gpuvalidate.load.steps import COPIED, DONE, READY, Steps
from gpuvalidate.node.probes.cuda_calls import Caller
from gpuvalidate.node.probes.probe import Probe

# The shares of the time after the copies at which these end. The tensor cores, which draw most power, get the rest.
MEMORY_ENDS, FP32_ENDS = 0.15, 0.4


class Task(NamedTuple):
    position: int  # in `steps`
    steps: Steps
    seconds: float  # from when all devices are ready
    nvml_index: int | None
    cpus: set[int]  # those next to the GPU
    copies: bool
    sharing: int  # how many devices have this one's memory, with itself


def run_device(probe: Probe, found: Found[DeviceRun], task: Task) -> None:
    """Run one device's round."""
    # Linux takes pinned memory from the NUMA node of the CPU that asks. A cpuset may forbid all of these.
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, task.cpus)
    cuda = Caller(probe)
    cuda("cuInit", 0)
    context = Context(cuda, 0)
    specs = context.specs()
    found.add(specs=specs)
    patterns = Patterns(context)
    multipliers = {"fp32": Multiplier(context, FP32, specs.sms)}
    if specs.has_tensor_cores:
        multipliers["tensor"] = Multiplier(context, TENSOR, specs.sms)
    sensors = _sensors(probe, task.nvml_index)

    task.steps.reach(task.position, READY)
    task.steps.wait(probe, READY)
    end = time.monotonic() + task.seconds

    # One GPU at a time, because GPUs behind one PCIe switch share its uplink.
    task.steps.wait(probe, COPIED, before=task.position)
    if task.copies:
        cuda.about = " in the host copies"
        host_copies(patterns, sensors, found)
    cuda.about = " in the memory test"
    free_bytes = context.free_bytes()  # now, while no device that shares this memory has taken its part
    task.steps.reach(task.position, COPIED)
    task.steps.wait(probe, COPIED)

    memory = Memory(patterns, free_bytes, task.sharing, specs.integrated)
    _burn(cuda, memory, multipliers, sensors, end, found)
    if task.copies:
        cuda.about = " in the host copies"
        found.add(link_after=link_during_a_copy(context, memory.buffers[0], sensors))
    task.steps.reach(task.position, DONE)
    cuda.about = ""
    context.release()


def _burn(
    cuda: Caller,
    memory: Memory,
    multipliers: dict[str, Multiplier],
    sensors: Sensors,
    end: float,
    found: Found[DeviceRun],
) -> None:
    """Test the memory and the arithmetic until the monotonic time `end`. All devices do this at the same time."""
    start = time.monotonic()
    memory.sweep(until=start + MEMORY_ENDS * (end - start))
    found.add(memory=memory.result())

    ends = dict.fromkeys(multipliers, end)
    if "tensor" in multipliers:
        ends["fp32"] = start + FP32_ENDS * (end - start)

    def read_sensors() -> None:
        if sensors.sample():
            found.add(conditions=sensors.conditions())

    def check_memory() -> None:
        if memory.mismatch() and not found.so_far.is_wrong:
            found.add(memory=memory.result())

    for name, multiplier in multipliers.items():
        cuda.about = f" in the {name} arithmetic"
        found.add(**{name: multiplier.run(memory, ends[name], during=read_sensors, after=check_memory)})
        found.add(memory=memory.result())

    cuda.about = " in the memory test"
    memory.read_again()  # a weak cell may lose its bit only when it is hot
    found.add(memory=memory.result())


def _sensors(probe: Probe, index: int | None) -> Sensors:
    if index is not None and start_nvml(probe):
        return Sensors(probe, index)
    return Sensors(probe, None)
