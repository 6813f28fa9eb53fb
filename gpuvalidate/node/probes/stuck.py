"""Probes of earlier runs that the kernel still holds."""

import contextlib
import os
import re
import signal

from gpuvalidate.node.access.facts import Unreadable, fact
from gpuvalidate.node.access.optional import if_known
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.probes.probe import PROCESS_NAME
from gpuvalidate.node.system.processes import TICKS_A_SECOND, pids_by_name, start_ticks
from gpuvalidate.varying import Varying

SIGKILL_BIT = 1 << (signal.SIGKILL - 1)


@if_known(otherwise=None)
@fact
def process_age(node: Root, pid: int) -> Varying[float | None]:
    """Seconds since the process started."""
    try:
        return float((node.text("/proc/uptime") or "").split()[0]) - start_ticks(node, pid) / TICKS_A_SECOND
    except (IndexError, ValueError, Unreadable):
        return None


@fact
def stuck_probes(node: Root) -> list[int]:
    """Probes of any earlier run that overran, were killed, and still have not died."""
    stuck = []
    for pid in pids_by_name(node).get(PROCESS_NAME, []):
        with contextlib.suppress(Unreadable):
            if _outlives_its_kill(node, pid):
                stuck.append(pid)
    return stuck


def _outlives_its_kill(node: Root, pid: int) -> bool:
    """Whether this process of ours was sent SIGKILL and, past the time limit, still has not died."""
    status = dict(re.findall(r"^(\w+):\s+(\w+)", node.text(f"/proc/{pid}/status") or "", re.MULTILINE))
    killed = bool(int(status.get("ShdPnd", "0"), 16) & SIGKILL_BIT)
    dead = status.get("State") == "Z" and status.get("Threads") == "1"
    ours = status.get("Uid") in ("0", str(os.getuid()))
    # A younger one has answered, and is only slow to let go of its GPUs.
    return killed and ours and not dead and (process_age(node, pid) or 0) > node.time_limit
