"""The node's own daemons."""

import contextlib
import itertools
import os
import re

from msgspec import Struct

from gpuvalidate.node.access.facts import Malformed, Unreadable, fact
from gpuvalidate.node.access.optional import if_known
from gpuvalidate.node.access.root import Root
from gpuvalidate.varying import Varying

COMM_LENGTH = 15
LAUNCHERS = {
    "Apptainer": ("APPTAINER_CONTAINER", "SINGULARITY_CONTAINER"),
    "Kubernetes": ("KUBERNETES_SERVICE_HOST", "kubepods"),
    "Slurm": ("SLURM_JOB_ID", "slurm"),
}
TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")


class Process(Struct, frozen=True):
    pid: Varying[int]
    name: str
    program: str | None  # None without root. A program that was replaced since it started keeps its path
    on_host: bool  # in the host's PID namespace


@fact
def processes(root: Root, *names: str) -> list[Process]:
    """Return root's processes of these names. Any user can name a process, so the others do not count."""
    pids = pids_by_name(root)
    sees_init = any(1 in named for name, named in pids.items() if name)
    if None in pids or not sees_init:
        raise Unreadable("cannot see all of the node's processes in /proc (needs root, and the node's /proc)")
    found = [_roots_process(root, pid, name) for name in names for pid in pids.get(name[:COMM_LENGTH], [])]
    return [process for process in found if process]


def _roots_process(root: Root, pid: int, name: str) -> Process | None:
    """Return the process, unless it is another user's or has ended."""
    status = root.text(f"/proc/{pid}/status") or ""
    is_roots = re.search(r"^Uid:\s+0\s+0\s", status, re.MULTILINE)
    is_zombie = re.search(r"^State:\s+Z", status, re.MULTILINE)
    if is_zombie or not is_roots:
        return None
    program = (_proc_link(root, pid, "exe") or "").removesuffix(" (deleted)")
    return Process(pid, name, program or None, _on_host(root, pid, status))


def daemons(root: Root, *names: str) -> list[Process]:
    """Return those of `processes` that belong to the node itself, not to one of its containers."""
    return [process for process in processes(root, *names) if process.on_host]


def command_line(root: Root, pid: int) -> list[str]:
    """Return the process's arguments. They may hold tokens: call this inside a reader, and keep only chosen flags."""
    return (root.text(f"/proc/{pid}/cmdline") or "").rstrip("\0").split("\0")


def flag_values(arguments: list[str], *spellings: str) -> list[str]:
    """Return every value of a flag that may be repeated, written as `--flag=value` or `--flag value`."""
    values = []
    for word, next_word in itertools.pairwise([*arguments, ""]):
        flag, equals, attached = word.partition("=")
        if flag not in spellings:
            continue
        if equals:
            values.append(attached)
        else:
            values.append(next_word)
    return values


def last_flag_value(arguments: list[str], *spellings: str, default: str = "") -> str:
    """Return the value that counts, of a flag that may be repeated. `default` is for a flag that is not given."""
    return [default, *flag_values(arguments, *spellings)][-1]


def start_ticks(root: Root, pid: int) -> int:
    """Return when the process started, in clock ticks since boot. Call this inside a reader."""
    try:
        return int((root.text(f"/proc/{pid}/stat") or "").rpartition(")")[2].split()[19])
    except (IndexError, ValueError):
        raise Malformed(f"/proc/{pid}/stat:1: no start time") from None


@fact
def process_flag(root: Root, pid: int, *spellings: str) -> str | None:
    """Return the last value of a flag such as ("--config", "-c")."""
    return next(reversed(flag_values(command_line(root, pid), *spellings)), None)


@fact
def process_variable(root: Root, pid: int, name: str) -> str | None:
    """Return a variable of the process. It is recorded, so never ask for one that may hold a secret."""
    return process_variables(root, pid).get(name)


def process_variables(root: Root, pid: int) -> dict[str, str]:
    """Return all variables of the process. They may hold secrets: call this inside a reader."""
    entries = (entry.partition("=") for entry in (root.text(f"/proc/{pid}/environ") or "").split("\0"))
    return {name: value for name, equals, value in reversed(list(entries)) if equals}  # of two, the first counts


@fact
def pids_by_name(root: Root) -> dict[str | None, list[int]]:
    """Return every process's id by its name, or under None if that is unreadable. Call this inside a reader."""
    pids: dict[str | None, list[int]] = {}
    for pid in sorted(int(name) for name in root.names("/proc") if name.isascii() and name.isdigit()):
        try:
            name: str | None = (root.text(f"/proc/{pid}/comm", 4096) or "").strip()
        except Unreadable:
            name = None
        pids.setdefault(name, []).append(pid)
    return pids


def _proc_link(root: Root, pid: int, name: str) -> str | None:
    """Return the text of the link /proc/PID/NAME, or None if it cannot be read."""
    with contextlib.suppress(Unreadable):
        return root.link(f"/proc/{pid}/{name}")
    return None


def _on_host(root: Root, pid: int, status: str) -> bool:
    """Return whether the process is in the host's PID namespace."""
    if numbers := re.search(r"^NSpid:(.*)", status, re.MULTILINE):
        return len(numbers[1].split()) == 1
    return _proc_link(root, pid, "ns/pid") == _proc_link(root, 1, "ns/pid")  # kernels before 4.1


@if_known(otherwise=[])
@fact
def launchers(root: Root, pid: int) -> list[str]:
    """Return which of Apptainer, Kubernetes and Slurm started the process, by its variables and its cgroup."""
    signs = {*process_variables(root, pid), *re.findall("kubepods|slurm", root.text(f"/proc/{pid}/cgroup") or "")}
    return [name for name, own in LAUNCHERS.items() if signs.intersection(own)]
