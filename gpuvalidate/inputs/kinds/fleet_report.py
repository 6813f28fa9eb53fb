"""The JSON report of `merge` or `cluster`."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from gpuvalidate.errors import UsageError
from gpuvalidate.fleet.summary import Group
from gpuvalidate.inputs.kind import Kind, Problem, Shows
from gpuvalidate.inputs.reading import Input
from gpuvalidate.report.model import SCHEMA, WRONG_TYPE, Report, Verdict
from gpuvalidate.writers import json

START = re.compile(rb'\{\s*"schema": \d+,\s*"kind": "fleet"')
# A real fleet's report has over 30 bytes for each list or table. JSON with far more of them would fill the memory.
FEWEST_BYTES_A_LIST = 20
MOST_LISTS = 7_000_000
NOT_DECODED = (msgspec.DecodeError, UnicodeError, RecursionError)


class _Fleet(msgspec.Struct):
    """What is taken from the file."""

    schema: int
    verdict: Verdict
    causes: list[Group] = []
    problems: list[str] = []
    nodes: list[Any] = []


class _LargeFleet(_Fleet):
    nodes: list[msgspec.Raw] = []  # each is decoded only when its turn comes


def _open(given: Input) -> Iterator[Report | Problem]:
    fleet = _large_fleet(given.whole()) or _small_fleet(given)
    if fleet.schema > SCHEMA:
        raise json.too_new(fleet.schema, given.name)
    yield from map(Problem, fleet.problems)
    yield from (Problem(group.summary) for group in fleet.causes if not group.nodes)
    for number, node in enumerate(fleet.nodes, 1):
        source = f"node {number} in {given.name}"
        yield json.report_from(_plain(node, source), source)


def _large_fleet(data: bytes) -> _LargeFleet | None:
    """Decode the file without the limits for a node's report. None if it does not look like a real one."""
    if data.count(b"{") + data.count(b"[") > min(len(data) // FEWEST_BYTES_A_LIST, MOST_LISTS):
        return None
    try:
        return msgspec.json.decode(data, type=_LargeFleet)
    except NOT_DECODED:
        return None


def _small_fleet(given: Input) -> _Fleet:
    try:
        return msgspec.convert(json.load(given.data, given.name), _Fleet)
    except WRONG_TYPE as error:
        raise UsageError(f"{given.name} is a damaged report: {error}") from None


def _plain(node: Any, source: str) -> Any:
    """Return one node's report as plain data."""
    if not isinstance(node, msgspec.Raw):
        return node
    data = bytes(node)
    json.verify_size(data, source)
    try:
        return msgspec.json.decode(data)
    except NOT_DECODED:  # Python's own parser is slower, but takes more and says where the damage is
        return json.load(data, source)


KIND = Kind(
    name="a fleet's JSON report",
    shows=Shows.FLEET,
    recognize=lambda given: START.match(given.head) or given.json.get("kind") == "fleet",
    open=_open,
    order=30,
    limit=256 << 20,  # it takes some 30 kB a node
)
