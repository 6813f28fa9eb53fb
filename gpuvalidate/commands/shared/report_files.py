"""Keep an old passing report from outliving a run that fails.

When a run starts, each old report is replaced with an undecided one. So a gate finds no pass even after SIGKILL.
"""

import argparse
import os
from collections.abc import Callable
from types import TracebackType

from gpuvalidate import signals, writers
from gpuvalidate.api.option import declared
from gpuvalidate.api.settings import Settings
from gpuvalidate.commands.shared import preparing
from gpuvalidate.commands.shared.output_guard import Arguments, OutputGuard
from gpuvalidate.errors import UsageError
from gpuvalidate.options import table
from gpuvalidate.options.commands import CaptureSettings
from gpuvalidate.options.parser import Parser
from gpuvalidate.options.sources import Sources
from gpuvalidate.report.model import Report
from gpuvalidate.text import shortened
from gpuvalidate.writers.files import empty, holds_old_content

NOT_FINISHED = "The run has not finished: it is still running, or it was killed"

Parse = Callable[[list[str]], argparse.Namespace]
FileArguments = Callable[[argparse.Namespace], Arguments]


def no_files(flags: argparse.Namespace) -> Arguments:
    return Arguments()


class ReportFiles:
    """The report files of one run on a node. Use it as a context manager: an exception makes them say undecided."""

    FOR_FLEET = False

    def __init__(self) -> None:
        self._paths: dict[str, str] = {}  # those that may be written, by writer
        self._held_back: dict[str, str] = {}  # those that may be written once the options are known to be right
        self._node = os.uname().nodename

    def __enter__(self) -> "ReportFiles":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, UsageError):
            self.write_undecided(str(error), status=2)
        elif isinstance(error, Exception):
            self.write_undecided(str(error) or type(error).__name__)

    def start(self, parse: Parse, arguments: list[str], files: FileArguments = no_files) -> Sources:
        """Parse the arguments, read the config and replace the old reports. Raises UsageError.

        `files` gives the positional arguments that name files.
        """
        try:
            flags = parse(arguments)
        except UsageError:
            self._open(*_parse_what_is_known(arguments))
            raise
        sources, guard = self._open(flags, files(flags))
        guard.verify()
        return sources

    def prepare(self, sources: Sources) -> Settings:
        """Return Settings that a run can start from, as `preparing.prepare` does. Call `start` first."""
        settings = preparing.prepare_after_outputs(sources)
        self._paths |= self._held_back
        return settings

    def write_undecided(self, problem: str, status: int = 3) -> None:
        """Make every report file say undecided for this reason. `status` is the exit status if a write hangs."""
        with signals.bounded("writing the reports", status):
            for writer, path in self._paths.items():
                self._write(writer, path, shortened(problem, 2000))

    def _open(self, flags: argparse.Namespace, arguments: Arguments) -> tuple[Sources, OutputGuard]:
        """Read the config, find the report files and replace the old reports."""
        without_config = Sources(flags, with_config=False)

        def if_the_config_never_opens() -> None:
            self._replace_old_reports(without_config, arguments)

        with signals.bounded(preparing.OPENING_FILES, before_exit=if_the_config_never_opens):
            sources = Sources(flags)
            guard = self._replace_old_reports(sources, arguments)
        for option, writer in writers.formats(self.FOR_FLEET):
            # A lasting file that only the config names may be a watcher's.
            if writer in self._paths and _is_lasting(writer) and not without_config.peek(option):
                self._held_back[writer] = self._paths.pop(writer)
        return sources, guard

    def _replace_old_reports(self, sources: Sources, arguments: Arguments) -> OutputGuard:
        """Note the report files that may be written, and make each old report say undecided."""
        self._node = sources.peek(table.RUN["node-name"]) or self._node
        if sources.peek(declared(CaptureSettings)["anonymize"]):
            self._node = "node"
        guard = OutputGuard(sources, self.FOR_FLEET, arguments)
        self._paths = guard.writable_reports
        for writer, path in self._paths.items():
            # A new file appears only with the result, since a script may wait for it.
            if holds_old_content(path) and not _is_lasting(writer):
                self._write(writer, path, NOT_FINISHED)
        return guard

    def _write(self, writer: str, path: str, problem: str) -> None:
        """Write one undecided report. If that fails, empty the old one."""
        try:
            self._write_report(writer, path, problem)
        except FileExistsError:  # it is no old report
            pass
        except OSError:  # such as a full disk
            if not _is_lasting(writer):
                empty(path)

    def _write_report(self, writer: str, path: str, problem: str) -> None:
        writers.write_file(Report(node=self._node, verdict="undecided", problems=[problem]), writer, path)


def _is_lasting(writer: str) -> bool:
    return writers.signature_of(writer).lasting


def _parse_what_is_known(arguments: list[str]) -> tuple[argparse.Namespace, Arguments]:
    """Return the flags that name files, however wrong the rest is, and the other words, which may name inputs."""
    parser = Parser("gpuvalidate", "", add_help=False)
    of_files = {option.flag for option in table.ALL if option.writer or option.reads_file}
    for flag in ("--config", "--node-name", *of_files):
        parser.add_argument(flag, nargs="?")
    flags, others = parser.parse_known_args(arguments)
    if "--anonymize" in others:
        flags.anonymize = True
    return flags, Arguments(inputs=others + [word.partition("=")[2] for word in others if "=" in word])
