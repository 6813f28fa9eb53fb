"""Read a file that a user hands in: from a path, a pipe or stdin, packed or not, within a size limit."""

import codecs
import gzip
import io
import itertools
import os
import select
import stat
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpuvalidate import signals
from gpuvalidate.errors import UsageError
from gpuvalidate.inputs.kinds import HEAD, is_bug_report, is_fleet_report
from gpuvalidate.writers.json import LIMIT
from gpuvalidate.writers.signature import GZIP_START

LOG_LIMIT = 128 << 20  # for a bug report, and for what `merge` reads
FLEET_LIMIT = 256 << 20  # for a fleet's own report, which takes some 30 kB a node
PIECE = 1 << 16
STDIN = "stdin"


class Input(NamedTuple):
    name: str  # for messages
    data: bytes  # unpacked, and not in UTF-16
    damaged: bool = False  # its gzip data is cut short or corrupt, and `data` is what came before that
    host: str = ""  # whose lines these are, if they were taken from a log that names its hosts

    def whole(self) -> bytes:
        """The data, for a kind of file that is of no use in part."""
        if self.damaged:
            raise UsageError(f"{self.name} is damaged: its gzip data is cut short or corrupt")
        return self.data


def read_input(path: str, limit: int = LIMIT, writer_seconds: float | None = None) -> Input:
    """The content of a file, where `-` is stdin. A bug report or a fleet's may pass `limit`. Raises UsageError.

    `writer_seconds` is how long to wait for a program to open a named pipe. By default there is no limit.
    """
    name = path
    if path == "-":
        name = STDIN
    try:
        with _open(path) as file:
            first = b""
            if writer_seconds:
                first = _await_writer(file, name, writer_seconds)
            data = _joined(itertools.chain([first], _pieces(file, name)), name, limit)
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from None

    errors: list[Exception] = []
    if data.startswith(GZIP_START):
        data = _joined(_unpacked(data, errors), name, limit)
    return Input(name, _without_utf16(data), damaged=bool(errors))


def read_head(path: str) -> bytes:
    """The first bytes of a regular file, enough to tell its kind. Empty if it cannot be read."""
    try:
        with _open(path) as file:
            return _plain_head(file.read(HEAD) or b"")
    except OSError:
        return b""


def _open(path: str) -> io.FileIO:
    if path == "-":
        return io.FileIO(0, closefd=False)
    # Without O_NONBLOCK, opening a named pipe would wait for its writer, deaf to Ctrl-C.
    return io.FileIO(path, opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK))


def _pieces(file: io.FileIO, name: str) -> Iterator[bytes]:
    """The file's bytes as they arrive. A signal ends the wait for them."""
    while not signals.received():
        if select.select([file], [], [], 0.1)[0]:
            piece = file.read(PIECE)
            if piece == b"":
                return
            yield piece or b""
    raise UsageError(f"ended by {signals.received()} while reading {name}")


def _await_writer(file: io.FileIO, name: str, seconds: float) -> bytes:
    """Refuse a named pipe that no program opens in time. Returns any bytes that were read to find that out."""
    if name == STDIN or not stat.S_ISFIFO(os.fstat(file.fileno()).st_mode):
        return b""
    if select.select([file], [], [], seconds)[0]:
        return b""
    piece = file.read(PIECE)  # None while a writer is silent, and empty when there is no writer
    if piece == b"":
        raise UsageError(f"{name} is not a regular file, and no program writes to it")
    return piece or b""


def _unpacked(packed: bytes, errors: list[Exception]) -> Iterator[bytes]:
    """As much of the gzip data as is intact. What stopped the unpacking is added to `errors`."""
    file = gzip.GzipFile(fileobj=io.BytesIO(packed))
    try:
        while piece := file.read1(PIECE):
            yield piece
    except (OSError, EOFError, zlib.error) as error:
        errors.append(error)


def _joined(pieces: Iterable[bytes], name: str, limit: int) -> bytes:
    """Return the pieces as one. Raises UsageError past the limit, which is higher for some kinds of file."""
    data = io.BytesIO()
    for piece in pieces:
        data.write(piece)
        if limit < data.tell():
            limit = _limit_for_its_kind(_plain_head(bytes(data.getbuffer()[:HEAD])), limit)
        if limit < data.tell():
            raise UsageError(f"{name} holds more than {limit >> 20} MiB, the limit for this kind of file")
    return data.getvalue()


def _limit_for_its_kind(head: bytes, limit: int) -> int:
    if is_bug_report(head):
        return LOG_LIMIT
    if limit == LOG_LIMIT and is_fleet_report(head):
        return FLEET_LIMIT
    return limit


def _plain_head(head: bytes) -> bytes:
    """Return the first bytes of a file, unpacked and not in UTF-16."""
    if head.startswith(GZIP_START):
        head = b"".join(itertools.islice(_unpacked(head, errors=[]), 4))
    return _without_utf16(head)


def _without_utf16(data: bytes) -> bytes:
    """Return UTF-16 data as UTF-8. PowerShell saves a command's output in UTF-16."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace").encode()
    return data
