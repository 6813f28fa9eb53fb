"""Find where a path of a root is for this process, following links as a chroot would."""

import errno
import os
from collections.abc import Mapping

from gpuvalidate.node.access import stalls

MOST_LINKS = 40
LONGEST_PATH = 4096  # Linux's PATH_MAX
ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ESRCH, errno.ENAMETOOLONG)


class Resolver:
    """A *real* path is one of the root's with no link, `.` or `..` left in it; for `/` it is the empty string.

    A *local* path is the same file as this process sees it. Methods raise OSError.
    """

    def __init__(self, directory: str, mounts: Mapping[str, str], root_name: str) -> None:
        self.mounts = dict(sorted(mounts.items(), reverse=True))  # an inner mount point before its outer one
        self._directory = directory.rstrip("/")
        self._root_name = root_name
        self._real_directories = {"": ""}

    def real(self, path: str) -> str:
        """Return the real path. It need not exist."""
        if "\0" in path or len(path) > LONGEST_PATH:
            raise FileNotFoundError(errno.ENOENT, "no file can have this name")
        directory, _, name = path.rpartition("/")
        if directory not in self._real_directories:
            self._real_directories[directory] = self._walk("", directory)
        return self._walk(self._real_directories[directory], name)

    def local(self, real: str) -> str:
        """Return the local path of a real one."""
        for point, directory in self.mounts.items():
            if real == point or real.startswith(f"{point}/"):
                return directory + real[len(point) :]
        return self._directory + (real or "/")

    def start_reading(self, real: str) -> str:
        """Return the local path, and tell the supervisor of it in case the read hangs."""
        local = self.local(real)
        stalls.current.begin(local, self._root_name + (real or "/"))
        return local

    def link_text(self, real: str) -> str | None:
        """Return where the link at this real path points, or None for another kind of file."""
        if real in self.mounts:
            return None
        try:
            return os.readlink(self.start_reading(real))
        except OSError as error:
            if error.errno == errno.EINVAL:
                return None
            raise

    def _walk(self, real: str, path: str) -> str:
        """Follow the path from the real directory, one name at a time."""
        pending = path.split("/")[::-1]
        links = 0
        absent = None  # nothing beneath it needs a look, unless it is mounted apart
        while pending:
            name = pending.pop()
            if name == "..":
                real = real.rpartition("/")[0]
            if name in ("", ".", ".."):
                continue
            parent, real = real, f"{real}/{name}"
            if len(real) > LONGEST_PATH:
                raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
            if parent == absent and real not in self.mounts:
                absent = real
                continue
            exists, target = self._look_at(real)
            if not exists:
                absent = real
            elif target is not None:
                links += 1
                if links > MOST_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                real = "" if target.startswith("/") else parent
                pending += target.split("/")[::-1]
        return real

    def _look_at(self, real: str) -> tuple[bool, str | None]:
        """Return whether the real path exists, and its link text if it is a link."""
        try:
            return True, self.link_text(real)
        except OSError as error:
            if error.errno in ABSENT:
                return False, None
            raise
