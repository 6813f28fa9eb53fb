"""Read an environment's frameworks, and the packages that have a compiled extension for the GPU."""

import fnmatch
import posixpath
import re

from msgspec.structs import replace

from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.apps import frameworks
from gpuvalidate.node.apps.blame import Blame
from gpuvalidate.node.apps.distributions import Distribution
from gpuvalidate.node.apps.frameworks import Framework
from gpuvalidate.node.apps.gpu_code import kernels_in
from gpuvalidate.node.apps.loading import PythonProcess
from gpuvalidate.node.apps.model import Kernels, Library, Package, Trouble
from gpuvalidate.node.driver.cuda_releases import PTX_BEHIND_CUDA
from gpuvalidate.node.linking.elf import Elf, elf
from gpuvalidate.node.linking.loader import Found

OF_CUDA = re.compile(
    r"lib(cudart|cublas(Lt)?|cudnn\w*|cufft|curand|cusolver|cusparse|nvrtc|nvJitLink|nccl|torch_cuda|c10_cuda)[.-]"
)
RUNTIME = re.compile(r"libcudart[\w.-]*?\.so\.(\d{1,2})\b")
OF_A_FRAMEWORK = {"libtorch": "torch", "libc10": "torch", "libtensorflow": "tensorflow"}
CUDNN_KERNELS = ("libcudnn_ops.so.9", "libcudnn_ops_infer.so.8")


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
        if not summary or not _is_whole(summary):
            continue
        try:
            library = _library(process, path, summary)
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
        pattern = pattern.format(major=package.cuda[0] if package.cuda else "*")
        files += (installed.find(pattern) or fnmatch.filter(recorded, f"*/{pattern}"))[:1]
    return files


def _imported(framework: Framework, package: Package, process: PythonProcess) -> Package:
    """Return the package with what goes wrong as it loads, and with the cuBLAS and cuDNN that it gets."""
    major = package.cuda[0] if package.cuda else 0
    process.preloads = frameworks.preloaded_by(framework, process.installed, major)
    if framework.module == "cupy":
        process.last_folders = process.toolkit_folders
    troubles: list[Trouble] = []
    opener = None
    for path in _files(framework, framework.imports, package, process):
        if not (summary := elf(process.root, path)):
            message = f"{process.show(path)} is missing"
            troubles.append(Trouble(kind="missing", message=message, name=posixpath.basename(path)))
            continue
        opener = Found(path, summary, "path")
        if not process.holds(path):
            troubles += process.load_library(opener)
    if opener:
        wanted = [names for library in framework.opens if (names := frameworks.sonames(library, major))]
        of_opening = [trouble for names in wanted for trouble in _opened(names, opener, process)]
        absent = [trouble for trouble in of_opening if trouble.kind == "missing"]
        package = replace(package, lacks_cuda=framework.works_without_cuda and len(absent) >= len(wanted) > 0)
        troubles += of_opening
    parts = [part.name for part in frameworks.parts_of(framework, process.installed)]
    blame = Blame(process.installed, parts, set(framework.extras))
    package = replace(package, troubles=[blame.with_packages(trouble) for trouble in dict.fromkeys(troubles)])
    return replace(package, cublas=_cublas(process), cudnn=_cudnn(process))


def _opened(names: tuple[str, ...], opener: Found, process: PythonProcess) -> list[Trouble]:
    """Open the first of these names that is found, and return what goes wrong."""
    if any(name in process.loaded for name in names):
        return []
    for name in names:
        if found := process.find_for(opener, name):
            return process.load_library(found, opener)
    message = f"{process.show(opener.path)} opens {names[0]}, which is not found"
    return [Trouble(kind="missing", message=message, name=names[0])]


def _cublas(process: PythonProcess) -> Library | None:
    found = next((found for name, found in process.loaded.items() if name.startswith("libcublas.so")), None)
    return _of_nvidia(process, found)


def _cudnn(process: PythonProcess) -> Library | None:
    for name, main in process.loaded.items():
        if name.startswith("libcudnn.so"):
            parts = [part for part in CUDNN_KERNELS if part.endswith(name[-2:])]
            return _of_nvidia(process, process.find_for(main, parts[0]) if parts else None)
    return None


def _of_nvidia(process: PythonProcess, found: Found | None) -> Library | None:
    if not found or not _is_whole(found.elf):
        return None
    return _library(process, found.path, found.elf)


