"""Call one of the driver's libraries in a child that may hang or crash, and that leaves the node as it was."""

import contextlib
import ctypes
import errno
import logging
import math
import mmap
import os
import re
import resource
import stat
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from gpuvalidate.node.access import heartbeat
from gpuvalidate.node.access.child import Child, NoAnswer, libc
from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.access.root import Entry, Root
from gpuvalidate.node.driver.layout import Driver
from gpuvalidate.node.driver.libraries import CUDA
from gpuvalidate.node.kernel.devices import device_files, device_root
from gpuvalidate.node.probes.answers import Answer, Failure
from gpuvalidate.node.probes.confinement import forbid_module_loading
from gpuvalidate.node.probes.scratch_dev import enter_scratch_dev
from gpuvalidate.node.system.machine import platform

log = logging.getLogger(__name__)
PROCESS_NAME = "gpuval-probe"
SLOW_CALLS = 10  # a whole probe may take as long as this many calls that each use up their limit
SECONDS_BETWEEN_LOOKS = 0.5  # since the next call may have a shorter limit
NO_MPS = "/proc/gpuvalidate-no-mps"  # a directory that nobody can create
CONTROL, UVM = "/dev/nvidiactl", "/dev/nvidia-uvm"
WHEN_KEPT_OUT = "run as root, and in a pod, privileged. Inside a Slurm job, pass --scope container"
NEEDED_DEVICES = re.compile(r"/dev/nvidia(ctl|-uvm|\d+)")


class CallInProgress(ctypes.Structure):
    """The call that a probe is in. It is shared with the child, which may not live to tell where it was."""

    _fields_ = (("call", ctypes.c_char * 128), ("began", ctypes.c_double), ("limit", ctypes.c_double))


class ProbedLibrary(Struct, frozen=True):
    """What a probe loads. Paths are as the node sees them."""

    soname: str
    files: tuple[str, ...]  # the driver's other libraries that it will ask for, then its own file
    by_soname: bool
    device_root: str
    container: bool


A = TypeVar("A", bound=Answer)


def library_to_probe(
    node: Root, driver: Driver, soname: str, container: bool, *companions: str
) -> ProbedLibrary | None:
    """None if the library is absent or damaged. `companions` are those that it opens by name as it runs."""
    if not (own := driver.path(soname)):
        return None
    found = [hit.path for name in (*companions, soname) if (hit := driver.find(name)) and not hit.elf.damage]
    # Only the driver's own: the node's libc must never meet ours.
    needed = [
        hit.path
        for path in found
        for name, hit in reversed(driver.loader.load(path).libraries.items())
        if name.startswith(("libnv", "libdxcore"))
    ]
    files = dict.fromkeys(driver.root.show(driver.real_path(path)) for path in [*needed, *found[:-1]])
    devices = device_root(node, driver)
    device_files(devices)  # read now, before a probe that has no scratch /dev can repair them
    return ProbedLibrary(soname, (*files, own), driver.by_soname, devices.name, container)


