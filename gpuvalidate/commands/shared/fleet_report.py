"""What `cluster` and `merge` share: the way from the command line to a published fleet report."""

import math
from collections.abc import Callable

from gpuvalidate import signals, writers
from gpuvalidate.api.settings import Settings
from gpuvalidate.commands.shared import preparing
from gpuvalidate.commands.shared.report_files import FileArguments, Parse, ReportFiles, no_files
from gpuvalidate.fleet.summary import Fleet
from gpuvalidate.options.sources import Sources


def report_on_fleet(
    command: str,
    parse: Parse,
    arguments: list[str],
    make_fleet: Callable[[Sources], Fleet],
    files: FileArguments = no_files,
) -> int:
    """Parse the arguments, make the fleet's report and publish it. Return the exit status.

    `files` gives the positional arguments that name reports to read, or directories of them.
    """
    with _FleetReportFiles() as run:
        sources = run.start(parse, arguments, files)
        settings = sources.settings(Settings, command)
        preparing.prepare_logging(settings, sources)
        fleet = make_fleet(sources)
    # No time limit, since a pager may be reading. A signal still ends it.
    with signals.bounded("writing the reports", fleet.exit_status or 3, seconds=math.inf):
        return writers.publish(fleet, settings)


class _FleetReportFiles(ReportFiles):
    """The report files of one run on many nodes."""

    FOR_FLEET = True

    def _write_report(self, writer: str, path: str, problem: str) -> None:
        writers.write_file(Fleet(verdict="undecided", problems=[problem]), writer, path)
