"""The syntax of Slurm's config files, and where they are. They may hold secrets: call this inside a reader."""

import itertools
import os
import posixpath
import re

from gpuvalidate.hostlists import expand
from gpuvalidate.node.access.facts import Facts, Malformed
from gpuvalidate.node.access.root import Root

# The second is where slurmd keeps the files that slurmctld sends it.
DIRECTORIES = ("/etc/slurm", "/run/slurm/conf", "/etc/slurm-llnl", "/usr/local/etc")
MOST_NAMES = 100_000
MOST_INCLUDES = 200
Line = dict[str, str]  # its keys are in lower case


class SlurmConfig:
    """A slurm.conf, and the files beside it."""

    def __init__(self, root: Root, main_file: str) -> None:
        self._root = root
        self._directory, self.main_file = posixpath.split(main_file)
        self._includes = 0

    def lines(self, name: str) -> list[Line]:
        """Return the lines of a file and of those that it includes. A missing file has none."""
        text = self._root.text(posixpath.join(self._directory, name)) or ""
        lines = []
        for line in re.sub(r"#.*", "", text).replace("\\\n", "").splitlines():
            if included := re.fullmatch(r"\s*include\s+(\S+)\s*", line, re.IGNORECASE):
                lines += self._included(name, included[1])
            elif pairs := re.findall(r'(\w+)\s*=\s*("[^"]*"|\S+)', line):
                lines.append({key.lower(): value.strip('"') for key, value in pairs})
        return lines

    def _included(self, name: str, pattern: str) -> list[Line]:
        self._includes += 1
        paths = self._root.glob(posixpath.join(self._directory, pattern))
        if not paths or self._includes > MOST_INCLUDES:
            raise Malformed(f"{name}: an Include cannot be followed")
        return [line for path in paths for line in self.lines(path)]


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
    try:
        found = list(itertools.islice(expand(names), MOST_NAMES + 1))
    except ValueError as error:
        raise Malformed(f"a list in Slurm's config has {error}") from None
    if len(found) > MOST_NAMES:
        raise Malformed(f"a list in Slurm's config has more than {MOST_NAMES} names")
    return found
