"""The nodes' reports in one of `merge`'s files, whatever its kind."""

import codecs
import logging
import os
from collections.abc import Iterator
from typing import Any

import msgspec

from gpuvalidate.capture.file import capture_from
from gpuvalidate.commands.shared.replaying import judge_one_of_many
from gpuvalidate.errors import UsageError
from gpuvalidate.fleet import codes
from gpuvalidate.fleet.sharing import share
from gpuvalidate.fleet.summary import Fleet, Group
from gpuvalidate.inputs import hosts, kinds
from gpuvalidate.inputs.reading import Input
from gpuvalidate.inputs.replay import from_nvidia_tools
from gpuvalidate.report.model import SCHEMA, Report, Verdict
from gpuvalidate.text import shortened
from gpuvalidate.writers import json

log = logging.getLogger(__name__)
MOST_NODES = 50_000  # in one file
# A real fleet's report has over 30 bytes for each list or table. JSON with far more of them would fill the memory.
FEWEST_BYTES_A_LIST = 20
MOST_LISTS = 7_000_000


class _FleetFile(msgspec.Struct):
    """What `merge` takes from a fleet's report, with the nodes not yet decoded."""

    schema: int
    verdict: Verdict
    causes: list[Group] = []
    problems: list[str] = []
    nodes: list[msgspec.Raw] = []


def reports_in(given: Input, problems: list[str]) -> Iterator[Report]:
    """Yield each node's report. What the file leaves undecided beyond them is added to `problems`."""
    if _is_one_json_value(given.data):  # most files are, and searching them for hosts is slow
        documents = _contents(given)
    else:
        documents = _contents_of_a_log(given, problems)
    for document in documents:
        if isinstance(document, Fleet):
            problems += document.problems + [group.summary for group in document.causes if not group.nodes]
            yield from document.nodes
        else:
            yield share(document)


def _is_one_json_value(data: bytes) -> bool:
    try:
        msgspec.json.decode(data, type=msgspec.Raw)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return False
    return True


def _contents_of_a_log(given: Input, problems: list[str]) -> list[Report | Fleet]:
    """The reports of each host in the file."""
    documents = [document for part in hosts.by_host(given) for document in _contents(part)]
    # In a log without labels, only such a line shows the host that gave no report.
    all_pass = all(document.verdict == "pass" for document in documents)
    if all_pass and (line := hosts.first_complaint(given.data) or hosts.first_error(given.data)):
        problems.append(f"{given.name} also says that the command failed on a host: {shortened(line)}")
    return documents


def _contents(given: Input) -> list[Report | Fleet]:
    """The reports that the file holds or, for a file from NVIDIA's tools, that its replay gives.

    A job's log may hold nvidia-smi's output beside our report. The report then counts, since it shows more.
    """
    has_report = json.REPORT_START.search(given.data)
    if not has_report and (replay := from_nvidia_tools(given)):
        return [judge_one_of_many(replay, given.name)]
    data = given.whole()
    if given.host and b'"schema":' not in data:
        return [_in_place_of_a_hosts_report(given)]
    if not data or data.isspace():
        return [_in_place_of_an_empty_report(given.name)]
    if data.count(b'"verdict"') > MOST_NODES:
        raise UsageError(f"{given.name} holds the reports of more than {MOST_NODES:,} nodes, the limit for one file")
    documents = _documents(data, given.name)
    if has_report and kinds.has_nvidia_output(data):
        log.warning("%s also holds the output of NVIDIA's tools, which is not judged; give it by itself", given.name)
    return documents


def _in_place_of_an_empty_report(path: str) -> Report:
    node = os.path.splitext(os.path.basename(path))[0]
    return _no_report(node, "The node's report is empty", [f"{path} is empty"])


def _in_place_of_a_hosts_report(given: Input) -> Report:
    lines = [line.strip() for line in given.data[-kinds.HEAD :].decode(errors="replace").splitlines() if line.strip()]
    evidence = [f"{given.name}: {shortened(line)}" for line in lines[-3:] or ["no output"]]
    return _no_report(given.host, "The node gave no report", evidence)


def _no_report(node: str, summary: str, evidence: list[str]) -> Report:
    fix = "Run gpuvalidate on that node, and read its stderr"
    return codes.failure(node, codes.NO_REPORT, summary, evidence, fix)


def _documents(data: bytes, name: str) -> list[Report | Fleet]:
    """The file as one JSON document or else, as srun or cat leaves it, as several among other lines."""
    data = data.removeprefix(codecs.BOM_UTF8)
    try:
        if not kinds.is_json(data):
            raise kinds.refusal(name, data, "a JSON report or a capture")
        return [_document(data, name)]
    except UsageError:
        if not json.REPORT_START.search(data):
            raise
    return [_document(text, name) for text in json.split_reports(data, name)]


def _document(data: bytes, name: str) -> Report | Fleet:
    if fleet := _large_fleet(data):
        return fleet
    content = json.load(data, name)
    if capture := capture_from(content, name):
        return capture.report
    if _is_fleet(content):
        try:
            return msgspec.convert(content, Fleet)
        except msgspec.ValidationError as error:
            raise UsageError(f"{name} is a damaged report: {error}") from None
    return json.report_from(content, name)


def _is_fleet(content: Any) -> bool:
    return isinstance(content, dict) and content.get("kind") == "fleet" and content.get("schema") == SCHEMA


def _large_fleet(data: bytes) -> Fleet | None:
    """A fleet's report, decoded without the limits of a node's. None for anything else."""
    if not kinds.is_fleet_report(data):
        return None
    if data.count(b"{") + data.count(b"[") > min(len(data) // FEWEST_BYTES_A_LIST, MOST_LISTS):
        return None
    try:
        file = msgspec.json.decode(data, type=_FleetFile)
        nodes = [share(msgspec.json.decode(node, type=Report)) for node in file.nodes]
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    if file.schema != SCHEMA:
        return None
    return Fleet(verdict=file.verdict, causes=file.causes, problems=file.problems, nodes=nodes)
