"""The frameworks: which files tell their build, and which libraries they cannot work without."""

import re
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from gpuvalidate.node.apps.distributions import Distribution, Installed
from gpuvalidate.node.apps.model import Package
from gpuvalidate.node.system.machine import version_key

CPU = "the CPU only"
ARCHITECTURES = {"EM_AARCH64": "aarch64"}  # as PyTorch names them; any other is x86_64


class Framework(NamedTuple):
    """Paths are patterns under a directory of sys.path."""

    module: str
    sign: str  # a file that shows it to be installed
    packages: str  # a pattern for the names of its distributions
    describe: Callable[[Installed, Package, str], Package]  # adds what its own files say; it also gets the CPU's kind
    imports: tuple[str, ...]  # the libraries that importing it loads
    kernels: tuple[str, ...]  # those that may hold its GPU code, the likeliest first
    opens: tuple[str, ...] = ()  # CUDA's libraries that it opens by name, and cannot use a GPU without
    start_up: str = ""  # a file that loads the libraries it names from NVIDIA's wheels, before the loader can search
    start_up_sign: str = ""  # only the releases do so whose file holds this text
    extras: frozenset[str] = frozenset()  # that bring CUDA's libraries
    needs_cudnn: bool = False  # for all work, and not only for convolutions
    searches_toolkits: bool = False  # it looks in CUDA_HOME and the like when all else fails
    works_without_cuda: bool = False  # its one build is also what people install for the CPU


def _text(installed: Installed, pattern: str) -> str:
    paths = installed.find(pattern)
    return (installed.root.text(paths[0]) or "") if paths else ""


def _literal(text: str, name: str) -> str:
    """Return the text that a Python file assigns to this name, or "" if it assigns something else."""
    found = re.search(rf"""^{name}(?::[^=\n]*)? *= *["']([\w.+-]{{1,100}})["']""", text, re.MULTILINE)
    return found[1] if found else ""


def cuda_in_tag(version: str) -> tuple[int, ...]:
    """Return (12, 4) for `2.5.1+cu124`, and (12,) for `0.4.1+cuda12.cudnn89`."""
    if found := re.search(r"\+cu(?:da)?(1\d)(\d?)(?!\d)", version):
        return tuple(int(part) for part in found.groups() if part)
    return ()


def _torch(installed: Installed, package: Package, machine: str) -> Package:
    text = _text(installed, "torch/version.py")
    package = replace(package, version=_literal(text, "__version__") or package.version)
    source = _text(installed, "torch/cuda/__init__.py")
    index = re.search(r'"(https://[\w.-]+/whl)"', source)
    package = replace(package, published=_published(source, machine), index=index[1] if index else "")
    if cuda := version_key(_literal(text, "cuda"))[:2]:
        return replace(package, cuda=cuda)
    if _literal(text, "hip"):
        return replace(package, built_for="AMD's GPUs")
    if re.search(r"^cuda\b[^=\n]*= *None", text, re.MULTILINE):
        return replace(package, built_for=CPU)
    return package


def _published(source: str, machine: str) -> dict[str, list[int]]:
    """Return the table in which a release of PyTorch lists its own builds."""
    table = source.partition("\nPYTORCH_RELEASES_CODE_CC")[2].partition("\n}")[0][:10_000]
    key = ARCHITECTURES.get(machine, "x86_64")
    rows = re.findall(rf'"(\d+\.\d+)": \{{(?:\s*"\w+": \{{[\d, ]*\}},)*?\s*"{key}": \{{([\d, ]*)\}}', table)
    return {cuda: list(version_key(architectures)) for cuda, architectures in rows}


def _jax(installed: Installed, package: Package, machine: str) -> Package:
    jaxlib, jax = installed.by_name.get("jaxlib"), installed.by_name.get("jax")
    plugins = [each for each in installed.by_name.values() if re.fullmatch(r"jax-cuda\d+-(plugin|pjrt)", each.name)]
    if jax:
        extras = [extra for extra in jax.extras if re.fullmatch(r"cuda\d+", extra)]
        package = replace(package, version=jax.version, extras=extras)
    if jaxlib:
        others = [each.pin for each in plugins if version_key(each.version)[:3] != version_key(jaxlib.version)[:3]]
        package = replace(package, other_versions=[jaxlib.pin, *others] if others else [])
    if folders := installed.find("jax_plugins/xla_cuda[0-9]*"):
        return replace(package, cuda=version_key(folders[-1].rpartition("/")[2])[:1])
    if installed.find("jaxlib/cuda/*.so"):  # before CUDA became a plugin
        return replace(package, cuda=cuda_in_tag(jaxlib.version if jaxlib else "")[:1])
    if installed.find("jax_plugins/xla_rocm*"):
        return replace(package, built_for="AMD's GPUs")
    return replace(package, built_for=CPU)


def _tensorflow(installed: Installed, package: Package, machine: str) -> Package:
    text = _text(installed, "tensorflow/python/platform/build_info.py")
    if own := installed.by_name.get(package.name):
        package = replace(package, extras=[extra for extra in own.extras if extra == "and-cuda"])
    if re.search(r"is_cuda_build\W+False", text):
        return replace(package, built_for=CPU)
    if cuda := re.search(r"cuda_version\W+(\d+\.\d+)", text):
        return replace(package, cuda=version_key(cuda[1]))
    return package


