"""Keep an old passing report from outliving a run that fails.

When a run starts, each old report is replaced with an undecided one. So a gate finds no pass even after SIGKILL.
"""

import argparse
import os
from collections.abc import Callable
from types import TracebackType

from gpuvalidate import signals, writers
from gpuvalidate.api.settings import Settings
from gpuvalidate.commands.shared import preparing
from gpuvalidate.commands.shared.named_files import INPUT_FIELDS, Arguments, NamedFiles, peek
from gpuvalidate.errors import UsageError
from gpuvalidate.options.option import flag_of
from gpuvalidate.options.parser import Parser
from gpuvalidate.options.sources import Sources
from gpuvalidate.report.model import Report
from gpuvalidate.text import shortened
from gpuvalidate.writers.files import empty, holds_old_content
from gpuvalidate.writers.own_files import OF_A_NODE

NOT_FINISHED = "The run has not finished: it is still running, or it was killed"

Parse = Callable[[list[str]], argparse.Namespace]
FileArguments = Callable[[argparse.Namespace], Arguments]


def no_files(flags: argparse.Namespace) -> Arguments:
    return Arguments()


class OneShot:
    """The report files of one run on a node. Use it as a context manager: an exception makes them say undecided."""

    KINDS = OF_A_NODE

    def __init__(self) -> None:
        self._paths: dict[str, str] = {}  # those that may be written, by the field of Settings
        self._node = os.uname().nodename

    def __enter__(self) -> "OneShot":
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
        sources, named = self._open(flags, files(flags))
        named.verify()
        return sources

    def prepare(self, sources: Sources) -> Settings:
        """Return Settings that a run can start from, as `preparing.prepare` does. Call `start` first."""
        settings = preparing.prepare_after_outputs(sources)
        if settings.textfile and settings.textfile != "-":
            self._paths["textfile"] = settings.textfile
        return settings

    def write_undecided(self, problem: str, status: int = 3) -> None:
        """Make every report file say undecided for this reason. `status` is the exit status if a write hangs."""
        with signals.bounded("writing the reports", status):
            for field, path in self._paths.items():
                self._write(field, path, shortened(problem, 2000))

    def _open(self, flags: argparse.Namespace, arguments: Arguments) -> tuple[Sources, NamedFiles]:
        """Read the config, find the report files and replace the old reports."""
        without_config = Sources(flags, with_config=False)

        def if_the_config_never_opens() -> None:
            self._replace_old_reports(without_config, arguments)

        with signals.bounded(preparing.OPENING_FILES, before_exit=if_the_config_never_opens):
            sources = Sources(flags)
            named = self._replace_old_reports(sources, arguments)
        # A config's textfile may be a watcher's, so it is left alone until the options are known to be right.
        if not peek(without_config, "textfile"):
            self._paths.pop("textfile", None)
        return sources, named

    def _replace_old_reports(self, sources: Sources, arguments: Arguments) -> NamedFiles:
        """Note the report files that may be written, and make each old report say undecided."""
        self._node = peek(sources, "node_name") or self._node
        if peek(sources, "anonymize"):
            self._node = "node"
        named = NamedFiles(sources, self.KINDS, arguments)
        self._paths = named.writable_reports
        for field, path in self._paths.items():
            # A new file appears only with the result, since a script may wait for it.
            # So does the textfile, since an early one would reset alerts.
            if holds_old_content(path) and field != "textfile":
                self._write(field, path, NOT_FINISHED)
        return named

    def _write(self, field: str, path: str, problem: str) -> None:
        """Write one undecided report. If that fails, empty the old one."""
        try:
            self._write_report(field, path, problem)
        except FileExistsError:  # it is no old report
            pass
        except OSError:  # such as a full disk
            if field != "textfile":
                empty(path)

    def _write_report(self, field: str, path: str, problem: str) -> None:
        writers.write_file(Report(node=self._node, verdict="undecided", problems=[problem]), field, path)


def _parse_what_is_known(arguments: list[str]) -> tuple[argparse.Namespace, Arguments]:
    """Return the flags that name files, however wrong the rest is, and the other words, which may name inputs."""
    parser = Parser("gpuvalidate", "", add_help=False)
    for field in ("config", "node_name", *OF_A_NODE, *INPUT_FIELDS):
        parser.add_argument(flag_of(field), nargs="?")
    flags, others = parser.parse_known_args(arguments)
    if "--anonymize" in others:
        flags.anonymize = True
    return flags, Arguments(inputs=others + [word.partition("=")[2] for word in others if "=" in word])
