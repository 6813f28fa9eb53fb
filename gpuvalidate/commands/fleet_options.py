"""What `cluster` and `merge` share: the way from the command line to a published fleet report."""

import math
import os
from collections.abc import Callable

from gpuvalidate.api.settings import Settings
from gpuvalidate.capture import kinds
from gpuvalidate.options import table
from gpuvalidate.options.option import flag_of, flatten
from gpuvalidate.options.parser import Parser
from gpuvalidate.options.sources import Sources
from gpuvalidate.process import signals
from gpuvalidate.process.errors import UsageError
from gpuvalidate.reports import fleet as writers
from gpuvalidate.reports.files import holds_old_content, is_same_file
from gpuvalidate.results.fleet import Fleet
from gpuvalidate.startup import preparing
from gpuvalidate.startup.one_shot import FileArguments, OneShot, Parse


def report_on_fleet(
    parse: Parse, arguments: list[str], make_fleet: Callable[[Sources], Fleet], files: FileArguments = lambda _: ()
) -> int:
    """Parse the arguments, make the fleet's report and publish it. Return the exit status.

    `files` gives the positional arguments that name reports to read, or directories of them.
    """
    run = _FleetOneShot(arguments)
    with run:
        sources = run.start(parse, arguments, files)
        outputs = Settings(**sources.read(table.FLEET_OUTPUT))
        run.refuse_to_overwrite_the_baseline(outputs)
        preparing.prepare_outputs(outputs, sources)
        fleet = make_fleet(sources)
    # No time limit, since a pager may be reading. A signal still ends it.
    with signals.bounded("writing the reports", fleet.exit_status or 3, seconds=math.inf):
        return writers.publish(fleet, outputs)


class _FleetOneShot(OneShot):
    """The report files of one run on many nodes."""

    def __init__(self, arguments: list[str]) -> None:
        super().__init__()
        # The flag is read apart from the others, so that the baseline also survives a mistake in them.
        parser = Parser("gpuvalidate", "", add_help=False)
        parser.add_argument("--baseline", nargs="?")
        self._baseline: str | None = parser.parse_known_args(arguments)[0].baseline

    def refuse_to_overwrite_the_baseline(self, outputs: Settings) -> None:
        for field in writers.WRITERS:
            path = getattr(outputs, field)
            if path and self._is_baseline(path):
                raise UsageError(f"{flag_of(field)} would overwrite {path}, which --baseline reads")

    def _is_baseline(self, path: str) -> bool:
        return bool(self._baseline and is_same_file(path, self._baseline))

    def _replace_old_reports(self, sources: Sources) -> None:
        self._baseline = self._baseline or sources.peek("baseline", flatten(table.MERGE)["baseline"])
        super()._replace_old_reports(sources)

    def _add(self, field: str, path: str | None) -> None:
        if field in writers.WRITERS:
            super()._add(field, path)

    def _is_input(self, path: str) -> bool:
        """A fleet's report is our own earlier output, even where it matches the wildcard of the inputs."""
        if self._is_baseline(path):
            return True
        if _is_fleet_report(path):
            return False
        in_a_named_directory = any(is_same_file(os.path.dirname(path), other) for other in self._inputs)
        if in_a_named_directory and path.endswith(".json") and os.path.exists(path):
            return True
        return super()._is_input(path)

    def _render(self, field: str, problem: str) -> str:
        return writers.WRITERS[field](Fleet(verdict="undecided", problems=[problem]))


def _is_fleet_report(path: str) -> bool:
    if not holds_old_content(path):
        return False
    try:
        with open(path, "rb") as file:
            return kinds.is_fleet_report(file.read(100))
    except OSError:
        return False
