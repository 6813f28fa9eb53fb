"""gpuvalidate merge FILE...: the fleet's summary from its nodes' reports, bug reports or nvidia-smi output."""

import collections

from gpuvalidate.api.settings import Settings
from gpuvalidate.commands.shared.fleet_application import FleetApplication
from gpuvalidate.commands.shared.fleet_report import report_on_fleet
from gpuvalidate.commands.shared.merge_paths import OWN_OUTPUT, MergePaths
from gpuvalidate.commands.shared.node_reports import read_baseline, reports_in
from gpuvalidate.commands.shared.output_guard import Arguments, input_files
from gpuvalidate.fleet.summary import Fleet, summarize
from gpuvalidate.options import table
from gpuvalidate.options.fleet import FleetSettings
from gpuvalidate.options.parser import Parser
from gpuvalidate.options.sources import Sources
from gpuvalidate.report.model import Report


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
        " a must-gather, directory or archive of them; - is stdin",
    )
    parser.add_options(table.of("merge"))
    return report_on_fleet(
        "merge", parser.parse_intermixed_args, arguments, _merge, lambda flags: Arguments(flags.reports)
    )


def _merge(sources: Sources) -> Fleet:
    """Read the reports that the command line names, and return their summary."""
    settings, of_fleet = sources.settings(Settings, "merge"), sources.settings(FleetSettings, "merge")
    baseline = read_baseline(of_fleet.baseline)
    paths = MergePaths(sources.flags.reports, _other_files(sources))
    problems = paths.problems
    if not paths.files and not problems:
        problems.append("No report was found")
    application = settings.python and FleetApplication(settings)
    found = [(path, report) for path in paths.files for report in reports_in(path, problems, settings.since)]
    if application:
        found = list(zip([path for path, _ in found], application.added_to([each for _, each in found]), strict=True))
    # A node that reported twice does not stand in for one that is missing.
    distinct = len({_identity(report) for _, report in found})
    _tell_namesakes_apart(found)
    fleet = summarize(
        (report for _, report in found),
        problems,
        expect_nodes=of_fleet.expect_nodes,
        expect_driver=settings.expect_driver,
        expect_gpus=settings.expect_gpus,
        strict=settings.strict,
        distinct=distinct,
        baseline=baseline,
        since=settings.since,
        tolerate=of_fleet.tolerate,
    )
    fleet.files_left_out = paths.left_out
    return fleet


def _other_files(sources: Sources) -> dict[str, str]:
    """The files that options name, each with what it is. They may lie in a directory of reports."""
    options = table.of("merge").values()
    files = {path: OWN_OUTPUT for option in options if option.writer and (path := sources.peek(option))}
    files |= {path: f"read by {flag}" for path, flag in input_files(sources, options).items()}
    files.pop("-", None)
    return files


def _identity(report: Report) -> str:
    """What tells one node from another. nvidia-smi prints no host name, and many files may be called smi.txt."""
    if report.excerpt and not report.excerpt.has_host_name and report.seen.gpus:
        return f"{report.node} {report.seen.gpus[0].uuid}"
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
