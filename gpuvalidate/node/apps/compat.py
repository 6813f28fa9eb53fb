"""The forward-compatible libcuda that an image or an environment brings."""

import posixpath
import re

import msgspec

from gpuvalidate.node.access.optional import if_known
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.apps.model import Compat
from gpuvalidate.node.driver.cuda_releases import release_of
from gpuvalidate.node.driver.libraries import CUDA, Libraries, driver_file
from gpuvalidate.node.linking.elf import opened
from gpuvalidate.node.system.machine import version_key

FOLDER = "/usr/local/cuda/compat"  # where the toolkit's hook looks
OF_NGC = f"{FOLDER}/lib.real"
NOTE_LIMIT = 1 << 16


class _Note(msgspec.Struct):
    cuda: str = msgspec.field(name="cuda version", default="")
    driver: list[int] = []


def compat_of(libraries: Libraries) -> Compat | None:
    """Return the one that the loader takes or, without that, the one that lies ready. Call this inside a reader."""
    root = libraries.root
    ready = [path for folder in (FOLDER, OF_NGC) for path in root.glob(f"{folder}/libcuda.so.*.*")]
    if found := libraries.find(CUDA):
        real = libraries.real_path(found.path)
        # The toolkit's older hook mounts it over a system directory.
        if "compat" in real or posixpath.basename(real) in map(posixpath.basename, ready):
            return _compat(root, real, found.via)
    return _compat(root, ready[0], via="") if ready else None


def _compat(root: Root, path: str, via: str) -> Compat | None:
    if not (file := driver_file(path)):
        return None
    note = _note(root, path) or _Note()
    cuda = version_key(note.cuda)
    return Compat(
        path=root.show(path),
        version=file.version,
        branches=note.driver,
        cuda=(cuda[0], cuda[1]) if len(cuda) > 1 else release_of(file.version),
        via=via,
        by_entry_point=path.startswith(OF_NGC),
    )


@if_known(otherwise=None)
def _note(root: Root, path: str) -> _Note | None:
    """Return what the library says of the drivers that it works with. Releases differ in the case of its keys."""
    with opened(root, path) as file:
        section = file.section(".note.cuda.fwd_compatibility")
        if section and (found := re.search(rb"\{.*\}", file.read(section.start, min(len(section), NOTE_LIMIT)), re.S)):
            try:
                return msgspec.json.decode(found[0].lower(), type=_Note)
            except (msgspec.MsgspecError, RecursionError):
                return None
    return None
