"""Under --expect-idle, no process is left on the GPUs."""

import pytest
from msgspec.structs import replace

from gpuvalidate import Code, Examined, Fault, Findings, NotApplicable, Root, Settings, Unreadable, check
from gpuvalidate.advice.return_codes import EVERYTHING
from gpuvalidate.node.facts import recorded_or
from gpuvalidate.node.probes.nvml import GpuProcess, Nvml
from gpuvalidate.node.probes.probe import PROCESS_NAME
from gpuvalidate.node.probes.surroundings import sees_every_process
from gpuvalidate.node.process_names import process_name
from gpuvalidate.node.processes import COMM_LENGTH
from gpuvalidate.node.system import platform

from ..cuda.devices import Device, selected_devices
from ..driver.slurm_job import workload_names

LEAKED = Code(
    "health.leaked-process",
    "A process is still on a GPU that --expect-idle says is free. Most often a job that has ended left it behind.",
    action="restart-service",
)
MPS = ("nvidia-cuda-mps-server", "nvidia-cuda-mps-control")
DCGM = ("nv-hostengine", "dcgm-exporter", "nvvs")
DISPLAY = ("X", "Xorg", "Xorg.bin", "Xwayland", "gnome-shell")
SERVICES = {name[:COMM_LENGTH] for name in (*MPS, *DCGM, *DISPLAY, PROCESS_NAME)}
MOST_SHOWN = 8


@check(needs=EVERYTHING, expectations=["expect-idle"])
def idle(request: pytest.FixtureRequest, node: Root, settings: Settings, nvml_if_any: Nvml | None) -> Findings:
    """Under --expect-idle, no process is on the GPUs, apart from MPS, DCGM and the display server."""
    if not settings.expect_idle:
        raise NotApplicable("no --expect-idle")
    nvml: Nvml = request.getfixturevalue("nvml")
    devices = selected_devices(nvml, workload_names(node, settings, nvml))
    unknown = [device for device in devices if _may_hide_processes(node, device)]
    for device in devices:
        if leaked := _leaked_processes(node, device):
            yield _leak(device, leaked)
    for subject in dict.fromkeys(device.gpu.subject for device in devices if device not in unknown):
        yield Examined(subject)
    if unknown:
        raise Unreadable(f"NVML does not show us every process on {'; '.join(device.label for device in unknown)}")


def _leaked_processes(node: Root, device: Device) -> list[GpuProcess]:
    """Return the processes on the device, without the services that may stay there."""
    running = [_with_its_name(node, each) for each in device.instance.running]
    return [each for each in running if each.name[:COMM_LENGTH] not in SERVICES]


def _with_its_name(node: Root, process: GpuProcess) -> GpuProcess:
    """Return the process with its name on the node.

    NVML looks for the name in our own /proc, which need not be the node's.
    """
    if name := recorded_or(None, process_name, node, process.pid):
        return replace(process, name=name)
    return process


def _may_hide_processes(node: Root, device: Device) -> bool:
    """Whether NVML's list may be incomplete.

    NVML lists no process on WSL2, and none from another PID namespace. There, only used memory shows them.
    """
    instance = device.instance
    if instance.processes is None or recorded_or("linux", platform, node) != "linux":
        return True
    if len(instance.running) < max(instance.processes, instance.graphics_processes or 0):
        return True
    return device.holds_memory and not instance.running and not recorded_or(False, sees_every_process, node)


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
