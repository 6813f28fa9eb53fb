"""A model of glibc's dynamic loader: which file a name gives, and whether a program would load.

It reads files and runs nothing. It leaves out glibc-hwcaps folders and relative search paths. symbols.py
looks for single symbols.
"""

from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct

from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.linking.elf import Elf, elf
from gpuvalidate.node.linking.glibc import Interpreter, interpreter, system_interpreter
from gpuvalidate.node.linking.search import Found as Found
from gpuvalidate.node.linking.search import candidates, entries, expand

MOST_OBJECTS = 512  # that one program loads


class LoadFailure(Struct, frozen=True):
    """One reason why a program or library does not load."""

    kind: Literal["interpreter", "missing", "damaged", "version"]
    needer: str  # the path of the file that asked
    name: str  # what it asked for
    found: str | None = None
    detail: str = ""  # the damage, or the symbol version

    @property
    def message(self) -> str:
        """The failure in one line."""
        if self.kind == "version":
            return f"{self.needer} needs {self.detail}, which {self.found} does not define"
        if self.kind == "damaged":
            return f"{self.found} is {self.detail}"
        return f"{self.needer} needs {self.name}, which {self.detail or 'is not found'}"


class Load(Struct):
    """What the loader makes of one program or library."""

    program: Elf | None
    libraries: dict[str, Found] = {}  # by the name that was asked for, in load order
    failures: list[LoadFailure] = []
    modelled: bool = True  # False where its loader is not glibc's, so that no failure proves nothing


