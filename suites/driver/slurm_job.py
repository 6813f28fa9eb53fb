"""A run for a Slurm job: which GPUs are the job's, and which its cgroup hides. Only node scope needs this."""

from msgspec.structs import replace

from gpuvalidate import Root, Settings, Unreadable
from gpuvalidate.node.kernel.loaded import DriverGpu
from gpuvalidate.node.probes.nvml import Nvml, identified, unknown_names
from gpuvalidate.node.probes.nvml_caller import is_forbidden
from gpuvalidate.node.slurm.job import Job, JobGpus, agreed, readings, slurm_job
from gpuvalidate.node.slurm.numbers import as_nvml_counts, module_gpus, slurm_numberings

NO_GPUS = JobGpus((), ())


def our_job(node: Root, settings: Settings) -> Job | None:
    """Return the Slurm job that we run for. None outside one, and in container scope."""
    if settings.scope != "node":
        return None
    return slurm_job(node)


def without_hidden_gpus(node: Root, settings: Settings, nvml: Nvml) -> Nvml:
    """Return NVML's answer with the GPUs that the job's cgroup hides moved from `gpus` to `hidden`."""
    job = our_job(node, settings)
    if not job or nvml.failure:
        return nvml
    held = module_gpus(node)
    hidden = [gpu.address for gpu in held if _is_denied(gpu, nvml)]
    if not hidden or len(held) - len(hidden) < _least_gpus(job):
        return nvml  # if the job is denied one of its own, it cannot be judged
    ours = [gpu for gpu in nvml.gpus if gpu.address not in hidden]
    ours = identified(ours, [gpu for gpu in held if gpu.address not in hidden])
    return replace(nvml, gpus=ours, hidden=hidden, refused=wrongly_refused(node, settings, nvml.refused))


def wrongly_refused(node: Root, settings: Settings, refused: dict[str, str]) -> dict[str, str]:
    """Return the refused device files without those of other jobs' GPUs, which explain no failure of ours."""
    if not refused or not (job := our_job(node, settings)):
        return refused
    files = [f"/dev/nvidia{gpu.minor}" for gpu in module_gpus(node)]
    of_others = [path for path in files if refused.get(path) == "EPERM"]
    if len(files) - len(of_others) < _least_gpus(job):
        return refused
    return {path: error for path, error in refused.items() if path not in of_others}


def job_gpus(node: Root, settings: Settings, nvml: Nvml) -> JobGpus:
    """Return the GPUs of the job that we run for. There are none outside a job, or if the node lacks them."""
    if not (job := our_job(node, settings)):
        return NO_GPUS
    held = module_gpus(node)
    if not held:  # as on WSL2
        return agreed([job.gpus])
    found = readings(job.gpus, slurm_numberings(node) or [as_nvml_counts(held)], nvml.gpus)
    if nvml.hidden:
        gpus = _within_the_cgroup(job, found, [gpu.address for gpu in held if gpu.address not in nvml.hidden], nvml)
    else:
        gpus = agreed(found)
    # The address of a GPU in MIG mode does not say which instance is the job's.
    divided = {gpu.address for gpu in nvml.gpus if len(gpu.instances) > 1}
    return gpus._replace(certain=tuple(name for name in gpus.certain if name not in divided))


def _within_the_cgroup(job: Job, found: list[list[str]], allowed: list[str], nvml: Nvml) -> JobGpus:
    """The cgroup knows better than the config. But it also allows the GPUs that Slurm does not manage."""
    uuids = [name for name in job.gpus if not name.isdecimal()]
    named = {gpu.address for gpu in nvml.gpus if any(map(gpu.is_named, uuids))}
    others = [address for address in allowed if address not in named]
    if len(others) == len(job.gpus) - len(uuids):
        return agreed([uuids + others])
    listed = {*allowed, *(name for name in uuids if any(gpu.is_named(name) for gpu in nvml.gpus))}
    if fitting := [names for names in found if listed.issuperset(names)]:
        return agreed(fitting)
    return JobGpus(certain=(), possible=tuple(allowed))


def workload_names(node: Root, settings: Settings, nvml: Nvml) -> tuple[str, ...]:
    """Return the GPUs that may get a kernel, as --gpus names them. No names mean all that NVML lists."""
    job = our_job(node, settings)
    if settings.gpus or not job or job.hook:
        return settings.gpus
    names = job_gpus(node, settings, nvml).possible
    if not names or unknown_names(nvml.gpus, names):
        raise Unreadable(f"Slurm gave this job the GPU {', '.join(job.gpus)}, which NVML does not list")
    return names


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