class Probe:
    """Starts `ask` in a child at once. Each driver call gets the node's time limit. Use it inside a reader.

    `seconds` is how long `ask` means to work, and `more_devices` are device files that it needs besides NVIDIA's.
    """

    def __init__(
        self,
        node: Root,
        library: ProbedLibrary,
        ask: Callable[["Probe"], Answer],
        environment: Mapping[str, str] | None = None,
        *,
        seconds: float = 0,
        more_devices: Mapping[str, Entry] | None = None,
    ) -> None:
        log.debug("probe %s %s", library.files[-1], environment or "")
        self._library = library
        self._files = [trusted_file(node, path, library) for path in library.files]
        self._root = node.beneath(library.device_root or "/")
        self._devices = None
        if platform(node) == "linux":
            self._devices = _devices_of(self._root) | dict(more_devices or {})
        self.has_scratch_dev = False
        self._limit = node.time_limit
        self._progress = CallInProgress.from_buffer(mmap.mmap(-1, ctypes.sizeof(CallInProgress)))
        self.calling(f"dlopen({library.soname})")
        whole_limit = SLOW_CALLS * self._limit + seconds
        self.child = Child(lambda: self._in_child(ask, environment or {}), whole_limit, PROCESS_NAME)

    def is_over(self) -> bool:
        """Whether the child has answered, died or hung, so that `answer` will not wait."""
        return self.child.settled(0) or self._seconds_left() <= 0

    @property
    def current_call(self) -> str:
        return str(self._progress.call.decode())

    @property
    def current_limit(self) -> float:
        """The seconds that the current call may take."""
        return float(self._progress.limit)

    @property
    def seconds_in_call(self) -> float:
        return time.monotonic() - float(self._progress.began)

    def answer(self, kind: type[A]) -> A:
        """What `ask` returned or, if the child hung or died, what it had told, with a failure that names the call."""
        try:
            self._await_child()
            return self.child.result(kind)
        except NoAnswer as silence:
            failure = Failure(self.current_call, None, str(silence), silence.hung, signal=silence.killed_by)
            return replace(self.child.so_far(kind), failure=failure)

    def calling(self, call: str, limit: float = math.inf) -> None:
        """In the child: say which call comes next. Its time limit, the node's or this shorter one, starts now."""
        self._progress.began = time.monotonic()
        self._progress.limit = min(limit, self._limit)
        self._progress.call = call.encode()
        heartbeat.beat()

    def refused_devices(self) -> dict[str, str]:
        """In the child: the device files that we may not use, each with an errno's name."""
        refused = {}
        for path in self._needed_devices():
            ours = path
            if self._library.container and not self.has_scratch_dev:
                ours = self._root.local(path)
            # access() meets the same file modes and device cgroup as open(), and touches no driver.
            if libc.access(os.fsencode(ours), os.R_OK | os.W_OK):
                refused[path] = errno.errorcode[ctypes.get_errno()]
        return refused

    def _needed_devices(self) -> list[str]:
        """Return the device files that the probed library must open."""
        if self._devices is None:
            return []
        needed = {CONTROL, *filter(NEEDED_DEVICES.fullmatch, self._devices)}
        # Without root, a probe cannot make this file at first use as a workload would, through nvidia-modprobe.
        if os.geteuid() and not self._library.container and self._library.soname == CUDA:
            needed.add(UVM)
        return sorted(needed)

    def _await_child(self) -> None:
        """Wait for as long as each call returns in time. Raises NoAnswer when one does not."""
        while not self.child.settled(min(max(0.0, self._seconds_left()), SECONDS_BETWEEN_LOOKS)):
            if self._seconds_left() <= 0:
                self.child.kill()
                raise NoAnswer(f"no answer in {self.current_limit:g} s", hung=True)

    def _seconds_left(self) -> float:
        return self.current_limit - self.seconds_in_call

    def _in_child(self, ask: Callable[["Probe"], Answer], environment: Mapping[str, str]) -> Any:
        """In the child: shield the node from the library, load it, and call `ask`."""
        forbid_module_loading()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if not self._library.container:
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
            # An MPS daemon answers a client of another user by shutting down the server that its users share.
            os.environ["CUDA_MPS_PIPE_DIRECTORY"] = NO_MPS
        os.environ.pop("CUDA_LAUNCH_BLOCKING", None)  # one thread that drives several GPUs would deadlock
        os.environ.update(environment, CUDA_CACHE_DISABLE="1")
        try:
            self.loaded = self._load()
        except OSError as error:
            reason = str(error).replace(self._files[-1], self._library.files[-1])
            return Answer(failure=Failure("dlopen", None, reason))
        self.has_scratch_dev = self._devices is not None and enter_scratch_dev(self._devices)
        return ask(self)

    def _load(self) -> ctypes.CDLL:
        """Load the library, after those that it will ask for. Raises OSError."""
        if self._library.by_soname:
            with contextlib.suppress(OSError):  # a bundled Python has a search path of its own
                return ctypes.CDLL(self._library.soname)
        for file in self._files[:-1]:
            with contextlib.suppress(OSError):  # if it matters, the driver will say so
                ctypes.CDLL(file)
        return ctypes.CDLL(self._files[-1])


def trusted_file(node: Root, path: str, library: ProbedLibrary) -> str:
    """Where this process finds the file. Raises Unreadable if root should not load it."""
    entry = node.stat(path)
    if entry and not library.container and os.geteuid() == 0 and (entry.uid or entry.mode & stat.S_IWOTH):
        raise Unreadable(f"will not load {path} as root: another user can change it")
    return node.local(path)


def _devices_of(root: Root) -> dict[str, Entry]:
    """Return the driver's device files in this root, with the IMEX channels."""
    channels = {path: entry for path in root.glob("/dev/nvidia-caps-imex-channels/*") if (entry := root.stat(path))}
    return device_files(root) | channels
