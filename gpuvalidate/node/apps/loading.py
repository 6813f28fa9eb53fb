"""What happens when a Python process loads a package's libraries: the loader's model, and single symbols."""

import copy
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from gpuvalidate.node.apps.distributions import Installed
from gpuvalidate.node.apps.interpreters import Environment
from gpuvalidate.node.apps.model import Trouble
from gpuvalidate.node.linking.elf import Elf, elf
from gpuvalidate.node.linking.glibc import Interpreter
from gpuvalidate.node.linking.loader import Found, Loader, LoadFailure
from gpuvalidate.node.linking.search import expand
from gpuvalidate.node.linking.symbols import Symbols, symbols_of, undefined
from gpuvalidate.text import shortened

# The driver's files are judged by its own validator, and an image lacks them until it starts.
OF_THE_DRIVER = re.compile(r"lib(cuda|nvcuvid|nvidia-[\w-]+)\.so(\.\d)?")
# The interpreter and the driver offer these.
GIVEN_SYMBOLS = re.compile(r"_?Py|cu[A-Z]|nvml|cuvid|NvEnc")
# Any Python has these loaded, and libraries rely on that.
OF_GLIBC = ("libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1", "libutil.so.1")
CUDNN = re.compile(r"libcudnn(-\w+)?\.so\.9[\d.]*")
CUDNN_PARTS = ("libcudnn_graph.so", "libcudnn_ops.so", "libcudnn_cnn.so")
CUDNN_LIMIT = 16 << 20  # of that first library, which has 0.1 MB
SHORTEST_PREFIX = 4  # libc and libm have none
TOOLKIT_VARIABLES = ("CUDA_HOME", "CUDA_PATH")


