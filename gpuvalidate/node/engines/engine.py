"""A container engine, in the same terms whichever it is."""

import contextlib
import posixpath
import re
from collections.abc import Iterator
from typing import Any, TypeVar

from msgspec import Struct, field

from gpuvalidate.node.access.facts import Malformed, Unreadable
from gpuvalidate.node.access.optional import if_known
from gpuvalidate.node.access.programs import PATH, banner, which
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.system.machine import boot_time
from gpuvalidate.node.system.processes import TICKS_A_SECOND, Process, command_line, process_variable, start_ticks
from gpuvalidate.varying import Varying

CDI_FOLDERS = ("/etc/cdi", "/var/run/cdi")
RUNC_SHIM = "containerd-shim-runc-v2"
HOOK_ENTRY = "hook"  # the name of a Runtime that stands for an OCI hook
Value = TypeVar("Value")


class Runtime(Struct, frozen=True):
    """One runtime entry of an engine's config, or an OCI hook."""

    name: str
    program: str  # a path or a bare name; empty where the engine's own default runs
    source: str  # the file that defines it
    systemd_cgroup: bool = False
    flaw: str = ""  # why it cannot start a container, whatever its program
    shim: str = ""  # the program that containerd starts for it; empty where that is not known

    @property
    def is_nvidia(self) -> bool:
        return "nvidia" in posixpath.basename(self.program)


class Unused(Struct, frozen=True):
    """An nvidia runtime that was written down where it has no effect."""

    file: str
    why: str
    remedy: str
    default: bool = False  # it was meant to be the default runtime


class Engine(Struct):
    """An engine's process, and what its config on disk comes to."""

    name: str  # Docker, containerd, CRI-O or Podman
    config: str
    restart: str  # what to type; empty where there is no daemon
    flavour: str = ""  # what bundles it, such as k3s or snap
    pid: Varying[int | None] = None
    started: Varying[int | None] = None
    version: str = ""
    search_path: str | None = PATH  # None where we cannot know how it finds a program
    files: list[str] = []  # those that it reads, in order
    unreadable: str = ""  # why we cannot tell what its config comes to
    rejected: str = ""  # why it would not start with this config
    disabled: str = ""  # why it takes no pods
    runtimes: dict[str, Runtime] = {}
    default: str = "runc"
    hooks: list[Runtime] = []  # NVIDIA's OCI hooks
    unused: list[Unused] = []
    cdi: bool = False
    cdi_asked: bool = False  # the config itself switches it on
    cdi_folders: list[str] = field(default_factory=lambda: list(CDI_FOLDERS))
    systemd_cgroup: bool = False
    serves: bool = False  # the node's GPU containers are meant to come from this engine
    program: str = ""  # its own executable, where we can see that
    socket: str = ""  # containerd's address
    config_version: int = 0  # containerd's `version`, after its imports
    remedy: str = ""  # the change that ends `rejected`, where we know it
    faulty_file: str = ""  # the file that `rejected`, or else `disabled`, is about

    @property
    def title(self) -> str:
        if self.flavour:
            return f"{self.name} ({self.flavour})"
        return self.name

    @property
    def understood(self) -> bool:
        """Whether we could read its config, and it accepts that config."""
        return not (self.unreadable or self.rejected)

    @property
    def cdi_is_a_guess(self) -> bool:
        """Whether `cdi` holds only for some releases, while this engine's release is not known."""
        return self.cdi and not self.version and self.name in ("Docker", "containerd")

    @property
    def nvidia_runtimes(self) -> list[Runtime]:
        """Its runtimes that call NVIDIA's program: the default first, then the one named nvidia."""
        found = [runtime for runtime in self.runtimes.values() if runtime.is_nvidia]
        return sorted(found, key=lambda runtime: (runtime.name != self.default, runtime.name != "nvidia"))

    @property
    def nvidia_default(self) -> Runtime | None:
        """Its default runtime, if that calls NVIDIA's program."""
        return next((runtime for runtime in self.nvidia_runtimes if runtime.name == self.default), None)

    def locate(self, node: Root, program: str) -> str | None:
        """The executable that this engine finds under that name or path."""
        own_folder = posixpath.dirname(self.program)
        return which(node, program, self.search_path or f"{PATH}:{own_folder}")

    def lacks(self, node: Root, program: str) -> bool:
        """Whether it is certain that the engine cannot find the program. A snap has a file system of its own."""
        certain = self.flavour != "snap" and ("/" in program or self.search_path is not None)
        return certain and not self.locate(node, program)

    def changed_files(self, node: Root) -> dict[str, int]:
        """The config files written after it started, each with how many seconds later.

        Those in /run do not count: k0s and the GPU Operator write them, and then reload the engine themselves.
        """
        changed: dict[str, int] = {}
        if not self.started:
            return changed
        for file in self.files:
            if file.startswith("/run/"):
                continue
            entry = node.stat(file)
            if entry and entry.mtime > self.started + 2:  # the boot time is only good to a second or two
                changed[file] = entry.mtime - self.started
        return changed


