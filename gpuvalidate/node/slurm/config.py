"""The syntax of Slurm's config files, and where they are. They may hold secrets: call this inside a reader."""

import itertools
import os
import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple

from gpuvalidate.hostlists import expand
from gpuvalidate.node.access.facts import Facts, Malformed
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.system.machine import host_name
from gpuvalidate.node.system.processes import command_line, daemons, last_flag_value, process_variable

SENT_FILES = "/run/slurm/conf"  # a link to where slurmd keeps the files that slurmctld sends it
DIRECTORIES = ("/etc/slurm", SENT_FILES, "/etc/slurm-llnl", "/usr/local/etc")
SPOOLED_FILES = ("/var/spool/slurmd/conf-cache", "/var/lib/slurm/slurmd/conf-cache")  # where that link usually leads
MOST_NAMES = 100_000
MOST_INCLUDES = 200
Line = dict[str, str]  # its keys are in lower case


class SlurmConfig:
    """A slurm.conf, and the files beside it."""

    def __init__(self, root: Root, main_file: str) -> None:
        self._root = root
        self.directory, self.main_file = posixpath.split(main_file)
        self.paths_read: list[str] = []
        self._includes = 0

    def lines(self, name: str) -> list[Line]:
        """Return the lines of a file and of those that it includes. A missing file has none."""
        self.paths_read.append(posixpath.join(self.directory, name))
        text = self._root.text(self.paths_read[-1]) or ""
        lines = []
        for line in re.sub(r"#.*", "", text).replace("\\\n", "").splitlines():
            if included := re.fullmatch(r"\s*include\s+(\S+)\s*", line, re.IGNORECASE):
                lines += self._included(name, included[1])
            elif pairs := parsed(line):
                lines.append(pairs)
        return lines

    def _included(self, name: str, pattern: str) -> list[Line]:
        self._includes += 1
        paths = self._root.glob(posixpath.join(self.directory, pattern))
        if not paths or self._includes > MOST_INCLUDES:
            raise Malformed(f"{name}: an Include cannot be followed")
        return [line for path in paths for line in self.lines(path)]


def parsed(line: str) -> Line:
    """Return the settings on one line, in their order."""
    return {key.lower(): value.strip('"') for key, value in re.findall(r'\b(\w+)\s*=\s*("[^"]*"|\S+)', line)}


def find_config(node: Root) -> SlurmConfig | None:
    """Return the config that slurmd uses, or None if there is none to be found."""
    places = [(node, f"{directory}/slurm.conf") for directory in DIRECTORIES]
    if (named := os.environ.get("SLURM_CONF", "")).startswith("/"):
        # The variable is our own, so under --host-root its path may be too.
        places = [(node, named), (Root("/", Facts()), named), *places]
    for root, path in places:
        if root.stat(path) or root.stat(posixpath.join(posixpath.dirname(path), "gres.conf")):
            return SlurmConfig(root, path)
    return None


def expanded(names: str) -> list[str]:
    """Return a, gpu08 and gpu09 for `a,gpu[08-09]`."""
    if names.rfind("[") > names.rfind("]"):
        raise Malformed("a list in Slurm's config has a bracket that is not closed")
    try:
        found = list(itertools.islice(expand(names), MOST_NAMES + 1))
    except ValueError as error:
        raise Malformed(f"a list in Slurm's config has {error}") from None
    if len(found) > MOST_NAMES:
        raise Malformed(f"a list in Slurm's config has more than {MOST_NAMES} names")
    return found


class Start(NamedTuple):
    """How slurmd was started. All is empty if it does not run."""

    pid: int = 0
    program: str = ""
    arguments: tuple[str, ...] = ()

    @property
    def prefix(self) -> str:
        """Such as /opt/slurm for /opt/slurm/sbin/slurmd."""
        return posixpath.dirname(posixpath.dirname(self.program))

    def has(self, spelling: str) -> bool:
        """Whether a short flag is given."""
        return any(word[:2] == spelling for word in self._apart())

    def flag(self, spelling: str) -> str:
        """Return the value of a flag, also if it is written as in `-Ngpu-1`."""
        words = self._apart()
        attached = [word[2:] for word in words if word[:2] == spelling and word[2:]]
        return last_flag_value(words, spelling) or "".join(attached[-1:])

    def _apart(self) -> list[str]:
        """Return the arguments with `-DN` written as `-D -N`."""
        words = []
        for word in self.arguments:
            if joined := re.fullmatch(r"-([bcDMsvZ]+)(.*)", word):  # these take no value
                words += [f"-{part}" for part in [*joined[1], joined[2]] if part]
            else:
                words.append(word)
        return words


def slurmd_starts(node: Root) -> Iterator[Start]:
    """Yield how each running slurmd was started."""
    for process in daemons(node, "slurmd"):
        yield Start(process.pid, process.program or "", tuple(command_line(node, process.pid)[1:]))


def slurmd_start(node: Root) -> Start:
    """Return how the node's slurmd was started."""
    return next(slurmd_starts(node), Start())


def config_of(node: Root, start: Start) -> SlurmConfig | None:
    """Return the config that this slurmd read, or None if there is none to be found."""
    places = [f"{directory}/slurm.conf" for directory in DIRECTORIES]
    if start.prefix not in ("", "/", "/usr"):  # built from source, where this is the default
        places.insert(0, f"{start.prefix}/etc/slurm.conf")
    if start.flag("--conf-server"):
        places = [f"{directory}/slurm.conf" for directory in (SENT_FILES, *SPOOLED_FILES)]
    elif named := start.flag("-f") or (start.pid and process_variable(node, start.pid, "SLURM_CONF")):
        places = [named]
    return next((SlurmConfig(node, path) for path in places if path.startswith("/") and node.stat(path)), None)


def setting(lines: list[Line], key: str) -> str:
    """Return the last value of one of slurm.conf's settings, or nothing."""
    return next((line[key] for line in reversed(lines) if key in line), "")


def short_host_name(node: Root) -> str:
    return host_name(node).partition(".")[0]


def node_name(node: Root, start: Start, lines: list[Line]) -> str:
    """Return Slurm's name for this node: that of -N, the one whose NodeHostname it is, or else its host name."""
    if named := start.flag("-N"):
        return named
    host = short_host_name(node)
    for line in lines:
        if "nodename" in line and host in (hosts := expanded(line.get("nodehostname", ""))):
            return dict(zip(hosts, expanded(line["nodename"]), strict=False)).get(host, host)
    return host


def slurmd_log_file(root: Root) -> str | None:
    """Return the file that slurmd logs to, or last logged to. None if it has none, and so logs to syslog."""
    start = slurmd_start(root)
    lines = []
    if config := config_of(root, start):
        lines = config.lines(config.main_file)
    path = start.flag("-L") or setting(lines, "slurmdlogfile")
    if "%" in path:
        path = path.replace("%h", short_host_name(root), 1).replace("%n", node_name(root, start, lines), 1)
    if not path.startswith("/"):
        return None
    return path
