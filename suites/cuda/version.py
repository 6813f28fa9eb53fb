"""The driver and the GPUs can run the CUDA version that workloads need."""

from gpuvalidate import (
    LIBRARIES,
    Caution,
    Code,
    Examined,
    Fault,
    Findings,
    Gpu,
    NotApplicable,
    Root,
    Settings,
    Unreadable,
    check,
)
from gpuvalidate.arguments import IfKnown, IfRecorded, Lazy
from gpuvalidate.node.access.facts import NotRecorded
from gpuvalidate.node.driver.containers import other_containers
from gpuvalidate.node.driver.cuda_releases import MINOR_COMPATIBLE_SINCE, Release, dotted, first_branch_with, release_of
from gpuvalidate.node.driver.layout import Driver
from gpuvalidate.node.driver.libraries import CUDA
from gpuvalidate.node.kernel.generations import Generation, generation_of, generation_with
from gpuvalidate.node.kernel.pci import PciDevice
from gpuvalidate.node.probes.cuda import Cuda
from gpuvalidate.node.probes.nvml import Nvml
from gpuvalidate.node.system.machine import version_key

TOO_OLD = Code(
    "cuda.driver-too-old",
    "The driver predates the major CUDA version that --cuda-version asks for.",
    action="reconfigure",
    rule=f"It fails. So does an older minor version before CUDA {MINOR_COMPATIBLE_SINCE}, which brought minor-version"
    " compatibility. A forward-compatible libcuda counts if every --container-root and --pid has one.",
)
MINOR = Code(
    "cuda.minor-version-compatibility",
    "The driver has the major CUDA version that --cuda-version asks for, but an older minor one. Programs run, unless"
    " they need newer PTX or newer driver features.",
    action="reconfigure",
    rule="It only warns.",
)
GPU_DROPPED = Code(
    "cuda.gpu-too-old",
    "The CUDA version that --cuda-version asks for no longer supports this GPU.",
    action="reconfigure",
    rule="It fails, since no driver would help.",
)
GPU_NEWER = Code(
    "cuda.gpu-too-new",
    "The CUDA version that --cuda-version asks for predates this GPU. Only programs that carry PTX can run.",
    action="reconfigure",
    rule="It only warns.",
)


@check(needs=LIBRARIES, expectations=["cuda-version"], reads=["library-path", "container-root", "pid"])
def version(
    node: Root,
    settings: Settings,
    nvml: IfKnown[Nvml],
    nvml_answer: IfKnown[Nvml],
    cuda_answer: IfKnown[Cuda],
    gpus: Lazy[IfRecorded[list[PciDevice]]],
    driver: Lazy[IfRecorded[Driver]],
) -> Findings:
    """The driver and each GPU's generation support --cuda-version."""
    if not settings.cuda_version:
        raise NotApplicable("no --cuda-version")
    numbers = (*version_key(settings.cuda_version), 0)
    wanted = (numbers[0], numbers[1])

    on_bus = gpus()
    models = _models(settings, on_bus or [], nvml)
    for model, generation in models.items():
        if generation.last_cuda and wanted[0] > generation.last_cuda:
            yield _gpu_dropped(wanted, model, generation)
            return  # no driver would help
        if wanted < generation.first_cuda:
            yield _gpu_newer(wanted, model, generation)

    driver_version = _driver_version(driver(), nvml_answer)
    supported = _supported_release(node, settings, driver_version, nvml_answer, cuda_answer)
    yield Examined()
    if wanted > supported:
        yield _driver_older(wanted, supported, driver_version, models)
    if on_bus is None and not models:
        raise NotRecorded("the file does not hold the GPUs' generation")


def _models(settings: Settings, gpus: list[PciDevice], nvml: Nvml | None) -> dict[str, Generation]:
    """The generation of each model whose generation is known: from NVML, or else from the PCI bus."""
    models = {}
    if nvml:
        models = _models_in_nvml([gpu for gpu in nvml.working if gpu.is_among(settings.gpus)])
    if not models and settings.scope == "node":
        models = {f"PCI device 10de:{device.device_id:04x}": generation_of(device.device_id) for device in gpus}
    return {model: generation for model, generation in models.items() if generation}


