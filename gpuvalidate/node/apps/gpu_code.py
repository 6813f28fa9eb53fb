"""The GPU code in a library, read from the headers of its fat binaries. The tests hold this to cuobjdump.

The section .nv_fatbin is a row of containers, one for each compiled source file. Each holds a row of entries: that
file's machine code or PTX for one architecture. Nothing is unpacked.
"""

import struct
from collections import Counter
from collections.abc import Iterator

from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.apps.model import GpuCode, Kernels
from gpuvalidate.node.linking.elf import Damaged, ElfFile, opened

MOST_HEADERS = 200_000  # in one library; cuBLAS has 9,000
MOST_KINDS = 1000  # of Kernels in one library

MAGIC = 0xBA55ED50
CONTAINER = struct.Struct("<I2xHQ")  # magic, the sizes of its header and its body
ENTRY = struct.Struct("<H2xIQ8xHHI8xQ")  # kind, the sizes of its header and its body, version, architecture, flags
PTX, MACHINE_CODE = 1, 2
SUFFIXES = {0x100000: "a", 0x200000: "f"}
PADDING = 4096


def kernels_in(root: Root, path: str) -> list[Kernels]:
    """Return the library's GPU code, the commonest kind first. Call this inside a reader. Raises Unreadable."""
    with opened(root, path) as file:
        section = file.section(".nv_fatbin")
        if not section:
            return []
        kinds = Counter(forms for forms in _Walk(file).containers(section) if forms)
        if len(kinds) > MOST_KINDS:
            raise Damaged(f"past the limit of {MOST_KINDS:,} kinds of GPU code")
        return [Kernels(count, forms) for forms, count in kinds.most_common()]
    raise Unreadable(f"{root.show(path)} is gone")


class _Walk:
    def __init__(self, file: ElfFile) -> None:
        self._file = file
        self._headers = 0

    def containers(self, section: range) -> Iterator[tuple[GpuCode, ...]]:
        """Yield the forms that each container holds."""
        offset = section.start
        while offset + CONTAINER.size <= section.stop:
            magic, header_size, body_size = self._header(CONTAINER, offset)
            if not magic:  # the linker aligns each container
                offset += self._padding(offset, section.stop)
                continue
            body = range(offset + header_size, offset + header_size + body_size)
            if magic != MAGIC or header_size < CONTAINER.size or body.stop > section.stop:
                raise _unknown(offset)
            yield tuple(sorted(set(self._entries(body))))
            offset = body.stop

    def _entries(self, body: range) -> Iterator[GpuCode]:
        offset = body.start
        while offset < body.stop:
            kind, header_size, size, minor, major, architecture, flags = self._header(ENTRY, offset)
            if header_size < ENTRY.size or offset + header_size + size > body.stop:
                raise _unknown(offset)
            suffix = next((letter for bit, letter in SUFFIXES.items() if flags & bit), "")
            if kind == PTX:
                yield GpuCode(architecture, suffix, (major, minor))
            elif kind == MACHINE_CODE:
                yield GpuCode(architecture, suffix)
            offset += header_size + size

    def _padding(self, offset: int, end: int) -> int:
        data = self._file.read(offset, min(PADDING, end - offset))
        return len(data) - len(data.lstrip(b"\0"))

    def _header(self, layout: struct.Struct, offset: int) -> tuple[int, ...]:
        self._headers += 1
        if self._headers > MOST_HEADERS:
            raise Damaged(f"past the limit of {MOST_HEADERS:,} pieces of GPU code")
        return layout.unpack(self._file.read(offset, layout.size))


def _unknown(offset: int) -> Damaged:
    return Damaged(f"damaged, or holds GPU code of an unknown format, at byte {offset}")
