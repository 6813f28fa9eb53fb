"""What became of each driver library in a root. The library checks each report one of these states."""

import posixpath
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from gpuvalidate import LIBRARIES, MODULE, Caution, Code, Examined, Fault, Findings
from gpuvalidate.advice.library_action import library_action
from gpuvalidate.node.driver.containers import DriverView
from gpuvalidate.node.driver.libraries import COMPUTE, CORE, CUDA, NVML, NVVM, PTX_JIT, DriverFile, driver_file
from gpuvalidate.node.linking.elf import elf
from gpuvalidate.node.linking.ldcache import cached_library, configured_folders
from gpuvalidate.node.linking.loader import Found
from gpuvalidate.text import in_brief

# Judged even where no file of the right version tells us of them.
WELL_KNOWN = (*COMPUTE, "libEGL_nvidia.so.0", "libGLX_nvidia.so.0", "libnvcuvid.so.1", "libnvidia-encode.so.1")
# What a cuda-compat package replaces.
COMPAT = (CUDA, PTX_JIT, NVVM, "libcudadebugger.so.1")
# Real ones are 1.5 MB and more. The link-time stubs are about 60 KB.
LARGEST_STUB = {CUDA: 120_000, NVML: 120_000}
# Debian keeps the whole driver here, and links into the directory above only what its installed packages offer.
DEBIANS_FOLDER = "/nvidia/current"


class LibraryState(Enum):
    """What is wrong with a library."""

    MISSING = auto()  # no file of it anywhere
    DAMAGED = auto()
    EMPTY_WINS = auto()  # the link leads to another version's empty file
    LINK_LOST = auto()  # the file is there, but not its SONAME link
    OFF_PATH = auto()  # the loader does not search its directory
    NOT_CACHED = auto()  # its directory is in ld.so.conf, but ldconfig has not run since
    STUB = auto()  # a link-time stub is found
    COMPAT = auto()  # a cuda-compat library is found
    STALE_LINK = auto()  # the link leads to another version, beside the right one
    SHADOWED = auto()  # another version in another directory is found first
    OTHER_VERSION = auto()  # another version is found, and the right one is nowhere


class LibraryDiagnosis(NamedTuple):
    """One library of one root that is not as it should be."""

    soname: str
    state: LibraryState
    found: Found | None  # what the loader gives
    version: str | None  # of that file
    right: DriverFile | None  # the file that it should give

    @property
    def folder(self) -> str:
        """The directory of the right file, or empty where there is none."""
        if not self.right:
            return ""
        return posixpath.dirname(self.right.path)


class AffectedLibraries(NamedTuple):
    """The libraries of one root that are in one state."""

    view: DriverView
    libraries: list[LibraryDiagnosis]
    inherited: bool  # the node's own are in that state too

    @property
    def names(self) -> str:
        """One or two SONAMEs, or the first and how many more."""
        return in_brief([library.soname for library in self.libraries])

    @property
    def found(self) -> list[Found]:
        """The files that the loader gives."""
        return [library.found for library in self.libraries if library.found]

    @property
    def right_paths(self) -> list[str]:
        """The files that the loader should give, as the node sees them."""
        return [self.view.root.show(library.right.path) for library in self.libraries if library.right]

    @property
    def found_evidence(self) -> list[str]:
        """A line for each library that the loader gives: where it leads, and how it was found."""
        return [self.view.libraries.how_found(found) for found in self.found]

    def finding(self, summary: str, *, evidence: Sequence[str], fix: str, code: Code, warn: bool = False) -> Fault:
        """A fault about these libraries, or with `warn` a warning, with its subject and what it needs and breaks."""
        in_driver_container = self.view.kind == "node" and self.view.root.is_nested  # which may still be starting
        needs = None
        if self.inherited or not self.view.libraries.loader.system:
            needs = LIBRARIES
        elif in_driver_container:
            needs = MODULE
        breaks = None
        if any(library.soname in COMPUTE for library in self.libraries):
            breaks = LIBRARIES
        action = code.action
        if action == "reconfigure":  # in a container, that means recreating it
            action = library_action(self.view)
        kind = Fault
        if warn:
            kind = Caution
        return kind(
            summary,
            evidence=evidence,
            fix=fix,
            code=code,
            subject=self.view.subject,
            needs=needs,
            breaks=breaks,
            heals=in_driver_container,
            action=action,
        )


def examined_roots(views: list[DriverView]) -> Findings:
    """Examined for each root in which the loader finds libcuda or NVML, or that holds any file of the driver."""
    for view in views:
        if view.libraries.files or any(map(view.libraries.find, CORE)):
            yield Examined(view.subject)


def libraries_in_state(views: list[DriverView], state: LibraryState) -> Iterator[AffectedLibraries]:
    """Yield the libraries that are in this state, together for each root."""
    on_node = {library.soname for library in diagnose(views[0]) if library.state is state}
    for view in views:
        if libraries := [library for library in diagnose(view) if library.state is state]:
            inherited = view is not views[0] and all(library.soname in on_node for library in libraries)
            yield AffectedLibraries(view, libraries, inherited)


@cache
def diagnose(view: DriverView) -> list[LibraryDiagnosis]:
    """The libraries that are not as they should be, the ones that CUDA needs first."""
    ours = [file for file in view.libraries.files if file.version == view.version]
    faulty = []
    for soname in _sonames(view, ours):
        right = next((file for file in ours if file.stem == soname.partition(".so")[0]), None)
        if library := _diagnose_library(view, soname, right):
            faulty.append(library)
    return faulty + _other_damaged_files(view, ours, faulty)


