"""Whether someone works on a GPU or a MIG instance."""

import re

import pynvml

from gpuvalidate import Root, Settings, Unreadable
from gpuvalidate.node.probes.nvml import Gpu, Instance
from gpuvalidate.node.probes.surroundings import sees_every_process
from gpuvalidate.node.system.machine import platform
from gpuvalidate.node.usage.idle_use import IdleUse, idle_use

IDLE_MIB = 128  # less than any CUDA context
COHERENT_IDLE_MIB = 384  # a GH200 keeps pages after a process ends, and a context on it takes over 500
DESKTOP_MIB = 2048


def is_in_use(node: Root, settings: Settings, gpu: Gpu, instance: Instance, *, for_a_moment: bool = False) -> bool:
    """Any process is work, apart from a display server. Where one could be hidden, so is unexplained memory.

    A display server does not count, since many servers start one on every GPU. To a user that needs the GPU only
    `for_a_moment`, neither do a desktop's programs. Raises Unreadable if nothing is known.
    """
    if instance.processes:
        return True
    if instance.processes is None and instance.used_mib is None and platform(node) == "linux":
        raise Unreadable("NVML does not tell whether it is in use")
    if _is_nearly_empty(instance) and not instance.graphics_processes:
        return False
    if instance.in_use is not None:
        return instance.in_use
    use = _idle_use(node, gpu, instance)
    if use is None:
        return True
    holds_more_than_a_desktop = (instance.used_mib or 0) - use.page_cache_mib > DESKTOP_MIB
    if platform(node) != "linux":  # on WSL2, the desktop is Windows' and is never listed
        return holds_more_than_a_desktop
    if (instance.graphics_processes or 0) > use.display_servers and not for_a_moment:
        return True
    if instance.processes is None or not lists_every_user(node, settings, gpu):
        return shows_unlisted_work(node, gpu, instance)
    is_used_by_no_process = bool(gpu.utilization) and not for_a_moment
    return holds_more_than_a_desktop and (bool(instance.graphics_processes) or is_used_by_no_process)


def lists_every_user(node: Root, settings: Settings, gpu: Gpu) -> bool:
    """Whether NVML would list whoever uses the GPU. It lists no virtual machine, and no other PID namespace."""
    if settings.scope != "node" or gpu.virtualization == pynvml.NVML_GPU_VIRTUALIZATION_MODE_HOST_VGPU:
        return False
    if "graphics_processes" in gpu.declined:
        return False
    return platform(node) == "linux" and sees_every_process(node)


def shows_unlisted_work(node: Root, gpu: Gpu, instance: Instance) -> bool:
    """Whether the readings differ from an idle device's.

    Utilization is only asked where the memory leaves doubt, since an idle GPU shows some while the driver starts it.
    """
    if _is_nearly_empty(instance):
        return False
    if instance.used_mib is None:
        return bool(gpu.utilization)
    if not holds_page_cache(gpu) or gpu.utilization:
        return True
    use = _idle_use(node, gpu, instance)
    if use is None:
        return True
    # Not simply subtracted: if a driver did not count the cache as used, a large cache would hide a job.
    return min(instance.used_mib, abs(instance.used_mib - use.page_cache_mib)) > COHERENT_IDLE_MIB


def holds_page_cache(gpu: Gpu) -> bool:
    """On a GH200 or GB200, Linux may keep its page cache in the GPU's memory, where it counts as used."""
    return bool(re.search(r"\bG[HB][0-9]+", gpu.name or ""))


def _is_nearly_empty(instance: Instance) -> bool:
    return instance.used_mib is not None and instance.used_mib <= IDLE_MIB


def _idle_use(node: Root, gpu: Gpu, instance: Instance) -> IdleUse | None:
    """None if a replayed file does not tell."""
    numa_node = gpu.numa_node
    if gpu.mig:  # each instance has a NUMA node of its own
        numa_node = None
    return idle_use(node, tuple(each.pid for each in instance.running), numa_node)
