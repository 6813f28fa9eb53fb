"""The packages that are installed in an environment, as their own metadata describes them."""

import io
import itertools
import posixpath
import re
from functools import cached_property
from typing import NamedTuple

from packaging.requirements import Requirement

from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.access.root import Root

RECORD_LIMIT = 64 << 20
MOST_PACKAGES = 20_000
MOST_LIBRARIES = 50_000  # of all packages together
LIBRARY_ROW = re.compile(rb'"?(.{1,1000}\.so(?:\.[0-9.]{1,30})?)"?,([^,]{0,200}),([0-9]{0,18})')


class RecordedFile(NamedTuple):
    """As a package's record has them. Each is empty where that does not tell."""

    digest: str = ""
    size: str = ""


class Distribution:
    """One installed package. Its files are read when they are first asked for."""

    def __init__(self, root: Root, folder: str, metadata: str, name: str) -> None:
        """`folder` is on sys.path, and `name` is such as `torch-2.5.1.dist-info`."""
        self._root, self._folder, self._metadata = root, folder, metadata
        project, _, rest = posixpath.splitext(name)[0].partition("-")
        self.name = normalized(project)
        self.version = rest.partition("-")[0]

    @property
    def pin(self) -> str:
        """Such as `torch==2.5.1`."""
        return f"{self.name}=={self.version}".removesuffix("==")

    @cached_property
    def libraries(self) -> dict[str, RecordedFile]:
        """Its shared libraries, by path."""
        record = self._root.read(f"{self._metadata}/RECORD", RECORD_LIMIT)
        if record is None:
            return dict.fromkeys(self._unrecorded_libraries(), RecordedFile())
        rows = (LIBRARY_ROW.fullmatch(line.rstrip()) for line in io.BytesIO(record) if b".so" in line)
        libraries = {}
        for row in itertools.islice(filter(None, rows), MOST_LIBRARIES + 1):
            path, digest, size = (field.decode(errors="replace") for field in row.groups())
            libraries[posixpath.normpath(posixpath.join(self._folder, path))] = RecordedFile(digest, size)
        return libraries

    def _unrecorded_libraries(self) -> list[str]:
        """`setup.py install` keeps no record of its files, only the names of its modules."""
        modules = re.findall(r"^\w+$", self._text("top_level.txt"), re.MULTILINE)[:100]
        patterns = [pattern for name in modules for pattern in (f"{name}.*so", f"{name}/*.so", f"{name}/lib/*.so")]
        return [path for pattern in patterns for path in self._root.glob(f"{self._folder}/{pattern}")]

    @property
    def by_conda(self) -> bool:
        return self._text("INSTALLER").strip() == "conda"

    @property
    def extras(self) -> list[str]:
        return self._fields("Provides-Extra")

    def requirements(self, extras: set[str]) -> list[Requirement]:
        """Return what it asks for on Linux, with these extras."""
        wanted = []
        for text in self._fields("Requires-Dist"):
            try:
                requirement = Requirement(text)
                marker = requirement.marker
                if not marker or any(marker.evaluate({"extra": extra}) for extra in {"", *extras}):
                    requirement.marker = None
                    wanted.append(requirement)
            except (ValueError, RecursionError):  # pip would have refused it
                continue
        return wanted

    def _fields(self, name: str) -> list[str]:
        header = self._text("METADATA").partition("\n\n")[0]
        return re.findall(rf"^{name}: *(.{{1,1000}})$", header, re.MULTILINE)

    def _text(self, name: str) -> str:
        return self._root.text(f"{self._metadata}/{name}") or ""


class Installed:
    """All packages on one sys.path. Of two with one name, the first counts."""

    def __init__(self, root: Root, folders: list[str]) -> None:
        self.root, self.folders = root, folders
        self.by_name: dict[str, Distribution] = {}
        for folder in folders:
            for distribution in _distributions_in(root, folder):
                self.by_name.setdefault(distribution.name, distribution)
        if len(self.by_name) > MOST_PACKAGES:
            raise Unreadable(f"{root.show(folders[0])} holds more than {MOST_PACKAGES:,} packages")

    def find(self, pattern: str) -> list[str]:
        """Return the matching paths of the first directory on sys.path that has any."""
        return next(filter(None, (self.root.glob(f"{_literal(folder)}/{pattern}") for folder in self.folders)), [])

    @cached_property
    def owners(self) -> dict[str, list[Distribution]]:
        """Each library's path, with the packages that have installed it."""
        owners: dict[str, list[Distribution]] = {}
        for distribution in self.by_name.values():
            for path in distribution.libraries:
                owners.setdefault(path, []).append(distribution)
            if len(owners) > MOST_LIBRARIES:
                raise Unreadable(f"{self.root.show(self.folders[0])} holds more than {MOST_LIBRARIES:,} libraries")
        return owners

    def recorded_path(self, path: str) -> str:
        """Return a library's path as records have it. Some installers, such as uv, can link it to a cache."""
        entry = self.root.stat(path)
        if entry and entry.path in self.owners:
            return entry.path
        return posixpath.normpath(path)

    @cached_property
    def by_file_name(self) -> dict[str, list[str]]:
        """The libraries' paths, by their last part."""
        paths: dict[str, list[str]] = {}
        for path in self.owners:
            paths.setdefault(posixpath.basename(path), []).append(path)
        return paths

    def required_by(self, names: list[str], extras: set[str]) -> dict[str, Requirement]:
        """Return what these packages ask for, and what those ask for in turn. The nearest requirement counts."""
        required: dict[str, Requirement] = {}
        pending = [(name, extras) for name in names]
        for name, its_extras in pending:  # the list grows as we go
            if name not in self.by_name:
                continue
            for requirement in self.by_name[name].requirements(its_extras):
                if (key := normalized(requirement.name)) not in required:
                    required[key] = requirement
                    pending.append((key, requirement.extras))
        return required


def normalized(name: str) -> str:
    """Return a package's name as pip compares it."""
    return re.sub(r"[-_.]+", "-", name).lower()


def _literal(folder: str) -> str:
    """Return a pattern that matches only this directory."""
    return re.sub(r"[*?[]", r"[\g<0>]", folder)


def _distributions_in(root: Root, folder: str) -> list[Distribution]:
    if folder.endswith(".egg"):
        return [Distribution(root, folder, f"{folder}/EGG-INFO", posixpath.basename(folder))]
    # pip renames what it is removing to ~orch, and leaves that behind when it is interrupted.
    names = [name for name in root.names(folder, "[!~.]*-info") if name.endswith((".dist-info", ".egg-info"))]
    return [Distribution(root, folder, f"{folder}/{name}", name) for name in names]
