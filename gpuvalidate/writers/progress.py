"""Say what a run is waiting for."""

import logging
import signal
import sys
import time
from types import TracebackType

from gpuvalidate.api.settings import Settings
from gpuvalidate.report.model import Report
from gpuvalidate.text import printable
from gpuvalidate.writers.files import write_stream

log = logging.getLogger(__name__)
ERASE_LINE = "\r\x1b[K"


class Progress:
    """A log line for each new reason to wait and, on a terminal, a clock below it."""

    def __init__(self, settings: Settings) -> None:
        self._limit, self._start = settings.wait, time.monotonic()
        self._reasons: list[str] = []
        self._live = bool(sys.stderr) and sys.stderr.isatty() and settings.log_level == "warning"
        self._live &= settings.log_format == "text"

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._live and self._reasons:
            signal.setitimer(signal.ITIMER_REAL, 0)
            write_stream(sys.stderr, ERASE_LINE)

    def waiting(self, report: Report) -> None:
        """Show the causes of this report that are new or, if it has no cause, its warnings that can heal."""
        awaited = report.causes or [warning for warning in report.warnings if warning.heals]
        reasons = [f"{finding.summary} [{finding.code}]" for finding in awaited]
        for reason in reasons:
            if reason in self._reasons:
                continue
            if self._live:
                signal.setitimer(signal.ITIMER_REAL, 0)
                write_stream(sys.stderr, f"{ERASE_LINE}waiting: {printable(reason)}\n")
            else:
                log.warning("waiting up to %g s: %s", self._limit, reason)
        self._reasons = reasons
        if self._live:
            signal.signal(signal.SIGALRM, lambda *_: self._tick())
            signal.setitimer(signal.ITIMER_REAL, 0.01, 1)

    def _tick(self) -> None:
        """Redraw the clock."""
        write_stream(sys.stderr, f"{ERASE_LINE}  {time.monotonic() - self._start:.0f} s of {self._limit:g} s")