def _models_in_nvml(gpus: list[Gpu]) -> dict[str, Generation | None]:
    """Return each model's generation, by its compute capability or else its PCI id. None for an unknown one."""
    models = {}
    for gpu in gpus:
        model = gpu.name or gpu.label
        if gpu.capability:
            models[model] = generation_with(gpu.capability)
        elif gpu.device_id:
            models[model] = generation_of(gpu.device_id)
    return models


def _driver_version(driver: Driver | None, nvml: Nvml | None) -> str | None:
    if driver:
        return driver.version
    if nvml:
        return nvml.driver_version
    raise NotRecorded("the file holds neither the driver's libraries nor an answer from NVML")


def _supported_release(
    node: Root, settings: Settings, driver_version: str | None, nvml: Nvml | None, cuda: Cuda | None
) -> Release:
    """The newest CUDA release that the driver supports."""
    own = (cuda and cuda.version) or (nvml and nvml.cuda_version) or release_of(driver_version)
    if not own:
        raise Unreadable(f"cannot tell which CUDA version driver {driver_version or '(unknown version)'} supports")
    # A container may bring a forward-compatible libcuda of its own.
    theirs = [release_of(container.version_of(CUDA)) or own for container in other_containers(node, settings)]
    return max(own, min(theirs, default=own))


def _gpu_dropped(wanted: Release, model: str, generation: Generation) -> Fault:
    """Return the fault of a GPU that is too old for the wanted CUDA release."""
    return Fault(
        f"CUDA {dotted(wanted)} does not support the {model}",
        evidence=[f"{model} is a {generation.name} GPU, supported up to CUDA {generation.last_cuda}.x"],
        fix=f"Use a CUDA {generation.last_cuda} build of the workload on this node",
        code=GPU_DROPPED,
    )


def _gpu_newer(wanted: Release, model: str, generation: Generation) -> Caution:
    """Return the warning for a GPU that is newer than the wanted CUDA release."""
    first = dotted(generation.first_cuda)
    return Caution(
        f"CUDA {dotted(wanted)} has no native code for the {model}",
        evidence=[f"{model} is a {generation.name} GPU, supported from CUDA {first}"],
        fix=f"Use a build of the workload for CUDA {first} or later",
        code=GPU_NEWER,
    )


def _driver_older(
    wanted: Release, supported: Release, driver_version: str | None, models: dict[str, Generation]
) -> Fault:
    """Return the finding for a driver that is older than the wanted release. Within one major version it warns."""
    asked = f"CUDA {dotted(wanted)}"
    evidence = [f"driver {driver_version or 'here'} supports CUDA {dotted(supported)}"]
    first_with_it = first_branch_with(wanted)
    last_for_the_gpus = min((each.last_branch for each in models.values() if each.last_branch), default=None)
    needed = f"a branch that supports {asked}"
    if first_with_it:
        needed = f"branch {first_with_it} or later"

    rebuild = f"a CUDA {dotted(supported)} build of the workload"
    if not last_for_the_gpus:
        fix = f"Drain the node and upgrade its driver to {needed}, or use {rebuild}"
    elif first_with_it and first_with_it <= last_for_the_gpus:
        fix = (
            f"Drain the node and upgrade its driver to branch {last_for_the_gpus}, the last for its GPUs,"
            f" or use {rebuild}"
        )
    else:
        fix = f"Use {rebuild}. Do not upgrade the driver: branch {last_for_the_gpus} is the last for this node's GPUs"
    if wanted[0] == supported[0] >= MINOR_COMPATIBLE_SINCE:
        return Caution(f"{asked} runs here only by minor-version compatibility", evidence=evidence, fix=fix, code=MINOR)
    return Fault(f"The driver is too old for {asked}, which needs {needed}", evidence=evidence, fix=fix, code=TOO_OLD)
