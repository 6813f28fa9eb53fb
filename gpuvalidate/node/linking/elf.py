"""What the dynamic loader reads of an ELF file.

The few tables are read with `struct`. pyelftools took a tenth of a whole run, and is kept for the tests to compare.
"""

import contextlib
import os
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import Struct

from gpuvalidate.node.access.facts import Unreadable, fact
from gpuvalidate.node.access.root import Root
from gpuvalidate.varying import Varying

MOST_ENTRIES = 1024  # in any one table
LONGEST_PATH = 4095  # the kernel opens no longer one
SEARCH_PATH_LIMIT = 1 << 20  # TensorFlow's RUNPATH has 30,000 characters

# The names and numbers of <elf.h>.
MACHINES = {21: "EM_PPC64", 22: "EM_S390", 62: "EM_X86_64", 183: "EM_AARCH64", 243: "EM_RISCV"}
BYTE_ORDERS = {b"\1": "<", b"\2": ">"}
PT_LOAD, PT_DYNAMIC, PT_INTERP = 1, 2, 3
DT_NULL, DT_NEEDED, DT_STRTAB, DT_SONAME, DT_RPATH, DT_RUNPATH = 0, 1, 5, 14, 15, 29
DT_VERDEF, DT_VERNEED = 0x6FFFFFFC, 0x6FFFFFFE
VER_FLG_WEAK = 2

# The fields that we read of each 64-bit record.
HEADER = "18xH12xQ14xHH6x"  # machine; offset, entry size and count of the segments
SEGMENT = "I4xQQ8xQ16x"  # see _Segment
DYNAMIC = "qQ"  # tag, value
VERNEED = "4xIII"  # the library's name, distance to its first VERNAUX, distance to the next
VERNAUX = "4xH2xII"  # flags, the version's name, distance to the next
VERDEF = "12xII"  # distance to its VERDAUX, distance to the next
VERDAUX = "I4x"  # the version's name
SECTIONS = "40xQ10xHHH"  # from the header: offset, entry size and count of the sections, and the one with their names
SECTION = "I20xQQ24x"  # its name, offset and size


class Elf(Struct, frozen=True, omit_defaults=True):
    damage: str = ""  # why the loader would refuse it, such as "empty (0 bytes)"
    bits: Varying[int] = 0
    machine: str = ""  # such as EM_X86_64
    interpreter: Varying[str | None] = None
    soname: Varying[str | None] = None
    needed: Varying[tuple[str, ...]] = ()
    rpath: str | None = None
    runpath: str | None = None
    requires: Varying[dict[str, tuple[str, ...]]] = {}  # symbol versions, by library
    defines: Varying[tuple[str, ...]] = ()


class _Segment(NamedTuple):
    kind: int
    offset: int
    address: int
    size: int  # in the file


class Damaged(Exception):
    """The message completes "the file is", such as "truncated (100 bytes)"."""


@fact
def elf(root: Root, path: str) -> Elf | None:
    """A summary of the ELF file at this path, or of why it is none. None when nothing is there."""
    if len(path) > LONGEST_PATH:
        return None
    entry = root.stat(path)
    if not entry:
        return None
    if entry.kind != "file":
        return Elf(damage=f"a {entry.kind}, not a file")
    if not entry.size:
        return Elf(damage="empty (0 bytes)")
    if entry.path != path:
        return elf(root, entry.path)
    with root.open(path) as file:
        if not file:
            return None
        try:
            return ElfFile(file.fileno(), entry.size).summary()
        except Damaged as error:
            return Elf(damage=str(error))
        except (struct.error, OverflowError):
            return Elf(damage="a damaged ELF file")


