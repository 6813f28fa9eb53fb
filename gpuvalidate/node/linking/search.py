"""Where glibc's dynamic loader looks for a library, and in what order."""

import posixpath
import re
from collections.abc import Iterator, Sequence

from msgspec import Struct

from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.linking.elf import LONGEST_PATH, Elf
from gpuvalidate.node.linking.glibc import Interpreter
from gpuvalidate.node.linking.ldcache import cached_library

MOST_ENTRIES = 2000  # in one search path, or in LD_PRELOAD


class Found(Struct, frozen=True):
    path: str  # as the loader opens it, links and all
    elf: Elf  # a damaged file is found too: the loader stops at it
    via: str  # RPATH, LD_LIBRARY_PATH, RUNPATH, ld.so.cache, default folder, LD_PRELOAD or path


def candidates(
    root: Root, name: str, chain: Sequence[Found], library_path: str, ld_so: Interpreter | None
) -> Iterator[tuple[str, str]]:
    """Each path that the loader tries for this name, with what led it there.

    `chain` is the file that asks, then the one that loaded it, and so on up to the program. It may be empty.
    """
    if "/" in name:
        asker = chain[0].path if chain else "/"
        for path in expand(name, asker, ld_so):
            yield path, "path"
        return
    for search_path, origin, via in _search_paths(chain, library_path):
        for folder in expand(search_path, origin, ld_so):
            yield posixpath.join(folder, name), via
    if not ld_so:
        return
    if cached := cached_library(root, ld_so.cache, name, ld_so.machine):
        yield cached, "ld.so.cache"
    for folder in ld_so.folders:
        yield f"{folder}/{name}", "default folder"


def _search_paths(chain: Sequence[Found], library_path: str) -> Iterator[tuple[str, str, str]]:
    """The search paths that come before the cache: each with the file that its $ORIGIN means, and its name."""
    if not chain:
        yield library_path, "/", "LD_LIBRARY_PATH"
        return
    asker, program = chain[0], chain[-1]
    if asker.elf.runpath is None:
        for file in chain:
            if file.elf.rpath and file.elf.runpath is None:
                yield file.elf.rpath, file.path, "RPATH"
    yield library_path, program.path, "LD_LIBRARY_PATH"
    if asker.elf.runpath:
        yield asker.elf.runpath, asker.path, "RUNPATH"


def expand(search_path: str, origin: str, ld_so: Interpreter | None) -> list[str]:
    """The absolute directories of a search path, with $ORIGIN and $LIB filled in. `origin` is a file."""
    tokens = {"ORIGIN": posixpath.dirname(origin), "LIB": "lib"}
    if ld_so:
        tokens["LIB"] = ld_so.folders[0].lstrip("/")
    folders = []
    for entry in entries(search_path, "[^:;]+"):
        folder = re.sub(r"\$\{?(ORIGIN|LIB)\b\}?", lambda token: tokens[token[1]], entry)
        if folder.startswith("/"):
            folders.append(folder.rstrip("/") or "/")
    return folders


def entries(text: str, pattern: str) -> list[str]:
    """The distinct entries of a list of paths, without those that are too long for the kernel to open."""
    distinct = [entry for entry in dict.fromkeys(re.findall(pattern, text)) if len(entry) <= LONGEST_PATH]
    if len(distinct) > MOST_ENTRIES:
        raise Unreadable(f"a list of library paths has more than {MOST_ENTRIES} entries")
    return distinct
