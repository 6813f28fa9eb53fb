"""Every read of a node's files goes through Root. Paths are as that root sees them; links resolve as in a chroot."""

import contextlib
import copy
import fnmatch
import itertools
import logging
import os
import posixpath
import stat
import zlib
from collections.abc import Iterator, Mapping
from typing import BinaryIO, Literal

from msgspec import Struct

from gpuvalidate.node.access import stalls
from gpuvalidate.node.access.facts import Facts, Unreadable, fact
from gpuvalidate.node.access.optional import if_known
from gpuvalidate.node.access.resolver import ABSENT, LONGEST_PATH, Resolver
from gpuvalidate.text import decode
from gpuvalidate.varying import Varying

log = logging.getLogger(__name__)

FILE_LIMIT = 4 << 20
MOST_NAMES = 200_000
VALUE_LIMIT = 1 << 20
PROC_TABLE_LIMIT = 64 << 20  # for the maps or the mounts of one process
SMALLEST_READ, LARGEST_READ = 1 << 14, 1 << 20
Kind = Literal["file", "directory", "character device", "socket", "special file"]
KINDS: dict[int, Kind] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "directory",
    stat.S_IFCHR: "character device",
    stat.S_IFSOCK: "socket",
}


class Entry(Struct, frozen=True):
    """What `stat` says of a file."""

    path: str  # with every link resolved
    kind: Kind
    size: Varying[int]
    mode: int  # permission bits
    uid: int
    gid: int
    mtime: Varying[int]
    device: tuple[int, int] | None = None  # major and minor


class Root:
    """A node's or a container's file system.

    What is absent is None or empty. What cannot be read raises Unreadable.

    `stat`, `link`, `names`, `glob` and `value` are recorded as they are, so checks may call them.
    `read`, `text`, `open` and `local` give raw content: they belong inside a `@fact` reader, or in a repair.
    """

    def __init__(
        self,
        directory: str,
        facts: Facts,
        *,
        name: str = "",
        mounts: Mapping[str, str] | None = None,
        time_limit: float = 60,
        trusted: bool = True,
        deadline: float | None = None,
    ) -> None:
        self.facts = facts
        self.name = name  # what goes before this root's paths in a report; empty for the node
        self.time_limit = time_limit  # for one program run or probe
        self.deadline = deadline  # the monotonic time at which the whole run is ended
        self.trusted = trusted  # nothing in an untrusted root is ever run or loaded
        self._paths = Resolver(directory, mounts or {}, name)

    @property
    def is_nested(self) -> bool:
        """Whether this is a directory or a container inside the node, such as a driver container, and not its `/`."""
        return bool(self.name)

    def beneath(self, path: str) -> "Root":
        """Return a directory of this root as a root of its own, such as a driver container's."""
        real = path
        if entry := self.stat(path):
            real = entry.path
        if real == "/":
            return self
        mounts = {point[len(real) :]: to for point, to in self._paths.mounts.items() if point.startswith(f"{real}/")}
        return Root(
            self._paths.local(real),
            self.facts,
            name=self.show(path.rstrip("/")),
            mounts=mounts,
            time_limit=self.time_limit,
            trusted=self.trusted,
        )

    def with_facts(self, facts: Facts) -> "Root":
        """Return this root with other facts, to read again what may have changed."""
        root = copy.copy(self)
        root.facts = facts
        return root

    def show(self, path: str) -> str:
        """Return the path as the node sees it."""
        return self.name + path

    @fact
    def stat(self, path: str) -> Entry | None:
        """Return what is at the end of the path's links."""
        log.debug("stat %s", self.show(path))
        with self._unless_absent(path):
            real = self._paths.real(path)
            return _entry(real, os.stat(self._paths.start_reading(real)))
        return None

    @fact
    def link(self, path: str) -> Varying[str | None]:
        """Return the text of the link at this path, if it is one."""
        log.debug("readlink %s", self.show(path))
        directory, name = posixpath.split(path)
        with self._unless_absent(path):
            return self._paths.link_text(f"{self._paths.real(directory)}/{name}")
        return None

    @fact
    def names(self, folder: str, pattern: str = "*") -> list[str]:
        """Return the names in a directory that match, sorted."""
        log.debug("list %s", self.show(posixpath.join(folder, pattern)))
        with self._unless_absent(folder):
            names = os.listdir(self._paths.start_reading(self._paths.real(folder)))
            if len(names) > MOST_NAMES:
                raise Unreadable(f"{self.show(folder)} holds more than {MOST_NAMES} entries")
            return sorted(fnmatch.filter(names, pattern))
        return []

    def glob(self, pattern: str) -> list[str]:
        """Return the paths that match, dangling links among them."""
        if len(pattern) > LONGEST_PATH:
            return []
        directory, name = posixpath.split(pattern)
        name_patterns = [name]
        while any(wildcard in directory for wildcard in "*?["):
            directory, name = posixpath.split(directory)
            name_patterns.append(name)
        paths = [directory]
        for name in reversed(name_patterns):
            matches = (posixpath.join(parent, found) for parent in paths for found in self.names(parent, name))
            paths = list(itertools.islice(matches, MOST_NAMES + 1))
            if len(paths) > MOST_NAMES:
                raise Unreadable(f"{self.show(pattern)} matches more than {MOST_NAMES} paths")
        return paths

    @fact
    def value(self, path: str) -> str | None:
        """Return a small text that holds no secret, such as a file in /proc or /sys, stripped."""
        text = self.text(path, VALUE_LIMIT)
        if text is None:
            return None
        return text.strip()

    @if_known(otherwise=None)
    def known_value(self, path: str) -> str | None:
        """Return `value`, for what only refines a finding."""
        return self.value(path)

    @if_known(otherwise=[])
    def known_names(self, folder: str, pattern: str = "*") -> list[str]:
        """Return `names`, for what only refines a finding."""
        return self.names(folder, pattern)

    @if_known(otherwise=False)
    def known_to_exist(self, path: str) -> bool:
        """Return whether the path exists. False too where we may not look, or a replayed file does not say."""
        return bool(self.stat(path))

    def text(self, path: str, limit: int = FILE_LIMIT) -> str | None:
        """Return the file's text, without a BOM and with plain line ends."""
        data = self.read(path, limit)
        if data is None:
            return None
        return decode(data)

    def read(self, path: str, limit: int = FILE_LIMIT) -> bytes | None:
        """Return the file's content. A file of more than `limit` bytes is unreadable."""
        with self.open(path) as file:
            if file is None:
                return None
            data = _read_past(file, limit)
            if len(data) > limit:
                raise Unreadable(f"{self.show(path)} is larger than {limit / (1 << 20):g} MiB")
            return data
        return None

    @contextlib.contextmanager
    def open(self, path: str, device: tuple[int, int] | None = None) -> Iterator[BinaryIO | None]:
        """Give an unbuffered file, or None. Opening a device can act on it, so only the named `device` is opened."""
        log.debug("read %s", self.show(path))
        descriptor = None
        with self._unless_absent(path):
            real = self._paths.real(path)
            local = self._paths.start_reading(real)
            entry = _entry(real, os.lstat(local))
            is_named_device = device is not None and entry.device == device
            if entry.kind != "file" and not is_named_device:
                raise Unreadable(f"{self.show(path)} is a {entry.kind}, not a file")
            descriptor = os.open(local, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)
        if descriptor is None:
            yield None
            return
        # A process that ends as we read its files is absent too: the code after the caller's block then runs.
        with open(descriptor, "rb", buffering=0) as file, self._unless_absent(path):
            self._paths.start_reading(real)
            yield file

    def local(self, path: str) -> str:
        """Return where this process finds the path. The last part need not exist."""
        with self._unless_absent(path):
            return self._paths.local(self._paths.real(path))
        raise Unreadable(f"cannot resolve {self.show(path)}")

    def fingerprint(self, path: str) -> str:
        """Return a short text that changes when the file, or the directory's list of names, does. It may hold `*`."""
        with contextlib.suppress(Unreadable):
            if "*" in path:
                return " ".join(self.fingerprint(match) for match in self.glob(path) if "*" not in match)
            with self._unless_absent(path):
                local = self._paths.start_reading(self._paths.real(path))
                return _fingerprint(local, in_sysfs=path.startswith("/sys/"))
        return ""

    @contextlib.contextmanager
    def _unless_absent(self, path: str) -> Iterator[None]:
        """Leave the block if the path is absent, so that the code after it runs. Other errors become Unreadable."""
        if self.facts.replaying:
            raise Unreadable(f"a capture does not hold the content of {self.show(path)}")
        try:
            yield
        except OSError as error:
            if error.errno not in ABSENT:
                raise Unreadable(f"cannot read {self.show(path)}: {_reason(error)}") from None
        finally:
            stalls.current.end()