def _library(process: PythonProcess, path: str, summary: Elf) -> Library:
    kernels = kernels_in(process.root, path)
    return Library(path=process.show(path), cuda=_cuda_of(summary, kernels), kernels=kernels)


def _cuda_of(summary: Elf, kernels: list[Kernels]) -> tuple[int, ...]:
    """Return the major version of CUDA that a library was built with, by its runtime or else by its PTX."""
    for name in summary.needed:
        if runtime := RUNTIME.match(name):
            return (int(runtime[1]),)
    majors = [form.ptx[0] for kind in kernels for form in kind.forms if form.ptx]
    return (max(majors) + PTX_BEHIND_CUDA,) if majors else ()


def _is_whole(summary: Elf) -> bool:
    return summary.bits == 64 and not summary.damage


def read_extension(distribution: Distribution, processes: dict[str, PythonProcess]) -> Package | None:
    """Return the package if it has libraries for the GPU.

    `processes` has one for each framework that was imported, by its module, and a fresh one under "".
    """
    fresh = processes[""]
    own = {path: summary for path in _entry_points(distribution) if (summary := elf(fresh.root, path))}
    needed = {re.split("[._]", name)[0] for summary in own.values() for name in summary.needed}
    uses = next((module for start, module in OF_A_FRAMEWORK.items() if start in needed), "")
    package = Package(name=distribution.name, version=distribution.version, uses=uses)
    libraries, unreadable = [], ""
    for path, summary in own.items():
        try:
            libraries += _extension_library(distribution, path, own, processes.get(uses, fresh))
        except Unreadable as error:
            if any(map(OF_CUDA.match, summary.needed)):
                unreadable = str(error)
    if not libraries and not unreadable:
        return None
    blame = Blame(fresh.installed, [distribution.name], set())
    libraries = [replace(each, troubles=list(map(blame.with_packages, each.troubles))) for each in libraries]
    cuda = frameworks.cuda_in_tag(distribution.version) or _cuda_in_version_file(distribution, fresh)
    return replace(package, libraries=libraries, cuda=cuda, by_conda=distribution.by_conda, unreadable=unreadable)


def _entry_points(distribution: Distribution) -> list[str]:
    """Return the libraries that a package may load first. NVIDIA's and bundled ones are only loaded by others."""
    return [path for path in distribution.libraries if not re.search(r"-packages/nvidia/|\.libs/|/stubs/", path)]


def _extension_library(
    distribution: Distribution, path: str, own: dict[str, Elf], process: PythonProcess
) -> list[Library]:
    """Return the library if it is for the GPU, with those of its troubles that concern CUDA or its framework."""
    summary = own[path]
    if summary.damage:
        if not _was_damaged_later(distribution, path, process) or not _may_be_for_the_gpu(distribution, own):
            return []
        return [Library(path=process.show(path), troubles=process.fork().load_library(Found(path, summary, "path")))]
    if not _is_whole(summary) or (process.system and summary.machine != process.system.machine):
        return []
    library = _library(process, path, summary)
    if not library.kernels and not any(map(OF_CUDA.match, summary.needed)):
        return []
    siblings = [other for other, each in own.items() if _is_whole(each) and other != path]
    troubles = process.fork().load_library(Found(path, summary, "path"), siblings=siblings)
    # Packages ship libraries for what may not be there, such as FFmpeg or TensorRT.
    troubles = [each for each in troubles if each.kind != "missing" or OF_CUDA.match(each.name)]
    return [replace(library, troubles=troubles)]


def _was_damaged_later(distribution: Distribution, path: str, process: PythonProcess) -> bool:
    """A file of the recorded size is as it was shipped, such as a linker's script."""
    entry = process.root.stat(path)
    return bool(entry and entry.size != distribution.libraries[path].size)


def _may_be_for_the_gpu(distribution: Distribution, own: dict[str, Elf]) -> bool:
    if any(OF_CUDA.match(name) for summary in own.values() for name in summary.needed):
        return True
    return any(re.match("torch$|nvidia-", each.name) for each in distribution.requirements(set()))


def _cuda_in_version_file(distribution: Distribution, process: PythonProcess) -> tuple[int, ...]:
    """PyPI allows no +cu130 in a version, so PyTorch's own extensions keep that in a file."""
    for path in process.installed.find(f"{distribution.name.replace('-', '_')}/version.py"):
        return frameworks.cuda_in_tag(process.root.text(path) or "")
    return ()
