"""NVML answers, and for every GPU."""

from gpuvalidate import (
    DEVICES,
    GPU,
    MODULE,
    SOME_GPU,
    Caution,
    Code,
    Examined,
    Fault,
    Findings,
    NotApplicable,
    Note,
    Root,
    Settings,
    check,
)
from gpuvalidate.arguments import IfKnown, Lazy
from gpuvalidate.inventory import Inventory, ListedGpu
from gpuvalidate.node.driver.layout import Driver
from gpuvalidate.node.probes.nvml import Gpu, Nvml, chosen

from .silent_gpus import silent_gpus
from .slurm_job import job_gpus

ALLOCATION = Code(
    "driver.container-gpu-count",
    "The container has fewer GPUs or MIG instances than --expect-gpus. More than that is a warning.",
    action="recreate-container",
)
MIG_WORDS = {None: "unsupported", False: "disabled", True: "enabled"}
# A counter's name in the inventory -> the GPU's field.
COUNTERS = {
    "pcie_replays": "pcie_replays",
    "ecc_corrected": "ecc_corrected",
    "ecc_uncorrected": "ecc_errors",
    "remapped_rows_corrected": "remapped_rows_corrected",
    "remapped_rows_uncorrected": "remapped_rows",
    "retired_pages": "retired_pages",
}


@check(
    needs=MODULE | DEVICES | GPU,
    breaks=GPU,
    owns=["driver.nvml-unloadable", "driver.nvml-hang", "driver.nvml-crash", "driver.nvml-error"],
)
def nvml(node: Root, settings: Settings, nvml: Nvml, driver: IfKnown[Driver]) -> Findings:
    """NVML starts, and every GPU that the module holds answers it."""
    yield Inventory(gpus=[_listed(gpu) for gpu in nvml.working])
    if not driver:
        yield from _versions(nvml)
    if nvml.is_partial:
        yield Note(f"the file lists {len(nvml.gpus)} of {nvml.attached} GPUs")
    for gpu in nvml.gpus:
        if gpu.is_among(settings.gpus):
            yield Examined(gpu.subject)
    yield from silent_gpus(node, settings, driver, nvml)


def _listed(gpu: Gpu) -> ListedGpu:
    """Return the GPU's entry in the report's inventory."""
    return ListedGpu(
        index=gpu.index,
        address=gpu.address,
        uuid=gpu.uuid,
        name=gpu.name,
        mig=MIG_WORDS[gpu.mig],
        mig_instances=[each.uuid for each in gpu.instances if gpu.mig],
        persistence=gpu.persistence,
        serial=gpu.serial,
        vbios=gpu.vbios,
        power_limit_watts=gpu.power_limit_watts,
        nvlinks_up=_nvlinks_up(gpu),
        pcie_generation=gpu.pcie_max_generation,  # the current one drops whenever the GPU is idle
        pcie_width=gpu.pcie_width,
        counters=_counters(gpu),
    )


def _counters(gpu: Gpu) -> dict[str, int]:
    counters = {name: count for name, field in COUNTERS.items() if (count := getattr(gpu, field)) is not None}
    return counters | {f"nvlink_{kind}": count for kind, count in (gpu.nvlink_errors or {}).items()}


def _nvlinks_up(gpu: Gpu) -> int | None:
    """Return how many NVLinks are up, or None if the GPU has none or does not tell."""
    if not gpu.nvlinks or "nvlinks" in gpu.declined:
        return None
    return sum(gpu.nvlinks)


def _versions(nvml: Nvml) -> Findings:
    """Yield the versions that other checks give where the driver's files are known."""
    if nvml.driver_version:
        yield Inventory(driver=nvml.driver_version)
    if nvml.cuda_version:
        yield Inventory(cuda="{}.{}".format(*nvml.cuda_version))


@check(expectations=["gpus"])
def selection(
    node: Root, settings: Settings, nvml: Lazy[IfKnown[Nvml]], nvml_or_cuda_gpus: Lazy[list[Gpu]]
) -> Findings:
    """Each GPU that --gpus names is there."""
    if not settings.gpus:
        raise NotApplicable("no --gpus")
    if (survey := nvml()) and (of_the_job := job_gpus(node, settings, survey).possible):
        yield Inventory(slurm_job_gpus=list(of_the_job))
    for gpu in chosen(nvml_or_cuda_gpus(), settings.gpus):
        yield Examined(gpu.subject)


@check(needs=MODULE | DEVICES | GPU, scope="container", expectations=["expect-gpus"])
def allocation(settings: Settings, nvml_or_cuda_gpus: Lazy[list[Gpu]]) -> Findings:
    """The container has as many GPUs or MIG instances as --expect-gpus says."""
    if (expected := settings.expect_gpus) is None:
        raise NotApplicable("no --expect-gpus")
    devices = [each.uuid for gpu in nvml_or_cuda_gpus() for each in gpu.instances]
    yield Examined()
    summary = f"The container has {len(devices)} GPUs or MIG instances, not {expected}"
    evidence = [f"--expect-gpus {expected}", f"the driver lists: {', '.join(devices) or 'none'}"]
    if len(devices) < expected:
        fix = "Recreate the container with that many. Time-sliced replicas of one GPU count as one"
        yield Fault(summary, evidence=evidence, fix=fix, code=ALLOCATION, subject=SOME_GPU)
    elif len(devices) > expected:
        fix = "Run it unprivileged and without NVIDIA_VISIBLE_DEVICES=all, so that it sees only its own GPUs"
        yield Caution(summary, evidence=evidence, fix=fix, code=ALLOCATION)
