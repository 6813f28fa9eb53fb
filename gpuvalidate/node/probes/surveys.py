"""The facts that come from calling the driver. Each starts one or more probes."""

import functools
import time

from gpuvalidate.node.access.facts import fact
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.probes import cuda_calls, nvml_calls
from gpuvalidate.node.probes.cuda import Cuda, Launch, kernel_text
from gpuvalidate.node.probes.nvml import Nvml
from gpuvalidate.node.probes.probe import Probe, ProbedLibrary

SIDE_BY_SIDE = 4  # each context costs a few hundred MiB of the node's memory
SECONDS_BETWEEN_LOOKS = 1.0


@fact
def nvml_survey(node: Root, library: ProbedLibrary) -> Nvml:
    """What NVML says of every GPU."""
    return Probe(node, library, nvml_calls.survey).answer(Nvml)


@fact
def later_nvml_survey(node: Root, library: ProbedLibrary, look: int) -> Nvml:
    """What NVML says when it is asked again. Each look but number 0 comes after a pause."""
    if look:
        time.sleep(SECONDS_BETWEEN_LOOKS)
    return Probe(node, library, nvml_calls.survey).answer(Nvml)


@fact
def cuda_survey(node: Root, library: ProbedLibrary, visible: str) -> Cuda:
    """What libcuda says. It takes no context. `visible` is a CUDA_VISIBLE_DEVICES, or empty for all devices."""
    environment = {}
    if visible:
        environment["CUDA_VISIBLE_DEVICES"] = visible
    return Probe(node, library, cuda_calls.survey, environment).answer(Cuda)


@fact
def kernel_launches(node: Root, library: ProbedLibrary, devices: tuple[str, ...]) -> dict[str, Launch]:
    """The kernel's result on each device. After a hang, no more are started.

    Each device gets a child of its own, since a process sees only one MIG instance.
    """
    ask = functools.partial(cuda_calls.launch, ptx=kernel_text())
    launches: dict[str, Launch] = {}
    for start in range(0, len(devices), SIDE_BY_SIDE):
        batch = devices[start : start + SIDE_BY_SIDE]
        probes = {name: Probe(node, library, ask, {"CUDA_VISIBLE_DEVICES": name}) for name in batch}
        launches |= {name: probe.answer(Launch) for name, probe in probes.items()}
        if any(each.failure and each.failure.hung for each in launches.values()):
            break
    return launches
