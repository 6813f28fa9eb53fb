"""The GPUs that Kubernetes or Slurm has given to someone else, who may start to use them at any moment."""

import contextlib
import os
import re
from typing import Any

from msgspec import Struct

from gpuvalidate.node.access.facts import Unreadable, fact
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.kubernetes.kubelet import (
    CHECKPOINT_LIMIT,
    GPU_RESOURCE,
    Kubelet,
    device_of,
    find_kubelet,
    read_checkpoint,
)
from gpuvalidate.node.slurm.config import find_config
from gpuvalidate.node.system.processes import command_line, pids_by_name

ANY_GPU = "*"
DRA_CHECKPOINT = "/plugins/gpu.nvidia.com/checkpoint.json"  # in the kubelet's home
UUID = re.compile(r"(?:GPU|MIG)-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
POD_IN_CGROUP = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})")  # systemd writes _ for -
SLURM_VARIABLE = re.compile(r"(?:^|\0)(SLURM_JOB_ID|SLURM_JOB_GPUS|SLURM_STEP_GPUS)=([^\0]*)")


class _PodEntry(Struct):
    PodUID: str = ""
    ResourceName: str = ""
    DeviceIDs: dict[str, list[str]] | list[str] | None = None  # by NUMA node since Kubernetes 1.20

    @property
    def devices(self) -> list[str]:
        if isinstance(self.DeviceIDs, dict):
            return [device_of(each) for ids in self.DeviceIDs.values() for each in ids]
        return [device_of(each) for each in self.DeviceIDs or ()]

    @property
    def gpus(self) -> list[str]:
        ours = [each for each in self.devices if GPU_RESOURCE.match(self.ResourceName) or UUID.match(each)]
        return [each.partition("/")[0] for each in ours]  # GKE calls an instance nvidia0/gi1


class _Allocations(Struct):
    PodDeviceEntries: list[_PodEntry] | None = None


class _CheckpointOfAllocations(Struct):
    Data: _Allocations


class _Consumer(Struct):
    uid: str = ""


class _ClaimStatus(Struct):
    reservedFor: list[_Consumer] | None = None


class _Claim(Struct):
    status: _ClaimStatus | None = None
    preparedDevices: Any = None  # their layout differs between the driver's releases


class _Claims(Struct):
    preparedClaims: dict[str, _Claim] | None = None


class _CheckpointOfClaims(Struct):
    v1: _Claims | None = None
    v2: _Claims | None = None


@fact
def gpus_of_pods(node: Root) -> dict[str, str]:
    """Who holds each GPU, such as "a DRA claim". A key is a UUID, or a name such as nvidia0."""
    if kubelet := find_kubelet(node):
        return _of_dra_claims(node, kubelet) | _of_pods(node, kubelet)
    return {}


@fact
def allocated_uuids(node: Root, checkpoint: str) -> list[str]:
    """The GPUs and MIG instances that the kubelet's checkpoint gives to pods. Some of those may have ended."""
    return sorted({each for entry in _pod_entries(node, checkpoint) for each in entry.devices if UUID.fullmatch(each)})


@fact
def pods_by_device(node: Root) -> dict[str, list[str]]:
    """The UIDs of all pods that were given each device, by the keys of `gpus_of_pods`. Some may have ended."""
    pods: dict[str, list[str]] = {}
    if not (kubelet := find_kubelet(node)):
        return pods
    for entry in _pod_entries(node, kubelet.checkpoint):
        for device in entry.gpus:
            pods.setdefault(device, []).append(entry.PodUID)
    for claim in _prepared_claims(node, kubelet):
        consumers = (claim.status and claim.status.reservedFor) or []
        for device in set(UUID.findall(str(claim.preparedDevices))):
            pods.setdefault(device, []).extend(each.uid for each in consumers)
    return pods


def _of_pods(node: Root, kubelet: Kubelet) -> dict[str, str]:
    """Return the pod that the kubelet gave each GPU to, by device id. Our own pod and ended ones are left out."""
    # The checkpoint keeps a pod that has ended until the next one gets a device.
    running = {uid for pid in _pids(node) for uid in _pods_of(node, pid)} or set(node.names(f"{kubelet.home}/pods"))
    ours = _pods_of(node, "self")
    holders: dict[str, str] = {}
    for entry in _pod_entries(node, kubelet.checkpoint):
        has_ended = bool(running) and entry.PodUID not in running and not _is_starting(node, kubelet, entry.PodUID)
        if has_ended or entry.PodUID in ours:
            continue
        holders |= dict.fromkeys(entry.gpus, f"pod {entry.PodUID}")
    return holders


