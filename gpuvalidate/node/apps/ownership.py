"""Whether only root can change what a Python would run."""

import contextlib
import os
import posixpath
import re
import stat
from collections.abc import Iterator
from urllib.parse import unquote

from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.apps.interpreters import Environment

MOST_FILES = 2_000_000
LEAD_TO_CODE = (
    "LD_LIBRARY_PATH", "LD_PRELOAD", "LD_AUDIT", "PYTHONPATH", "PYTHONHOME", "PYTHONPYCACHEPREFIX", "CUDA_HOME",
    "CUDA_PATH", "CONDA_PREFIX",
)  # fmt: skip
SHARED_PREFIXES = ("/", "/usr", "/usr/local")  # these hold much else


def code_of(root: Root, environment: Environment, variables: dict[str, str]) -> list[str]:
    """Return the files and directories from which this Python may take code."""
    paths = [*filter(None, [environment.interpreter]), *environment.folders]
    paths.append(posixpath.join(environment.base, "lib", environment.release))
    paths += [prefix for prefix in (environment.prefix, environment.base) if prefix not in SHARED_PREFIXES]
    paths += [path for name in LEAD_TO_CODE for path in re.findall(r"(?<![^:; ])/[^:;]*", variables.get(name, ""))]
    for folder in environment.folders:
        for path in root.glob(f"{folder}/*.pth"):
            paths += _named_in_pth(root.text(path) or "", folder)
        for path in root.glob(f"{folder}/*.dist-info/direct_url.json"):
            text = root.text(path) or ""
            if re.search(r'"editable": *true', text):
                paths += map(unquote, re.findall(r'"file://(/[^"]*)"', text))
    return list(dict.fromkeys(paths))


def _named_in_pth(text: str, folder: str) -> list[str]:
    """Return the paths in a .pth file: its plain lines, and those that its lines of code quote."""
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("#")]
    code = [line for line in lines if line.startswith(("import ", "import\t"))]
    quoted = [path for line in code for path in re.findall(r"""["'](/[^"']+)["']""", line)]
    return quoted + [posixpath.normpath(posixpath.join(folder, line)) for line in lines if line not in code]


def first_changeable(root: Root, paths: list[str], whole: bool = True) -> str | None:
    """Return a path that another user can change: one of these, one above them or, with `whole`, one beneath them."""
    pending = list(paths)
    seen: set[str] = set()
    while pending:
        path = pending.pop()
        entry = root.stat(path)
        real = entry.path if entry else path
        if changeable := _on_the_way(root, path) or _on_the_way(root, real):
            return changeable
        if whole and entry and entry.kind == "directory" and real not in seen:
            for inner, info in _beneath(root, real, seen):
                if stat.S_ISLNK(info.st_mode):
                    pending += _target(root, inner)
                elif _is_changeable(root.local("/").rstrip("/") + inner, info):
                    return inner
    return None


def _target(root: Root, link: str) -> list[str]:
    with contextlib.suppress(Unreadable):  # a loop leads to no code
        if root.stat(link):
            return [link]
    return []


def _on_the_way(root: Root, path: str) -> str | None:
    """Look at the path and each directory above it. In one like /tmp, only its owner can replace what exists."""
    exists_beneath = False
    while True:
        if root.stat(path):
            local = root.local(path)
            info = os.stat(local)
            protects = exists_beneath and info.st_mode & stat.S_ISVTX and not info.st_uid
            if not protects and _is_changeable(local, info):
                return path
            exists_beneath = True
        if path == "/":
            return None
        path = posixpath.dirname(path.rstrip("/")) or "/"


def _beneath(root: Root, top: str, seen: set[str]) -> Iterator[tuple[str, os.stat_result]]:
    """Yield each entry of the tree, without following links. `seen` has the directories that were walked."""
    pending, count = [top], 0
    while pending:
        folder = pending.pop()
        if folder in seen:
            continue
        seen.add(folder)
        with os.scandir(root.local(folder)) as entries:
            for entry in entries:
                count += 1
                if count > MOST_FILES:
                    raise Unreadable(f"{root.show(top)} holds more than {MOST_FILES:,} files")
                path = posixpath.join(folder, entry.name)
                yield path, entry.stat(follow_symlinks=False)
                if entry.is_dir(follow_symlinks=False):
                    pending.append(path)


def _is_changeable(local: str, info: os.stat_result) -> bool:
    if stat.S_ISCHR(info.st_mode):  # such as a link to /dev/null
        return False
    if info.st_uid or info.st_mode & stat.S_IWOTH:
        return True
    if not info.st_mode & stat.S_IWGRP:
        return False
    # With an access list, the group's bits stand for whoever is on it.
    with contextlib.suppress(OSError):
        if "system.posix_acl_access" in os.listxattr(local):
            return True
    return bool(info.st_gid)