@contextlib.contextmanager
def opened(root: Root, path: str) -> Iterator["ElfFile"]:
    """Give a 64-bit ELF file, for a reader of more than its summary. Damage that the reader meets is Unreadable."""
    with root.open(path) as file:
        if not file:
            raise Unreadable(f"{root.show(path)} is gone")
        try:
            yield ElfFile(file.fileno(), os.fstat(file.fileno()).st_size)
        except Damaged as error:
            raise Unreadable(f"{root.show(path)} is {error}") from None
        except (struct.error, OverflowError):
            raise Unreadable(f"{root.show(path)} is a damaged ELF file") from None


class ElfFile:
    """Reads one open ELF file. Raises Damaged where the loader would refuse it."""

    def __init__(self, descriptor: int, size: int) -> None:
        self.descriptor, self.size = descriptor, size
        magic = os.pread(descriptor, 6, 0)
        if magic[:4] != b"\x7fELF" or magic[4:5] not in (b"\1", b"\2") or magic[5:] not in BYTE_ORDERS:
            raise Damaged("not an ELF file")
        self.bits = 32 * magic[4]
        self.byte_order = BYTE_ORDERS[magic[5:]]
        self.loads: list[_Segment] = []  # the segments that are mapped into memory
        self.strings = 0  # where the dynamic string table starts

    def summary(self) -> Elf:
        if self.bits == 32:  # a 64-bit loader skips it unread
            return Elf(bits=32)
        number, table, entry_size, count = self._record(HEADER, 0)
        machine = MACHINES.get(number, f"machine {number}")
        segments = self._segments(table, entry_size, count)
        interpreter = None
        if PT_INTERP in segments:
            interpreter = self.string(segments[PT_INTERP].offset).decode(errors="replace")
        tags = {}
        if PT_DYNAMIC in segments:
            tags = self._tags(segments[PT_DYNAMIC])
        if DT_STRTAB not in tags:
            return Elf(bits=self.bits, machine=machine, interpreter=interpreter)
        self.strings = self._offset(tags[DT_STRTAB][0])
        return Elf(
            bits=self.bits,
            machine=machine,
            interpreter=interpreter,
            soname=self._first_name(tags, DT_SONAME),
            needed=tuple(self._name(index) for index in tags.get(DT_NEEDED, [])),
            rpath=self._search_path(tags, DT_RPATH),
            runpath=self._search_path(tags, DT_RUNPATH),
            requires=self._requires(tags),
            defines=self._defines(tags),
        )

    def tables(self, *wanted: int) -> dict[int, int]:
        """Return where in the file each of these tables of the dynamic section starts, if it has that table."""
        _, table, entry_size, count = self._record(HEADER, 0)
        dynamic = self._segments(table, entry_size, count).get(PT_DYNAMIC)
        if not dynamic:
            return {}
        return {tag: self._offset(values[0]) for tag, values in self._tags(dynamic).items() if tag in wanted}

    def section(self, name: str) -> range | None:
        """Return which bytes of the file a section holds, or None if there is none of this name."""
        table, entry_size, count, names_index = self._record(SECTIONS, 0)
        if not table:
            return None
        if entry_size != struct.calcsize(SECTION) or names_index >= count:
            raise Damaged("a damaged ELF file")
        sections = list(struct.iter_unpack(self.byte_order + SECTION, self.read(table, count * entry_size)))
        _, names_offset, names_size = sections[names_index]
        names = self.read(names_offset, min(names_size, SEARCH_PATH_LIMIT))
        for index, offset, size in sections:
            if names.startswith(name.encode() + b"\0", index):
                return range(offset, offset + size)
        return None

    def read(self, offset: int, length: int) -> bytes:
        """Return exactly these bytes."""
        if offset + length > self.size:
            raise Damaged(f"truncated ({self.size} bytes)")
        return os.pread(self.descriptor, length, offset)

    def string(self, offset: int, limit: int = LONGEST_PATH + 1) -> bytes:
        """Return the bytes from here to the next NUL, or to the limit."""
        text, end, _ = self._read(offset, 256).partition(b"\0")
        if end:
            return text
        return self._read(offset, limit).partition(b"\0")[0]

    def _segments(self, table: int, entry_size: int, count: int) -> dict[int, _Segment]:
        """The last segment of each kind. Also sets `loads`, and checks that the file holds them whole."""
        offsets = [table + index * entry_size for index in range(min(count, MOST_ENTRIES))]
        segments = [_Segment(*self._record(SEGMENT, offset)) for offset in offsets]
        self.loads = [segment for segment in segments if segment.kind == PT_LOAD]
        if not self.loads:
            raise Damaged("not a program or shared library")
        wanted = max(segment.offset + segment.size for segment in self.loads)
        if wanted > self.size:
            raise Damaged(f"truncated ({self.size} of at least {wanted} bytes)")
        return {segment.kind: segment for segment in segments}

    def _tags(self, dynamic: _Segment) -> dict[int, list[int]]:
        """The values of the dynamic section, by tag."""
        tags: dict[int, list[int]] = {}
        step = struct.calcsize(DYNAMIC)
        for index in range(min(dynamic.size // step, MOST_ENTRIES)):
            tag, value = self._record(DYNAMIC, dynamic.offset + index * step)
            if tag == DT_NULL:
                break
            tags.setdefault(tag, []).append(value)
        return tags

    def _requires(self, tags: dict[int, list[int]]) -> dict[str, tuple[str, ...]]:
        """The symbol versions that the file cannot load without, by library."""
        if DT_VERNEED not in tags:
            return {}
        requires = {}
        total = 0
        for offset, (library, distance) in self._chain(VERNEED, self._offset(tags[DT_VERNEED][0])):
            versions = [fields for _, fields in self._chain(VERNAUX, offset + distance)]
            total += len(versions)
            if total > MOST_ENTRIES:
                raise Damaged("a damaged ELF file")
            strong = [name for flags, name in versions if not flags & VER_FLG_WEAK]
            requires[self._name(library)] = tuple(self._name(name) for name in strong)
        return requires

    def _defines(self, tags: dict[int, list[int]]) -> tuple[str, ...]:
        """The symbol versions that the file offers."""
        if DT_VERDEF not in tags:
            return ()
        names = []
        for offset, (distance,) in self._chain(VERDEF, self._offset(tags[DT_VERDEF][0])):
            (name,) = self._record(VERDAUX, offset + distance)
            names.append(self._name(name))
        return tuple(names)

    def _first_name(self, tags: dict[int, list[int]], tag: int) -> str | None:
        if tag not in tags:
            return None
        return self._name(tags[tag][0])

    def _search_path(self, tags: dict[int, list[int]], tag: int) -> str | None:
        """Return an RPATH or a RUNPATH, without its repeated entries."""
        if tag not in tags:
            return None
        text = self.string(self.strings + tags[tag][0], SEARCH_PATH_LIMIT).decode(errors="replace")
        return ":".join(dict.fromkeys(text.split(":")))

    def _name(self, index: int) -> str:
        """The text at this index of the dynamic string table."""
        return self.string(self.strings + index).decode(errors="replace")

    def _chain(self, layout: str, offset: int) -> Iterator[tuple[int, list[int]]]:
        """The offset and fields of each record in a list. A record's last field is the distance to the next."""
        for _ in range(MOST_ENTRIES):
            *fields, distance = self._record(layout, offset)
            yield offset, fields
            if not distance:
                return
            offset += distance

    def _offset(self, address: int) -> int:
        """Where in the file this memory address lies."""
        for segment in self.loads:
            if 0 <= address - segment.address < segment.size:
                return address - segment.address + segment.offset
        raise Damaged("a damaged ELF file")

    def _read(self, offset: int, length: int) -> bytes:
        if offset >= self.size:
            raise Damaged(f"truncated ({self.size} bytes)")
        return os.pread(self.descriptor, length, offset)

    def _record(self, layout: str, offset: int) -> tuple[Any, ...]:
        return struct.unpack_from(self.byte_order + layout, self._read(offset, 64))
