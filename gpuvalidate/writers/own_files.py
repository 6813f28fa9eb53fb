"""Know an earlier output of ours by its content, also one from an older release or one that was cut short."""

import codecs
import functools
import os
import re
import zlib
from typing import NamedTuple

LONGEST = 16 << 20  # what is read of a file that starts like one of ours
HEAD = 1 << 14
GZIP_START = b"\x1f\x8b"
# What these characters stand for in a Kind's `starts`: white space, a number, and text in either kind of quotes.
WILDCARDS = {" ": r"\s*", "9": r"\d*", "*": r'(?:\\"|[^"])*', "%": r"[^']*"}


class Kind(NamedTuple):
    """One kind of output."""

    name: str  # for messages
    starts: tuple[str, ...]  # how such a file starts, in any release
    foreign: bytes = b""  # a pattern for what no such file holds
    packed: bool = False

    def describes(self, data: bytes) -> bool:
        """Whether this is such a file, or the first part of one."""
        return self.may_start_with(data) and not (self.foreign and re.search(self.foreign, data))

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
        head = data[:HEAD].removeprefix(codecs.BOM_UTF8).decode(errors="replace")
        return any(_pattern(start, literal).match(head) for start in self.starts)


@functools.cache
def _pattern(start: str, literal: str) -> re.Pattern[str]:
    """Compile one of a Kind's starts. `literal` is the form of the pattern for a character that is no wildcard."""
    return re.compile("".join(WILDCARDS.get(each, literal.format(re.escape(each))) for each in start))


AFTER_THE_JSON = rb"\n[^\s}]|\n\}\s*\S"  # such as a log's next line, or a second report
NODE_JSON = Kind("a node's JSON report", ('{ "schema": 9, "node": "*", "verdict": "',), AFTER_THE_JSON)
FLEET_JSON = Kind("a fleet's JSON report", ('{ "schema": 9, "kind": "fleet", "verdict": "',), AFTER_THE_JSON)
CAPTURE = Kind("a capture", ('{ "capture": 9, "options": {',), packed=True)

XML = '<?xml version="1.0" encoding="utf-8"?>'
NODE_SUITES = f'{XML} <testsuites disabled="9" errors="9" failures="9" tests="9" time="*">'
FLEET_SUITES = f'{XML} <testsuites tests="9" failures="9" errors="9" skipped="9">'
SUITE = '<testsuite disabled="9" errors="9" failures="9" name="*" skipped="9" tests="9" time="*"'
SUITE_STARTS = (f'{SUITE} hostname="', f'{SUITE} timestamp="*" hostname="')
# Other programs write JUnit with the same library. Only our cases are named CLASS.CHECK.
NO_CASE_OF_OURS = rb'(?s)\A(?!.*<testcase name="([^"]+?)\.[^>]* classname="\1").*</testsuite>'
NODE_JUNIT = Kind("a node's JUnit report", tuple(f"{NODE_SUITES} {suite}" for suite in SUITE_STARTS), NO_CASE_OF_OURS)
FLEET_JUNIT = Kind(
    "a fleet's JUnit report",
    tuple(f"{FLEET_SUITES} {suite}" for suite in ('<testsuite name="fleet/kernels"', *SUITE_STARTS)),
)

PAGE = (
    '<!DOCTYPE html> <html lang="en"><head><meta charset="utf-8"> <meta http-equiv="Content-Security-Policy"'
    " content=\"default-src 'none'; style-src 'sha256-%'; script-src 'sha256-%'\">"
    ' <meta name="viewport" content="width=device-width, initial-scale=1"> <title>'
)
VERDICTS = ("PASS", "FAIL", "UNDECIDED")
PAGES = tuple(PAGE + verdict for verdict in VERDICTS)
NODE_HTML = Kind("a node's HTML report", PAGES, rb"\n<title>[A-Z]+ \d+ nodes?[:;<]")
FLEET_HTML = Kind("a fleet's HTML report", PAGES, rb"\n<title>[A-Z]+ (?!\d+ nodes?[:;<])[^<]*<")

OTHER_METRIC = rb"(?m)^(?!(# HELP |# TYPE )?gpuvalidate_)\S.*\n"
METRICS = Kind("a node's metrics", ("# HELP gpuvalidate_verdict 1 for the verdict",), OTHER_METRIC)
TERMINATION = Kind("a termination message", VERDICTS)

# By the field of Settings that holds the path.
OF_A_NODE = {
    "json": NODE_JSON,
    "junit_xml": NODE_JUNIT,
    "html": NODE_HTML,
    "textfile": METRICS,
    "termination_log": TERMINATION,
}
OF_A_FLEET = {"json": FLEET_JSON, "junit_xml": FLEET_JUNIT, "html": FLEET_HTML, "termination_log": TERMINATION}


def holds_something_else(path: str, kind: Kind) -> bool:
    """Whether this ordinary file is neither blank nor of this kind. Raises OSError."""
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        data = file.read(HEAD)
        if data.isspace() or kind.may_start_with(data):
            data += file.read(LONGEST)
    return bool(data.strip()) and not kind.describes(data)
