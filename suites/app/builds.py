"""Which build of a package to install, or which driver would do. Names come from the package's own files."""

import shlex

from gpuvalidate.node.apps.model import Application, GpuCode, Package
from gpuvalidate.node.driver.cuda_releases import dotted, first_branch_with
from gpuvalidate.node.kernel.generations import Generation, generation_with
from gpuvalidate.node.system.machine import version_key
from gpuvalidate.text import some_of

from .fit import runs_on
from .fixtures import Hardware

ON_CONDA_FORGE = {
    "torch": "pytorch=*=cuda*",
    "jax": "jaxlib=*=cuda*",
    "tensorflow": "tensorflow=*=cuda*",
    "cupy": "cupy",
}
CUPY_WHEELS = {11: "cupy-cuda11x", 12: "cupy-cuda12x", 13: "cupy-cuda13x"}


def rebuild(app: Application) -> str:
    """Return the first words of a fix. Installing over another build would leave that one's NVIDIA wheels behind."""
    if app.root:
        return "Rebuild the image"
    return "Rebuild the environment, or its image,"


def another_build(app: Application, package: Package, hardware: Hardware) -> str:
    """Return the fix that replaces the package with a build for these GPUs and this driver."""
    fix = f"{rebuild(app)} with {_build(package, _best_major(app, package, hardware), hardware)}"
    linked = [each for each in app.extensions if package.module and each.uses == package.module]
    if names := [each.name for each in sorted(linked, key=lambda each: -len(each.libraries))]:
        fix += f", and with the builds of {some_of(names)} that go with it"
    return fix


def or_a_newer_driver(release: tuple[int, ...] | None, hardware: Hardware) -> str:
    """Return a further sentence with the driver that would do, unless none serves these GPUs."""
    last = min((each.last_branch for each in _generations(hardware) if each.last_branch), default=None)
    branch = release and first_branch_with(release)
    if not branch and not last:
        return ". Or upgrade the node's driver"
    if not branch:
        return ""
    if last and last < branch:
        return ""
    if last:
        return f". Or upgrade the node's driver to branch {last}, the last for its GPUs"
    return f". Or upgrade the node's driver to branch {branch} or later"


def _build(package: Package, major: int | None, hardware: Hardware) -> str:
    if package.by_conda and package.module and major and package.cuda[:1] != (major,):
        return f"conda-forge's {shlex.join([ON_CONDA_FORGE[package.module], f'cuda-version={major}.*'])}"
    if not package.by_conda and (named := _published(package, major, hardware) or _wheel(package, major)):
        return named
    words = f"a build of {package.name} for {_cuda_in_words(hardware, major)}"
    if hardware.models:
        words += f" that has kernels for {', '.join(sorted({f'sm_{gpu}' for gpu in hardware.models.values()}))}"
    if hardware.models and package.uses == "torch":
        architectures = ";".join(sorted({dotted(divmod(gpu, 10)) for gpu in hardware.models.values()}))
        words += f" (from source: {shlex.quote(f'TORCH_CUDA_ARCH_LIST={architectures}')})"
    return words


def _published(package: Package, major: int | None, hardware: Hardware) -> str | None:
    """Return the build of this same release that fits, if the package lists its builds."""
    fitting = []
    for name, architectures in package.published.items():
        cuda = version_key(name)
        serves = (any(runs_on(GpuCode(each), gpu, cuda) for each in architectures) for gpu in hardware.models.values())
        if all(serves) and major and cuda[0] <= major and cuda != package.cuda:
            fitting.append(cuda)
    if not fitting or not hardware.cuda or "dev" in package.version:
        return None
    best = max((cuda for cuda in fitting if cuda <= hardware.cuda), default=min(fitting))
    tag = f"cu{best[0]}{best[1]}"
    pin = f"{package.name}=={package.version.partition('+')[0]}+{tag}"
    if package.index:
        command = shlex.join(["pip", "install", pin, "--index-url", f"{package.index}/{tag}"])
        return f"its CUDA {dotted(best)} build ({command})"
    return f"its CUDA {dotted(best)} build, {pin}, from PyTorch's own index"


def _wheel(package: Package, major: int | None) -> str | None:
    """Return the framework's wheel for this major version, where that differs from the installed one."""
    if package.module == "tensorflow" and (package.lacks_cuda or not package.for_cuda):
        return shlex.quote(f"tensorflow[and-cuda]=={package.version}")
    if not major or package.cuda[:1] == (major,):
        return None
    if package.module == "jax" and f"cuda{major}" in package.extras:
        return shlex.quote(f"jax[cuda{major}]=={package.version}")
    if package.module == "cupy" and major in CUPY_WHEELS:
        return f"{CUPY_WHEELS[major]} in place of {package.name}"
    return None


def _generations(hardware: Hardware) -> list[Generation]:
    return list(filter(None, (generation_with(divmod(gpu, 10)) for gpu in hardware.models.values())))


def _best_major(app: Application, package: Package, hardware: Hardware) -> int | None:
    """Return the newest major version of CUDA that the driver and the GPUs support, and another framework has.

    NVIDIA's wheels for two major versions would overwrite each other.
    """
    limits = [each.last_cuda for each in _generations(hardware) if each.last_cuda]
    first = max((each.first_cuda[0] for each in _generations(hardware)), default=0)
    others = [each.cuda[0] for each in app.frameworks if each is not package and each.cuda and not each.lacks_cuda]
    return min([*limits, *(hardware.cuda or ())[:1], *(major for major in others if major >= first)], default=None)


def _cuda_in_words(hardware: Hardware, major: int | None) -> str:
    first = max((each.first_cuda for each in _generations(hardware)), default=(0, 0))
    if not major:
        return "CUDA"
    if first[0] == major and first[1]:
        return f"CUDA {dotted(first)} or a later {major}.x"
    if major - first[0] == 1 and first >= (12, 1):
        return f"CUDA {dotted(first)} or later"
    return f"CUDA {major}"
