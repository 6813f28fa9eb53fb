"""Where a Python finds its packages, worked out without running it. The tests hold this to real interpreters."""

import posixpath
import re
from collections.abc import Mapping
from typing import NamedTuple

from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.access.programs import PATH, which
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.system.machine import version_key

NAMES = ("python", "python3")
SYSTEM_PREFIXES = ("/", "/usr")
MOST_FOLDERS = 1000  # on sys.path


class Environment(NamedTuple):
    prefix: str
    interpreter: str | None
    folders: list[str]  # of packages, in the order of sys.path
    base: str  # the prefix of the standard library
    release: str  # such as python3.12
    lost: str = ""  # the interpreter's link, if that leads nowhere


def python_on(root: Root, variables: Mapping[str, str], names: tuple[str, ...] = NAMES) -> str | None:
    """Return the interpreter that `python` would start with these variables."""
    path = ":".join(folder for folder in variables.get("PATH", PATH).split(":") if folder.startswith("/"))
    return next(filter(None, (which(root, name, path) for name in names)), None)


def environment_at(root: Root, path: str, variables: Mapping[str, str]) -> Environment | None:
    """Return the environment of an interpreter, or that in a directory. None if there is none."""
    entry = root.stat(path)
    if not entry and not root.link(path):
        return None
    if not entry or entry.kind != "directory":
        return _of_interpreter(root, path, variables)
    for name in NAMES:
        if root.link(f"{path}/bin/{name}") or root.stat(f"{path}/bin/{name}"):
            return _of_interpreter(root, posixpath.join(path, "bin", name), variables)
    if release := _newest_release(root, path):
        return Environment(path, None, _with_additions(root, _own_folders(path, release)), path, release)
    if root.names(path, "*.dist-info"):  # as pip install --target leaves it
        return Environment(path, None, [path], path, "")
    return None


def _of_interpreter(root: Root, interpreter: str, variables: Mapping[str, str]) -> Environment | None:
    entry = root.stat(interpreter)
    real = entry.path if entry else interpreter
    base = prefix = _prefix_of(real)
    config = _venv_config(root, _prefix_of(interpreter))
    if config is not None:
        prefix = _prefix_of(interpreter)
        base = posixpath.dirname(config.get("home", "").rstrip("/")) or base
    elif _is_script(root, real):
        raise Unreadable(f"{root.show(interpreter)} is a script: name the interpreter that it starts with --python")
    release = _release(root, real, prefix)
    if not release:
        return None
    folders = []
    if config is not None:
        folders += _own_folders(prefix, release)
    if config is None or config.get("include-system-site-packages", "").lower() == "true":
        folders += _user_folders(variables, release) + _own_folders(base, release) + _system_folders(base, release)
    first = [folder for folder in variables.get("PYTHONPATH", "").split(":") if folder.startswith("/")]
    found = _existing(root, first + _with_additions(root, folders))
    if not entry:
        return Environment(prefix, None, found, base, release, lost=interpreter)
    return Environment(prefix, interpreter, found, base, release)


def _prefix_of(interpreter: str) -> str:
    return posixpath.dirname(posixpath.dirname(interpreter))


def _is_script(root: Root, path: str) -> bool:
    """Whether it is a wrapper, such as a shim of pyenv."""
    with root.open(path) as file:
        return bool(file and file.read(2) == b"#!")
    return False


def _venv_config(root: Root, prefix: str) -> dict[str, str] | None:
    text = root.text(posixpath.join(prefix, "pyvenv.cfg"))
    if text is None:
        return None
    pairs = (line.partition("=") for line in text.splitlines())
    return {key.strip().lower(): value.strip() for key, _, value in pairs}


def _release(root: Root, real: str, prefix: str) -> str | None:
    """Return a name such as python3.12: the interpreter's own, or else that of its directory in lib."""
    if named := re.fullmatch(r"python\d\.\d+t?", posixpath.basename(real)):
        return named[0]
    if re.search("python|pypy", posixpath.basename(real)):
        return _newest_release(root, prefix)
    return None


def _newest_release(root: Root, prefix: str) -> str | None:
    names = root.names(posixpath.join(prefix, "lib"), "python[0-9].[0-9]*")
    return max((name for name in names if re.fullmatch(r"python\d\.\d+t?", name)), key=version_key, default=None)


def _own_folders(prefix: str, release: str) -> list[str]:
    return [posixpath.join(prefix, lib, release, "site-packages") for lib in ("lib64", "lib")]


def _system_folders(base: str, release: str) -> list[str]:
    """Return where the Pythons of Debian and of Red Hat look too."""
    if base not in SYSTEM_PREFIXES:
        return []
    debians = [f"/usr/local/lib/{release}/dist-packages", "/usr/lib/python3/dist-packages"]
    return _own_folders("/usr/local", release) + debians


def _user_folders(variables: Mapping[str, str], release: str) -> list[str]:
    base = variables.get("PYTHONUSERBASE") or f"{variables.get('HOME', '.')}/.local"
    if variables.get("PYTHONNOUSERSITE") or not base.startswith("/"):
        return []
    return [f"{base}/lib/{release}/site-packages"]


def _with_additions(root: Root, folders: list[str]) -> list[str]:
    """Return the directories, each followed by those that its .pth files add."""
    found = []
    for folder in _existing(root, folders):
        found.append(folder)
        for name in root.names(folder, "[!.]*.pth"):
            lines = (line.strip() for line in (root.text(f"{folder}/{name}") or "").splitlines())
            paths = [line for line in lines if line and not line.startswith(("#", "import ", "import\t"))]
            found += [posixpath.normpath(posixpath.join(folder, path)) for path in paths]
    return _existing(root, found)


def _existing(root: Root, folders: list[str]) -> list[str]:
    """Return the real paths of those that are directories, each once."""
    if len(folders) > MOST_FOLDERS:
        raise Unreadable(f"Python's path has more than {MOST_FOLDERS:,} entries")
    entries = (root.stat(folder) for folder in folders if root.known_to_exist(folder))
    return list(dict.fromkeys(entry.path for entry in entries if entry and entry.kind == "directory"))
