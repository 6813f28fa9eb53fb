"""ld.so.cache, in its old, new and combined formats."""

import posixpath
import struct
from collections.abc import Iterator

from gpuvalidate.node.access.facts import Malformed, fact
from gpuvalidate.node.access.optional import if_known
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.linking.elf import LONGEST_PATH

OLD_MAGIC, NEW_MAGIC = b"ld.so-1.7.0", b"glibc-ld.so.cache1.1"
LIMIT = 32 << 20
MOST_CONFIGS = 500
FLAGS = {"EM_X86_64": 0x0303, "EM_AARCH64": 0x0A03, "EM_PPC64": 0x0503}


@fact
def cached_library(root: Root, cache: str, soname: str, machine: str) -> str | None:
    """The path that the cache gives a program of this machine. A damaged cache gives none, as for the loader."""
    return _entries(root, cache, machine)[0].get(soname)


@fact
def cache_damage(root: Root, cache: str, machine: str) -> str | None:
    """What is wrong with the cache, such as "is missing". None for one that the loader can use."""
    return _entries(root, cache, machine)[1]


@fact
def _entries(root: Root, cache: str, machine: str) -> tuple[dict[str, str], str | None]:
    """The cache's paths by SONAME, and what is wrong with it."""
    data = root.read(cache, LIMIT)
    if data is None:
        return {}, "is missing"
    try:
        return parse_cache(data, FLAGS.get(machine, 0)), None
    except Malformed as error:
        return {}, str(error)


def parse_cache(data: bytes, flags: int) -> dict[str, str]:
    """The path of each SONAME. Builds for special CPUs (hwcaps) count only where there is no plain one."""
    try:
        base, rows = _rows(data)
        entries: dict[str, str] = {}
        ours = [row for row in rows if row[0] == flags]
        for row in sorted(ours, key=lambda row: any(row[4:])):
            entries.setdefault(_string(data, base + row[1]), _string(data, base + row[2]))
        return entries
    except (struct.error, ValueError):
        raise Malformed("is damaged") from None


def _string(data: bytes, start: int) -> str:
    """Return the NUL-terminated text at this offset."""
    return data[start : data.index(0, start, start + 4096)].decode(errors="replace")


def _rows(data: bytes) -> tuple[int, list[tuple[int, ...]]]:
    """Where string offsets count from, and each entry as (flags, key, value[, os version, hwcap])."""
    start = 0
    if data.startswith(OLD_MAGIC):
        end = 16 + 12 * struct.unpack_from("=I", data, 12)[0]
        start = (end + 7) // 8 * 8  # the new table is aligned to 8 bytes
        if not data.startswith(NEW_MAGIC, start):
            return end, _table(data, "=iII", 16, end)
    elif not data.startswith(NEW_MAGIC):
        raise ValueError
    end = start + 48 + 24 * struct.unpack_from("=I", data, start + 20)[0]
    return start, _table(data, "=iIIIQ", start + 48, end)


def _table(data: bytes, layout: str, start: int, end: int) -> list[tuple[int, ...]]:
    """Return the rows between two offsets. Raises ValueError if the data ends first."""
    if end > len(data):
        raise ValueError
    return list(struct.iter_unpack(layout, data[start:end]))


@fact
def configured_folders(root: Root) -> list[str]:
    """The directories that ldconfig would put in the cache, from /etc/ld.so.conf and what it includes."""
    return [folder for _, folder in _configured(root)]


@if_known(otherwise=[])
@fact
def files_naming_folder(root: Root, folder: str) -> list[str]:
    """The config files of ldconfig that name this directory, under any of its paths."""
    wanted = root.stat(folder)
    return sorted({file for file, named in _configured(root) if wanted and root.stat(named) == wanted})


def _configured(root: Root) -> Iterator[tuple[str, str]]:
    """Each config file of ldconfig, with each directory that it names."""
    files = ["/etc/ld.so.conf"]
    for file in files:  # the list grows as we go
        for line in (root.text(file) or "").splitlines():
            words = line.partition("#")[0].split()
            if words[:1] == ["include"]:
                included = [path for path in _included(root, file, words[1:]) if path not in files]
                files.extend(included[: MOST_CONFIGS - len(files)])
            elif words and words[0].startswith("/") and len(words[0]) <= LONGEST_PATH:
                yield file, words[0].rstrip("/")


def _included(root: Root, file: str, patterns: list[str]) -> list[str]:
    """Return the files that the patterns of an `include` line match."""
    paths = []
    for pattern in patterns:
        if len(pattern) <= LONGEST_PATH:
            paths += root.glob(posixpath.join(posixpath.dirname(file), pattern))
    return list(dict.fromkeys(paths))