class PythonProcess(Loader):
    """The libraries that one interpreter holds, as it imports packages.

    Packages load libraries by their paths, which the loader then takes for any later request of that name. So a name
    that the loader does not find is also looked for among all the environment's libraries.
    """

    def __init__(self, installed: Installed, environment: Environment, variables: Mapping[str, str]) -> None:
        super().__init__(installed.root, variables.get("LD_LIBRARY_PATH", ""), variables.get("LD_PRELOAD", ""))
        self.installed = installed
        self.preloads: set[str] = set()  # names such as libcublas, which come from the wheels before any search
        self.loaded: dict[str, Found] = {}
        toolkits = [*filter(None, map(variables.get, TOOLKIT_VARIABLES)), "/usr/local/cuda"]
        self.toolkit_folders = [f"{environment.prefix}/lib", *(f"{toolkit}/lib64" for toolkit in toolkits)]
        self.last_folders: list[str] = []  # where a package looks when all else has failed
        self._program: list[Found] = []
        self._opened: list[Found] = []
        self._symbols: dict[str, Symbols] = {}
        self._start(environment.interpreter)

    def _start(self, interpreter: str | None) -> None:
        program = interpreter and elf(self.root, interpreter)
        if interpreter and program and not program.damage and program.bits == 64:
            self._program = [self.as_started(interpreter, program)]
            self.open(self._program[0], [], self.loaded)
        for name in OF_GLIBC:
            if name not in self.loaded and (found := self.find(name)) and not found.elf.damage:
                self.open(found, self._program, self.loaded)

    def fork(self) -> "PythonProcess":
        """Return a process that holds what this one does, and goes on by itself."""
        child = copy.copy(self)
        child.loaded, child._opened = dict(self.loaded), list(self._opened)
        return child

    def search(self, name: str, chain: Sequence[Found], ld_so: Interpreter | None) -> Found | None:
        if OF_THE_DRIVER.fullmatch(name):
            return Found(name, Elf(), "the driver")
        if name.partition(".so")[0] in self.preloads and (found := self._in_a_package(name)):
            return found
        return super().search(name, chain, ld_so) or self._in_a_package(name) or self._in_last_folders(name)

    def _in_a_package(self, name: str) -> Found | None:
        # Frameworks try nvidia/cusparse/lib before nvidia/cu13/lib.
        paths = self.installed.by_file_name.get(name, [])
        return self._first_of(sorted(paths, key=lambda path: ("/nvidia/" not in path, "/nvidia/cu1" in path)))

    def _in_last_folders(self, name: str) -> Found | None:
        return self._first_of([f"{folder}/{name}" for folder in self.last_folders])

    def _first_of(self, paths: list[str]) -> Found | None:
        return next((Found(path, file, "its package") for path in paths if (file := elf(self.root, path))), None)

    def find_for(self, opener: Found | None, name: str) -> Found | None:
        """Return the file that this library gets from dlopen(name)."""
        return self.loaded.get(name) or self.search(name, [*filter(None, [opener]), *self._program], self.system)

    def holds(self, path: str) -> bool:
        return self.real(path) in {self.real(found.path) for found in self.loaded.values()}

    def real(self, path: str) -> str:
        entry = self.root.stat(path)
        return entry.path if entry else path

    def load_library(self, library: Found, opener: Found | None = None, siblings: Sequence[str] = ()) -> list[Trouble]:
        """Load it with all that it needs, and return what goes wrong. `siblings` may have been loaded before it."""
        load = self.open(library, [*filter(None, [opener]), *self._program], self.loaded)
        if load.failures or not load.modelled:  # a library that is absent would explain any symbol
            return [self._trouble_of(failure) for failure in load.failures]
        self._opened.append(library)
        new = [library, *load.libraries.values()]
        troubles = [trouble for needer in new for trouble in self._undefined_in(needer, siblings)]
        return troubles + [trouble for found in new for trouble in self._parts_of_cudnn(found)]

    def _trouble_of(self, failure: LoadFailure) -> Trouble:
        shown = LoadFailure(
            failure.kind,
            self.show(failure.needer),
            failure.name,
            failure.found and self.show(failure.found),
            failure.detail,
        )
        name = posixpath.basename(failure.name)
        trouble = Trouble(kind="missing", message=shown.message, name=name, file=failure.found or "")
        if failure.kind != "interpreter":
            trouble = replace(trouble, kind=failure.kind)
        if name in self.loaded:
            return replace(trouble, via=self.loaded[name].via)
        if trouble.file and posixpath.dirname(trouble.file) in expand(self.library_path, "/", self.system):
            return replace(trouble, via="LD_LIBRARY_PATH")
        return trouble

    def show(self, path: str) -> str:
        """Return the path as the node sees it, without the detours of $ORIGIN."""
        return self.root.show(posixpath.normpath(path))

    def _undefined_in(self, needer: Found, siblings: Sequence[str]) -> Iterator[Trouble]:
        """Yield a trouble if the library asks for a symbol that nothing in the process offers."""
        if not needer.elf.bits:
            return
        direct = [self.loaded[name] for name in needer.elf.needed if name in self.loaded]
        everything = [*direct, *self.loaded.values(), *self._opened, *self._program]
        providers = dict.fromkeys(found.path for found in everything if found.elf.bits)
        names = undefined(self._symbols_of(needer.path), map(self._symbols_of, providers))
        names = [name for name in names if not GIVEN_SYMBOLS.match(name)]
        if names and siblings:
            still = undefined(self._symbols_of(needer.path), map(self._symbols_of, siblings))
            names = sorted(set(names) & set(still))
        if not names:
            return
        message = f"{self.show(needer.path)} needs the symbol {shortened(names[0])}"
        if len(names) > 1:
            message += f" and {len(names) - 1} more"
        if not (suspect := self._meant_to_offer(names[0], needer)):
            yield Trouble(kind="symbol", message=f"{message}, which none of its libraries has")
            return
        found = self.loaded[suspect]
        message += f", which {self.show(found.path)} lacks"
        yield Trouble(kind="symbol", message=message, name=suspect, file=found.path, via=found.via)

    def _meant_to_offer(self, symbol: str, needer: Found) -> str | None:
        """Return the name of the library that should have the symbol: libnccl.so.2 for ncclCommResume."""
        needed = [name for name in needer.elf.needed if name in self.loaded]
        start = symbol.lstrip("_").lower()
        fitting = {prefix: name for name in needed if start.startswith(prefix := _prefix_of_symbols(name))}
        if len(longest := max(fitting, key=len, default="")) >= SHORTEST_PREFIX:
            return fitting[longest]
        for name in needed:
            found = self.loaded[name]
            if len(self.installed.owners.get(self.installed.recorded_path(found.path), ())) > 1:
                return name
            if found.via.startswith("LD_") and name in self.installed.by_file_name:  # it hides the package's own
                return name
        return None

    def _symbols_of(self, path: str) -> Symbols:
        real = self.real(path)
        if real not in self._symbols:
            self._symbols[real] = symbols_of(self.root, real)
        return self._symbols[real]

    def _parts_of_cudnn(self, cudnn: Found) -> Iterator[Trouble]:
        """cuDNN 9 opens the parts that it names at its first use. They must come from where it does."""
        if not CUDNN.fullmatch(posixpath.basename(cudnn.path)):
            return
        content = self.root.read(cudnn.path, CUDNN_LIMIT) or b""
        home = posixpath.dirname(self.real(cudnn.path))
        for name in (f"{part}.9" for part in CUDNN_PARTS if part.encode() in content):
            if not (part := self.find_for(cudnn, name)):
                message = f"{self.show(cudnn.path)} opens {name}, which is not found"
                yield Trouble(kind="parts", message=message, name=name, optional=True)
                return
            taken, own = self.root.stat(part.path), self.root.stat(f"{home}/{name}")
            if taken and own and taken.size != own.size:
                message = f"{self.show(cudnn.path)} gets {self.show(part.path)}, of another release, and not its own"
                yield Trouble(kind="parts", message=message, name=name, file=part.path, via=part.via, optional=True)
                return


def _prefix_of_symbols(soname: str) -> str:
    """Return `nccl` for libnccl.so.2."""
    stem = re.split(r"[.-]", soname.removeprefix("lib"))[0].lower()
    return {"cudart": "cuda", "cuda": "cu"}.get(stem, stem)
