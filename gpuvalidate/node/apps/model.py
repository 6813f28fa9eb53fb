"""What is known of an application. It does not depend on the node, so it can be judged against any."""

from typing import Literal

from msgspec import Struct

from gpuvalidate.api.settings import Settings
from gpuvalidate.node.probes.answers import Answer


class GpuCode(Struct, frozen=True, order=True, array_like=True):
    """One form in which a library holds its kernels."""

    architecture: int  # 90 for compute capability 9.0
    suffix: str = ""  # "a" is only for that capability, and "f" for its family
    ptx: tuple[int, ...] = ()  # the version of PTX; empty for machine code

    def __str__(self) -> str:
        if self.ptx:
            return f"PTX {self.ptx[0]}.{self.ptx[1]} for sm_{self.architecture}{self.suffix}"
        return f"sm_{self.architecture}{self.suffix}"


class Kernels(Struct, frozen=True, array_like=True):
    """The compiled source files of a library that come in the same forms."""

    files: int
    forms: tuple[GpuCode, ...]


class Trouble(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Why a library does not load, or loads with the wrong parts."""

    kind: Literal["missing", "damaged", "version", "symbol", "parts", "outdated"]
    message: str
    name: str = ""  # of the library at fault, where that is known
    file: str = ""  # what the loader took for it, as its root sees it
    via: str = ""  # what led the loader there
    owners: tuple[str, ...] = ()  # the packages that installed that file, such as nvidia-nccl-cu12==2.29.3
    required: str = ""  # what the package asks for, where that is not what is installed
    optional: bool = False  # the package does much without it


class Library(Struct, frozen=True, kw_only=True, omit_defaults=True):
    path: str  # as the node sees it
    cuda: tuple[int, ...] = ()  # the release that it was built for, or only the major version
    kernels: list[Kernels] = []
    troubles: list[Trouble] = []


class Package(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A framework, or a package with a compiled extension for the GPU."""

    name: str
    version: str
    module: str = ""  # what a framework is imported as; empty for an extension
    cuda: tuple[int, ...] = ()  # as in Library; empty if it is not known
    built_for: str = "CUDA"  # or such as "the CPU only"
    by_conda: bool = False
    libraries: list[Library] = []  # its own
    cublas: Library | None = None  # the one that a framework gets
    cudnn: Library | None = None  # likewise
    troubles: list[Trouble] = []  # of a framework, whose libraries load together
    lacks_cuda: bool = False  # it finds none of CUDA's libraries, and computes on the CPU without them
    uses: str = ""  # the framework that an extension is linked to
    asks_for: str = ""  # the release of that framework which it requires, if another is installed
    other_versions: list[str] = []  # its parts that should be of its version and are not, such as jaxlib==0.4.1
    published: dict[str, list[int]] = {}  # the architectures of each CUDA build of this release, if it lists them
    index: str = ""  # where it says that those are
    extras: list[str] = []  # of its own that bring CUDA
    unreadable: str = ""  # why a part of this is not known

    @property
    def title(self) -> str:
        return f"{self.name} {self.version}".strip()

    @property
    def for_cuda(self) -> bool:
        return self.built_for == "CUDA"


class Overwritten(Struct, frozen=True, kw_only=True):
    """GPU libraries that several packages have installed under the same names."""

    file: str  # the first of them
    owners: tuple[str, ...]
    winner: str = ""  # whose file is there now, if the packages' records tell
    required: str = ""  # the one that a framework asks for


class Compat(Struct, frozen=True, kw_only=True):
    """A forward-compatible libcuda that the application brings."""

    path: str
    version: str  # of the driver that it is from
    branches: list[int] = []  # of the kernel modules that it works with; empty if it does not say
    cuda: tuple[int, int] | None = None
    via: str = ""  # what leads the loader to it; empty if nothing does
    by_entry_point: bool = False  # the image's own start-up script puts it on the path where it works


class Application(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One place that was looked at, and the GPU software in it."""

    path: str  # of the environment or else the root, as the node sees it
    root: str = ""  # the name of the container's root; empty for the node, our own container or this machine
    named: bool = False  # by --python
    # running: a process was started there. prepared: it holds a driver. image: it gets one as it starts.
    # apart: it is on this machine, and the node is in a file.
    state: Literal["running", "prepared", "image", "apart"] = "running"
    process: str = ""  # a pid, or "self" if its programs start as we did
    lost_interpreter: str = ""  # its link, if that leads nowhere
    packages: list[Package] = []
    overwritten: list[Overwritten] = []
    has_nccl: bool = False
    compat: Compat | None = None
    requirement: str = ""  # NVIDIA_REQUIRE_CUDA
    unreadable: str = ""  # why it could not be read

    @property
    def frameworks(self) -> list[Package]:
        return [package for package in self.packages if package.module]

    @property
    def extensions(self) -> list[Package]:
        return [package for package in self.packages if not package.module]

    def subject_of(self, package: Package) -> str:
        return f"{package.name} in {self.path}"


class Trial(Answer, frozen=True):
    """How a framework fared on one device. With a `failure`, it ran out of time."""

    step: str = ""  # the last that began, such as "a matrix product"
    error: list[str] = []  # what it raised, or how it ended
    wrong: str = ""  # how a result differs from the right one
    busy: bool = False  # the error says that the GPU's memory, or its one context, is taken
    imported: bool = False
    printed: list[str] = []  # the last other lines before an error


class Trials(Struct, frozen=True, kw_only=True):
    by_device: dict[str, Trial] = {}
    refusal: str = ""  # why the interpreter was not started


class Request(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The options that say which applications are meant."""

    python: str | None = None
    container_root: tuple[str, ...] = ()
    pid: tuple[int, ...] = ()
    library_path: str | None = None
    scope: str = "node"

    @classmethod
    def of(cls, settings: Settings) -> "Request":
        return cls(**{name: getattr(settings, name) for name in cls.__struct_fields__})
