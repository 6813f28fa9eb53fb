"""The driver's libraries as the programs of one root find them."""

import posixpath
import re
from functools import cached_property

from msgspec import Struct

from gpuvalidate.node.access.root import Root
from gpuvalidate.node.linking.elf import elf
from gpuvalidate.node.linking.loader import Found, Loader

CUDA, NVML = "libcuda.so.1", "libnvidia-ml.so.1"
PTX_JIT, NVVM = "libnvidia-ptxjitcompiler.so.1", "libnvidia-nvvm.so.4"
CORE = (NVML, CUDA)
COMPUTE = (*CORE, PTX_JIT)

# The driver's version ends each file's name. The toolkit's libraries, such as libnvidia-container.so.1.17.8, differ.
VERSIONED = re.compile(r"(lib(?:cuda|nv|vdpau_nvidia|\w+_nvidia)[\w-]*)\.so\.([0-9]{3,4}\.[0-9]{1,4}(?:\.[0-9]{1,4})?)")
LONGEST_NAME = 255

# Where distributions, installers and container engines put the driver, on the loader's path or not.
USUAL_FOLDERS = (
    "/usr/lib/*64*-linux-gnu",
    "/usr/lib64",
    "/usr/lib",
    "/lib/*64*-linux-gnu",
    "/lib64",
    "/usr/lib/*64*-linux-gnu/nvidia/current",
    "/usr/local/nvidia/lib64",
    "/usr/local/nvidia/lib",
    "/.singularity.d/libs",
)


class DriverFile(Struct, frozen=True):
    path: str
    stem: str  # such as libcuda
    version: str


def driver_file(path: str) -> DriverFile | None:
    """The library and driver version that this file's name gives. None for any other file."""
    name = posixpath.basename(path)
    if len(name) > LONGEST_NAME:
        return None
    if named := VERSIONED.fullmatch(name):
        return DriverFile(path, stem=named[1], version=named[2])
    return None


def opened_by_cuda(version: str | None) -> list[str]:
    """What libcuda may open by name as it runs: its JIT compilers and, for confidential computing, its ciphers."""
    versioned = [f"libnvidia-{name}.so.{version}" for name in ("gpucomp", "pkcs11-openssl3") if version]
    return [*versioned, PTX_JIT, NVVM, "libnvidia-nvvm70.so.4"]


class Libraries:
    """The libraries of one root, for programs that run with these values of LD_LIBRARY_PATH and LD_PRELOAD."""

    pid: int | None = None  # of the process whose view this is

    def __init__(self, root: Root, library_path: str = "", preload: str = "") -> None:
        self.root = root
        self.loader = Loader(root, library_path, preload)

    def find(self, soname: str) -> Found | None:
        """The file that the loader gives for this name."""
        return self.loader.find(soname)

    def real_path(self, path: str) -> str:
        """The path with its links resolved, or as it is where nothing is there."""
        if entry := self.root.stat(path):
            return entry.path
        return path

    def version_of(self, soname: str) -> str | None:
        """The driver version of the library. None if it is absent, or its file's name has none, as on WSL2."""
        found = self.find(soname)
        if found and (file := driver_file(self.real_path(found.path))):
            return file.version
        return None

    def with_link_target(self, path: str) -> str:
        """The path and, for a link, where it leads. For evidence."""
        target = self.root.link(path)
        if not target:
            return self.root.show(path)
        if self.root.stat(path):
            target = self.real_path(path)
        if posixpath.dirname(target) == self.real_path(posixpath.dirname(path)):
            target = posixpath.basename(target)
        return f"{self.root.show(path)} -> {target}"

    def how_found(self, found: Found) -> str:
        """Return evidence such as `/usr/lib64/libcuda.so.1 -> libcuda.so.550.90.12 (found through ld.so.cache)`."""
        return f"{self.with_link_target(found.path)} (found through {found.via})"

    @cached_property
    def files(self) -> list[DriverFile]:
        """Every versioned driver file of this machine type in a directory that is searched, or is a usual place."""
        files = []
        for folder in self._folders():
            for name in self.root.names(folder, "lib*.so.[0-9][0-9][0-9]*"):
                file = driver_file(f"{folder}/{name}")
                if file and not self._for_another_machine(file.path):
                    files.append(file)
        return files

    def _folders(self) -> list[str]:
        """The real directories where libcuda and NVML are found, where the loader looks, and the usual ones."""
        folders = []
        for soname in CORE:
            if found := self.find(soname):
                folders.append(posixpath.dirname(self.real_path(found.path)))
        folders += self.loader.folders()
        for pattern in USUAL_FOLDERS:
            folders += self.root.glob(pattern)
        return list(dict.fromkeys(map(self.real_path, folders)))

    def _for_another_machine(self, path: str) -> bool:
        """Whether this library is 32-bit, or built for another CPU than the root's loader."""
        summary, system = elf(self.root, path), self.loader.system
        if not summary or summary.damage:
            return False
        return summary.bits != 64 or bool(system and summary.machine != system.machine)
