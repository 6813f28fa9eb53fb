"""gpuvalidate merge FILE...: the fleet's summary from its nodes' reports, bug reports or nvidia-smi output."""

import collections
import glob
import os

from gpuvalidate.capture import kinds
from gpuvalidate.capture.inputs import LOG_LIMIT, read_head, read_input
from gpuvalidate.commands.baseline import read_baseline
from gpuvalidate.commands.fleet_options import report_on_fleet
from gpuvalidate.commands.merge_inputs import reports_in
from gpuvalidate.options import table
from gpuvalidate.options.parser import Parser
from gpuvalidate.options.sources import Sources
from gpuvalidate.process.errors import UsageError
from gpuvalidate.reports.files import is_same_file
from gpuvalidate.reports.fleet import WRITERS
from gpuvalidate.results.fleet import Fleet, summarize
from gpuvalidate.results.report import Report


def main(arguments: list[str]) -> int:
    parser = Parser(
        "gpuvalidate merge",
        "Sum up the reports of many nodes: like causes grouped, version skew, outliers, and one verdict.",
        usage="%(prog)s REPORT... [OPTIONS]",
    )
    parser.add_argument(
        "reports",
        nargs="+",
        metavar="REPORT",
        help="a node's or a fleet's JSON, a capture, nvidia-bug-report.log[.gz], the output of nvidia-smi -q [-x], or"
        " a directory of them; - is stdin",
    )
    parser.add_options(table.MERGE, table.FLEET_OUTPUT)
    return report_on_fleet(parser.parse_intermixed_args, arguments, _merge, files=lambda flags: flags.reports)


def _merge(sources: Sources) -> Fleet:
    """Read the reports that the command line names, and return their summary."""
    expected = sources.read(table.MERGE)
    baseline_path = expected.pop("baseline", None)
    baseline = read_baseline(baseline_path)
    paths = [path for path in _input_paths(sources) if not (baseline_path and is_same_file(path, baseline_path))]
    problems: list[str] = []
    if not paths:
        problems.append("No report was found")
    found = [(path, report) for path in paths for report in reports_in(read_input(path, LOG_LIMIT), problems)]
    # A node that reported twice does not stand in for one that is missing.
    distinct = len({_identity(report) for _, report in found})
    _tell_namesakes_apart(found)
    return summarize((report for _, report in found), problems, distinct=distinct, baseline=baseline, **expected)


def _input_paths(sources: Sources) -> list[str]:
    """The files to read, each once, and without our own earlier output, which may match the same wildcard."""
    paths = {os.path.realpath(path): path for word in sources.flags.reports for path in _files(word)}
    for field, output in sources.read(table.FLEET_OUTPUT).items():
        if field not in WRITERS or output == "-":
            continue
        path = paths.pop(os.path.realpath(output), None)
        if path and not kinds.is_fleet_report(read_head(path)):
            raise UsageError(f"{path} is both a report to merge and an output")
    return list(paths.values())


def _files(word: str) -> list[str]:
    """The file itself or, of a directory, *.json and the files that NVIDIA's tools wrote."""
    if not os.path.isdir(word):
        return [word]
    paths = sorted(glob.glob(os.path.join(glob.escape(word), "*")))
    return [path for path in paths if path.endswith(".json") or _is_from_nvidia_tools(path)]


def _is_from_nvidia_tools(path: str) -> bool:
    return os.path.isfile(path) and bool(kinds.nvidia_kind(read_head(path)))


def _identity(report: Report) -> str:
    """What tells one node from another. nvidia-smi prints no host name, and many files may be called smi.txt."""
    if report.source in (kinds.SMI_TEXT, kinds.SMI_XML):
        match report.inventory.get("gpus"):
            case [{"uuid": str(uuid)}, *_]:
                return f"{report.node} {uuid}"
    return report.node


def _tell_namesakes_apart(found: list[tuple[str, Report]]) -> None:
    """Add its file, and then a count, to each name that several reports have, so that none hides another."""
    counts = collections.Counter(report.node for _, report in found)
    seen: collections.Counter[str] = collections.Counter()
    for path, report in found:
        if counts[report.node] > 1:
            report.node += f" ({path})"
        seen[report.node] += 1
        if seen[report.node] > 1:
            report.node += f" #{seen[report.node]}"
