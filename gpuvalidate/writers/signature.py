"""Know an earlier output of ours by its content, also one from an older release or one that was cut short."""

import functools
import os
import re
import zlib
from typing import NamedTuple

from gpuvalidate.text import as_utf8, decode

LONGEST = 16 << 20  # what is read of a file that starts like one of ours
HEAD = 1 << 14
GZIP_START = b"\x1f\x8b"
# What these characters stand for in a Signature's `starts`: white space, a number, and text in either kind of quotes.
WILDCARDS = {" ": r"\s*", "9": r"\d*", "*": r'(?:\\"|[^"])*', "%": r"[^']*"}
AFTER_THE_JSON = rb"\n[^\s}]|\n\}\s*\S"  # such as a log's next line, or a second report


class Signature(NamedTuple):
    """How one kind of output looks, and when it may be replaced. Each writer has its own."""

    name: str  # for messages
    starts: tuple[str, ...]  # how such a file starts, in any release
    foreign: bytes = b""  # a pattern for what no such file holds
    packed: bool = False
    shared: bool = False  # other programs write to such a file too, so it replaces whatever is there
    lasting: bool = False  # it shows its own age, and a watcher may be its writer, so it stays while a run is on

    def describes(self, data: bytes) -> bool:
        """Whether this is such a file, or the first part of one."""
        return self.may_start_with(data) and not (self.foreign and re.search(self.foreign, as_utf8(data)))

    def may_start_with(self, data: bytes) -> bool:
        """Whether the data has one of the starts, or ends within one."""
        return self._matches(data, r"(?:{}|\Z)")

    def surely_starts_with(self, data: bytes) -> bool:
        return self._matches(data, "{}")

    def _matches(self, data: bytes, literal: str) -> bool:
        if self.packed and GZIP_START.startswith(data[:2]):
            try:
                data = zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(data, HEAD)
            except zlib.error:
                return False
        head = decode(data[:HEAD])
        return any(_pattern(start, literal).match(head) for start in self.starts)


@functools.cache
def _pattern(start: str, literal: str) -> re.Pattern[str]:
    """Compile one of a Signature's starts. `literal` is the form of the pattern for a character that is no wildcard."""
    return re.compile("".join(WILDCARDS.get(each, literal.format(re.escape(each))) for each in start))


def holds_something_else(path: str, signature: Signature) -> bool:
    """Whether this ordinary file is neither blank nor has this signature. Raises OSError."""
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        data = file.read(HEAD)
        if data.isspace() or signature.may_start_with(data):
            data += file.read(LONGEST)
    return bool(data.strip()) and not signature.describes(data)
