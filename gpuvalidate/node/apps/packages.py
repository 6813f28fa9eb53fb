"""Read an environment's frameworks."""

import fnmatch
import posixpath
import re

from msgspec.structs import replace

from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.apps import frameworks
from gpuvalidate.node.apps.blame import Blame
from gpuvalidate.node.apps.frameworks import Framework
from gpuvalidate.node.apps.gpu_code import kernels_in
from gpuvalidate.node.apps.loading import PythonProcess
from gpuvalidate.node.apps.model import Kernels, Library, Package, Trouble
from gpuvalidate.node.driver.cuda_releases import PTX_BEHIND_CUDA
from gpuvalidate.node.linking.elf import Elf, elf
from gpuvalidate.node.linking.loader import Found

RUNTIME = re.compile(r"libcudart[\w.-]*?\.so\.(\d{1,2})\b")
CUDNN_KERNELS = {"libcudnn.so.9": "libcudnn_ops.so.9", "libcudnn.so.8": "libcudnn_ops_infer.so.8"}


def read_framework(framework: Framework, process: PythonProcess) -> Package:
    """Import the framework into the process, and return what is known of it."""
    machine = process.system.machine if process.system else ""
    package = frameworks.described(framework, process.installed, machine)
    if not package.for_cuda:
        return package
    try:
        package = _with_kernels(framework, package, process)
        return _imported(framework, package, process)
    except Unreadable as error:
        return replace(package, unreadable=str(error))


def _with_kernels(framework: Framework, package: Package, process: PythonProcess) -> Package:
    """Return the package with the library that holds its GPU code. One that is damaged is left to `_imported`."""
    for path in _files(framework, framework.kernels, package, process):
        summary = elf(process.root, path)
        if not summary or not is_whole(summary):
            continue
        try:
            library = read_library(process, path, summary)
        except Unreadable as error:
            return replace(package, unreadable=str(error))
        if library.kernels:
            return replace(package, libraries=[library], cuda=package.cuda or library.cuda)
    return package


def _files(framework: Framework, patterns: tuple[str, ...], package: Package, process: PythonProcess) -> list[str]:
    """Return a file for each pattern. It may be one that the framework's record lists, and that is gone."""
    installed, files = process.installed, []
    recorded = [path for part in frameworks.parts_of(framework, installed) for path in part.libraries]
    for pattern in patterns:
        pattern = pattern.format(major=(*package.cuda, "*")[0])
        files += (installed.find(pattern) or fnmatch.filter(recorded, f"*/{pattern}"))[:1]
    return files


def _imported(framework: Framework, package: Package, process: PythonProcess) -> Package:
    """Return the package with what goes wrong as it loads, and with the cuBLAS and cuDNN that it gets."""
    major = (*package.cuda, 0)[0]
    process.preloads = frameworks.preloaded_by(framework, process.installed, major)
    if framework.searches_toolkits:
        process.last_folders = process.toolkit_folders
    troubles, last = _load_each(_files(framework, framework.imports, package, process), process)
    if last:
        wanted = [names for library in framework.opens if (names := frameworks.sonames(library, major))]
        of_opening = [trouble for names in wanted for trouble in _opened(names, last, process)]
        absent = [trouble for trouble in of_opening if trouble.kind == "missing"]
        package = replace(package, lacks_cuda=framework.works_without_cuda and len(absent) >= len(wanted) > 0)
        troubles += of_opening
    parts = [part.name for part in frameworks.parts_of(framework, process.installed)]
    blame = Blame(process.installed, parts, set(framework.extras))
    troubles += _outdated_cudnn(framework, process, blame)
    package = replace(package, troubles=[blame.with_packages(trouble) for trouble in dict.fromkeys(troubles)])
    return replace(package, cublas=_of_nvidia(process, _loaded(process, "libcublas.so")), cudnn=_cudnn(process))


def _load_each(paths: list[str], process: PythonProcess) -> tuple[list[Trouble], Found | None]:
    """Return what goes wrong as these libraries load, and the last of them that is there."""
    troubles, last = [], None
    for path in paths:
        if not (summary := elf(process.root, path)):
            message = f"{process.show(path)} is missing"
            troubles.append(Trouble(kind="missing", message=message, name=posixpath.basename(path)))
            continue
        last = Found(path, summary, "path")
        if not process.holds(path):
            troubles += process.load_library(last)
    return troubles, last


def _outdated_cudnn(framework: Framework, process: PythonProcess, blame: Blame) -> list[Trouble]:
    """Each framework refuses a cuDNN of an older minor version than it was built with."""
    found = _loaded(process, "libcudnn.so")
    if not found or not (wheel := blame.older_than_required(found.path, "libcudnn.so")):
        return []
    message = f"{process.show(found.path)} is of cuDNN {wheel.version}, older than {framework.module} was built with"
    name = posixpath.basename(found.path)
    return [Trouble(kind="outdated", message=message, name=name, file=found.path, optional=not framework.needs_cudnn)]


def _opened(names: tuple[str, ...], opener: Found, process: PythonProcess) -> list[Trouble]:
    """Open the first of these names that is found, and return what goes wrong."""
    if any(name in process.loaded for name in names):
        return []
    for name in names:
        if found := process.find_for(opener, name):
            return process.load_library(found, opener)
    message = f"{process.show(opener.path)} opens {names[0]}, which is not found"
    return [Trouble(kind="missing", message=message, name=names[0])]


def _loaded(process: PythonProcess, start: str) -> Found | None:
    return next((found for name, found in process.loaded.items() if name.startswith(start)), None)


def _cudnn(process: PythonProcess) -> Library | None:
    """Return the part of cuDNN that has kernels for every GPU that it supports."""
    main = _loaded(process, "libcudnn.so")
    if not main or main.elf.soname not in CUDNN_KERNELS:
        return None
    return _of_nvidia(process, process.find_for(main, CUDNN_KERNELS[main.elf.soname]))


def _of_nvidia(process: PythonProcess, found: Found | None) -> Library | None:
    if not found or not is_whole(found.elf):
        return None
    return read_library(process, found.path, found.elf)


def read_library(process: PythonProcess, path: str, summary: Elf) -> Library:
    kernels = kernels_in(process.root, path)
    return Library(path=process.show(path), cuda=_cuda_of(summary, kernels), kernels=kernels)


def _cuda_of(summary: Elf, kernels: list[Kernels]) -> tuple[int, ...]:
    """Return the major version of CUDA that a library was built with, by its runtime or else by its PTX."""
    for name in summary.needed:
        if runtime := RUNTIME.match(name):
            return (int(runtime[1]),)
    return max(((form.ptx[0] + PTX_BEHIND_CUDA,) for kind in kernels for form in kind.forms if form.ptx), default=())


def is_whole(summary: Elf) -> bool:
    return summary.bits == 64 and not summary.damage
