"""What may hold a GPU's memory while nobody works on it."""

import contextlib
import re

from msgspec import Struct

from gpuvalidate.node.access.facts import Unreadable, fact
from gpuvalidate.node.access.optional import if_recorded
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.system.process_names import process_name
from gpuvalidate.varying import Varying

DISPLAY_SERVERS = (
    *("X", "Xorg", "Xorg.bin", "Xwayland"),
    *("gnome-shell", "mutter-x11-fram", "kwin_x11", "kwin_wayland", "plasmashell"),  # the kernel cuts a name at 15
)


class IdleUse(Struct, frozen=True):
    display_servers: int
    page_cache_mib: int  # 0 if it is not known


@if_recorded(otherwise=None)
@fact
def idle_use(node: Root, pids: tuple[int, ...], numa_node: int | None) -> Varying[IdleUse]:
    """Count the display servers among these processes, and the page cache in this NUMA node."""
    return IdleUse(
        display_servers=sum(process_name(node, pid) in DISPLAY_SERVERS for pid in pids),
        page_cache_mib=_page_cache_mib(node, numa_node),
    )


def _page_cache_mib(node: Root, numa_node: int | None) -> int:
    """FilePages would also count shared memory, which may be a job's."""
    if numa_node is None:
        return 0
    with contextlib.suppress(Unreadable):
        text = node.text(f"/sys/devices/system/node/node{numa_node}/meminfo") or ""
        return sum(map(int, re.findall(r"(?:Active|Inactive)\(file\): +([0-9]{1,18}) kB", text))) // 1024
    return 0
