"""No library path replaces a root's own libc."""

import posixpath
import shlex

from gpuvalidate import LIBRARIES, Caution, Code, Examined, Fault, Findings, Note, Unreadable, check
from gpuvalidate.advice.library_action import library_action
from gpuvalidate.inventory import Inventory
from gpuvalidate.node.driver.containers import DriverView
from gpuvalidate.node.linking.glibc import glibc_release
from gpuvalidate.node.linking.loader import Found

SHADOWED = Code(
    "glibc.libc-shadowed",
    "LD_LIBRARY_PATH, LD_PRELOAD or ld.so.cache leads to a libc other than the one that belongs to this root's"
    " loader, typically the host's lib64. Programs then crash or fail with a symbol error.",
    action="reconfigure",
    rule="It fails. It only warns while both seem to be the same build: their files have the same sizes and release.",
)

# These share private interfaces with ld.so, so all must come from one build.
LIBC = "libc.so.6"
GLIBC = (LIBC, "libpthread.so.0", "libdl.so.2", "librt.so.1", "libm.so.6")


@check(breaks=LIBRARIES)
def own_libc(views: list[DriverView]) -> Findings:
    """The libc that programs get is the one that belongs to their loader."""
    for view in views:
        own = _own_file(view, LIBC)
        if not own:
            continue
        yield Examined(view.subject)
        if view is views[0] and (release := glibc_release(view.root, own)):
            yield Note(release)
            yield Inventory(glibc=release)
        if foreign := {name: found for name in GLIBC if (found := _foreign_file(view, name))}:
            yield _replaced(view, own, foreign)
    for view in views:
        if _has_only_a_foreign_libc(view):
            raise Unreadable(f"the loader {view.place} has no libc of its own to compare LD_LIBRARY_PATH's with")


def _replaced(view: DriverView, own: str, foreign: dict[str, Found]) -> Fault:
    """A fault for the foreign files, or a warning where they seem to be of the same build."""
    name, first = next(iter(foreign.items()))
    folder = posixpath.dirname(first.path)
    theirs = glibc_release(view.root, f"{folder}/{LIBC}") or "unknown"
    ours = glibc_release(view.root, own) or "unknown"
    same_build = all(_has_own_size(view, each, found) for each, found in foreign.items())
    evidence = [f"{view.root.show(found.path)} is found first, through {found.via}" for found in foreign.values()]
    evidence.insert(1, f"the loader belongs with {view.root.show(own)}")
    kind = Caution if same_build and theirs in (ours, "unknown") else Fault
    return kind(
        f"{name} from {folder} (glibc {theirs}) replaces the system's own (glibc {ours}) {view.place}",
        evidence=evidence,
        fix=f"{'. '.join(dict.fromkeys(map(_removal, foreign.values())))}. To reach the driver, name a directory that"
        " holds only NVIDIA's libraries, or put libnvidia-ml.so.1 alone in LD_PRELOAD",
        code=SHADOWED,
        subject=view.subject,
        action=library_action(view),
    )


def _removal(found: Found) -> str:
    """The step that stops the loader from finding this file."""
    folder = shlex.quote(posixpath.dirname(found.path))
    if found.via == "LD_PRELOAD":
        return f"Take {shlex.quote(found.path)} out of LD_PRELOAD"
    if found.via == "LD_LIBRARY_PATH":
        return f"Take {folder} out of LD_LIBRARY_PATH"
    return f"Take {folder} out of ld.so.conf, and run ldconfig"


def _own_file(view: DriverView, name: str) -> str | None:
    """The real path of the root's own library of this name: beside its loader, or in a default directory."""
    system = view.libraries.loader.system
    if not system:
        return None
    for folder in (posixpath.dirname(view.libraries.real_path(system.path)), *system.folders):
        if entry := view.root.stat(f"{folder}/{name}"):
            return entry.path
    return None


def _foreign_file(view: DriverView, name: str) -> Found | None:
    """The file that programs get for this name, if that is not the root's own."""
    loader, own = view.libraries.loader, _own_file(view, name)
    found = next((hit for hit in loader.preloaded() if hit.elf.soname == name), None) or loader.find(name)
    if found and own and view.libraries.real_path(found.path) != own:
        return found
    return None


def _has_only_a_foreign_libc(view: DriverView) -> bool:
    """Whether a container's own libc is gone, while LD_LIBRARY_PATH offers one."""
    if view.kind == "node" or not view.libraries.loader.system or _own_file(view, LIBC):
        return False
    found = view.libraries.find(LIBC)
    return bool(found and found.via == "LD_LIBRARY_PATH")


def _has_own_size(view: DriverView, name: str, found: Found) -> bool:
    """Whether this file is as large as the root's own library of that name."""
    own = _own_file(view, name)
    if not own:
        return False
    theirs, ours = view.root.stat(found.path), view.root.stat(own)
    return bool(theirs and ours and theirs.size == ours.size)
