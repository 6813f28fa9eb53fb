"""Ask the real engines what a config comes to. They only parse: none starts a daemon or a container."""

import functools
import re
import subprocess

from gpuvalidate.node.access.formats import parse_toml
from gpuvalidate.node.engines.containerd_config import CRI_V2, CRI_V3
from gpuvalidate.node.engines.engine import setting, table
from tests.support import parts

CONTAINERDS = ["containerd-1.6", "containerd-1.7", "containerd-2"]
DOCKERS = ["docker-26", "docker-new"]


def run(part, command, *arguments, env=None):
    argv = [*parts.engine(part, command), *arguments]
    return subprocess.run(argv, capture_output=True, text=True, cwd="/", env=env, timeout=120)


@functools.cache
def containerd_version(part):
    return re.search(r"\d+\.\d+\.\d+", run(part, "containerd", "--version").stdout)[0]


def containerd_reads(part, config):
    """The CRI runtime settings of `config dump`, or None where containerd refuses the config."""
    done = run(part, "containerd", "--config", config, "config", "dump")
    if done.returncode:
        return None
    plugins = parse_toml(done.stdout, "dump")["plugins"]
    return plugins[CRI_V2 if containerd_version(part).startswith("1.") else CRI_V3]


def programs_of(cri):
    """Each runtime's BinaryName."""
    return {name: setting(entry, "options/BinaryName", "") for name, entry in table(cri, "containerd/runtimes").items()}


def docker_accepts(part, config, *flags):
    done = run(part, "dockerd", "--validate", "--userland-proxy=false", "--config-file", config, *flags)
    return done.returncode == 0
