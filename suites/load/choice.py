"""Which devices the load test may take. It fills their memory, so it leaves any that someone else may need."""

from gpuvalidate import Gpu, Root, Settings, Unreadable
from gpuvalidate.node.probes.cuda import Cuda
from gpuvalidate.node.probes.nvml import Nvml

from ..cuda.allocation import given_to
from ..cuda.devices import Device, plan_devices
from ..cuda.in_use import is_in_use


def choose_devices(
    node: Root, settings: Settings, cuda: Cuda, nvml: Nvml | None
) -> tuple[list[Device], dict[str, str]]:
    """The devices to test, and why each other selected GPU is left, by its label.

    A GPU is left whole if one of its MIG instances is in use, since they share its power and clocks.
    """
    plan = plan_devices(node, settings, cuda, nvml)
    left = {device.gpu.label: why for device, why in plan.unknown}
    left |= {device.gpu.label: "busy" for device in plan.busy}
    left |= {device.gpu.label: why for device, why in plan.reserved}
    for device in plan.free:
        if reason := _reason_to_leave(node, settings, device.gpu, nvml):
            left.setdefault(device.gpu.label, reason)
    return [device for device in plan.free if device.gpu.label not in left], left


def in_words(left: dict[str, str]) -> str:
    return "; ".join(f"{label}: {reason}" for label, reason in left.items())


def _reason_to_leave(node: Root, settings: Settings, gpu: Gpu, nvml: Nvml | None) -> str | None:
    """The plan frees all of a container's devices, but others may share them. Nor has it seen every MIG instance."""
    try:
        if nvml and any(is_in_use(node, settings, gpu, each) for each in gpu.instances):
            return "busy"
    except Unreadable as error:
        return str(error)
    if settings.scope == "node" and (holder := given_to(node, settings, gpu, nvml)):
        return f"allocated to {holder}"
    return None
