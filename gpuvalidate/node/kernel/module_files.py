"""Installed kernels, and the driver's modules on disk."""

import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from gpuvalidate.node.access.facts import fact
from gpuvalidate.node.access.optional import if_known, if_recorded
from gpuvalidate.node.access.root import Entry, Root
from gpuvalidate.node.driver.layout import Driver
from gpuvalidate.node.kernel.dkms import DKMS
from gpuvalidate.node.kernel.modinfo import DECOMPRESSORS, Modinfo, read_modinfo
from gpuvalidate.node.kernel.module_rules import renamed_to
from gpuvalidate.node.system.machine import distribution, version_key
from gpuvalidate.varying import Varying

# Besides the usual two: NixOS, and Flatcar's host and driver container.
TREES = (
    "/lib/modules",
    "/usr/lib/modules",
    "/run/booted-system/kernel-modules/lib/modules",
    "/opt/nvidia/current/usr/lib/modules",
    "/opt/nvidia/*/lib/modules",
)
USUAL_DIRECTORIES = ("updates", "updates/*", "extra", "extra/nvidia*", "kernel/nvidia*", "kernel/drivers/video")
DEBIAN_FLAVOUR = r"(?:-current|-tesla(?:-\d+)?|-legacy-\d+xx)?(?:-open)?"
SMALLER_MODULES = ("nvidia-peermem", "nvidia-drm", "nvidia-modeset", "nvidia-uvm")
LARGEST_COMPRESSED = 2 << 20
LARGEST_INDEX = 32 << 20


class ModuleFile(Struct, frozen=True):
    """A module on disk. None stands for what the file does not tell."""

    path: str
    version: str | None
    installed: Varying[int]  # when it came to be there, in seconds since 1970
    built_for: str | None = None  # the kernel release in its vermagic
    signed: bool | None = None
    open: bool | None = None


class IndexEntry(NamedTuple):
    """A line of modules.dep."""

    path: str
    needs: list[str]  # the files of the modules that it needs


def from_packages(node: Root, driver: Driver | None) -> bool:
    """Tell whether the host's modprobe loads the driver, and not a container, an image or a cloud's installer."""
    if driver and driver.root.is_nested:
        return False
    if driver and driver.layout and driver.layout.libraries != "/usr/local/lib":
        return False
    return distribution(node).family != "image"


@fact
def installed_kernels(root: Root) -> list[str]:
    """Return the releases, oldest first. A removed kernel leaves its module tree behind, so the image counts."""
    boot = [name for name in root.names("/boot", "*-[1-9].[0-9]*") if name.startswith(("vmlinu", "Image-"))]
    releases = {name.partition("-")[2] for name in boot if not name.endswith((".old", ".signed", ".hmac", ".gz"))}
    releases |= {path.split("/")[-2] for tree in TREES[:2] for path in root.glob(f"{tree}/*/vmlinuz")}
    return sorted(releases, key=lambda release: (kernel_order(release), release))


def kernel_order(release: str) -> tuple[int, ...]:
    """Return a sort key: the numbers before the first letter, as 5.14.0-427.13.1 of 5.14.0-427.13.1.el9_4.x86_64."""
    return version_key(re.split("[a-z]", release, maxsplit=1)[0])


_known_renaming = if_known(otherwise=None)(renamed_to)


@fact
def module_path(root: Root, release: str, name: str = "nvidia") -> str | None:
    """Return the file that modprobe would pick, without opening it."""
    paths = [entry.path for entry in _index_entries(root, release, name) if root.stat(entry.path)]
    if len(paths) > 1:  # Debian can have several drivers installed, and modprobe.d says which is in use
        in_use = _known_renaming(root, name)
        paths.sort(key=lambda path: module_name(path) != in_use)
    return next(iter(paths), None)


@if_recorded(otherwise=[])
@fact
def module_dependencies(root: Root, release: str) -> list[str]:
    """Return the modules that nvidia.ko needs. modules.dep leaves out one that was absent when depmod ran."""
    path = module_path(root, release)
    if not path or not (file := root.stat(path)):
        return []
    names = []
    for entry in _index_entries(root, release, "nvidia"):
        if entry.path == path:
            names += [posixpath.basename(needed).partition(".ko")[0] for needed in entry.needs]
    fields = _modinfo(root, file).fields
    if fields.get("name") == "nvidia":  # and not a smaller module that was read in its place
        names += fields.get("depends", "").split(",")
    built_in = _built_in_modules(root, release)
    names = [name for name in names if module_name(name) not in built_in]
    return [name for name in dict.fromkeys(names) if re.fullmatch(r"[\w-]{1,60}", name)]


def _built_in_modules(root: Root, release: str) -> set[str]:
    lists = [root.text(f"{tree}/modules.builtin", LARGEST_INDEX) or "" for tree in _trees(root, release)]
    return {module_name(path) for text in lists for path in text.split()}


def module_name(path: str) -> str:
    """Return nvidia-current for .../nvidia_current.ko.xz."""
    return posixpath.basename(path).partition(".ko")[0].replace("_", "-")


