"""Put a finished report where it belongs."""

import contextlib
import errno
import logging
import os
import stat
from collections.abc import Callable, Iterable
from typing import TextIO

from gpuvalidate.writers.signature import Signature, holds_something_else

log = logging.getLogger(__name__)
Pieces = Iterable[str | bytes]
MOST_LINKS = 40
ACCESS_LIST = "system.posix_acl_access"


def _is_link_to_stream(path: str) -> bool:
    return os.path.islink(path) and path.startswith(("/dev/", "/proc/")) and not path.startswith("/dev/shm/")


def _destination(path: str) -> str:
    """Return where the path's links lead. A link that another user may have laid as a trap is not followed."""
    for _ in range(MOST_LINKS):
        if not os.path.islink(path) or _is_link_to_stream(path) or not _is_trusted(path):
            break
        path = os.path.join(os.path.realpath(os.path.dirname(path)), os.readlink(path))
    return path


def _is_trusted(link: str) -> bool:
    """Return whether the link is root's or ours, or leads to a file of the link's own owner."""
    owner = os.lstat(link).st_uid
    return owner in (0, os.geteuid()) or (os.path.exists(link) and os.stat(link).st_uid == owner)


def is_special(path: str) -> bool:
    """Return whether this is a stream, such as /dev/stdout or a FIFO, which a rename would destroy."""
    return _is_link_to_stream(_destination(path)) or (os.path.exists(path) and not os.path.isfile(path))


def can_write(path: str) -> bool:
    """Return whether this user may write the file, or create it."""
    if os.path.isdir(path):
        return False
    directory = os.path.dirname(_destination(path)) or "."
    return os.access(path, os.W_OK) or (os.path.isdir(directory) and os.access(directory, os.W_OK))


def holds_old_content(path: str) -> bool:
    """Return whether this is an ordinary file that is not empty."""
    try:
        return not is_special(path) and os.path.getsize(path) > 0
    except OSError:
        return False


def is_same_file(path: str, other: str) -> bool:
    """Return whether both name one file, also through links. An `other` of "-" is stdin."""
    try:
        if other == "-":
            return os.path.samestat(os.stat(path), os.fstat(0))
        return os.path.samefile(path, other)
    except (OSError, ValueError):  # one of them does not exist
        return "\0" not in other and os.path.realpath(path) == os.path.realpath(other)


def why_not_replaced(path: str, signature: Signature) -> str | None:
    """Return why an output of this kind must leave the file alone. None if nothing would be lost."""
    try:
        if holds_old_content(path) and holds_something_else(path, signature):
            return f"it is neither empty nor {signature.name} from gpuvalidate"
    except FileNotFoundError:  # it was removed just now
        pass
    except OSError as error:
        return f"what it holds cannot be read ({error.strerror})"
    return None


def write_output(path: str, signature: Signature, make_pieces: Callable[[], Pieces]) -> None:
    """Write a file that the user named. Raises OSError, also if another kind of file has come there meanwhile."""
    if not signature.shared and (reason := why_not_replaced(path, signature)):
        raise FileExistsError(errno.EEXIST, reason)
    _write_in_pieces(_destination(path), make_pieces, 0o644)


def try_output(path: str, signature: Signature, make_pieces: Callable[[], Pieces]) -> bool:
    """As `write_output`, but an error is logged. Return whether the file was written."""
    try:
        write_output(path, signature, make_pieces)
    except OSError as error:
        log.error("cannot write %s: %s", path, error.strerror)
        return False
    return True


def write_atomically(path: str, content: str | bytes, mode: int = 0o644) -> None:
    """Replace a file of our own so that a reader sees the old one or the new one, whole. Raises OSError."""
    _write_in_pieces(path, lambda: [content], mode)


def _write_in_pieces(path: str, make_pieces: Callable[[], Pieces], mode: int) -> None:
    """`make_pieces` may be called twice. `mode` is for a new file: an old one keeps its own."""
    if is_special(path) or not os.access(os.path.dirname(path) or ".", os.W_OK):
        _write_in_place(path, make_pieces())
        return
    directory, name = os.path.split(path)
    partial = os.path.join(directory, f".{name[:200]}.{os.urandom(4).hex()}.tmp")
    try:
        write_and_rename(path, partial, make_pieces(), mode, keep_access=True)
    except OSError as error:
        if error.errno != errno.EBUSY:  # a file that is itself a mount, as the termination log is
            raise
        _write_in_place(path, make_pieces())


def _encoded(piece: str | bytes) -> bytes:
    if isinstance(piece, str):
        return piece.encode(errors="backslashreplace")
    return piece


def write_and_rename(path: str, partial: str, pieces: Pieces, mode: int, keep_access: bool = False) -> None:
    """Write the new file `partial`, and rename it to `path`. Raises OSError."""
    old = None
    with contextlib.suppress(OSError):
        if keep_access and stat.S_ISREG((found := os.lstat(path)).st_mode):
            old, mode = found, found.st_mode & 0o700  # nobody else may open it before it has its owner
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            if old:
                _copy_access(path, old, file.fileno())
            file.writelines(map(_encoded, pieces))
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise


def _copy_access(path: str, old: os.stat_result, descriptor: int) -> None:
    """Give the new file the old one's group, mode and owner, as far as this user and the file system allow."""
    with contextlib.suppress(OSError):
        os.fchown(descriptor, -1, old.st_gid)
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, old.st_mode & 0o777)
        os.setxattr(descriptor, ACCESS_LIST, os.getxattr(path, ACCESS_LIST))
    with contextlib.suppress(OSError):
        os.fchown(descriptor, old.st_uid, -1)


def _write_in_place(path: str, pieces: Pieces) -> None:
    flags = os.O_WRONLY | os.O_NONBLOCK  # a FIFO that nobody reads is an error, not a hang
    if is_special(path):
        flags |= os.O_APPEND  # /dev/stderr may lead to a log file, which is not ours to empty
    else:
        flags |= os.O_TRUNC
    descriptor = os.open(path, flags)
    os.set_blocking(descriptor, True)
    with open(descriptor, "wb") as file:
        file.writelines(map(_encoded, pieces))


def empty(path: str) -> None:
    """Empty an ordinary file if that is possible, as it is on a full disk. Otherwise remove it."""
    if not holds_old_content(path):
        return
    path = _destination(path)
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW))
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(path)


def write_stream(stream: TextIO | None, text: str) -> bool:
    """Write the text, and return whether it arrived. A closed pipe or an ASCII-only terminal is no reason to crash."""
    if stream is None:
        return False
    try:
        encoding = stream.encoding or "utf-8"
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except (OSError, ValueError):
        return False
    return True
