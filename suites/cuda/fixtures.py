"""The fixtures that start CUDA, once that is safe."""

import pynvml

from gpuvalidate import Missing, NotApplicable, Root, Settings, Unreadable
from gpuvalidate.arguments import IfKnown, Lazy, fixture
from gpuvalidate.node.driver.layout import Driver
from gpuvalidate.node.driver.libraries import opened_by_cuda
from gpuvalidate.node.kernel.loaded import LoadedModule
from gpuvalidate.node.probes.cuda import SYSTEM_NOT_READY, Cuda
from gpuvalidate.node.probes.nvml import Nvml, chosen
from gpuvalidate.node.probes.probe import ProbedLibrary
from gpuvalidate.node.probes.surroundings import fabric_is_partitioned
from gpuvalidate.node.probes.surveys import cuda_survey

from ..driver.probe_faults import safe_library
from ..driver.silent_gpus import require_answers
from .confidential import require_persistence
from .start_faults import CUDA_API, cuda_fault, require_uvm


@fixture()
def libcuda(
    node: Root, settings: Settings, module: LoadedModule | None, driver: Driver, nvml: Lazy[Nvml]
) -> ProbedLibrary:
    """The library, once it is safe to start CUDA."""
    try:
        survey = nvml()  # where NVML hangs or fails, CUDA would only do the same
    except NotApplicable:
        pass
    else:
        _require_gpus_for_cuda(node, settings, driver, survey)
    library = safe_library(CUDA_API, node, settings, driver, *opened_by_cuda(driver.version))
    if module:
        require_uvm(node, settings, driver)
    return library


def _require_gpus_for_cuda(node: Root, settings: Settings, driver: Driver, nvml: Nvml) -> None:
    """Raises if NVML shows that starting CUDA would be of no use, or do harm."""
    if any(gpu.virtualization == pynvml.NVML_GPU_VIRTUALIZATION_MODE_HOST_VGPU for gpu in nvml.gpus):
        raise NotApplicable("a vGPU host runs no CUDA itself")
    if not nvml.working:  # CUDA would find none either, so loading nvidia_uvm for it cannot help
        require_answers(node, settings, driver, nvml)
    require_persistence(settings, nvml)


@fixture(probes=True)
def cuda_answer(node: Root, settings: Settings, libcuda: ProbedLibrary, nvml: IfKnown[Nvml]) -> Cuda:
    """What libcuda said, even if that is a failure."""
    visible = []
    if nvml and settings.gpus:
        visible = [each.uuid for gpu in chosen(nvml.gpus, settings.gpus) for each in gpu.instances]
    return cuda_survey(node, libcuda, ",".join(visible))


@fixture()
def cuda(node: Root, settings: Settings, driver: Driver, cuda_answer: Cuda, nvml: IfKnown[Nvml]) -> Cuda:
    """libcuda's view of the devices, once it has started."""
    if not (failure := cuda_answer.failure):
        return cuda_answer
    if failure.code == SYSTEM_NOT_READY and settings.scope == "node" and fabric_is_partitioned(node):
        raise NotApplicable("CUDA starts only on GPUs whose fabric partition is active (FABRIC_MODE)")
    raise Missing(cuda_fault(failure, node, settings, driver, nvml))


@fixture()
def cuda_for_workload(settings: Settings, cuda: Lazy[Cuda]) -> Cuda:
    """`cuda`. Under --require-workload, a node where CUDA does not apply is undecided."""
    try:
        return cuda()
    except NotApplicable as reason:
        if settings.require_workload:
            raise Unreadable(f"--require-workload, but no kernel can run: {reason}") from None
        raise
