"""Write a Fleet wherever it was asked for. Each format is made node by node, so that a large fleet stays small."""

import json
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from xml.etree import ElementTree

import msgspec

from gpuvalidate.api.settings import Settings
from gpuvalidate.fleet.summary import Fleet
from gpuvalidate.report.model import EXIT_STATUS, CheckResult, Report
from gpuvalidate.text import some_of
from gpuvalidate.writers import fleet_terminal
from gpuvalidate.writers.files import write_output, write_stream
from gpuvalidate.writers.own_files import OF_A_FLEET
from gpuvalidate.writers.terminal import Style
from gpuvalidate.writers.termination import within_limit

log = logging.getLogger(__name__)


def render_json(fleet: Fleet) -> str:
    return "".join(_json_pieces(fleet))


def _json_pieces(fleet: Fleet) -> Iterator[str]:
    """The summary indented, and then each node's report on one line."""
    summary = msgspec.to_builtins(msgspec.structs.replace(fleet, nodes=[]))
    del summary["nodes"]
    yield json.dumps(summary, indent=2).removesuffix("\n}") + ',\n  "nodes": ['
    separator = ""
    for report in fleet.nodes:
        yield f"{separator}\n    {json.dumps(msgspec.to_builtins(report))}"
        separator = ","
    yield "\n  ]\n}\n"


def render_junit(fleet: Fleet) -> str:
    from gpuvalidate.writers import junit

    totals, pieces = dict.fromkeys(("tests", "failures", "errors", "skipped"), 0), []
    for report in (_about_the_whole(fleet), *fleet.nodes):
        for suite in junit.suites(report, f"{report.node}/"):
            element = suite.build_xml_doc()
            totals = {key: count + int(element.get(key)) for key, count in totals.items()}
            pieces.append(ElementTree.tostring(element, "unicode"))
    counts = " ".join(f'{key}="{count}"' for key, count in totals.items())
    start = ['<?xml version="1.0" encoding="utf-8"?>', f"<testsuites {counts}>"]
    return "\n".join([*start, _kernels_suite(fleet), *pieces, "</testsuites>\n"])


def _kernels_suite(fleet: Fleet) -> str:
    """How many GPUs ran a kernel, as a suite without tests."""
    suite = ElementTree.Element("testsuite", name="fleet/kernels", tests="0", failures="0", errors="0", skipped="0")
    properties = ElementTree.SubElement(suite, "properties")
    ElementTree.SubElement(properties, "property", name="gpus", value=str(fleet.kernels.gpus))
    ElementTree.SubElement(properties, "property", name="gpus-that-ran-a-kernel", value=str(fleet.kernels.ran))
    ElementTree.SubElement(suite, "system-out").text = fleet.kernels.summary
    return ElementTree.tostring(suite, "unicode")


def _about_the_whole(fleet: Fleet) -> Report:
    """The causes and problems that belong to no node, as the report of one more node."""
    causes = [group.as_finding("fleet") for group in fleet.causes if not group.nodes]
    report = Report(node="fleet", verdict="pass", causes=causes, problems=fleet.problems)
    for reason, nodes in fleet.left_out.items():
        why = f"{reason}: {', '.join(nodes)}"
        report.checks.append(CheckResult("cluster.left-out", "cluster", "skipped", reason=why))
    if causes:
        report.verdict = "fail"
    return report


def render_html(fleet: Fleet) -> str:
    from gpuvalidate.writers.fleet_html import render

    return render(fleet)


def render_termination(fleet: Fleet) -> str:
    lines = ["; ".join([f"{fleet.verdict.upper()} {fleet.headline}", *fleet.reservations])]
    if fleet.nodes and not fleet.kernels.shortfall:
        lines.append(f"NOTE {fleet.kernels.summary}")
    lines += [f"UNDECIDED {problem}" for problem in fleet.problems]
    for group in fleet.causes:
        lines += [f"FAIL {group.code}: {group.summary} [{some_of(group.nodes) or 'fleet'}]"]
        lines += [*(f"  {line}" for line in group.evidence[:1]), f"  Fix: {group.fix}"]
    lines += [f"UNDECIDED {why} [{some_of(nodes)}]" for why, nodes in fleet.undecided.items()]
    lines += [f"LEFT OUT {why} [{some_of(nodes)}]" for why, nodes in fleet.left_out.items()]
    lines += [f"WARN {group.code}: {group.summary} [{some_of(group.nodes)}]" for group in fleet.warnings]
    lines += [f"SKEW {skew.key}: {', '.join(skew.versions)}" for skew in fleet.skew]
    return within_limit(lines)


# By the field of Settings that holds the path.
WRITERS: dict[str, Callable[[Fleet], str]] = {
    "json": render_json,
    "junit_xml": render_junit,
    "html": render_html,
    "termination_log": render_termination,
}


def _pieces(field: str, fleet: Fleet) -> Iterable[str]:
    """One format's text. The JSON of thousands of nodes is too large to hold, so it is made as it is written."""
    if field == "json":
        return _json_pieces(fleet)
    return [WRITERS[field](fleet)]


def write_file(fleet: Fleet, field: str, path: str) -> None:
    """Write the report in the format of this field of Settings. Raises OSError."""
    write_output(path, OF_A_FLEET[field], lambda: _pieces(field, fleet))


def write_files(fleet: Fleet, outputs: Settings) -> bool:
    """Write the report files, and return whether every one was written."""
    written = True
    for field in WRITERS:
        if (path := getattr(outputs, field)) not in (None, "-"):
            try:
                write_file(fleet, field, path)
            except OSError as error:
                log.error("cannot write %s: %s", path, error.strerror)
                written = False
    return written


def publish(fleet: Fleet, outputs: Settings) -> int:
    """Write the report everywhere it was asked for, and return the exit status. An unwritten pass is undecided."""
    written = write_files(fleet, outputs)
    stream = sys.stdout
    if piped := [field for field in WRITERS if getattr(outputs, field) == "-"]:
        written &= all(write_stream(sys.stdout, piece) for piece in _pieces(piped[0], fleet))
        stream = sys.stderr
    write_stream(stream, fleet_terminal.render(fleet, Style.of(stream, os.environ)))
    if fleet.verdict == "pass" and not written:
        return EXIT_STATUS["undecided"]
    return fleet.exit_status
