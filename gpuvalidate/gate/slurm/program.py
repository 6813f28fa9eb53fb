"""Find scontrol. slurmd gives its scripts no PATH, and a site may have installed Slurm anywhere."""

import contextlib
import os
import pwd
import stat
from collections.abc import Iterator
from pathlib import Path

from gpuvalidate.node.access.facts import Facts, Unreadable
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.slurm.config import Start
from gpuvalidate.node.system.processes import command_line, daemons, process_variable

SLURM_USER = "slurm"  # slurmd already runs as root whatever this account sends it


class SlurmError(Exception):
    """scontrol is missing or failed, or its answer makes no sense. The message says which."""


def find_scontrol(machine: Root) -> str:
    """Return the first scontrol, on PATH or beside the running slurmd, that no user can replace. Raises SlurmError."""
    refusals = []
    for directory in _directories(machine):
        path = Path(directory, "scontrol")
        if not (path.is_absolute() and os.path.isfile(path) and os.access(path, os.X_OK)):
            continue
        if not (open_part := _part_open_to_users(path)):
            return str(path)
        refusals.append(f"will not run {path}: a user can change {open_part}")
    if refusals:
        raise SlurmError(refusals[0])
    raise SlurmError("scontrol is neither on PATH nor beside a running slurmd: add its directory to the scripts' PATH")


def environment(machine: Root) -> dict[str, str]:
    """Return scontrol's variables. slurmd does not tell the health check which slurm.conf it was given."""
    variables = dict(os.environ)
    if variables.get("SLURM_CONF") or not (slurmd := _slurmd(machine)).pid:
        return variables
    with contextlib.suppress(Unreadable):
        config = slurmd.flag("-f") or process_variable(machine, slurmd.pid, "SLURM_CONF")
        if config and os.path.isabs(config):
            variables["SLURM_CONF"] = config
    return variables


def this_machine() -> Root:
    """Return where we run, whatever --host-root says. No program is taken from there."""
    return Root("/", Facts())


def _directories(machine: Root) -> Iterator[str]:
    yield from os.get_exec_path()
    if (slurmd := _slurmd(machine)).program:
        yield os.path.join(slurmd.prefix, "bin")
        yield os.path.dirname(slurmd.program)


def _slurmd(machine: Root) -> Start:
    """Return how this node's slurmd was started. A machine may run several, each with -N and its node's name."""
    with contextlib.suppress(Unreadable):
        for process in daemons(machine, "slurmd"):
            start = Start(process.pid, process.program or "", tuple(command_line(machine, process.pid)[1:]))
            if start.flag("-N") in ("", os.environ.get("SLURMD_NODENAME")):
                return start
    return Start()


def _part_open_to_users(path: Path) -> Path | None:
    """Return a file, directory or link on the way to this file that a user can change."""
    for part in (path, *path.parents):
        entry = part.lstat()
        if not _is_administrator(entry.st_uid):
            return part
        if stat.S_ISLNK(entry.st_mode):
            if behind := _part_open_to_users(part.parent / part.readlink()):
                return behind
        elif _others_can_write(entry):
            return part
    return None


def _is_administrator(uid: int) -> bool:
    if uid in (0, os.geteuid()):
        return True
    try:
        return uid == pwd.getpwnam(SLURM_USER).pw_uid
    except KeyError:
        return False


def _others_can_write(entry: os.stat_result) -> bool:
    if stat.S_ISDIR(entry.st_mode) and entry.st_mode & stat.S_ISVTX:
        return False  # only its owner can replace an entry
    return bool(entry.st_mode & stat.S_IWOTH or (entry.st_mode & stat.S_IWGRP and entry.st_gid != 0))
