"""What `cluster` and `merge` share: the way from the command line to a published fleet report."""

import math
from collections.abc import Callable

from gpuvalidate import signals
from gpuvalidate.api.settings import Settings
from gpuvalidate.commands.shared import preparing
from gpuvalidate.commands.shared.old_reports import FileArguments, OneShot, Parse, no_files
from gpuvalidate.fleet.summary import Fleet
from gpuvalidate.options import table
from gpuvalidate.options.sources import Sources
from gpuvalidate.writers import fleet as writers
from gpuvalidate.writers.own_files import OF_A_FLEET


def report_on_fleet(
    parse: Parse, arguments: list[str], make_fleet: Callable[[Sources], Fleet], files: FileArguments = no_files
) -> int:
    """Parse the arguments, make the fleet's report and publish it. Return the exit status.

    `files` gives the positional arguments that name reports to read, or directories of them.
    """
    with _FleetOneShot() as run:
        sources = run.start(parse, arguments, files)
        outputs = Settings(**sources.read(table.FLEET_OUTPUT))
        preparing.prepare_logging(outputs, sources)
        fleet = make_fleet(sources)
    # No time limit, since a pager may be reading. A signal still ends it.
    with signals.bounded("writing the reports", fleet.exit_status or 3, seconds=math.inf):
        return writers.publish(fleet, outputs)


class _FleetOneShot(OneShot):
    """The report files of one run on many nodes."""

    KINDS = OF_A_FLEET

    def _write_report(self, field: str, path: str, problem: str) -> None:
        writers.write_file(Fleet(verdict="undecided", problems=[problem]), field, path)