def _is_starting(node: Root, kubelet: Kubelet, uid: str) -> bool:
    """A pod that waits for one of its volumes has no process yet, and nothing for containers in its directory.

    Nor has one that failed before it started, but the kubelet has taken that one's other volumes away.
    """
    directory = f"{kubelet.home}/pods/{uid}"
    return bool(node.glob(f"{directory}/volumes/*/*")) and "containers" not in node.names(directory)


def _pod_entries(node: Root, checkpoint: str) -> list[_PodEntry]:
    if (content := read_checkpoint(node, checkpoint, _CheckpointOfAllocations)) is None:
        return []
    return content.Data.PodDeviceEntries or []


def _pods_of(node: Root, pid: int | str) -> list[str]:
    return [uid.replace("_", "-") for uid in POD_IN_CGROUP.findall(_process_file(node, pid, "cgroup"))]


def _of_dra_claims(node: Root, kubelet: Kubelet) -> dict[str, str]:
    """NVIDIA's DRA driver lists only the claims that it has prepared. Their layout differs between its releases."""
    text = node.text(kubelet.home + DRA_CHECKPOINT, CHECKPOINT_LIMIT) or ""
    return dict.fromkeys(UUID.findall(text), "a DRA claim")


def _prepared_claims(node: Root, kubelet: Kubelet) -> list[_Claim]:
    content = read_checkpoint(node, kubelet.home + DRA_CHECKPOINT, _CheckpointOfClaims) or _CheckpointOfClaims()
    claims = content.v2 or content.v1 or _Claims()
    return list((claims.preparedClaims or {}).values())


@fact
def gpus_of_slurm_jobs(node: Root) -> dict[str, str]:
    """Which job holds each GPU, by its number. A job whose tasks we cannot see may have ANY_GPU."""
    if 1 not in _pids(node) and find_config(node):
        raise Unreadable("/proc hides the processes of Slurm's other jobs: run as root")
    with_a_step = _jobs_with_a_step(node)
    gpus_by_job = {job: {ANY_GPU} for job in with_a_step} | _gpus_in_tasks(node, with_a_step)
    gpus_by_job.pop(os.environ.get("SLURM_JOB_ID", ""), None)
    return {gpu: f"Slurm job {job}" for job, gpus in sorted(gpus_by_job.items()) for gpu in sorted(gpus)}


@fact
def slurm_job_of(node: Root, pid: int) -> str | None:
    """Return the id of the process's job, if that job is ours or still runs."""
    cgroup = _process_file(node, pid, "cgroup")
    if "slurm" in cgroup and (found := re.search(r"/job_([0-9]+)", cgroup)):
        return found[1]
    job: str | None = dict(SLURM_VARIABLE.findall(_process_file(node, pid, "environ"))).get("SLURM_JOB_ID")
    if job == os.environ.get("SLURM_JOB_ID") or job in _jobs_with_a_step(node):
        return job
    return None


def _jobs_with_a_step(node: Root) -> set[str]:
    """slurmstepd calls itself `slurmstepd: [12.batch]`."""
    titles = [" ".join(command_line(node, pid)) for pid in pids_by_name(node).get("slurmstepd", [])]
    return {job for title in titles for job in re.findall(r"^slurmstepd: \[(\d+)\.", title)}


def _gpus_in_tasks(node: Root, with_a_step: set[str]) -> dict[str, set[str]]:
    """The numbers of each job's GPUs, from the variables of its processes."""
    jobs: dict[str, set[str]] = {}
    wholly_known = set()
    for pid in _pids(node):
        cgroup = _process_file(node, pid, "cgroup")
        in_a_job = "slurm" in cgroup and "/job_" in cgroup
        if not (in_a_job or with_a_step):
            continue
        variables = dict(SLURM_VARIABLE.findall(_process_file(node, pid, "environ")))
        job = variables.pop("SLURM_JOB_ID", "")
        if job in with_a_step or (in_a_job and job.isdigit()):
            jobs.setdefault(job, set()).update(re.findall(r"\d+", " ".join(variables.values())))
            if "SLURM_JOB_GPUS" in variables:
                wholly_known.add(job)
    for job, gpus in jobs.items():
        if gpus and job not in wholly_known:  # it shows only its steps' GPUs, and may hold more
            gpus.add(ANY_GPU)
    return jobs


def _pids(node: Root) -> list[int]:
    return [pid for pids in pids_by_name(node).values() for pid in pids]


def _process_file(node: Root, pid: int | str, name: str) -> str:
    with contextlib.suppress(Unreadable):
        return node.text(f"/proc/{pid}/{name}") or ""
    return ""
