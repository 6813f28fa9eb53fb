"""The daemons that start jobs, and so hand down their limit on locked memory."""

import re
from typing import NamedTuple

from gpuvalidate.node.access.facts import fact
from gpuvalidate.node.access.optional import if_known
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.engines.discovery import find_engines
from gpuvalidate.node.engines.engine import Engine
from gpuvalidate.node.network.job_limits import memlock_limit
from gpuvalidate.node.system.processes import command_line, daemons
from gpuvalidate.varying import Varying

COMMENT = re.compile(r"^\s*#.*", re.MULTILINE)
RUNTIME_SPEC = re.compile(r"""base_runtime_spec\s*=\s*["'](/[^"'\n]+)""")
# As Docker's default-ulimits, CRI-O's default_ulimits and an OCI spec's rlimits name it.
SETS_MEMLOCK = re.compile(r"""(?:^|["'=])(?:memlock[="]|RLIMIT_MEMLOCK")""", re.MULTILINE)


class Launcher(NamedTuple):
    name: str
    pid: Varying[int]
    memlock: int  # the bytes that its jobs may lock


def launchers(node: Root) -> list[Launcher]:
    """Return slurmd and the engines that run. An engine whose config gives containers another limit is left out."""
    found = []
    for slurmd in daemons(node, "slurmd")[:1]:  # a job's own limit can be raised up to slurmd's hard one
        found.append(Launcher("slurmd", slurmd.pid, memlock_limit(node, str(slurmd.pid)).hard))
    running = [engine for engine in find_engines(node) if engine.pid]
    for engine in [engine for engine in running if engine.serves] or running:
        if engine.pid and not engine_sets_memlock(node, engine.pid, tuple(engine.files)):
            found.append(_parent_of_containers(node, engine))
    return list(dict.fromkeys(found))


def _parent_of_containers(node: Root, engine: Engine) -> Launcher:
    assert engine.pid
    name, pid = engine.title, engine.pid
    if engine.name == "Docker":  # it has containerd start them
        for containerd in daemons(node, "containerd")[:1]:
            name, pid = "containerd", containerd.pid
    return Launcher(name, pid, memlock_limit(node, str(pid)).soft)


@fact
def engine_sets_memlock(root: Root, pid: int, config_files: tuple[str, ...]) -> bool:
    """Tell whether the engine's flags or config give containers a memlock limit of their own."""
    config = COMMENT.sub("", "\n".join(root.text(path) or "" for path in config_files))
    specs = [root.text(path) or "" for path in RUNTIME_SPEC.findall(config)[:10]]
    return any(SETS_MEMLOCK.search(text) for text in [config, *specs, *command_line(root, pid)])


@if_known(otherwise=None)
@fact
def service_of(root: Root, pid: int) -> str | None:
    """Return the systemd service that the process runs in."""
    if found := re.search(r"/([\w@.-]{1,200}\.service)(?:/|$)", root.text(f"/proc/{pid}/cgroup") or "", re.MULTILINE):
        return found[1]
    return None
