"""What on the node decides whether a probe is safe, and what its answers mean."""

import contextlib
import os
import re

from gpuvalidate.node.access.facts import Unreadable, fact
from gpuvalidate.node.access.optional import if_known, if_recorded
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.kernel.pci import NVSWITCH_CLASS, nvidia_pci_devices
from gpuvalidate.node.kubernetes.operator_paths import DRIVER_CONTAINER
from gpuvalidate.node.system.machine import variable
from gpuvalidate.node.system.processes import COMM_LENGTH, command_line, last_flag_value, pids_by_name, processes

FIRST_PID_NAMESPACE = "pid:[4026531836]"  # the kernel gives it this number on every machine
CONFIDENTIAL_GUEST_DEVICES = ("/dev/sev-guest", "/dev/tdx_guest", "/dev/tdx-guest")
FABRIC_MANAGER = "nv-fabricmanager"
FABRIC_CONFIG = "/usr/share/nvidia/nvswitch/fabricmanager.cfg"
MPS_PIPES = "/tmp/nvidia-mps"


@if_recorded(otherwise=False)
@fact
def sees_every_process(node: Root) -> bool:
    """Whether we share the machine's first PID namespace with the node. NVML hides the processes of others."""
    with contextlib.suppress(Unreadable):  # only root may look
        if node.link("/proc/1/ns/pid") not in (None, FIRST_PID_NAMESPACE):
            return False
    with contextlib.suppress(Unreadable, OSError):
        return (node.link("/proc/self/ns/pid") or os.readlink("/proc/self/ns/pid")) == FIRST_PID_NAMESPACE
    return False


@if_recorded(otherwise=False)
@fact
def confidential_without_daemon(node: Root) -> bool:
    """Whether this is a confidential virtual machine in which no nvidia-persistenced keeps the GPUs open."""
    with contextlib.suppress(Unreadable):
        if any(node.stat(path) for path in CONFIDENTIAL_GUEST_DEVICES):
            return "nvidia-persistenced"[:COMM_LENGTH] not in pids_by_name(node)  # it may run as any user
    return False


@if_known(otherwise=0)
def nvswitch_count(node: Root) -> int:
    """The NVSwitches on this node's own PCI bus. 0 where the bus is hidden, or a replayed file lacks it."""
    return sum(each.pci_class == NVSWITCH_CLASS and not each.passed_through for each in nvidia_pci_devices(node))


def fabric_is_partitioned(node: Root) -> bool:
    """Whether the fabric manager connects GPUs only when a partition is activated: FABRIC_MODE is 1 or 2."""
    return bool(fabric_mode(node))


@if_recorded(otherwise=None)
@fact
def fabric_mode(node: Root) -> int | None:
    """FABRIC_MODE in the config of the running fabric manager. None if none runs, or its config does not say."""
    with contextlib.suppress(Unreadable):
        for process in processes(node, FABRIC_MANAGER):
            path = last_flag_value(command_line(node, process.pid), "-c", "--config", default=FABRIC_CONFIG)
            root = node
            if not process.on_host:
                root = node.beneath(DRIVER_CONTAINER)
            if modes := re.findall(r"^[ \t]*FABRIC_MODE[ \t]*=[ \t]*(\d)", root.text(path) or "", re.MULTILINE):
                return int(modes[-1])
    return None


@if_recorded(otherwise=None)
@fact
def mps_control_pipe(node: Root) -> str | None:
    """The socket by which libcuda in this container finds an MPS daemon, if there is one."""
    path = f"{variable(node, 'CUDA_MPS_PIPE_DIRECTORY') or MPS_PIPES}/control"
    with contextlib.suppress(Unreadable):
        if node.stat(path):
            return path
    return None
