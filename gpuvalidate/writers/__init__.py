"""Write a node's or a fleet's report wherever it was asked for.

A format is declared by its option in api/settings.py, which names its writers. Each writer is a module here, and is
imported only when it is asked for. Its `render` returns the text, whole or in pieces.
"""

import importlib
import os
import sys
from collections.abc import Iterable
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, TextIO

from gpuvalidate.api.option import Option, declared
from gpuvalidate.api.settings import Settings
from gpuvalidate.report.model import Report
from gpuvalidate.report.node_only import node_only
from gpuvalidate.writers.files import try_output, write_output, write_stream
from gpuvalidate.writers.signature import Signature

if TYPE_CHECKING:
    from gpuvalidate.fleet.summary import Fleet


def formats(for_fleet: bool = False) -> list[tuple[Option, str]]:
    """Return each option that names a report's file, with its writer."""
    if for_fleet:
        return [(option, option.fleet_writer) for option in declared(Settings).values() if option.fleet_writer]
    return [(option, option.writer) for option in declared(Settings).values() if option.writer]


def signature_of(writer: str) -> Signature:
    signature: Signature = _module(writer).SIGNATURE
    return signature


def render(writer: str, report: "Report | Fleet") -> str:
    """Return the report as the writer of this name formats it."""
    return "".join(_pieces(writer, report))


def write_file(report: "Report | Fleet", writer: str, path: str) -> None:
    """Raises OSError."""
    write_output(path, signature_of(writer), lambda: _pieces(writer, report))


def write_files(report: "Report | Fleet", settings: Settings) -> bool:
    """Write the report to each file that the settings name. Return whether all were written."""
    written = True
    for writer, path in _destinations(report, settings).items():
        if path != "-":
            written &= try_output(path, signature_of(writer), partial(_pieces, writer, report))
    return written


def publish(report: "Report | Fleet", settings: Settings) -> int:
    """Write the report everywhere it was asked for, and return the exit status."""
    written = write_files(report, settings)
    if settings.format == "npd" and isinstance(report, Report):  # its conditions get nodes drained
        report = node_only(report)
    writer = writer_for_stdout(settings, for_fleet=not isinstance(report, Report))
    if writer:
        written &= all(write_stream(sys.stdout, piece) for piece in _pieces(writer, report))
        if not isinstance(report, Report) or settings.format == settings.log_format == "text":
            _show(report, sys.stderr)
    else:
        _show(report, sys.stdout)
    if report.exit_status == 0 and not written:
        return 3  # a gate cannot read this pass
    return report.exit_status


def writer_for_stdout(settings: Settings, for_fleet: bool = False) -> str | None:
    """Return the writer that takes stdout in place of the terminal report, if any."""
    for option, writer in formats(for_fleet):
        if getattr(settings, option.field) == "-":
            return writer
    if settings.format == "npd":
        return "npd"
    return None


def _destinations(report: "Report | Fleet", settings: Settings) -> dict[str, str]:
    """Return each writer that is asked for, with its path or "-" for stdout."""
    of_report = formats(for_fleet=not isinstance(report, Report))
    return {writer: path for option, writer in of_report if (path := getattr(settings, option.field))}


def _module(writer: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{writer}")


def _pieces(writer: str, report: "Report | Fleet") -> Iterable[str]:
    text: str | Iterable[str] = _module(writer).render(report)
    if isinstance(text, str):
        return [text]
    return text


def _show(report: "Report | Fleet", stream: TextIO) -> None:
    """Write the terminal report to the stream."""
    terminal = _module("terminal")
    writer = terminal if isinstance(report, Report) else _module("fleet_terminal")
    write_stream(stream, writer.render(report, terminal.Style.of(stream, os.environ)))
