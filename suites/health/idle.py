"""Under --expect-idle, no process is left on the GPUs."""

from msgspec.structs import replace

from gpuvalidate import Code, Examined, Fault, Findings, NotApplicable, Root, Settings, Unreadable, check
from gpuvalidate.advice.return_codes import EVERYTHING
from gpuvalidate.arguments import IfKnown, Lazy
from gpuvalidate.node.access.optional import if_recorded
from gpuvalidate.node.driver.layout import Driver
from gpuvalidate.node.probes.nvml import GpuProcess, Nvml
from gpuvalidate.node.probes.probe import PROCESS_NAME
from gpuvalidate.node.probes.surroundings import sees_every_process
from gpuvalidate.node.slurm.job import EPILOG, Job
from gpuvalidate.node.system.machine import platform
from gpuvalidate.node.system.process_names import process_name
from gpuvalidate.node.system.processes import COMM_LENGTH
from gpuvalidate.node.usage.allocations import slurm_job_of
from gpuvalidate.node.usage.idle_use import DISPLAY_SERVERS

from ..cuda.devices import Device, is_named, selected_devices
from ..cuda.held_memory import held_memory
from ..cuda.in_use import holds_page_cache, shows_unlisted_work
from ..driver.slurm_job import job_gpus, our_job, workload_names

MPS = ("nvidia-cuda-mps-server", "nvidia-cuda-mps-control")
DCGM = ("nv-hostengine", "dcgm-exporter", "nvvs")
MAY_STAY = (*MPS, *DCGM, *DISPLAY_SERVERS)
SERVICES = {name[:COMM_LENGTH] for name in (*MAY_STAY, PROCESS_NAME)}
MOST_SHOWN = 8

LEAKED = Code(
    "health.leaked-process",
    "A process is still on a GPU that --expect-idle says is free. Most often a job that has ended left it behind.",
    action="restart-service",
    kind="left-by-job",
    rule="It fails, and nothing is killed. --wait gives the process time to exit. A Slurm epilog ignores the"
    f" processes of other jobs. These programs may stay: {', '.join(MAY_STAY)}.",
)

_recorded_name = if_recorded(otherwise=None)(process_name)


@check(needs=EVERYTHING, expectations=["expect-idle"])
def idle(node: Root, settings: Settings, nvml: Lazy[Nvml], driver: Lazy[IfKnown[Driver]]) -> Findings:
    """Under --expect-idle, no process is on the GPUs, apart from MPS, DCGM and the display server.

    Nor is most of their memory held without a process.
    """
    if not settings.expect_idle:
        raise NotApplicable("no --expect-idle")
    devices = selected_devices(nvml(), workload_names(node, settings, nvml()))
    unknown = [device for device in devices if _may_hide_processes(node, device)]
    job = our_job(node, settings)
    uncertain = _maybe_another_jobs(node, settings, nvml(), devices)
    unplaced = []
    for device in devices:
        running = [each for each in _leaked_processes(node, device) if not _left_to_its_job(node, job, each)]
        leaked = running
        if job and device in uncertain:
            leaked = [each for each in running if _may_be_of(node, job, each)]
        if leaked:
            yield _leak(device, leaked)
        elif running:
            unplaced.append(device)
        elif device not in uncertain:
            yield from _held_memory(node, settings, driver(), device)
    for subject in dict.fromkeys(device.gpu.subject for device in devices if device not in unknown + unplaced):
        yield Examined(subject)
    if unknown:
        raise Unreadable(f"NVML does not show us every process on {'; '.join(device.label for device in unknown)}")
    if unplaced:
        labels = "; ".join(device.label for device in unplaced)
        raise Unreadable(f"a process is on {labels}, and Slurm's gres.conf does not tell whether that is this job's")


def _maybe_another_jobs(node: Root, settings: Settings, nvml: Nvml, devices: list[Device]) -> list[Device]:
    """Return the devices that were selected only because they may be our Slurm job's."""
    job = our_job(node, settings)
    if not job or bool(settings.gpus) != bool(job.hook):  # a hook selects with --gpus, and a job without it
        return []
    gpus = job_gpus(node, settings, nvml)
    in_doubt = [name for name in gpus.possible if name not in gpus.certain]
    return [device for device in devices if any(is_named(device, name) for name in in_doubt)]


@if_recorded(otherwise=True)
def _may_be_of(node: Root, job: Job, process: GpuProcess) -> bool:
    return slurm_job_of(node, process.pid) == job.id


@if_recorded(otherwise=False)
def _left_to_its_job(node: Root, job: Job | None, process: GpuProcess) -> bool:
    """Whether we run in one job's epilog, and the process belongs to another job, which has an epilog of its own."""
    if not job or job.hook != EPILOG:
        return False
    return slurm_job_of(node, process.pid) not in (None, job.id)


def _held_memory(node: Root, settings: Settings, driver: Driver | None, device: Device) -> Findings:
    """Yield a fault if over half of the device's memory is held, and no process runs on it."""
    used, total = device.instance.used_mib or 0, device.gpu.memory_mib
    if not total or used <= total / 2 or holds_page_cache(device.gpu):
        return
    if driver and (fault := held_memory(node, settings, driver, device)):
        yield fault


def _leaked_processes(node: Root, device: Device) -> list[GpuProcess]:
    """Return the processes on the device, without the services that may stay there."""
    running = [_with_its_name(node, each) for each in device.instance.running]
    return [each for each in running if each.name[:COMM_LENGTH] not in SERVICES]


def _with_its_name(node: Root, process: GpuProcess) -> GpuProcess:
    """Return the process with its name on the node.

    NVML looks for the name in our own /proc, which need not be the node's.
    """
    if name := _recorded_name(node, process.pid):
        return replace(process, name=name)
    return process


def _may_hide_processes(node: Root, device: Device) -> bool:
    """Whether NVML's list may be incomplete.

    NVML lists no process on WSL2, and none from another PID namespace. There, only used memory shows them.
    """
    instance = device.instance
    if instance.processes is None or platform(node) != "linux":
        return True
    if len(instance.running) < max(instance.processes, instance.graphics_processes or 0):
        return True
    if _leaked_processes(node, device) or not shows_unlisted_work(node, device.gpu, instance):
        return False
    return "graphics_processes" in device.gpu.declined or not sees_every_process(node)


def _leak(device: Device, processes: list[GpuProcess]) -> Fault:
    """Return the fault of a device that these processes are still on."""
    who = f"{_described(processes[0])} is"
    if len(processes) > 1:
        who = f"{_described(processes[0])} and {len(processes) - 1} more are"
    pids = ",".join(str(each.pid) for each in processes)
    return Fault(
        f"{who} still on {device.label}",
        evidence=[f"NVML lists {_described(each)}" for each in processes[:MOST_SHOWN]],
        fix=f"On the node, see whose it is: ps -o pid,user,lstart,cgroup,args -p {pids}. If its job has ended, kill it",
        code=LEAKED,
        subject=device.gpu.subject,
        heals=True,  # a process that frees much memory needs some seconds to exit
    )


def _described(process: GpuProcess) -> str:
    return f"{process.name or 'a process'} (pid {process.pid})"
