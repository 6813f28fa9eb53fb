"""What the kernel log says about the driver since boot."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from gpuvalidate.node.access.facts import Unreadable, fact
from gpuvalidate.node.access.optional import if_known
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.kernel.log_filter import (
    CUT,
    OVERWRITTEN,
    Message,
    needed,
)

KMSG, KMSG_DEVICE = "/dev/kmsg", (1, 11)
LIMIT = 64 << 20
LONGEST_MESSAGE = 2000
KMSG_RECORD = re.compile(rb"(?P<priority>\d{1,4}),(?P<number>\d{1,18}),(?P<time>\d{1,18}),[^;]*;(?P<text>.*)")
DMESG_LINE = re.compile(r"(?:<\d+>)?(?:\[ *(?P<time>\d{1,12}\.\d+)\](?:\[ *[TC]\d+\])? ?)?(?P<text>.*)")
# A quick test that spares most lines the full filter.
MAYBE_NEEDED = re.compile(r"NVRM|nvidia|module|[sS]ecure [bB]oot|ENDBR|PM: suspend|mlx5_|EDAC|mce: |AER|PCIe Bus")
# Some drivers write one sentence as several records.
UNFINISHED = re.compile(r"NVRM: (?:The NVIDIA .{0,80}GPU|API mismatch|This is a 64-bit BAR).{0,400}[^.]")
CONTINUATION = re.compile(r"NVRM: (?!The |Xid|GPU |loading|API |No )")


@fact
def kernel_messages(root: Root) -> list[Message]:
    """Return the messages that the checks read, oldest first."""
    with root.open(KMSG, KMSG_DEVICE) as file:
        if file is not None:
            return messages_from(_kmsg_records(file))
    raise Unreadable(f"{KMSG} is missing, so the kernel log cannot be read")


def parse_dmesg(text: str) -> list[Message]:
    """Return `kernel_messages` for the output of dmesg, with or without times."""
    return messages_from(_dmesg_records(text))


def messages_from(records: Iterable[Message]) -> list[Message]:
    """Return `kernel_messages` for the raw records of one boot, oldest first."""
    return needed(_joined(records))


def was_cut(messages: list[Message]) -> bool:
    """Tell whether the middle of the log was dropped."""
    return any(message.text == CUT for message in messages)


known_kernel_messages = if_known(otherwise=[])(kernel_messages)


def readable_log(root: Root) -> list[str]:
    """Return the messages' text, or nothing if the log cannot be read."""
    return [message.text for message in known_kernel_messages(root)]


def last_match(log: list[str], pattern: str) -> re.Match[str] | None:
    """Return the match in the newest line that has one, ignoring case."""
    for line in reversed(log):
        if found := re.search(pattern, line, re.IGNORECASE):
            return found
    return None


def quoted(*matches: re.Match[str] | None) -> list[str]:
    """Return the matched lines as evidence."""
    return [quote(found.string) for found in matches if found]


def quote(line: str) -> str:
    return f"kernel log: {line[:300]}"


def _joined(records: Iterable[Message]) -> Iterator[Message]:
    """Yield each message on one line, also where the driver spread it over several lines or records."""
    held = None
    for record in records:
        text = " ".join(re.sub(r"\n\s*NVRM:", " ", record.text[:LONGEST_MESSAGE]).split())
        if held and UNFINISHED.fullmatch(held.text) and CONTINUATION.match(text):
            text = held.text + text.removeprefix("NVRM:")
        elif held:
            yield held
        held = Message(record.seconds, text)
    if held:
        yield held


def _kmsg_records(file: BinaryIO) -> Iterator[Message]:
    """Yield the kernel's own records that may be needed."""
    records = filter(None, map(KMSG_RECORD.match, _lines(file)))
    for position, record in enumerate(records):
        seconds = int(record["time"]) / 1e6
        if position == 0 and int(record["number"]) > 1:
            yield Message(seconds, OVERWRITTEN)
        text = record["text"].decode(errors="replace")
        # Any user's program may write to the log, but not as facility 0, whose priorities are 0 to 7.
        if int(record["priority"]) < 8 and MAYBE_NEEDED.search(text):
            yield Message(seconds, text.replace("\\x0a", "\n"))


def _dmesg_records(text: str) -> Iterator[Message]:
    """Yield the records that may be needed. dmesg indents the later lines of a record."""
    seconds = 0.0
    for record in re.split(r"\n(?![ \t])", text):
        first_line, newline, rest = record.partition("\n")
        if MAYBE_NEEDED.search(first_line) and (line := DMESG_LINE.match(first_line)):
            seconds = float(line["time"] or seconds)
            yield Message(seconds, line["text"] + newline + rest)


def _lines(file: BinaryIO) -> Iterator[bytes]:
    pending, total = b"", 0
    while True:
        try:
            piece = os.read(file.fileno(), 1 << 16)
        except BlockingIOError:
            piece = b""
        except BrokenPipeError:  # older records were overwritten as we read
            continue
        if not piece:
            yield pending
            return
        if (total := total + len(piece)) > LIMIT:
            raise Unreadable(f"{KMSG} holds more than {LIMIT >> 20} MiB")
        *lines, pending = (pending[-8192:] + piece).split(b"\n")
        yield from lines