def arguments_of(root: Root, process: Process | None) -> list[str]:
    """The daemon's command line. Empty for one that does not run."""
    if not process:
        return []
    return command_line(root, process.pid)


def describe_process(root: Root, engine: Engine, process: Process | None, command: str, product: str) -> None:
    """Fill in the engine's pid, start time, PATH, program and version. `product` is a word of its --version."""
    program = _program_of(root, engine, process, command)
    if process:
        engine.pid = process.pid
        engine.search_path = _search_path(root, process, program)
        with contextlib.suppress(Unreadable):
            engine.started = boot_time(root) + start_ticks(root, process.pid) // TICKS_A_SECOND
    if not program or not root.known_to_exist(program):
        return
    engine.program = program
    with contextlib.suppress(Unreadable):
        if said := re.search(rf"(?i){product}\b.*?\bv?(\d+\.\d+\.\d+)", banner(root, program)):
            engine.version = said[1]


def _program_of(root: Root, engine: Engine, process: Process | None, command: str) -> str | None:
    """Return the path of the engine's executable, or None if it cannot be told."""
    if not process:
        return which(root, command)
    if process.program:
        return process.program
    called = command_line(root, process.pid)[0]
    if called.startswith("/"):
        return called
    if engine.flavour:  # the program on our PATH is not the bundled one
        return None
    return which(root, command)


def _search_path(root: Root, process: Process, program: str | None) -> str | None:
    """The daemon's PATH and its own directory. None for one that has rewritten its title, which wipes PATH."""
    with contextlib.suppress(Unreadable):
        if path := process_variable(root, process.pid, "PATH"):
            return f"{path}:{posixpath.dirname(program or '')}".rstrip(":")
    return None


@contextlib.contextmanager
def reading_config(engine: Engine) -> Iterator[None]:
    """Note in the engine, and do not raise, that its config does not parse or cannot be read."""
    try:
        yield
    except Malformed as error:
        engine.rejected, engine.faulty_file = str(error), error.path or engine.config
    except Unreadable as error:
        engine.unreadable = str(error)


def setting(value: Any, path: str, default: Value) -> Value:
    """The value at `a/b/c`, if it has the default's type. Keys match in any case, as in Go's decoders."""
    for key in path.split("/"):
        if not isinstance(value, dict):
            return default
        value = {str(name).lower(): item for name, item in value.items()}.get(key.lower())
    if isinstance(value, type(default)):
        return value
    return default


def table(parent: Any, path: str) -> dict[str, Any]:
    """The table at that path, or an empty one."""
    return setting(parent, path, {})


def texts(parent: Any, path: str) -> list[str]:
    """The strings of the list at that path."""
    values: list[Any] = setting(parent, path, [])
    return [value for value in values if isinstance(value, str)]


def mistyped(parent: Any, types: dict[str, type]) -> list[str]:
    """Those of the paths in `types` that are set, but to a value of another type."""
    wrong = []
    for path, kind in types.items():
        above, _, key = path.rpartition("/")
        values = parent
        if above:
            values = table(parent, above)
        if values.get(key) is not None and type(values[key]) is not kind:
            wrong.append(path)
    return wrong


def cgroup_v2(root: Root) -> bool:
    """Whether the node uses cgroup v2."""
    return bool(root.stat("/sys/fs/cgroup/cgroup.controllers"))


@if_known(otherwise=[])
def known_matches(root: Root, pattern: str) -> list[str]:
    """The paths that match. Empty too where we may not look, or a replayed file does not say."""
    return root.glob(pattern)