def _sonames(view: DriverView, files: list[DriverFile]) -> list[str]:
    """The well-known names, and those of these files."""
    summaries = [elf(view.root, file.path) for file in files]
    own = [summary.soname for summary in summaries if summary and summary.soname]
    return list(dict.fromkeys([*WELL_KNOWN, *own]))


def _diagnose_library(view: DriverView, soname: str, right: DriverFile | None) -> LibraryDiagnosis | None:
    """Return what is wrong with one library, or None. `right` is the file that the loader should give."""
    found, version = view.libraries.find(soname), view.libraries.version_of(soname)
    if found:
        state = _state_of_found(view, soname, found, right)
    elif right:
        state = _why_not_found(view, soname, right)
    elif _is_required(view, soname):
        state = LibraryState.MISSING
    else:
        state = None
    if not state:
        return None
    return LibraryDiagnosis(soname, state, found, version, right)


def _other_damaged_files(
    view: DriverView, ours: list[DriverFile], faulty: list[LibraryDiagnosis]
) -> list[LibraryDiagnosis]:
    """The damaged files that are not among `faulty`, since a damaged file has no SONAME to be looked up by."""
    judged = {library.right for library in faulty}
    return [
        LibraryDiagnosis(
            posixpath.basename(file.path), LibraryState.DAMAGED, found=None, version=file.version, right=file
        )
        for file in ours
        if file not in judged and damage(view, file.path) and not _has_whole_copy(view, file)
    ]


def damage(view: DriverView, path: str) -> str:
    """What is wrong with the file, such as "empty (0 bytes)". Empty for a whole one."""
    summary = elf(view.root, path)
    if not summary:
        return "a link that leads nowhere"
    return summary.damage


def is_stub(view: DriverView, soname: str, real: str) -> bool:
    """Whether the file at this resolved path is a link-time stub, by its directory or its small size."""
    if "/stubs/" in real:
        return True
    if driver_file(real) or "/wsl/" in real:
        return False
    entry = view.root.stat(real)
    return bool(entry and entry.size < LARGEST_STUB.get(soname, 0))


def is_compat(view: DriverView, real: str) -> bool:
    """Whether the file is of a cuda-compat package. The toolkit's hook may have mounted it in a system directory."""
    return "/compat" in real or bool(view.root.glob(f"/usr/local/cuda*/compat/{posixpath.basename(real)}"))


def _has_whole_copy(view: DriverView, file: DriverFile) -> bool:
    """Whether the root has an undamaged file of this library and version."""
    copies = (other for other in view.libraries.files if (other.stem, other.version) == (file.stem, file.version))
    return any(not damage(view, copy.path) for copy in copies)


def _state_of_found(view: DriverView, soname: str, found: Found, right: DriverFile | None) -> LibraryState | None:
    """What is wrong with the file that the loader gives, if anything."""
    real, version = view.libraries.real_path(found.path), view.libraries.version_of(soname)
    other_version = None not in (version, view.version) and version != view.version
    if found.elf.damage:
        if other_version and right and not damage(view, right.path):
            return LibraryState.EMPTY_WINS
        return LibraryState.DAMAGED
    if is_stub(view, soname, real):
        return LibraryState.STUB
    if other_version:
        return _why_another_version(view, soname, real, right)
    return None


def _why_another_version(view: DriverView, soname: str, real: str, right: DriverFile | None) -> LibraryState:
    """Return why the loader gives the file `real`, which is of another version than the driver."""
    if soname in COMPAT and is_compat(view, real):
        return LibraryState.COMPAT
    if not right:
        return LibraryState.OTHER_VERSION
    if posixpath.dirname(right.path) == posixpath.dirname(real):
        return LibraryState.STALE_LINK
    return LibraryState.SHADOWED


def _is_required(view: DriverView, soname: str) -> bool:
    """Whether the library must be there.

    libcuda and NVML always are. The JIT compiler is, beside the libcuda of an ordinary Linux driver.
    """
    if soname == PTX_JIT:
        return bool(view.version and view.libraries.version_of(CUDA))
    return soname in CORE


def _why_not_found(view: DriverView, soname: str, right: DriverFile) -> LibraryState | None:
    """Why the loader does not find a library whose file is there. None where that is by design."""
    if damage(view, right.path):
        return LibraryState.DAMAGED
    folder = posixpath.dirname(right.path)
    if folder in map(view.libraries.real_path, _searched_folders(view, soname)):
        return LibraryState.LINK_LOST
    if folder in map(view.libraries.real_path, configured_folders(view.root)):
        if view.root.stat(f"{folder}/{soname}"):
            return LibraryState.NOT_CACHED
        return LibraryState.LINK_LOST
    if not folder.endswith(DEBIANS_FOLDER):
        return LibraryState.OFF_PATH
    if soname not in COMPUTE:
        return None
    if view.kind == "node":
        return LibraryState.LINK_LOST
    return LibraryState.OFF_PATH


def _searched_folders(view: DriverView, soname: str) -> list[str]:
    """The directories where the loader looks for this name, the one that the cache gives among them."""
    loader = view.libraries.loader
    folders = loader.folders()
    if loader.system and (cached := cached_library(view.root, loader.system.cache, soname, loader.system.machine)):
        folders.append(posixpath.dirname(cached))
    return folders
