"""The JSON report: written, read back, and found in a log."""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from gpuvalidate.errors import UsageError
from gpuvalidate.node.access.facts import Malformed
from gpuvalidate.node.access.formats import parse_json
from gpuvalidate.report.model import SCHEMA, WRONG_TYPE, Report
from gpuvalidate.report.upgrade import upgraded
from gpuvalidate.text import decode
from gpuvalidate.writers.signature import AFTER_THE_JSON, Signature

SIGNATURE = Signature(
    "a node's JSON report",
    starts=('{ "schema": 9, "revision": 9, "node": "*", "verdict": "', '{ "schema": 9, "node": "*", "verdict": "'),
    foreign=AFTER_THE_JSON,
)

# Parsed JSON can take 25 times its size in memory, so both are limited.
LIMIT = 16 << 20
MOST_VALUES = 1_000_000

# The first key of a report as we write it, or a whole report on one line as `jq -c` writes it.
REPORT_START = re.compile(rb'^(?:  "schema": |(?P<one_line>\{"schema": ?\d.*))', re.MULTILINE)
REPORT_END = re.compile(rb"^\}", re.MULTILINE)
REPORT_LINE = re.compile(rb'^ {2,64}(?:["{}\[\]]|-?[0-9]|true|false|null).*', re.MULTILINE)


def render(report: Report) -> str:
    return json.dumps(msgspec.to_builtins(report), indent=2) + "\n"


def count_values(data: bytes) -> int:
    """About how many values JSON holds, without parsing it."""
    return data.count(b",") + data.count(b"{") + data.count(b"[")


def verify_size(data: bytes, source: str) -> None:
    """Raise UsageError for JSON that is too large to be one report or capture."""
    if len(data) > LIMIT:
        raise UsageError(f"{source} holds more than {LIMIT >> 20} MiB, the limit for a capture or report")
    if count_values(data) > MOST_VALUES:
        raise UsageError(f"{source} holds more than {MOST_VALUES:,} JSON values, the limit for a capture or report")


def load(data: bytes, source: str) -> Any:
    """The JSON of one report or capture as plain data. Raises UsageError."""
    verify_size(data, source)
    try:
        return parse_json(decode(data), source)
    except Malformed as error:
        raise UsageError(f"{source} is damaged, or not from gpuvalidate: {error}") from None


def parse(data: bytes, source: str) -> Report:
    """Raises UsageError, which names the source, for anything but a report."""
    return report_from(load(data, source), source)


def report_from(content: Any, source: str) -> Report:
    """Like `parse`, for JSON that is already loaded."""
    schema = content.get("schema") if isinstance(content, dict) else None
    if not isinstance(schema, int):
        raise UsageError(f"{source} is not a gpuvalidate report")
    if schema > SCHEMA:
        raise too_new(schema, source)
    try:
        return upgraded(content)
    except WRONG_TYPE as error:
        raise UsageError(f"{source} is a damaged report: {error}") from None


def too_new(schema: int, source: str) -> UsageError:
    return UsageError(f"{source} is a report of schema {schema}, newer than this gpuvalidate reads; upgrade")


def find_report(log: bytes, source: str) -> Report:
    """The last report in a log whose stderr lines may stand anywhere, also within it. Raises UsageError."""
    start = log.rfind(b'\n  "schema": ')
    if start < 0:
        raise UsageError(f"{source} holds no whole report")
    text, _ = _indented_report(log, start, source)
    return parse(text, source)


def split_reports(log: bytes, source: str) -> Iterator[bytes]:
    """The JSON of each report in a log, or in files that were joined. Raises UsageError if one is not whole."""
    position = 0
    unread = log.count(b'"schema":')
    while start := REPORT_START.search(log, position):
        if start["one_line"]:
            text, position = start["one_line"], start.end()
        else:
            text, position = _indented_report(log, start.start(), source)
        unread -= text.count(b'"schema":')
        yield text
    if unread:
        raise UsageError(f"{source} holds a report that is cut short or mixed with other text")


def _indented_report(log: bytes, start: int, source: str) -> tuple[bytes, int]:
    """The report whose first key is at `start`, without the log lines within it, and where it ends."""
    end = REPORT_END.search(log, start)
    if not end or log.count(b'  "schema": ', start, end.start()) > 1:
        raise UsageError(f"{source} holds no whole report: one is cut short")
    text = bytearray(b"{")
    for line in REPORT_LINE.finditer(log, start, end.start()):
        text += line[0]
    text += b"}"
    return bytes(text), end.end()
