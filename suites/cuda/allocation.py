"""Whom a scheduler has given a GPU to. They may open it at any moment."""

from gpuvalidate import Gpu, Root, Settings
from gpuvalidate.node.access.optional import if_known
from gpuvalidate.node.probes.nvml import Nvml
from gpuvalidate.node.slurm.job import readings
from gpuvalidate.node.slurm.numbers import module_gpus, slurm_numberings, usual_numberings
from gpuvalidate.node.usage.allocations import ANY_GPU, gpus_of_pods, gpus_of_slurm_jobs

from ..driver.slurm_job import job_gpus, our_job

_known_jobs = if_known(otherwise={})(gpus_of_slurm_jobs)


def given_to(node: Root, settings: Settings, gpu: Gpu, nvml: Nvml | None, *, by_name: bool = False) -> str | None:
    """Return the other pod or Slurm job that may have this GPU, in words, or None. Only for node scope.

    With `by_name`, a job does not count until a task of it shows which GPUs it has.
    """
    return _pod(node, gpu) or _slurm_job(node, settings, gpu, nvml or Nvml(), by_name)


def _pod(node: Root, gpu: Gpu) -> str | None:
    if not (pods := gpus_of_pods(node)):
        return None
    names = {str(gpu.index), gpu.uuid, *(instance.uuid for instance in gpu.instances)}
    names |= {f"nvidia{each.minor}" for each in module_gpus(node) if each.address == gpu.address}
    return next((pod for name, pod in pods.items() if name in names), None)


def _slurm_job(node: Root, settings: Settings, gpu: Gpu, nvml: Nvml, by_name: bool) -> str | None:
    ours = our_job(node, settings)
    if ours and any(map(gpu.is_named, job_gpus(node, settings, nvml).certain)):
        # Another job has it too only if Slurm shares it, and then under the same number.
        jobs = _known_jobs(node)
        jobs = {number: job for number, job in jobs.items() if number in ours.gpus}
    else:
        jobs = gpus_of_slurm_jobs(node)
    if by_name:
        jobs = {number: job for number, job in jobs.items() if number != ANY_GPU}
    return next((job for number, job in jobs.items() if number == ANY_GPU or _may_mean(node, number, gpu, nvml)), None)


def _may_mean(node: Root, number: str, gpu: Gpu, nvml: Nvml) -> bool:
    """Whether one of Slurm's numbers may stand for this GPU. One that we cannot place may stand for any."""
    numberings = slurm_numberings(node) or usual_numberings(module_gpus(node))
    found = readings([number], numberings, nvml.gpus)
    return not found or bool(gpu.mig) or any(gpu.address in names for names in found)
