"""Which devices may get a CUDA context, and which are busy with other people's work."""

from typing import NamedTuple

import pynvml

from gpuvalidate import Root, Settings, Unreadable
from gpuvalidate.node.access.optional import if_recorded
from gpuvalidate.node.probes.answers import Failure
from gpuvalidate.node.probes.cuda import DEVICE_UNAVAILABLE, INVALID_DEVICE, OUT_OF_MEMORY, Cuda
from gpuvalidate.node.probes.nvml import Gpu, Instance, Nvml
from gpuvalidate.node.system.machine import platform, variable

from ..driver.slurm_job import workload_names
from .allocation import given_to
from .in_use import IDLE_MIB, is_in_use

EXCLUSIVE = (pynvml.NVML_COMPUTEMODE_EXCLUSIVE_THREAD, pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS)


class Device(NamedTuple):
    """What a kernel runs on: a whole GPU, or one of its MIG instances."""

    gpu: Gpu
    instance: Instance

    @property
    def label(self) -> str:
        if self.gpu.mig:
            return f"{self.instance.uuid} of {self.gpu.label}"
        return self.gpu.label

    @property
    def uuids(self) -> list[str]:
        """The GPU's and, under MIG, the instance's."""
        if self.gpu.mig:
            return [str(self.gpu.uuid), self.instance.uuid]
        return [str(self.gpu.uuid)]

    @property
    def holds_memory(self) -> bool:
        """Whether more of its memory is in use than on an idle device."""
        return (self.instance.used_mib or 0) > IDLE_MIB

    def is_crowded_out(self, failure: Failure) -> bool:
        """Whether a launch failed because others hold the device's memory, or its one exclusive context."""
        if failure.code in (DEVICE_UNAVAILABLE, INVALID_DEVICE):  # driver 470 gives the second for the first
            return self.gpu.compute_mode in EXCLUSIVE
        if failure.code != OUT_OF_MEMORY:
            return False
        has_users = bool(self.instance.processes or self.instance.graphics_processes)
        return has_users or self.holds_memory or self.instance.used_mib is None


class DevicePlan(NamedTuple):
    """The selected devices, sorted by whether they are in use."""

    free: list[Device]
    busy: list[Device]
    reserved: list[tuple[Device, str]]  # idle, but our context would shut out the job that has it; with the reason
    unknown: list[tuple[Device, str]]  # with the reason


def plan_devices(node: Root, settings: Settings, cuda: Cuda, nvml: Nvml | None) -> DevicePlan:
    """Sort the selected devices by whether they are in use."""
    if not nvml:
        return DevicePlan(free=_devices_of_cuda(node, settings, cuda), busy=[], reserved=[], unknown=[])
    devices = _devices_of_nvml(node, settings, cuda, nvml)
    # A container's GPUs are its own to use. On WSL2 the desktop always holds memory, and NVML knows no processes.
    if settings.scope == "container" or platform(node) != "linux":
        return DevicePlan(free=devices, busy=[], reserved=[], unknown=[])
    plan = DevicePlan(free=[], busy=[], reserved=[], unknown=[])
    for device in devices:
        try:
            if is_in_use(node, settings, device.gpu, device.instance, for_a_moment=True):
                plan.busy.append(device)
            elif holder := _would_shut_out(node, settings, device.gpu, nvml):
                plan.reserved.append((device, f"allocated to {holder}"))
            else:
                plan.free.append(device)
        except Unreadable as error:
            plan.unknown.append((device, str(error)))
    return plan


@if_recorded(otherwise=None)
def _would_shut_out(node: Root, settings: Settings, gpu: Gpu, nvml: Nvml) -> str | None:
    """Return the pod or job that would be refused this GPU while we hold its one exclusive context, or None."""
    if gpu.compute_mode not in EXCLUSIVE:
        return None
    try:
        return given_to(node, settings, gpu, nvml)
    except Unreadable as error:
        raise Unreadable(f"it is in exclusive mode, and may have been given to a job: {error}") from None


def _devices_of_cuda(node: Root, settings: Settings, cuda: Cuda) -> list[Device]:
    """Return the selected devices where there is no NVML to list them."""
    gpus = [gpu for gpu in cuda.as_gpus() if gpu.is_among(settings.gpus)]
    if platform(node) == "tegra":  # Jetson's libcuda is only known to take indexes
        return [Device(gpu, Instance(str(gpu.index))) for gpu in gpus]
    return [Device(gpu, gpu.instances[0]) for gpu in gpus]


def _devices_of_nvml(node: Root, settings: Settings, cuda: Cuda, nvml: Nvml) -> list[Device]:
    """Return the selected GPUs and MIG instances, without those that CUDA_VISIBLE_DEVICES hides in a container."""
    devices = selected_devices(nvml, workload_names(node, settings, nvml))
    if settings.scope == "container" and (visible := variable(node, "CUDA_VISIBLE_DEVICES")) is not None:
        return [each for each in devices if each.instance.uuid in visible or cuda.lists(each.instance.uuid)]
    return devices


def selected_devices(nvml: Nvml, names: tuple[str, ...]) -> list[Device]:
    """Return the devices that the names select. No names select all."""
    devices = [Device(gpu, instance) for gpu in nvml.working for instance in gpu.instances]
    return [each for each in devices if not names or any(is_named(each, name) for name in names)]


def is_named(device: Device, name: str) -> bool:
    """Whether this name selects the device. The name of one MIG instance does not select its neighbours."""
    if name.lower().startswith("mig-"):
        return name.lower() == device.instance.uuid.lower()
    return device.gpu.is_named(name)
