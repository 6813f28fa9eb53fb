"""The processes that have the driver's device files open, and so keep a module loaded or a GPU's memory held."""

import contextlib
import os
import re

from msgspec import Struct

from gpuvalidate.node.access.facts import Unreadable, fact
from gpuvalidate.node.access.optional import if_known
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.system.processes import pids_by_name
from gpuvalidate.varying import Varying

ANY_DEVICE = "/dev/nvidia"
UVM_DEVICE = "/dev/nvidia-uvm"


class Holder(Struct, frozen=True):
    pid: Varying[int]
    name: str


@if_known(otherwise=[])
@fact
def device_holders(root: Root, device: str) -> list[Holder]:
    """Return the processes that have a file open whose path holds `device`, as far as we may see them."""
    pattern = re.compile(re.escape(device) + r"(?!(?<=[0-9])[0-9])")  # nvidia1 is not nvidia10
    holders = []
    for name, pids in pids_by_name(root).items():
        holders += [Holder(pid, name or "?") for pid in pids if _has_open(root, pid, pattern)]
    return sorted(holders, key=lambda holder: holder.pid)


def _has_open(root: Root, pid: int, device: re.Pattern[str]) -> bool:
    """Tell whether the process has the device open.

    Read the links directly: `Root.link` would remember each, and a busy node has millions.
    """
    with contextlib.suppress(Unreadable, OSError), os.scandir(root.local(f"/proc/{pid}/fd")) as descriptors:
        for descriptor in descriptors:
            with contextlib.suppress(OSError):  # it was closed meanwhile
                if device.search(os.readlink(descriptor)):
                    return True
    return False
