"""The processes that keep one of the driver's modules from unloading."""

import contextlib
import os

from msgspec import Struct

from gpuvalidate.node.facts import Unreadable, fact
from gpuvalidate.node.processes import pids_by_name
from gpuvalidate.node.root import Root

ANY_DEVICE = "/dev/nvidia"
UVM_DEVICE = "/dev/nvidia-uvm"


class Holder(Struct, frozen=True):
    pid: int
    name: str


@fact
def device_holders(root: Root, device: str) -> list[Holder]:
    """Return the processes that have a file open whose path holds `device`, as far as we may see them."""
    holders = []
    for name, pids in pids_by_name(root).items():
        holders += [Holder(pid, name or "?") for pid in pids if _has_open(root, pid, device)]
    return sorted(holders, key=lambda holder: holder.pid)


def _has_open(root: Root, pid: int, device: str) -> bool:
    """Tell whether the process has the device open.

    Read the links directly: `Root.link` would remember each, and a busy node has millions.
    """
    with contextlib.suppress(Unreadable, OSError), os.scandir(root.local(f"/proc/{pid}/fd")) as descriptors:
        for descriptor in descriptors:
            with contextlib.suppress(OSError):  # it was closed meanwhile
                if device in os.readlink(descriptor):
                    return True
    return False