def _entry(real: str, info: os.stat_result) -> Entry:
    """Return the Entry for what os.stat gave."""
    kind = KINDS.get(stat.S_IFMT(info.st_mode), "special file")
    device = None
    if kind == "character device":
        device = (os.major(info.st_rdev), os.minor(info.st_rdev))
    mode = stat.S_IMODE(info.st_mode)
    return Entry(real or "/", kind, info.st_size, mode, info.st_uid, info.st_gid, int(info.st_mtime), device)


def _read_past(file: BinaryIO, limit: int) -> bytes:
    """Read to the end of the file, or until there are more than `limit` bytes."""
    size = min(os.fstat(file.fileno()).st_size, limit + 1)
    data = file.read(size or SMALLEST_READ) or b""
    while len(data) <= limit:
        # In growing pieces, because procfs gives no size and refuses a large buffer.
        piece = file.read(min(max(len(data), SMALLEST_READ), LARGEST_READ))
        if not piece:
            break
        data += piece
    return data


def _fingerprint(local: str, in_sysfs: bool) -> str:
    """Return a short text that changes when the file or directory at this local path does."""
    info = os.stat(local)
    if stat.S_ISDIR(info.st_mode):
        names = "/".join(sorted(os.listdir(local)))
        return f"{info.st_ino}:{zlib.crc32(os.fsencode(names))}"
    if stat.S_ISREG(info.st_mode) and (in_sysfs or not info.st_size):  # in sysfs and procfs, only the content tells
        with open(local, "rb") as file:
            return str(zlib.crc32(file.read(1 << 16)))
    return f"{info.st_ino}:{info.st_size}:{info.st_mtime_ns}"


def _reason(error: OSError) -> str:
    """Return the error in words, with a hint where root would not have met it."""
    if isinstance(error, PermissionError) and os.geteuid() != 0:
        return f"{error.strerror} (needs root)"
    return str(error.strerror)
