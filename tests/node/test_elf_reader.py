"""Our small ELF reader agrees with pyelftools on this machine's own programs and libraries."""

import platform
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from gpuvalidate.node.access.facts import Facts
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.linking.elf import Elf, elf

LIBRARIES = Path(f"/usr/lib/{platform.machine()}-linux-gnu")
PATTERNS = ("libc.so.6", "libm.so.6", "libgcc_s.so.1", "libstdc++.so.6", "libz.so.1", "ld-linux*")
FILES = [Path("/bin/sh"), Path("/bin/ls"), *(path for pattern in PATTERNS for path in LIBRARIES.glob(pattern))]


def by_pyelftools(file):
    parsed = ELFFile(file)
    tags = list(parsed.get_section_by_name(".dynamic").iter_tags())

    def texts(name):
        return [getattr(tag, name) for tag in tags if hasattr(tag, name)]

    def versions(name):
        section = parsed.get_section_by_name(name)
        return section.iter_versions() if section else []

    return Elf(
        bits=parsed.elfclass,
        machine=parsed["e_machine"],
        interpreter=next((each.get_interp_name() for each in parsed.iter_segments("PT_INTERP")), None),
        soname=next(iter(texts("soname")), None),
        needed=tuple(texts("needed")),
        rpath=next(iter(texts("rpath")), None),
        runpath=next(iter(texts("runpath")), None),
        requires={library.name: tuple(each.name for each in names) for library, names in versions(".gnu.version_r")},
        defines=tuple(next(names).name for _, names in versions(".gnu.version_d")),
    )


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_a_real_file_reads_as_in_pyelftools(path):
    with path.open("rb") as file:
        assert elf(Root("/", Facts()), str(path)) == by_pyelftools(file)
