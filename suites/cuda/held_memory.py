"""Memory that stays in use on a GPU on which no process runs."""

import shlex

from gpuvalidate import GPU, Code, Fault, Root, Settings
from gpuvalidate.advice.return_codes import EVERYTHING
from gpuvalidate.node.access.optional import if_known
from gpuvalidate.node.driver.layout import Driver
from gpuvalidate.node.driver.libraries import NVML
from gpuvalidate.node.kernel.holders import Holder, device_holders
from gpuvalidate.node.kernel.loaded import known_driver_gpus
from gpuvalidate.node.probes.nvml import Nvml
from gpuvalidate.node.probes.probe import PROCESS_NAME, library_to_probe
from gpuvalidate.node.probes.stuck import process_age
from gpuvalidate.node.probes.surveys import SECONDS_BETWEEN_LOOKS, later_nvml_survey
from gpuvalidate.node.system.processes import COMM_LENGTH
from gpuvalidate.text import some_of

from .devices import Device, selected_devices
from .in_use import holds_page_cache, lists_every_user

LOOKS = 4  # a process needs time to start or to give its memory back
JUST_STARTED = 10  # seconds
MPS_SERVER = "nvidia-cuda-mps-server"[:COMM_LENGTH]
# These open every GPU, and take none of its memory.
BYSTANDERS = {name[:COMM_LENGTH] for name in ("nvidia-persistenced", "nv-fabricmanager", "nvidia-smi", PROCESS_NAME)}
MOST_NAMED = 8

HELD = Code(
    "cuda.memory-held",
    "No process runs on the GPU, yet its memory is in use and cannot be allocated. Most often the child of a job that"
    " has ended still has its device file open.",
    action="restart-service",
    kind="left-by-job",
    rule="It fails when the test kernel runs out of memory, or under --expect-idle when over half of the memory is"
    f" held. NVML must list no process for {(LOOKS - 1) * SECONDS_BETWEEN_LOOKS:g} seconds. A GPU counts as busy"
    f" instead if an MPS server, or a process under {JUST_STARTED} seconds old, has it open. It needs node scope and"
    " the host's PID namespace, since NVML may hide processes elsewhere. --expect-idle leaves out GH200 and GB200,"
    " whose page cache counts as used.",
)


def held_memory(node: Root, settings: Settings, driver: Driver, device: Device) -> Fault | None:
    """Return the fault of a device whose memory is held by no process. None if somebody may be at work on it."""
    if not lists_every_user(node, settings, device.gpu) or not _is_held_by_nobody(device):
        return None
    for look in range(LOOKS):
        later = seen_again(node, driver, device, look)
        if not later or not _is_held_by_nobody(later):
            return None
    path = _device_file(node, device)
    holders = [each for each in device_holders(node, path) if each.name not in BYSTANDERS]
    if any(_is_at_work(node, holder) for holder in holders):
        return None
    return _fault(device, path, holders)


def seen_again(node: Root, driver: Driver, device: Device, look: int) -> Device | None:
    """Return the device as NVML shows it at a later look, or None if it does not. Look 0 comes at once."""
    nvml = _later_survey(node, driver, look)
    if not nvml:
        return None
    return next((each for each in selected_devices(nvml, ()) if each.instance.uuid == device.instance.uuid), None)


@if_known(otherwise=None)
def _later_survey(node: Root, driver: Driver, look: int) -> Nvml | None:
    if library := library_to_probe(node, driver, NVML, False):
        return later_nvml_survey(node, library, look)
    return None


def _is_held_by_nobody(device: Device) -> bool:
    """MIG instances can share memory, so a process on any of the GPU's counts."""
    if not device.holds_memory or "graphics_processes" in device.gpu.declined:
        return False
    return all(each.processes == 0 and not each.graphics_processes for each in device.gpu.instances)


def _device_file(node: Root, device: Device) -> str:
    """Return the GPU's device file or, if that is not known, the one that every user of a GPU opens."""
    for gpu in known_driver_gpus(node):
        if gpu.address == device.gpu.address and gpu.minor is not None:
            return f"/dev/nvidia{gpu.minor}"
    return "/dev/nvidiactl"


def _is_at_work(node: Root, holder: Holder) -> bool:
    """Whether the process may hold the memory by right, although NVML does not list it."""
    age = process_age(node, holder.pid)
    return holder.name == MPS_SERVER or (age is not None and age < JUST_STARTED)


def _fault(device: Device, path: str, holders: list[Holder]) -> Fault:
    used = f"{device.instance.used_mib} MiB"
    summary = f"{device.label} runs no process, yet {used} of its memory are held"
    opened = f"we see no process that holds {path} open, apart from NVIDIA's own"
    first_step = f"As root, look for one: fuser -v {path}"
    if holders:
        who = some_of([f"{each.name} (pid {each.pid})" for each in holders], MOST_NAMED)
        pids = ",".join(str(each.pid) for each in holders)
        opened = f"{path} is held open by {who}"
        summary += f": {opened}"
        first_step = f"See whose they are: ps -o pid,user,lstart,cgroup,args -p {pids}. Kill those whose job has ended"
    if holds_page_cache(device.gpu):
        first_step += ". Linux's page cache can fill this GPU too, so drop it: sync; sysctl vm.drop_caches=1"
    reset = f"nvidia-smi --gpu-reset -i {shlex.quote(device.gpu.selector)}"
    return Fault(
        summary,
        evidence=[f"NVML lists no process, and {used} in use", opened],
        fix=f"{first_step}. If the memory stays held, drain the node, then: {reset} (or reboot)",
        code=HELD,
        subject=device.gpu.subject,
        needs=EVERYTHING,
        breaks=GPU,
        heals=True,
        action=None if holders else "reset-gpu",
    )
