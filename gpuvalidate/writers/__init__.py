"""One writer per format, each from the same Report. A writer is a module with `render(report) -> str`."""

import importlib
import logging
import os
import sys
from typing import TextIO

from gpuvalidate.api.settings import Settings
from gpuvalidate.report.model import Report
from gpuvalidate.writers.files import write_output, write_stream
from gpuvalidate.writers.own_files import OF_A_NODE

log = logging.getLogger(__name__)

# Settings field -> module. Each is imported only when asked for.
WRITERS = {
    "json": "json",
    "junit_xml": "junit",
    "html": "html",
    "textfile": "prometheus",
    "termination_log": "termination",
}


def render(writer: str, report: Report) -> str:
    """Return the report as the writer module of this name formats it."""
    return str(importlib.import_module(f"gpuvalidate.writers.{writer}").render(report))


def _destinations(settings: Settings) -> dict[str, str]:
    """Return each report's path, or "-" for stdout, by its field of Settings."""
    return {field: path for field in WRITERS if (path := getattr(settings, field))}


def write_file(report: Report, field: str, path: str) -> None:
    """Write the report in the format of this field of Settings. Raises OSError."""
    write_output(path, OF_A_NODE[field], lambda: [render(WRITERS[field], report)])


def write_files(report: Report, settings: Settings) -> bool:
    """Write the report to each file that the settings name. Return whether all were written."""
    written = True
    for field, path in _destinations(settings).items():
        if path == "-":
            continue
        try:
            write_file(report, field, path)
        except OSError as error:
            log.error("cannot write %s: %s", path, error.strerror)
            written = False
    return written


def publish(report: Report, settings: Settings) -> int:
    """Write the report everywhere it was asked for, and return the exit status."""
    written = write_files(report, settings)
    writer = _writer_for_stdout(settings)
    if writer:
        written &= write_stream(sys.stdout, render(writer, report))
        if settings.format == "text" and settings.log_format == "text":
            _show(report, sys.stderr)
    else:
        _show(report, sys.stdout)
    if report.exit_status == 0 and not written:
        return 3  # a gate cannot read this pass
    return report.exit_status


def _writer_for_stdout(settings: Settings) -> str | None:
    """Return the writer that takes stdout in place of the terminal report, if any."""
    for field, path in _destinations(settings).items():
        if path == "-":
            return WRITERS[field]
    if settings.format == "npd":
        return "npd"
    return None


def _show(report: Report, stream: TextIO) -> None:
    """Write the terminal report to the stream."""
    from gpuvalidate.writers import terminal

    write_stream(stream, terminal.render(report, terminal.Style.of(stream, os.environ)))
