"""Put a finished report where it belongs."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterable
from typing import TextIO

Pieces = Iterable[str | bytes]


def _is_special(path: str) -> bool:
    """Return whether this is a stream, such as /dev/stdout or a FIFO, which a rename would destroy."""
    link_to_stream = os.path.islink(path) and path.startswith(("/dev/", "/proc/"))
    return link_to_stream or (os.path.exists(path) and not os.path.isfile(path))


def can_write(path: str) -> bool:
    """Return whether this user may write the file, or create it."""
    if os.path.isdir(path):
        return False
    directory = os.path.dirname(path) or "."
    return os.access(path, os.W_OK) or (os.path.isdir(directory) and os.access(directory, os.W_OK))


def holds_old_content(path: str) -> bool:
    """Return whether this is an ordinary file that is not empty."""
    try:
        return not _is_special(path) and os.path.getsize(path) > 0
    except OSError:
        return False


def is_same_file(path: str, other: str) -> bool:
    """Return whether both name one file, also through links. An `other` of "-" is stdin."""
    try:
        if other == "-":
            return os.path.samestat(os.stat(path), os.fstat(0))
        return os.path.samefile(path, other)
    except (OSError, ValueError):  # one of them does not exist
        return os.path.abspath(path) == os.path.abspath(other)


def write_atomically(path: str, content: str | bytes, mode: int = 0o644) -> None:
    """Replace the file so that a reader sees the old one or the new one, whole. Raises OSError."""
    write_in_pieces(path, lambda: [content], mode)


def write_in_pieces(path: str, make_pieces: Callable[[], Pieces], mode: int = 0o644) -> None:
    """Like `write_atomically`, for content that is too large to hold. `make_pieces` may be called twice."""
    if _is_special(path) or not os.access(os.path.dirname(path) or ".", os.W_OK):
        _write_in_place(path, make_pieces())
        return
    directory, name = os.path.split(path)
    partial = os.path.join(directory, f".{name[:200]}.{os.urandom(4).hex()}.tmp")
    try:
        write_and_rename(path, partial, make_pieces(), mode)
    except OSError as error:
        if error.errno != errno.EBUSY:  # a file that is itself a mount, as the termination log is
            raise
        _write_in_place(path, make_pieces())


def _encoded(piece: str | bytes) -> bytes:
    if isinstance(piece, str):
        return piece.encode(errors="backslashreplace")
    return piece


def write_and_rename(path: str, partial: str, pieces: Pieces, mode: int) -> None:
    """Write the new file `partial`, and rename it to `path`. Raises OSError."""
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.writelines(map(_encoded, pieces))
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise


def _write_in_place(path: str, pieces: Pieces) -> None:
    flags = os.O_WRONLY | os.O_NONBLOCK  # a FIFO that nobody reads is an error, not a hang
    if _is_special(path):
        flags |= os.O_APPEND  # /dev/stderr may lead to a log file, which is not ours to empty
    else:
        flags |= os.O_TRUNC
    descriptor = os.open(path, flags)
    os.set_blocking(descriptor, True)
    with open(descriptor, "wb") as file:
        file.writelines(map(_encoded, pieces))


def empty(path: str) -> None:
    """Empty an ordinary file if that is possible, as it is on a full disk. A link is removed, not followed."""
    if not holds_old_content(path):
        return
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
