"""The Slurm job that we run in."""

import os

from msgspec import Struct

from gpuvalidate.node.facts import fact
from gpuvalidate.node.root import Root

# slurmd gives these scripts the job's variables, but runs them outside the job.
OUTSIDE_THE_JOB = ("prolog_slurmd", "epilog_slurmd")
UUID_PREFIXES = ("GPU-", "MIG-")


class Job(Struct, frozen=True):
    """What Slurm's variables say of a job's GPUs on this node. Each is an index or a UUID."""

    gpus: list[str]


@fact
def slurm_job(root: Root) -> Job | None:
    """Return the job that we run in. None outside a job, and in one that was given no GPU."""
    if not os.environ.get("SLURM_JOB_ID") or os.environ.get("SLURM_SCRIPT_CONTEXT") in OUTSIDE_THE_JOB:
        return None
    if gpus := gpus_in_variables():
        return Job(gpus)
    return None


def gpus_in_variables() -> list[str]:
    """Return the GPUs of a job, of its prolog or of its epilog."""
    visible = _listed("CUDA_VISIBLE_DEVICES")
    # MIG instances are named only here. Slurm's own variables count each as a GPU.
    if any(name.startswith(UUID_PREFIXES) for name in visible):
        return visible
    # Under ConstrainDevices, CUDA_VISIBLE_DEVICES counts from 0. It comes last, for jobs that were given only MPS.
    return _listed("SLURM_STEP_GPUS") or _listed("SLURM_JOB_GPUS") or visible


def _listed(variable: str) -> list[str]:
    """Return the indexes and UUIDs in a variable. Words such as NoDevFiles and -1 mean that there is no GPU."""
    words = [word.strip() for word in os.environ.get(variable, "").split(",")]
    return [word for word in words if word.isdecimal() or word.startswith(UUID_PREFIXES)]
