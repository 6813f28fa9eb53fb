"""gpuvalidate capture FILE: validate, and keep every fact that the run read."""

import argparse
import logging
import math
import shlex
import sys

from gpuvalidate import signals, writers
from gpuvalidate.api import values
from gpuvalidate.api.settings import Settings
from gpuvalidate.capture.file import Capture, make_capture, pack
from gpuvalidate.commands.shared.anonymizing import anonymize
from gpuvalidate.commands.shared.output_guard import Arguments, Output
from gpuvalidate.commands.shared.report_files import ReportFiles
from gpuvalidate.errors import UsageError
from gpuvalidate.options import table
from gpuvalidate.options.commands import CaptureSettings
from gpuvalidate.options.parser import Parser
from gpuvalidate.run.supervisor import Supervisor
from gpuvalidate.text import counted, printable
from gpuvalidate.writers.files import write_output, write_stream
from gpuvalidate.writers.progress import Progress
from gpuvalidate.writers.signature import Signature

log = logging.getLogger(__name__)
SIGNATURE = Signature(
    "a capture", ('{ "capture": 9, "revision": 9, "options": {', '{ "capture": 9, "options": {'), packed=True
)


class NotCaptured(Exception):
    """No capture could be made or written. The message says why."""


def main(arguments: list[str]) -> int:
    parser = Parser(
        "gpuvalidate capture",
        "Record the facts that a run reads, to be judged anywhere with --replay. Exits 0 also on a broken node.",
        usage="%(prog)s FILE [--anonymize] [OPTIONS]",
    )
    parser.add_argument("file", metavar="FILE", help="such as node.json.gz; - is stdout")
    parser.add_options(table.of("capture"))
    try:
        with ReportFiles() as run:
            sources = run.start(parser.parse_args, arguments, _file_arguments)
            settings = run.prepare(sources)
            path = values.output(sources.flags.file)
            if path == "-" and sys.stdout.isatty():
                raise UsageError("a capture is binary: name a file, or redirect stdout")
            capture = _record(settings, sources.settings(CaptureSettings, "capture").anonymize)
            size = _save(capture, path)
    except NotCaptured as error:
        log.error("%s", error)
        return 3
    with signals.bounded("writing the reports"):
        if path != "-":
            writers.publish(capture.report, settings)
            _say_what_was_captured(capture, size, sources.flags.file, settings)
        elif not writers.write_files(capture.report, settings):
            return 3
    return 0


def _file_arguments(flags: argparse.Namespace) -> Arguments:
    return Arguments(output=Output("the capture", values.output(flags.file), SIGNATURE))


def _record(settings: Settings, anonymous: bool) -> Capture:
    """Validate the node, and return the facts that the run read with its report."""
    supervisor = Supervisor(settings, record=True)
    with Progress(settings) as progress:
        report = supervisor.validate(progress.waiting)
    capture = make_capture(settings, report, supervisor.facts)
    if not capture.facts:
        raise NotCaptured(f"nothing was captured: {report.headline}")
    if anonymous and not signals.received():
        capture = anonymize(capture, settings)
    if signals.received():
        raise NotCaptured(f"nothing was captured: ended by {signals.received()}")
    return capture


def _save(capture: Capture, path: str) -> int:
    """Write the capture, and return its size in bytes."""
    data = pack(capture)
    if path == "-":
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
        return len(data)
    try:
        write_output(path, SIGNATURE, lambda: [data])
    except OSError as error:
        raise NotCaptured(f"cannot write {path}: {error.strerror}") from None
    return len(data)


def _say_what_was_captured(capture: Capture, size: int, file: str, settings: Settings) -> None:
    if settings.log_format != "text":
        return
    amount = f"{counted(len(capture.facts), 'fact')} in {math.ceil(size / 1000)} kB"
    command = f"gpuvalidate --replay {printable(shlex.quote(file))}"
    write_stream(sys.stderr, f"Captured {amount}. To judge them on any machine: {command}\n")
