"""containerd's config files, merged as one release of containerd merges them."""

import codecs
import posixpath
from typing import Any, NamedTuple

from gpuvalidate.node.access.facts import Malformed, Unreadable
from gpuvalidate.node.access.formats import parse_toml
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.engines.engine import mistyped, setting, table, texts
from gpuvalidate.text import decode

# The CRI plugin's table in config versions 1, 2, and 3 or later.
CRI_V1, CRI_V2, CRI_V3 = "cri", "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime"
CRI_TABLES = (CRI_V1, CRI_V2, CRI_V3)
MOST_FILES = 500
Release = tuple[int, ...]
MIGRATES_EACH_FILE_SINCE = (2, 3)
# One release for each set of rules. Where the version is not known, all of them must agree.
DISTINCT_RELEASES = ((1, 6, 20), (1, 6, 32), (1, 7, 0), (1, 7, 24), (2, 1, 0), (2, 3, 0))


class ConfigFile(NamedTuple):
    """One parsed TOML file."""

    path: str
    version: int  # 0 where it gives none
    content: dict[str, Any]

    @property
    def plugins(self) -> dict[str, Any]:
        return table(self.content, "plugins")

    def cri(self, name: str) -> dict[str, Any]:
        return table(self.plugins, name)


class ContainerdConfig(NamedTuple):
    """The main file and its imports, in the order in which that release reads them."""

    files: list[ConfigFile]
    release: Release

    @property
    def version(self) -> int:
        """The config version that the files come to. The last one to state a version decides."""
        stated = [file.version for file in self.files if file.version]
        if self.release < (2,):
            return [1, *stated][-1]
        # containerd 2 counts a file of version 1 as being of the version reached so far, which starts at 3.
        return [3, *(version for version in stated if version > 1)][-1]

    def tables_read(self, file: ConfigFile) -> tuple[str, ...]:
        """The names under which this file's CRI settings take effect. The one to prefer is last."""
        if self.release < (2,):
            return (CRI_V1,) if self.version == 1 else (CRI_V2,)
        version = self.version
        if self.release >= MIGRATES_EACH_FILE_SINCE:
            version = file.version
        if version >= 3:
            return (CRI_V3,)
        if file.version < 2:
            return (CRI_V3, CRI_V1, CRI_V2)
        return (CRI_V3, CRI_V2)

    def cri(self) -> dict[str, Any]:
        """The CRI plugin's settings, after imports and migration."""
        if self.release < (2,):
            return self._last_table()
        if self.release < MIGRATES_EACH_FILE_SINCE:
            return self._migrated(self.files)
        merged: dict[str, Any] = {}
        for file in self.files:
            merged = _merge(merged, self._migrated([file]))
        return merged

    def disables_cri(self) -> ConfigFile | None:
        """The file whose disabled_plugins switches the CRI plugin off."""
        for file in self.files:
            names = set(self.tables_read(file))
            if self.release >= (2,):
                names = set(CRI_TABLES)
            if names & set(texts(file.content, "disabled_plugins")):
                return file
        return None

    def _last_table(self) -> dict[str, Any]:
        """Return the CRI table of the last file that has one. containerd 1 merges no keys."""
        for file in reversed(self.files):
            (name,) = self.tables_read(file)
            if name in file.plugins:
                return _keys_of_containerd_1(file.cri(name))
        return {}

    def _migrated(self, files: list[ConfigFile]) -> dict[str, Any]:
        """Merge these files key by key. The old table then fills only the keys that the new one lacks."""
        old: dict[str, Any] = {}
        new: dict[str, Any] = {}
        for file in files:
            new = _merge(new, file.cri(CRI_V3))
            for name in self.tables_read(file)[1:]:
                old = _merge(old, file.cri(name))
        return old | new | {"containerd": table(old, "containerd") | table(new, "containerd")}


def load_file(root: Root, path: str, release: Release) -> ConfigFile | None:
    """One parsed file, or None where there is none."""
    data = root.read(path)
    if data is None:
        return None
    if release >= (2,) and data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise Malformed(f"{path}:1: line 1 starts with a byte order mark (BOM), which containerd 2 rejects", path)
    content = parse_toml(decode(data), path)
    if wrong := mistyped(content, {"version": int, "imports": list, "disabled_plugins": list}):
        raise Malformed(f"{path}: the value of {' and '.join(wrong)} has the wrong type", path)
    return ConfigFile(path, setting(content, "version", 0), content)


def load_config(root: Root, path: str, release: Release) -> ContainerdConfig:
    """Read the main file and its imports, breadth first."""
    files: dict[str, ConfigFile] = {}
    pending = [(path, "")]
    for wanted, parent in pending:
        if wanted in files:
            continue
        if len(files) >= MOST_FILES:
            raise Unreadable(f"{path} imports more than {MOST_FILES} files")
        if file := load_file(root, wanted, release):
            files[wanted] = file
            pending += [(imported, wanted) for imported in _imports(root, file, release)]
        elif parent:
            raise Malformed(f"{parent}: imports {wanted[:200]}, which does not exist", parent)
    return ContainerdConfig(list(files.values()), release)


def _imports(root: Root, file: ConfigFile, release: Release) -> list[str]:
    """Return the paths that this file imports, as that release expands them."""
    # These expand a relative pattern in their working directory, which is / for a service.
    globs_in_root = release < (1, 6, 29) or (1, 7) <= release < (1, 7, 16)
    paths = []
    for pattern in texts(file.content, "imports"):
        folder = posixpath.dirname(file.path)
        if "*" in pattern and globs_in_root:
            folder = "/"
        path = posixpath.normpath(posixpath.join(folder, pattern))
        if "*" in path:
            paths += root.glob(path)
        else:
            paths.append(path)
    return paths


def _merge(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Return both tables merged, key by key and at every depth. `over` wins."""
    both = [key for key in over if isinstance(over[key], dict) and isinstance(under.get(key), dict)]
    return under | over | {key: _merge(under[key], over[key]) for key in both}


def _keys_of_containerd_1(values: dict[str, Any], keep_all: bool = False) -> dict[str, Any]:
    """Drop the keys that its decoder passes over. It takes a key as declared, in lower case or in upper case."""
    declared = ("BinaryName", "binaryName", "SystemdCgroup", "systemdCgroup", "Runtime")
    kept = {}
    for key, value in values.items():
        if not keep_all and key not in (key.lower(), key.upper(), *declared):
            continue
        kept[key] = value
        if isinstance(value, dict):
            kept[key] = _keys_of_containerd_1(value, keep_all=key.lower() == "runtimes")
    return kept
