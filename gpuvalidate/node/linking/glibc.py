"""A root's own glibc: its dynamic loader, and where that looks by default."""

import os
import re

from msgspec import Struct

from gpuvalidate.node.access.facts import fact
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.linking.elf import elf
from gpuvalidate.varying import Varying

INTERPRETERS = {
    "x86_64": "/lib64/ld-linux-x86-64.so.2",
    "aarch64": "/lib/ld-linux-aarch64.so.1",
    "ppc64le": "/lib64/ld64.so.2",
}
LIBRARY_LIMIT = 64 << 20
COMMON_FOLDERS = ("/lib64", "/usr/lib64", "/lib", "/usr/lib")


class Interpreter(Struct, frozen=True):
    """A glibc's dynamic loader, ld.so."""

    path: str
    machine: str
    folders: tuple[str, ...]  # searched last
    cache: str


@fact
def interpreter(root: Root, path: str) -> Varying[Interpreter | None]:
    """The ld.so at this path, with the directories and cache that are compiled into it. None if not glibc's."""
    summary = elf(root, path)
    if not summary or summary.damage:
        return None
    data = root.read(path, LIBRARY_LIMIT) or b""
    cache = _cache_path(data)
    if not cache:
        return None
    return Interpreter(path, summary.machine, _default_folders(data), cache)


def _cache_path(ld_so: bytes) -> str | None:
    """Return the path of ld.so.cache that is compiled into this ld.so."""
    name = b"/ld.so.cache"
    start = ld_so.find(name + b"\0")
    if start < 0:
        return None
    folder = re.findall(rb"(?:/[\w./+-]*)?\Z", ld_so[max(0, start - 256) : start])[0]
    return bytes(folder + name).decode()


def _default_folders(ld_so: bytes) -> tuple[str, ...]:
    """Return the directories that are compiled into this ld.so.

    They are a run of strings that each end in a slash, and the only such run that names lib directories.
    """
    longest: list[bytes] = []
    for run in re.findall(rb"/[\w./+-]{2,200}/\0(?:/[\w./+-]{2,200}/\0)*", ld_so):
        folders = run.split(b"\0")[:-1]
        if len(folders) > len(longest) and all(b"/lib" in folder for folder in folders):
            longest = folders
    return tuple(folder.decode().rstrip("/") for folder in longest) or COMMON_FOLDERS


@fact
def system_interpreter(root: Root) -> Interpreter | None:
    """The loader that an ordinary 64-bit program gets. NixOS, Alpine and some Talos releases have none."""
    native = INTERPRETERS.get(os.uname().machine)
    for path in sorted(INTERPRETERS.values(), key=lambda path: path != native):
        if found := interpreter(root, path):
            return found
    return None


@fact
def glibc_release(root: Root, libc: str) -> str | None:
    """The release that the banner in this libc.so.6 gives, such as 2.17."""
    data = root.read(libc, LIBRARY_LIMIT) or b""
    banner = max(data.rfind(b"release version "), 0)
    if found := re.compile(rb"release version (\d{1,2}\.\d{1,3})").match(data, banner):
        return found[1].decode()
    return None
