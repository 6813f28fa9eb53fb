"""Which symbols a library asks for, and which it offers.

A symbol is looked up in the file's own hash table, as the loader does. So the names that a library offers are never
read: TensorFlow's has 700,000.
"""

import array
import struct
import sys
from collections.abc import Container, Iterable
from typing import NamedTuple

from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.linking.elf import DT_STRTAB, Damaged, ElfFile, opened

MOST_OFFERED = 4_000_000
MOST_NAMES = 200_000  # that are read of one file
LONGEST_NAME = 1 << 16
NAMES_LIMIT = 32 << 20  # of them all

DT_HASH, DT_SYMTAB, DT_GNU_HASH = 4, 6, 0x6FFFFEF5
STB_LOCAL, STB_GLOBAL = 0, 1
SYMBOL = "IBxH16x"  # its name, its binding and type, its section
ENDS_A_CHAIN = 1


class Symbols(NamedTuple):
    wanted: dict[int, str]  # by hash; without the weak ones, which may stay undefined
    offered: Container[int]  # hashes


class _GnuHashTable:
    """The hashes of a file's symbols, in a chain for each bucket."""

    def __init__(self, file: ElfFile, start: int) -> None:
        buckets, self.first, filter_words = struct.unpack(file.byte_order + "III", file.read(start, 12))
        start += 16 + 8 * filter_words
        self._buckets = _words(file, start, buckets)
        if not self._buckets:
            raise Damaged("a damaged ELF file")
        start += 4 * buckets
        # No field gives the chains' length. The last one is short, so a little more than its start is enough.
        length = max(max(self._buckets) - self.first, 0) + 1024
        self._chains = _words(file, start, min(length, (file.size - start) // 4))

    def __contains__(self, wanted: object) -> bool:
        assert isinstance(wanted, int)
        index = self._buckets[wanted % len(self._buckets)] - self.first
        if index < 0:
            return False
        for word in self._chains[index : index + 64]:
            if word | ENDS_A_CHAIN == wanted | ENDS_A_CHAIN:
                return True
            if word & ENDS_A_CHAIN:
                return False
        return True  # no linker makes so long a chain, and what we cannot follow is not held against the file


def symbols_of(root: Root, path: str) -> Symbols:
    """Return a whole 64-bit library's symbols. Call this inside a reader. Raises Unreadable."""
    with opened(root, path) as file:
        tables = file.tables(DT_SYMTAB, DT_STRTAB, DT_HASH, DT_GNU_HASH)
        if not tables.keys() >= {DT_SYMTAB, DT_STRTAB} or not tables.keys() & {DT_HASH, DT_GNU_HASH}:
            return Symbols({}, ())
        if DT_GNU_HASH in tables:
            hashed = _GnuHashTable(file, tables[DT_GNU_HASH])
            wanted, _ = _first_symbols(file, tables, hashed.first)  # the undefined ones come before the hashed ones
            return Symbols(wanted, hashed)
        (count,) = struct.unpack(file.byte_order + "4xI", file.read(tables[DT_HASH], 8))
        return Symbols(*_first_symbols(file, tables, count))
    raise Unreadable(f"{root.show(path)} is gone")


def undefined(needer: Symbols, providers: Iterable[Symbols]) -> list[str]:
    """Return the names that the needer asks for and no provider offers, whatever their versions."""
    left = list(needer.wanted)
    for provider in providers:
        left = [each for each in left if each not in provider.offered]
    return [needer.wanted[each] for each in left]


def _first_symbols(file: ElfFile, tables: dict[int, int], count: int) -> tuple[dict[int, str], set[int]]:
    """Return what the first symbols ask for, and the hashes of what they offer."""
    if count > MOST_NAMES:
        raise Damaged(f"past the limit of {MOST_NAMES:,} symbols that are read by name")
    wanted, offered, size = {}, set(), 0
    table = file.read(tables[DT_SYMTAB], count * struct.calcsize(SYMBOL))
    for index, info, section in struct.iter_unpack(file.byte_order + SYMBOL, table):
        binding = info >> 4
        if binding == STB_LOCAL or (not section and binding != STB_GLOBAL):
            continue
        name = file.string(tables[DT_STRTAB] + index, LONGEST_NAME)
        size += len(name)
        if size > NAMES_LIMIT:
            raise Damaged(f"past the limit of {NAMES_LIMIT >> 20} MiB for its symbols' names")
        if section:
            offered.add(_gnu_hash(name))
        else:
            wanted[_gnu_hash(name)] = name.decode(errors="replace")
    return wanted, offered


def _gnu_hash(name: bytes) -> int:
    value = 5381
    for byte in name:
        value = (value * 33 + byte) & 0xFFFFFFFF
    return value


def _words(file: ElfFile, start: int, count: int) -> "array.array[int]":
    if count > MOST_OFFERED:
        raise Damaged(f"past the limit of {MOST_OFFERED:,} symbols")
    words = array.array("I", file.read(start, 4 * count))
    if (file.byte_order == "<") != (sys.byteorder == "little"):
        words.byteswap()
    return words
