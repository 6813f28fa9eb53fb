"""The fixtures that give checks NVML's view of the GPUs."""

import contextlib

from msgspec.structs import replace

from gpuvalidate import Missing, NotApplicable, NotTried, Root, Settings, Unreadable
from gpuvalidate.arguments import IfKnown, Lazy, fixture
from gpuvalidate.node.driver.layout import Driver
from gpuvalidate.node.driver.libraries import CUDA, NVML
from gpuvalidate.node.kernel.loaded import LoadedModule
from gpuvalidate.node.probes.cuda import Cuda
from gpuvalidate.node.probes.nvml import Gpu, Nvml, chosen, identified, printed_survey
from gpuvalidate.node.probes.nvml_caller import is_forbidden
from gpuvalidate.node.probes.probe import WHEN_KEPT_OUT
from gpuvalidate.node.probes.surroundings import confidential_without_daemon
from gpuvalidate.node.probes.surveys import nvml_survey
from gpuvalidate.node.slurm.numbers import module_gpus
from gpuvalidate.node.system.machine import platform

from .probe_faults import NVML_API, kept_out, safe_library, start_fault
from .slurm_job import without_hidden_gpus

UNSAFE_TO_PROBE = (
    "this is a confidential virtual machine without nvidia-persistenced, so opening a GPU and closing it would make it"
    " unusable until a reset: start nvidia-persistenced first"
)


@fixture(probes=True)
def nvml_answer(node: Root, settings: Settings, module: Lazy[LoadedModule | None], driver: Lazy[Driver]) -> Nvml:
    """What NVML said, even if that is a failure. A replayed file may hold it as nvidia-smi printed it."""
    if printed := printed_survey(node):
        return completed_survey(node, settings, printed, has_module=True)
    has_module = bool(module())  # first: without it, a probe would try to load it
    return completed_survey(node, settings, _survey(node, settings, driver()), has_module)


def completed_survey(node: Root, settings: Settings, survey: Nvml, has_module: bool) -> Nvml:
    """Return a survey with what the node adds to it, and without the failures that mean nothing here."""
    if not has_module:
        # WSL2 and sandboxes pass on only some of the driver's calls, and the others fail with any code.
        survey = replace(survey, gpus=[replace(gpu, declined={}, unanswered=[]) for gpu in survey.gpus])
    if not all(gpu.address for gpu in survey.gpus):
        survey = replace(survey, gpus=identified(survey.gpus, module_gpus(node)))
    return without_hidden_gpus(node, settings, survey)


def _survey(node: Root, settings: Settings, driver: Driver) -> Nvml:
    """Probe NVML. Raises where that does not apply, or is not safe."""
    if platform(node) == "tegra":
        raise NotTried("Jetson has no full NVML")
    if settings.scope == "container" and not driver.find(NVML) and driver.path(CUDA):
        raise NotTried("this container was given libcuda without NVML")
    library = safe_library(NVML_API, node, settings, driver)
    if settings.scope == "node" and confidential_without_daemon(node):
        raise Unreadable(UNSAFE_TO_PROBE)
    return nvml_survey(node, library)


@fixture()
def nvml(node: Root, settings: Settings, nvml_answer: Nvml, driver: IfKnown[Driver]) -> Nvml:
    """NVML's view of every GPU that we may use. It has started, but a single GPU may have a `failure`."""
    return usable_survey(node, settings, driver, nvml_answer)


def usable_survey(node: Root, settings: Settings, driver: Driver | None, survey: Nvml) -> Nvml:
    """Return a survey with only the GPUs that we may use. Raises Missing if NVML did not start."""
    if survey.failure:
        raise Missing(start_fault(NVML_API, survey.failure, node, settings, driver))
    usable = [gpu for gpu in survey.gpus if not is_forbidden(gpu)]
    if settings.scope == "node" and len(usable) < len(survey.gpus):
        raise Unreadable(f"NVML may not open every GPU from here: {WHEN_KEPT_OUT}")
    if settings.scope == "node" and not usable and survey.refused:
        raise Unreadable(kept_out(survey.refused))
    return replace(survey, gpus=usable)


@fixture()
def gpus_asked(nvml_answer: IfKnown[Nvml]) -> bool:
    """Whether NVML got as far as the GPUs, so that the silence of one means something."""
    return bool(nvml_answer and nvml_answer.reached_gpus)


@fixture()
def nvml_gpus(settings: Settings, nvml: Nvml) -> list[Gpu]:
    """The GPUs that answer NVML, and that --gpus selects."""
    if not (gpus := [gpu for gpu in chosen(nvml.gpus, settings.gpus) if not gpu.failure]):
        raise NotTried("no GPU answers")
    return gpus


@fixture()
def nvml_or_cuda_gpus(nvml: Lazy[Nvml], cuda: Lazy[Cuda]) -> list[Gpu]:
    """Every GPU that NVML lists or, where there is no NVML as on Jetson, that CUDA lists."""
    with contextlib.suppress(NotApplicable):
        return nvml().gpus
    return cuda().as_gpus()