def _index_entries(root: Root, release: str, name: str) -> Iterator[IndexEntry]:
    """Yield the lines of modules.dep for this module, under any of its names."""
    for tree in _trees(root, release):
        index = root.text(f"{tree}/modules.dep", LARGEST_INDEX) or ""
        for file, _, needs in (line.partition(":") for line in index.splitlines() if "nvidia" in line or name in line):
            if _is_file_of(name, file):
                yield IndexEntry(posixpath.join(tree, file), needs.split())


@fact
def unindexed_module(root: Root, release: str, name: str = "nvidia") -> str | None:
    """Return the module's file in one of the usual directories, whether or not modules.dep lists it."""
    patterns = [f"{tree}/{usual}/nvidia*.ko*" for tree in _trees(root, release) for usual in USUAL_DIRECTORIES]
    paths = (path for pattern in patterns for path in root.glob(pattern))
    return next((path for path in paths if _is_file_of(name, path) and root.stat(path)), None)


@fact
def module_on_disk(root: Root, release: str, name: str = "nvidia") -> ModuleFile | None:
    """Return the file that modprobe would pick, and what it says of itself."""
    path = module_path(root, release, name)
    if not path or not (entry := root.stat(path)):
        return None
    info = _modinfo(root, entry)
    return ModuleFile(
        path=path,
        version=info.fields.get("version") or _dkms_version(root, release),
        installed=max(entry.mtime, _last_installation(root, release, path)),
        built_for=info.fields.get("vermagic", "").partition(" ")[0] or None,
        signed=info.signed,
        open=_is_open(path, info),
    )


known_module_on_disk = if_known(otherwise=None)(module_on_disk)


def _last_installation(root: Root, release: str, path: str) -> int:
    """Return when a module was last put beside this one, which changes both its directory and modules.dep.

    The file's own mtime may not tell, since packages keep their build time.
    """
    tree = path.partition(f"/{release}/")[0]
    index, directory = root.stat(f"{tree}/{release}/modules.dep"), root.stat(posixpath.dirname(path))
    if not index or not directory:
        return 0
    return min(index.mtime, directory.mtime)


def _is_open(path: str, info: Modinfo) -> bool | None:
    """Tell the open module from the proprietary one. Only these two modules differ in their licence."""
    if info.fields.get("name") in ("nvidia", "nvidia_modeset") and info.fields.get("license"):
        return info.fields["license"] != "NVIDIA"
    if "-open" in path:
        return True
    return None


def _trees(root: Root, release: str) -> list[str]:
    """Return the directories that hold this kernel's modules."""
    trees = []
    for pattern in TREES:
        if "*" in pattern:
            trees += root.glob(pattern)
        else:
            trees.append(pattern)
    # Where /lib is a link, both spellings are one tree.
    return list(dict.fromkeys(entry.path for tree in trees if (entry := root.stat(f"{tree}/{release}"))))


def _is_file_of(name: str, path: str) -> bool:
    """Tell whether this is the module's file, perhaps compressed, or renamed as Debian does."""
    stem = re.sub("^nvidia", lambda _: f"nvidia{DEBIAN_FLAVOUR}", re.escape(name.replace("_", "-")))
    return bool(re.fullmatch(rf"{stem}\.ko(\.xz|\.gz|\.zst)?", posixpath.basename(path).replace("_", "-")))


def _dkms_version(root: Root, release: str) -> str | None:
    """Return the version that DKMS installed for this kernel or, failing that, the only one that it built."""
    links = [root.link(path) or "" for path in root.glob(f"{DKMS}/nvidia*/kernel-{release}-*")]
    builds = root.glob(f"{DKMS}/nvidia*/[0-9]*/{release}")
    installed = _only_version([link.partition("/")[0] for link in links])
    return installed or _only_version([path.split("/")[-2] for path in builds])


def _only_version(names: list[str]) -> str | None:
    """Return the driver version among these names, if there is exactly one."""
    versions = {name for name in names if re.fullmatch(r"\d{3,4}(\.\d+)+", name)}
    if len(versions) == 1:
        return versions.pop()
    return None


def _modinfo(root: Root, entry: Entry) -> Modinfo:
    """Read the module's fields. Unpacking nvidia.ko takes seconds, so a smaller module beside it is read instead."""
    suffix = posixpath.splitext(entry.path)[1]
    if suffix not in DECOMPRESSORS or entry.size <= LARGEST_COMPRESSED:
        return read_modinfo(root, entry.path)
    paths = root.glob(f"{posixpath.dirname(entry.path)}/nvidia*.ko{suffix}")
    beside = [root.stat(path) for path in paths if any(_is_file_of(name, path) for name in SMALLER_MODULES)]
    smallest = min([entry, *filter(None, beside)], key=lambda found: found.size)
    if smallest.size > LARGEST_COMPRESSED:
        return Modinfo()
    return read_modinfo(root, smallest.path)
