"""Keep the driver's libraries from loading kernel modules. As root they run modprobe by themselves."""

import ctypes

from gpuvalidate.node.access.child import libc

PR_SET_NO_NEW_PRIVS = 38
CAPABILITY_VERSION_3 = 0x20080522
CAP_SYS_MODULE = 16


class CapabilityHeader(ctypes.Structure):
    _fields_ = (("version", ctypes.c_uint32), ("pid", ctypes.c_int))


class CapabilitySets(ctypes.Structure):
    _fields_ = (("effective", ctypes.c_uint32), ("permitted", ctypes.c_uint32), ("inheritable", ctypes.c_uint32))


def forbid_module_loading() -> None:
    """Neither this process nor any program that it runs can load a module afterwards."""
    # With this, no program gains a privilege that we lack: not root's modprobe, nor the setuid nvidia-modprobe.
    libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    header = CapabilityHeader(version=CAPABILITY_VERSION_3, pid=0)
    halves = (CapabilitySets * 2)()
    if libc.capget(ctypes.byref(header), halves):
        return
    low_half, others = halves[0], ~(1 << CAP_SYS_MODULE)
    low_half.effective &= others
    low_half.permitted &= others
    low_half.inheritable &= others
    libc.capset(ctypes.byref(header), halves)
