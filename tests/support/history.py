"""Let time pass on a simulated node."""

import uuid

DAY = 24 * 3600


def at(node, uptime):
    node.write("/proc/uptime", f"{uptime}.00 1.00\n")
    return node


def reboot(node, uptime=600):
    node.write("/proc/sys/kernel/random/boot_id", f"{uuid.uuid4()}\n")
    return at(node, uptime)


def remove_gpu(node):
    """The last GPU is gone without a trace, as after a boot without it."""
    address = node.addresses[-1]
    for directory in ("/sys/bus/pci/devices", "/sys/bus/pci/drivers/nvidia", "/proc/driver/nvidia/gpus"):
        node.remove(f"{directory}/{address}")
    node.gpus -= 1
    node.nvml()
    node.cuda()
