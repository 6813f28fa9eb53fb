"""The fixtures that start CUDA, once that is safe.

PYTEST_DONT_REWRITE: this module is imported with its suite, before pytest loads it as a plugin.
"""

import contextlib

import pynvml
import pytest

from gpuvalidate import Missing, NotApplicable, Root, Settings, Unreadable
from gpuvalidate.node.driver.layout import Driver
from gpuvalidate.node.driver.libraries import opened_by_cuda
from gpuvalidate.node.kernel.loaded import LoadedModule
from gpuvalidate.node.probes.cuda import SYSTEM_NOT_READY, Cuda
from gpuvalidate.node.probes.nvml import Nvml, chosen
from gpuvalidate.node.probes.probe import ProbedLibrary
from gpuvalidate.node.probes.surroundings import fabric_is_partitioned
from gpuvalidate.node.probes.surveys import cuda_survey

from ..driver.nvml_fixtures import NO_ANSWER
from ..driver.probe_faults import safe_library
from ..driver.silent_gpus import require_answers
from .confidential import require_persistence
from .start_faults import CUDA_API, cuda_fault, require_uvm


@pytest.fixture(scope="session")
def libcuda(
    request: pytest.FixtureRequest,
    node: Root,
    settings: Settings,
    module: LoadedModule | None,
    driver: Driver,
    nvml_if_any: Nvml | None,
) -> ProbedLibrary:
    """The library, once it is safe to start CUDA."""
    if not nvml_if_any:
        with contextlib.suppress(NotApplicable):
            request.getfixturevalue("nvml")  # where NVML hangs or fails, CUDA would only do the same
    elif any(gpu.virtualization == pynvml.NVML_GPU_VIRTUALIZATION_MODE_HOST_VGPU for gpu in nvml_if_any.gpus):
        raise NotApplicable("a vGPU host runs no CUDA itself")
    else:
        if not nvml_if_any.working:  # CUDA would find none either, so loading nvidia_uvm for it cannot help
            require_answers(node, settings, driver, nvml_if_any)
        require_persistence(settings, nvml_if_any)
    library = safe_library(CUDA_API, node, settings, driver, *opened_by_cuda(driver.version))
    if module:
        require_uvm(node, settings, driver)
    return library


@pytest.fixture(scope="session")
def cuda_answer(node: Root, settings: Settings, libcuda: ProbedLibrary, nvml_if_any: Nvml | None) -> Cuda:
    """What libcuda said, even if that is a failure."""
    visible = []
    if nvml_if_any and settings.gpus:
        visible = [each.uuid for gpu in chosen(nvml_if_any.gpus, settings.gpus) for each in gpu.instances]
    return cuda_survey(node, libcuda, ",".join(visible))


@pytest.fixture(scope="session")
def cuda_if_any(request: pytest.FixtureRequest, nvml_if_any: Nvml | None) -> Cuda | None:
    """`cuda_answer`, or None where libcuda could not be asked."""
    with contextlib.suppress(*NO_ANSWER):
        found: Cuda = request.getfixturevalue("cuda_answer")
        return found
    return None


@pytest.fixture(scope="session")
def cuda(node: Root, settings: Settings, driver: Driver, cuda_answer: Cuda, nvml_if_any: Nvml | None) -> Cuda:
    """libcuda's view of the devices, once it has started."""
    if not (failure := cuda_answer.failure):
        return cuda_answer
    if failure.code == SYSTEM_NOT_READY and settings.scope == "node" and fabric_is_partitioned(node):
        raise NotApplicable("CUDA starts only on GPUs whose fabric partition is active (FABRIC_MODE)")
    raise Missing(cuda_fault(failure, node, settings, driver, nvml_if_any))


@pytest.fixture(scope="session")
def cuda_for_workload(request: pytest.FixtureRequest, settings: Settings) -> Cuda:
    """`cuda`. Under --require-workload, a node where CUDA does not apply is undecided."""
    try:
        found: Cuda = request.getfixturevalue("cuda")
    except NotApplicable as reason:
        if settings.require_workload:
            raise Unreadable(f"--require-workload, but no kernel can run: {reason}") from None
        raise
    return found
