"""The Slurm job that we run for, and its GPUs."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from gpuvalidate.node.access.facts import fact
from gpuvalidate.node.access.optional import if_recorded
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.probes.nvml import Gpu
from gpuvalidate.node.slurm.numbers import Numbering

# slurmd gives these scripts the job's variables. Only under PrologFlags=RunInJob are they in its cgroup too.
PROLOG, EPILOG = "prolog_slurmd", "epilog_slurmd"
UUID_PREFIXES = ("GPU-", "MIG-")


class Job(Struct, frozen=True):
    """What Slurm's variables say of a job's GPUs on this node. Each is one of Slurm's numbers, or a UUID."""

    gpus: list[str]
    id: str = ""
    hook: str = ""  # PROLOG or EPILOG, if we run in one


class JobGpus(NamedTuple):
    """A job's GPUs, as --gpus names them."""

    certain: tuple[str, ...]
    possible: tuple[str, ...]  # the certain ones, and those that may be another job's


@if_recorded(otherwise=None)
@fact
def slurm_job(root: Root) -> Job | None:
    """Return the job that we run in, or in whose prolog or epilog. None if there is none, or it was given no GPU."""
    job, gpus = os.environ.get("SLURM_JOB_ID"), gpus_in_variables()
    if not job or not gpus:
        return None
    if (context := os.environ.get("SLURM_SCRIPT_CONTEXT")) in (PROLOG, EPILOG):
        return Job(gpus, job, context)
    return Job(gpus, job)


def gpus_in_variables() -> list[str]:
    """Return the GPUs of a job, of its prolog or of its epilog."""
    visible = _listed("CUDA_VISIBLE_DEVICES")
    # MIG instances are named only here. Slurm's own variables count each as a GPU.
    if any(name.startswith(UUID_PREFIXES) for name in visible):
        return visible
    # Under ConstrainDevices, CUDA_VISIBLE_DEVICES counts from 0. It comes last, for jobs that were given only MPS.
    return _listed("SLURM_STEP_GPUS") or _listed("SLURM_JOB_GPUS") or visible


def _listed(variable: str) -> list[str]:
    """Return the numbers and UUIDs in a variable. Words such as NoDevFiles and -1 mean that there is no GPU."""
    words = [word.strip() for word in os.environ.get(variable, "").split(",")]
    return [word for word in words if word.isdecimal() or word.startswith(UUID_PREFIXES)]


def readings(given: Sequence[str], numberings: list[Numbering], gpus: Sequence[Gpu] = ()) -> list[list[str]]:
    """Return the given GPUs by address or UUID, once for each numbering that has them all.

    `gpus` is NVML's list, where it is known. It tells how many numbers a GPU in MIG mode takes.
    """
    found = []
    for numbering in numberings:
        addresses = dict(enumerate(_address_of_each_number(numbering, gpus)))
        names = [addresses.get(int(name)) if name.isdecimal() else name for name in given]
        if all(names):
            found.append([name for name in names if name])
    return found


def _address_of_each_number(numbering: Numbering, gpus: Sequence[Gpu]) -> list[str | None]:
    if not numbering.counts_instances:
        return numbering.addresses
    instances = {gpu.address: len(gpu.instances) for gpu in gpus if gpu.mig}
    return [address for address in numbering.addresses for _ in range(instances.get(address, 1))]


def agreed(found: list[list[str]]) -> JobGpus:
    """Return what some `readings` say together."""
    possible = tuple(dict.fromkeys(name for names in found for name in names))
    return JobGpus(tuple(name for name in possible if all(name in names for names in found)), possible)
