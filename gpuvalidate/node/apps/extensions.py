"""Read the packages that have a compiled extension for the GPU."""

import re

from msgspec.structs import replace

from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.apps import frameworks
from gpuvalidate.node.apps.blame import Blame
from gpuvalidate.node.apps.distributions import Distribution
from gpuvalidate.node.apps.loading import PythonProcess
from gpuvalidate.node.apps.model import Library, Package
from gpuvalidate.node.apps.packages import is_whole, read_library
from gpuvalidate.node.linking.elf import Elf, elf
from gpuvalidate.node.linking.loader import Found

OF_CUDA = re.compile(
    r"lib(cudart|cublas(Lt)?|cudnn\w*|cufft|curand|cusolver|cusparse|nvrtc|nvJitLink|nccl|torch_cuda|c10_cuda)[.-]"
)
OF_A_FRAMEWORK = {"libtorch": "torch", "libc10": "torch", "libtensorflow": "tensorflow"}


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
    if uses:
        package = replace(package, asks_for=blame.unmet(uses))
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
    if not is_whole(summary) or (process.system and summary.machine != process.system.machine):
        return []
    library = read_library(process, path, summary)
    if not library.kernels and not any(map(OF_CUDA.match, summary.needed)):
        return []
    siblings = [other for other, each in own.items() if is_whole(each) and other != path]
    troubles = process.fork().load_library(Found(path, summary, "path"), siblings=siblings)
    # Packages ship libraries for what may not be there, such as FFmpeg or TensorRT.
    troubles = [each for each in troubles if each.kind != "missing" or OF_CUDA.match(each.name)]
    return [replace(library, troubles=troubles)]


def _was_damaged_later(distribution: Distribution, path: str, process: PythonProcess) -> bool:
    """A file of the recorded size is as it was shipped, such as a linker's script."""
    entry = process.root.stat(path)
    return bool(entry and str(entry.size) != distribution.libraries[path].size)


def _may_be_for_the_gpu(distribution: Distribution, own: dict[str, Elf]) -> bool:
    if any(OF_CUDA.match(name) for summary in own.values() for name in summary.needed):
        return True
    return any(re.match("torch$|nvidia-", each.name) for each in distribution.requirements(set()))


def _cuda_in_version_file(distribution: Distribution, process: PythonProcess) -> tuple[int, ...]:
    """PyPI allows no +cu130 in a version, so PyTorch's own extensions keep that in a file."""
    for path in process.installed.find(f"{distribution.name.replace('-', '_')}/version.py"):
        return frameworks.cuda_in_tag(process.root.text(path) or "")
    return ()
