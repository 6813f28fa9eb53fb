"""One writer per format, each from the same Report. A writer is a module with `render(report) -> str`."""

import importlib
import logging
import os
import sys
from typing import TextIO

from gpuvalidate.api.settings import Settings
from gpuvalidate.process.errors import UsageError
from gpuvalidate.reports.files import can_write, write_atomically, write_stream
from gpuvalidate.results.report import Report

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
    return str(importlib.import_module(f"gpuvalidate.reports.{writer}").render(report))


def _destinations(settings: Settings) -> dict[str, str]:
    """Return each report's path, or "-" for stdout, by its field of Settings."""
    return {field: path for field in WRITERS if (path := getattr(settings, field))}


def verify_outputs(settings: Settings) -> None:
    """Refuse, before a long run, what could not be written after it."""
    taken = {}  # a destination -> the option that writes there
    if settings.format == "npd":
        taken["-"] = "--format npd"
    for field, path in _destinations(settings).items():
        option = "--" + field.replace("_", "-")
        if path in taken:
            raise UsageError(f"{taken[path]} and {option} both write to {'stdout' if path == '-' else path}")
        taken[path] = option
        if path != "-" and not can_write(path):
            raise UsageError(f"{option}: cannot write {path}")


def write_files(report: Report, settings: Settings) -> bool:
    """Write the report to each file that the settings name. Return whether all were written."""
    written = True
    for field, path in _destinations(settings).items():
        if path == "-":
            continue
        try:
            write_atomically(path, render(WRITERS[field], report))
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
    from gpuvalidate.reports import terminal

    write_stream(stream, terminal.render(report, terminal.Style.of(stream, os.environ)))
