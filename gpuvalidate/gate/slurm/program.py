"""Find scontrol. slurmd gives its scripts no PATH, and a site may have installed Slurm anywhere."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from gpuvalidate.node.access.facts import Facts, Unreadable
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.slurm.config import Start, slurmd_starts
from gpuvalidate.node.system.processes import process_variable


class SlurmError(Exception):
    """scontrol is missing or failed, or its answer makes no sense. The message says which."""


def find_scontrol(machine: Root) -> str:
    """Return the first scontrol on PATH or beside slurmd, whose tree already runs as root. Raises SlurmError."""
    for directory in _directories(machine):
        path = Path(directory, "scontrol")
        if path.is_absolute() and os.path.isfile(path) and os.access(path, os.X_OK):
            return str(path)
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
        for start in slurmd_starts(machine):
            if start.flag("-N") in ("", os.environ.get("SLURMD_NODENAME")):
                return start
    return Start()
