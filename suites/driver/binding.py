"""A GPU's driver_override, which reserves it for another driver, and how to give a GPU to the nvidia module."""

import shlex

from gpuvalidate import Root
from gpuvalidate.node.kernel.loaded import known_loaded_module
from gpuvalidate.node.kernel.pci import DEVICES, PciDevice

from .boot_rules import override_rules, undo_udev_rules

DRIVERCTL = "/etc/driverctl.d"
PROBE = "echo $gpu > /sys/bus/pci/drivers_probe"  # it leaves a GPU alone that has a driver


def override_of(node: Root, gpu: PciDevice) -> str | None:
    """Return the other driver for which the GPU is reserved, if there is one."""
    override = node.known_value(f"{gpu.folder}/driver_override")
    if override in ("", "(null)", "nvidia"):
        return None
    return override


def for_each_gpu(addresses: str, *steps: str) -> str:
    """Return one command that takes these steps for each of the addresses, which are words of the shell."""
    return f"for gpu in {addresses}; do {' && '.join(steps)}; done"


def lift_override(node: Root, gpu: PciDevice, addresses: str, load_module: bool) -> str:
    """Return the fix for GPUs that are reserved as this one is. It also undoes what would reserve them again."""
    if rules := override_rules(node):
        return undo_udev_rules(node, rules)
    if node.known_to_exist(f"{DRIVERCTL}/pci-{gpu.address}"):
        steps = ["driverctl unset-override $gpu"]
    else:
        steps = [f"echo > {DEVICES}/$gpu/driver_override"]
        if gpu.driver:
            steps.append(f"echo $gpu > {DEVICES}/$gpu/driver/unbind")
    if load_module:
        steps.append("modprobe nvidia")
    return for_each_gpu(addresses, *steps, PROBE)


def take_from_virtual_machines(node: Root, reserved: list[PciDevice]) -> str:
    """Return the fix that gives these passed-through GPUs back to the nvidia module."""
    remove_id = f"take the id out of {reserved[0].driver}'s options in /etc/modprobe.d and the kernel arguments"
    overridden = [gpu for gpu in reserved if override_of(node, gpu)]
    if overridden or override_rules(node):
        addresses = shlex.join(gpu.address for gpu in overridden)
        load_module = not known_loaded_module(node)
        fix = lift_override(node, (overridden or reserved)[0], addresses, load_module)
        return f"stop any virtual machine that uses it, then: {fix}. If it comes back, {remove_id}"
    return f"{remove_id}, or undo whatever else binds it, then drain the node and reboot it"
