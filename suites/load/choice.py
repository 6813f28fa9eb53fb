"""Which devices the load test may take. It fills their memory, so it leaves any that someone else may need."""

from gpuvalidate import Gpu, Root, Settings
from gpuvalidate.node.kernel.loaded import driver_gpus
from gpuvalidate.node.load.allocations import ANY_GPU, gpus_of_pods, gpus_of_slurm_jobs
from gpuvalidate.node.probes.cuda import Cuda
from gpuvalidate.node.probes.nvml import Nvml
from gpuvalidate.node.slurm import slurm_job
from gpuvalidate.node.system import platform

from ..cuda.devices import Device, plan_devices


def choose_devices(
    node: Root, settings: Settings, cuda: Cuda, nvml: Nvml | None
) -> tuple[list[Device], dict[str, str]]:
    """The devices to test, and why each other selected GPU is left, by its label.

    A GPU is left whole if one of its MIG instances is in use, since they share its power and clocks.
    """
    plan = plan_devices(node, settings, cuda, nvml)
    left = {device.gpu.label: "NVML does not tell whether it is in use" for device in plan.unknown}
    left |= {device.gpu.label: "busy" for device in plan.busy}
    for device in plan.free:
        if reason := _reason_to_leave(node, settings, device.gpu):
            left.setdefault(device.gpu.label, reason)
    return [device for device in plan.free if device.gpu.label not in left], left


def in_words(left: dict[str, str]) -> str:
    return "; ".join(f"{label}: {reason}" for label, reason in left.items())


def _reason_to_leave(node: Root, settings: Settings, gpu: Gpu) -> str | None:
    if platform(node) == "linux" and any(_is_in_use(Device(gpu, each), settings) for each in gpu.instances):
        return "busy"
    if settings.scope == "node" and (holder := _holder(node, settings, gpu)):
        return f"allocated to {holder}"
    return None


def _is_in_use(device: Device, settings: Settings) -> bool:
    """A container may share its GPU with others, whose processes it cannot see."""
    return bool(device.instance.processes) or (settings.scope == "container" and device.holds_memory)


def _holder(node: Root, settings: Settings, gpu: Gpu) -> str | None:
    """Return the pod or Slurm job that this GPU was given to, in words, or None."""
    holders = gpus_of_pods(node)
    if settings.gpus or not slurm_job(node):  # inside a job, only its own GPUs come this far
        holders = holders | gpus_of_slurm_jobs(node)
    if not holders:
        return None
    # Slurm's numbers follow NVML's or the device files', as its gres.conf has it. Under MIG they count instances.
    names = {ANY_GPU, str(gpu.index), gpu.uuid, *(instance.uuid for instance in gpu.instances)}
    for taken in driver_gpus(node):
        if taken.address == gpu.address:
            names |= {str(taken.minor), f"nvidia{taken.minor}"}
    return next((holder for name, holder in holders.items() if name in names or (gpu.mig and name.isdigit())), None)