class Loader:
    """The loader of one root, with these values of LD_LIBRARY_PATH and LD_PRELOAD."""

    def __init__(self, root: Root, library_path: str = "", preload: str = "") -> None:
        self.root = root
        self.library_path = library_path
        self.preload = preload

    @property
    def system(self) -> Interpreter | None:
        """The ld.so that an ordinary program of this root gets, if it has one of glibc."""
        return system_interpreter(self.root)

    def folders(self) -> list[str]:
        """The directories that are searched without the cache: LD_LIBRARY_PATH, then the default ones."""
        folders = expand(self.library_path, "/", self.system)
        if self.system:
            folders += self.system.folders
        return folders

    def find(self, name: str) -> Found | None:
        """The file that dlopen(name) gives an ordinary program of this root."""
        return self.search(name, [], self.system)

    def preloaded(self) -> list[Found]:
        """The files of LD_PRELOAD, without those that the loader ignores because it cannot load them."""
        hits = (self.find(name) for name in entries(self.preload, r"[^\s:]+"))
        return [Found(hit.path, hit.elf, "LD_PRELOAD") for hit in hits if hit and not hit.elf.damage]

    def load(self, path: str) -> Load:
        """What happens when this program starts, or this library is opened: the files loaded, and the failures."""
        program = elf(self.root, path)
        if program is None:
            return _refused(program, path, "missing")
        if program.damage:
            return _refused(program, path, program.damage)
        ld_so = self._interpreter_of(program)
        if not ld_so:
            return self._load_without_glibc(path, program)
        if not program.needed:
            return Load(program)
        if program.machine != ld_so.machine:
            return _refused(program, path, f"built for {program.machine}, not {ld_so.machine}")
        return self._load_with_libraries([self.as_started(path, program)], ld_so, {})

    def open(self, library: Found, openers: Sequence[Found], loaded: dict[str, Found]) -> Load:
        """What happens when a running program opens this library. `loaded` is what it holds by name, and grows.

        `openers` is the file that calls dlopen, then the one that loaded it, and so on up to the program.
        """
        if library.elf.damage:
            return _refused(library.elf, library.path, library.elf.damage)
        if not self.system:
            return Load(library.elf, modelled=False)
        if not _fits(library.elf, self.system):
            return _refused(library.elf, library.path, f"built for another CPU than {self.system.machine}")
        return self._load_with_libraries([library, *openers], self.system, loaded)

    def _interpreter_of(self, file: Elf) -> Interpreter | None:
        """The ld.so that a program names or, for a library, the system's."""
        if file.interpreter:
            return interpreter(self.root, file.interpreter)
        return self.system

    def _load_without_glibc(self, path: str, program: Elf) -> Load:
        """Another libc's loader, such as musl's, is only checked to be there."""
        if not program.interpreter:
            return Load(program, modelled=not program.needed)
        other = elf(self.root, program.interpreter)
        if other is None or other.damage:
            return Load(program, failures=[LoadFailure("interpreter", path, program.interpreter)])
        return Load(program, modelled=False)

    def as_started(self, path: str, program: Elf) -> Found:
        """The file under the path that its $ORIGIN comes from. The kernel resolves a program's links first."""
        entry = self.root.stat(path)
        if entry and program.interpreter:
            return Found(entry.path, program, "path")
        return Found(path, program, "path")

    def _load_with_libraries(self, start: list[Found], ld_so: Interpreter, loaded: dict[str, Found]) -> Load:
        """Load the first file of `start`, LD_PRELOAD and all that they need, and then check their symbol versions."""
        first = start[0]
        load = Load(first.elf)
        loader_file = Found(ld_so.path, elf(self.root, ld_so.path) or Elf(), "path")
        loaded |= {found.elf.soname: found for found in (first, loader_file) if found.elf.soname}
        chains = [start]  # each is a loaded file, then the one that needed it, and so on
        for preloaded in self.preloaded():
            name = preloaded.elf.soname or preloaded.path
            if loaded.get(name) != preloaded:
                loaded[name] = load.libraries[name] = preloaded
                chains.append([preloaded, *start])
        for chain in chains:  # breadth first: the list grows as we go
            chains.extend(self._load_needed(chain, ld_so, loaded, load))
            if len(chains) > MOST_OBJECTS:
                raise Unreadable(f"{self.root.show(first.path)} loads more than {MOST_OBJECTS} libraries")
        for chain in chains:
            load.failures.extend(_missing_versions(chain[0], loaded))
        return load

    def _load_needed(
        self, chain: list[Found], ld_so: Interpreter, loaded: dict[str, Found], load: Load
    ) -> list[list[Found]]:
        """Add what the chain's first file needs to `loaded` and `load`. Returns a chain for each new library."""
        needer = chain[0]
        new_chains = []
        for name in needer.elf.needed:
            if name in loaded:
                continue
            found = self.search(name, chain, ld_so)
            if not found:
                load.failures.append(LoadFailure("missing", needer.path, name))
            elif found.elf.damage:
                load.failures.append(LoadFailure("damaged", needer.path, name, found.path, found.elf.damage))
            else:
                loaded[name] = load.libraries[name] = found
                loaded.setdefault(found.elf.soname or name, found)
                new_chains.append([found, *chain])
        return new_chains

    def search(self, name: str, chain: Sequence[Found], ld_so: Interpreter | None) -> Found | None:
        """The first file of this name. One for another machine is skipped, but a damaged one ends the search."""
        for path, via in candidates(self.root, name, chain, self.library_path, ld_so):
            summary = elf(self.root, path)
            if summary and (summary.damage or _fits(summary, ld_so)):
                return Found(path, summary, via)
        return None


def _fits(library: Elf, ld_so: Interpreter | None) -> bool:
    """Whether the library is 64-bit, and for the loader's CPU."""
    return library.bits == 64 and (not ld_so or library.machine == ld_so.machine)


def _refused(program: Elf | None, path: str, why: str) -> Load:
    """Return the Load of a file that the loader refuses before it looks at any library."""
    return Load(program, failures=[LoadFailure("damaged", needer=path, name=path, found=path, detail=why)])


def _missing_versions(needer: Found, loaded: dict[str, Found]) -> Iterator[LoadFailure]:
    """A failure for each symbol version that this file needs and its loaded library does not define."""
    for name, versions in needer.elf.requires.items():
        provider = loaded.get(name)
        if not provider or not provider.elf.defines:  # for a library with no versions the loader only warns
            continue
        for version in versions:
            if version not in provider.elf.defines:
                yield LoadFailure("version", needer.path, name, provider.path, version)