def _cupy(installed: Installed, package: Package, machine: str) -> Package:
    if "rocm" in package.name:
        return replace(package, built_for="AMD's GPUs")
    if cuda := re.search(r'"cuda": *"(\d+)', _text(installed, "cupy/.data/_wheel.json")):
        return replace(package, cuda=version_key(cuda[1]))
    return replace(package, cuda=version_key(package.name)[:1] if package.name.endswith("x") else ())


FRAMEWORKS = (
    Framework(
        module="torch",
        sign="torch/version.py",
        packages="torch",
        describe=_torch,
        imports=("torch/lib/libtorch_global_deps.so", "torch/_C.*so", "torch/lib/libtorch_cuda.so"),
        kernels=("torch/lib/libtorch_cuda_cu.so", "torch/lib/libtorch_cuda.so"),
        start_up="torch/__init__.py",
        start_up_sign="/proc/self/maps",
    ),
    Framework(
        module="jax",
        sign="jaxlib/version.py",
        packages=r"jax|jaxlib|jax-cuda\d+-(plugin|pjrt)",
        describe=_jax,
        imports=("jax_plugins/xla_cuda{major}/xla_cuda_plugin.so", "jaxlib/xla_extension.so"),
        kernels=("jax_plugins/xla_cuda{major}/xla_cuda_plugin.so", "jaxlib/xla_extension.so"),
        opens=("libcudart", "libcublas", "libcusparse", "libcudnn"),
        start_up="jax_plugins/xla_cuda{major}/__init__.py",
        start_up_sign="_load_nvidia_libraries",
        extras=frozenset({"with-cuda"}),
        needs_cudnn=True,
    ),
    Framework(
        module="tensorflow",
        sign="tensorflow/python/platform/build_info.py",
        packages=r"tensorflow(-cpu|-gpu|-rocm)?|tf-nightly(-cpu)?",
        describe=_tensorflow,
        imports=("tensorflow/python/_pywrap_tensorflow_internal.so", "tensorflow/libtensorflow_framework.so.2"),
        kernels=("tensorflow/libtensorflow_cc.so.2", "tensorflow/python/_pywrap_tensorflow_internal.so"),
        opens=("libcudart", "libcublas", "libcusparse", "libcudnn"),
        extras=frozenset({"and-cuda"}),
        works_without_cuda=True,
    ),
    Framework(
        module="cupy",
        sign="cupy/_version.py",
        packages=r"cupy(-cuda\w+|-rocm[\w-]+)?",
        describe=_cupy,
        imports=("cupy/_core/core.*so", "cupy/cuda/cub.*so"),
        kernels=("cupy/cuda/cub.*so",),
        opens=("libnvrtc",),
        extras=frozenset({"ctk"}),
        searches_toolkits=True,
    ),
)

# The names of CUDA's libraries that are not NAME.so.MAJOR. Any one of several will do.
OTHER_SONAMES = {
    ("libcudart", 11): ("libcudart.so.11.0",),
    ("libnvrtc", 11): ("libnvrtc.so.11.2", "libnvrtc.so.11.1", "libnvrtc.so.11.0"),
    ("libcusparse", 13): ("libcusparse.so.12",),
}
KNOWN_MAJORS = (11, 12, 13)


def sonames(library: str, major: int) -> tuple[str, ...]:
    """Return the names that a library of CUDA may have in this major version. None are known of a newer one."""
    if major not in KNOWN_MAJORS:
        return ()
    if library == "libcudnn":
        return ("libcudnn.so.9", "libcudnn.so.8")
    return OTHER_SONAMES.get((library, major), (f"{library}.so.{major}",))


def parts_of(framework: Framework, installed: Installed) -> list[Distribution]:
    """Return the distributions that make up the framework, the one of the shortest name first."""
    found = [each for each in installed.by_name.values() if re.fullmatch(framework.packages, each.name)]
    return sorted(found, key=lambda each: len(each.name))


def present_in(installed: Installed) -> list[Framework]:
    return [each for each in FRAMEWORKS if installed.find(each.sign) or parts_of(each, installed)]


def described(framework: Framework, installed: Installed, machine: str) -> Package:
    """Return what the framework's metadata and Python files say of it."""
    package = Package(name=framework.module, version="", module=framework.module)
    if parts := parts_of(framework, installed):
        package = replace(package, name=parts[0].name, version=parts[0].version, by_conda=parts[0].by_conda)
    return framework.describe(installed, package, machine)


def preloaded_by(framework: Framework, installed: Installed, major: int) -> set[str]:
    """Return names such as `libcublas`, of the libraries that the framework takes from NVIDIA's wheels by itself."""
    if not framework.start_up:
        return set()
    text = _text(installed, framework.start_up.format(major=major))
    if framework.start_up_sign not in text:
        return set()
    return set(re.findall(r"(lib[\w-]+)\.so", text))
