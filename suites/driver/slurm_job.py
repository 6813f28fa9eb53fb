"""A run inside a Slurm job: which GPUs are the job's, and which its cgroup hides. Only node scope needs this."""

from msgspec.structs import replace

from gpuvalidate import Root, Settings, Unreadable
from gpuvalidate.node.facts import recorded_or
from gpuvalidate.node.kernel.loaded import DriverGpu, driver_gpus
from gpuvalidate.node.probes.nvml import Nvml
from gpuvalidate.node.probes.nvml_caller import is_forbidden
from gpuvalidate.node.slurm import Job, slurm_job


def without_hidden_gpus(node: Root, settings: Settings, nvml: Nvml) -> Nvml:
    """Return NVML's answer with the GPUs that the job's cgroup hides moved from `gpus` to `hidden`."""
    job = _job(node, settings)
    if not job or nvml.failure:
        return nvml
    held = _module_gpus(node)
    hidden = [gpu.address for gpu in held if _is_denied(gpu, nvml)]
    if len(held) - len(hidden) < _least_gpus(job):
        return nvml  # the job is denied one of its own, so it cannot be judged
    return replace(nvml, gpus=[gpu for gpu in nvml.gpus if gpu.address not in hidden], hidden=hidden)


def workload_names(node: Root, settings: Settings, nvml: Nvml) -> tuple[str, ...]:
    """Return the GPUs that may get a kernel, as --gpus names them. No names mean all that NVML lists."""
    job = _job(node, settings)
    if settings.gpus or not job:
        return settings.gpus
    if nvml.hidden and not any(name.startswith("MIG-") for name in job.gpus):
        return ()  # the cgroup knows better than the variables, whose order gres.conf can change
    names = tuple(_address_or_uuid(node, name, nvml) for name in job.gpus)
    for given, name in zip(job.gpus, names, strict=True):
        if not any(gpu.is_named(name) for gpu in nvml.gpus):
            raise Unreadable(f"Slurm gave this job the GPU {given}, which NVML does not list")
    return names


def _job(node: Root, settings: Settings) -> Job | None:
    """Return the Slurm job that we run in. None outside one, and in container scope."""
    if settings.scope != "node":
        return None
    return recorded_or(None, slurm_job, node)


def _module_gpus(node: Root) -> list[DriverGpu]:
    """Return the node's GPUs in the order in which NVML counts them outside any job."""
    return [gpu for gpu in recorded_or([], driver_gpus, node) if not gpu.excluded]


def _is_denied(held: DriverGpu, nvml: Nvml) -> bool:
    """Whether the job's cgroup denies this GPU.

    NVML either leaves such a GPU out, or lists it and refuses to open it.
    """
    if nvml.refused.get(f"/dev/nvidia{held.minor}") == "EPERM":
        return all(gpu.address != held.address for gpu in nvml.working)
    return any(gpu.address == held.address and is_forbidden(gpu) for gpu in nvml.gpus)


def _least_gpus(job: Job) -> int:
    """Return how many GPUs the job must be able to open. Its MIG instances may all be on one."""
    whole = {name for name in job.gpus if not name.startswith("MIG-")}
    return max(len(whole), 1)


def _address_or_uuid(node: Root, name: str, nvml: Nvml) -> str:
    """Return a name that stays right when NVML has left a GPU out, and so counts differently."""
    held = _module_gpus(node)
    if name.isdecimal() and int(name) < len(held) and not nvml.hidden:
        return held[int(name)].address
    return name
