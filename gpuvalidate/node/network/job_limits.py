"""The limits that NCCL runs into: locked memory, /dev/shm and the interfaces. A process is a pid, or `self`."""

import re

from msgspec import Struct

from gpuvalidate.node.access.facts import Unreadable, fact
from gpuvalidate.node.access.root import Root

UNLIMITED = 1 << 62
CAP_IPC_LOCK = 14
FIRST_USER_NAMESPACE = ["0", "0", "4294967295"]  # its uid_map
UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}
MOUNTS_LIMIT = 64 << 20


class Memlock(Struct, frozen=True):
    soft: int  # bytes, or UNLIMITED
    hard: int


@fact
def memlock_limit(root: Root, process: str) -> Memlock:
    path = f"/proc/{process}/limits"
    row = re.search(r"^Max locked memory +(\d{1,18}|unlimited) +(\d{1,18}|unlimited)", root.text(path) or "", re.M)
    if not row:
        raise Unreadable(f"{path} gives no limit on locked memory")
    return Memlock(_limit(row[1]), _limit(row[2]))


def _limit(word: str) -> int:
    if word == "unlimited":
        return UNLIMITED
    return int(word)


@fact
def may_lock_any_amount(root: Root, process: str) -> bool:
    """Tell whether the process has CAP_IPC_LOCK. In a user namespace, as in rootless Podman, that lifts nothing."""
    mask = re.search(r"^CapEff:\s+([0-9a-f]{1,16})$", root.text(f"/proc/{process}/status") or "", re.MULTILINE)
    if not mask or not int(mask[1], 16) & (1 << CAP_IPC_LOCK):
        return False
    uid_map = root.text(f"/proc/{process}/uid_map")
    return uid_map is None or uid_map.split() == FIRST_USER_NAMESPACE


@fact
def has_loaded_nccl(root: Root, process: str) -> bool:
    return "/libnccl.so" in (root.text(f"/proc/{process}/maps", MOUNTS_LIMIT) or "")


@fact
def shared_memory_size(root: Root, process: str) -> int | None:
    """Return the bytes that the process's /dev/shm may hold, or None where its mount sets no size."""
    mounts = root.text(f"/proc/{process}/mountinfo", MOUNTS_LIMIT)
    if mounts is None and process == "self":
        mounts = root.text("/proc/mounts", MOUNTS_LIMIT)
    if mounts is None:
        raise Unreadable(f"/proc/{process}/mountinfo is missing")
    stacked = [line for line in mounts.splitlines() if " /dev/shm " in line]
    if stacked and (size := re.search(r"[ ,]size=([1-9][0-9]{0,17})([kmg]?)(?:[ ,]|$)", stacked[-1])):
        return int(size[1]) * UNITS[size[2]]
    return None


@fact
def interface_names(root: Root, process: str) -> list[str]:
    """Return the network interfaces that the process sees."""
    table = root.text(f"/proc/{process}/net/dev")
    if not table:
        raise Unreadable(f"/proc/{process}/net/dev is missing")
    return re.findall(r"^\s*([^\s:|]+):", table, re.MULTILINE)
