"""What a kernel module's file says of itself, as modinfo shows it."""

import importlib
import io
import posixpath
import struct
from typing import BinaryIO

from msgspec import Struct

from gpuvalidate.node.access.root import Root

DECOMPRESSORS = {".xz": "lzma", ".gz": "gzip", ".zst": "compression.zstd"}  # the last is new in Python 3.14
SIGNATURE = b"~Module signature appended~\n"
ELF_64_LITTLE_ENDIAN = b"\x7fELF\2\1"
LARGEST_UNPACKED = 32 << 20
LARGEST_TABLE = 4 << 20


class Modinfo(Struct):
    fields: dict[str, str] = {}
    signed: bool | None = None


def read_modinfo(root: Root, path: str) -> Modinfo:
    """Return the module's fields, which are empty if the file is damaged or cannot be unpacked."""
    with root.open(path) as file:
        try:
            if file:
                return _parse(_unpacked(file, posixpath.splitext(path)[1]))
        except Exception:  # each decompressor has errors of its own
            return Modinfo()
    return Modinfo()


def _unpacked(file: BinaryIO, suffix: str) -> BinaryIO:
    if suffix in DECOMPRESSORS:
        return io.BytesIO(importlib.import_module(DECOMPRESSORS[suffix]).open(file).read(LARGEST_UNPACKED))
    return file


def _parse(file: BinaryIO) -> Modinfo:
    """Read the ELF section .modinfo by hand, as linking/elf.py reads its tables."""

    def read(offset: int, size: int) -> bytes:
        file.seek(offset)
        return file.read(min(size, LARGEST_TABLE))

    magic, table_offset, section_count, names_index = struct.unpack("<6s34xQ12xHH", read(0, 64))
    if magic != ELF_64_LITTLE_ENDIAN:
        return Modinfo()
    sections = list(struct.iter_unpack("<I20xQQ24x", read(table_offset, 64 * section_count)))
    _, names_offset, names_size = sections[names_index]
    names = read(names_offset, names_size)
    fields = {}
    for name_offset, offset, size in sections:
        if names.startswith(b".modinfo\0", name_offset):
            pairs = (pair.partition("=") for pair in read(offset, size).decode("latin-1").split("\0"))
            fields = {key: value for key, _, value in pairs}
            break
    file.seek(-len(SIGNATURE), io.SEEK_END)
    return Modinfo(fields, signed=file.read(len(SIGNATURE)) == SIGNATURE)
