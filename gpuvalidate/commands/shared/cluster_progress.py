"""What `gpuvalidate cluster` says on stderr while it runs."""

import sys
import time

from gpuvalidate.cluster.fleet_run import FleetRun
from gpuvalidate.report.model import Report
from gpuvalidate.text import printable
from gpuvalidate.writers.files import write_stream
from gpuvalidate.writers.progress import ERASE_LINE

WRAP_OFF, WRAP_ON = "\x1b[?7l", "\x1b[?7h"
TERMINAL_SECONDS = 0.2
LOG_SECONDS = 10


class FleetProgress:
    """One line that changes on a terminal; in a log, a new line at most every 10 s. Failures stay in both."""

    def __init__(self) -> None:
        self._on_terminal = bool(sys.stderr) and sys.stderr.isatty()
        self._last_line = ""
        self._quiet_until = 0.0

    def show(self, run: FleetRun) -> None:
        """Write the run's state, if it changed and the last line is old enough."""
        if time.monotonic() < self._quiet_until:
            return
        line = printable(_describe(run))
        if line == self._last_line:
            return
        self._last_line = line
        if self._on_terminal:
            # Without wrapping, so that the next line can replace all of this one.
            write_stream(sys.stderr, f"{ERASE_LINE}{WRAP_OFF}{line}{WRAP_ON}")
            self._quiet_until = time.monotonic() + TERMINAL_SECONDS
        else:
            write_stream(sys.stderr, f"{line}\n")
            self._quiet_until = time.monotonic() + LOG_SECONDS

    def announce(self, report: Report) -> None:
        """Write a line for each cause of a node, at once."""
        for cause in report.causes:
            self.clear()
            write_stream(sys.stderr, printable(f"FAIL {report.node}: {cause.code}: {cause.summary}") + "\n")

    def clear(self) -> None:
        """Remove the line from a terminal."""
        if self._on_terminal:
            write_stream(sys.stderr, ERASE_LINE)


def _describe(run: FleetRun) -> str:
    """Return the progress line, such as `3 of 8 nodes done, 1 failed, 4 running`."""
    schedule = run.schedule
    line = f"{len(schedule.done)} of {schedule.size} nodes done, {schedule.failed} failed, {len(run.running)} running"
    if schedule.held:
        example = next(iter(schedule.held.values()))
        return f"{line}, {len(schedule.held)} waiting ({example.node}: {example.headline})"
    if schedule.awaits_more_nodes:
        return f"{line}, waiting until there are {schedule.nodes_needed}"
    return line
