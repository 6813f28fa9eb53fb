"""Keep an old passing report from outliving a run that fails.

When a run starts, each old report is replaced with an undecided one. So a gate finds no pass even after SIGKILL.
"""

import argparse
import os
from collections.abc import Callable, Iterable
from types import TracebackType

from gpuvalidate import reports
from gpuvalidate.api.settings import Settings
from gpuvalidate.options import table
from gpuvalidate.options.option import field_of, flatten
from gpuvalidate.options.parser import Parser
from gpuvalidate.options.sources import Sources
from gpuvalidate.process import signals
from gpuvalidate.process.errors import UsageError
from gpuvalidate.process.text import shortened
from gpuvalidate.reports.files import can_write, empty, holds_old_content, is_same_file, write_atomically
from gpuvalidate.results.report import Report
from gpuvalidate.startup import preparing

NOT_FINISHED = "The run has not finished: it is still running, or it was killed"
REPORT_OPTIONS = ("json", "junit-xml", "html", "termination-log")
INPUT_OPTIONS = ("replay", "kubeconfig")
PEEKED_OPTIONS = flatten(table.RUN, table.CAPTURE)

Parse = Callable[[list[str]], argparse.Namespace]
FileArguments = Callable[[argparse.Namespace], Iterable[str]]


class OneShot:
    """The report files of one run on a node. Use it as a context manager: an exception makes them say undecided."""

    def __init__(self) -> None:
        self._paths: dict[str, str] = {}  # by the field of Settings; never an input
        self._inputs: list[str] = []
        self._node = os.uname().nodename

    def __enter__(self) -> "OneShot":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, UsageError):
            self.write_undecided(str(error), status=2)
        elif isinstance(error, Exception):
            self.write_undecided(str(error) or type(error).__name__)

    def start(self, parse: Parse, arguments: list[str], files: FileArguments = lambda _: ()) -> Sources:
        """Parse the arguments, read the config and replace the old reports. Raises UsageError.

        `files` gives the positional arguments that name files. Like every input, they are never overwritten.
        """
        try:
            flags = parse(arguments)
        except UsageError:
            flags, other_words = _parse_what_is_known(arguments)
            self._open(flags, other_words)
            raise
        sources = self._open(flags, files(flags))
        with signals.bounded(preparing.OPENING_FILES):
            self._refuse_to_overwrite_inputs(sources)
        return sources

    def prepare(self, sources: Sources) -> Settings:
        """Return Settings that a run can start from, as `preparing.prepare` does."""
        settings = preparing.prepare(sources)
        self._add("textfile", settings.textfile)
        return settings

    def write_undecided(self, problem: str, status: int = 3) -> None:
        """Make every report file say undecided for this reason. `status` is the exit status if a write hangs."""
        with signals.bounded("writing the reports", status):
            for field, path in self._paths.items():
                self._write(field, path, shortened(problem, 2000))

    def _open(self, flags: argparse.Namespace, files: Iterable[str]) -> Sources:
        """Read the config, find the report files and replace the old reports."""
        self._inputs = list(files)
        without_config = Sources(flags, with_config=False)
        # If the config never opens, the files that flags and variables name are still replaced.
        with signals.bounded(preparing.OPENING_FILES, before_exit=lambda: self._replace_old_reports(without_config)):
            sources = Sources(flags)
            self._replace_old_reports(sources)
            # The textfile gets only a final result, since an early one would reset alerts.
            # One that a config names may be a watcher's, so it is left alone until the options are known to be right.
            self._add("textfile", _peek(without_config, "textfile"))
        return sources

    def _replace_old_reports(self, sources: Sources) -> None:
        """Note the inputs and report files that the options name, and make each old report say undecided."""
        self._inputs += _input_files(sources).values()
        self._node = _peek(sources, "node-name") or self._node
        if _peek(sources, "anonymize"):
            self._node = "node"
        for name in REPORT_OPTIONS:
            self._add(field_of(name), _peek(sources, name))
        for field, path in self._paths.items():
            if holds_old_content(path):  # a new file appears only with the result, since a script may wait for it
                self._write(field, path, NOT_FINISHED)

    def _write(self, field: str, path: str, problem: str) -> None:
        """Write one undecided report. If that fails, empty the old one."""
        if not can_write(path):
            return
        try:
            write_atomically(path, self._render(field, problem))
        except OSError:  # such as a full disk
            if field != "textfile":
                empty(path)

    def _add(self, field: str, path: str | None) -> None:
        """Note a report file, unless it is stdout or an input."""
        if path and path != "-" and not self._is_input(path):
            self._paths[field] = path

    def _is_input(self, path: str) -> bool:
        return any(is_same_file(path, other) for other in self._inputs)

    def _render(self, field: str, problem: str) -> str:
        return reports.render(reports.WRITERS[field], Report(node=self._node, verdict="undecided", problems=[problem]))

    def _refuse_to_overwrite_inputs(self, sources: Sources) -> None:
        for name in (*REPORT_OPTIONS, "textfile"):
            output = _peek(sources, name)
            if not output or output == "-" or not holds_old_content(output):
                continue
            for flag, path in _input_files(sources).items():
                if is_same_file(output, path):
                    raise UsageError(f"--{name} would overwrite {output}, which {flag} reads")


def _peek(sources: Sources, name: str) -> str | None:
    """Return one option's value even if other options are wrong."""
    value: str | None = sources.peek(name, PEEKED_OPTIONS[name])
    return value


def _input_files(sources: Sources) -> dict[str, str]:
    """Return the files that options name for reading, by flag."""
    paths = {"--config": sources.config.path} | {f"--{name}": _peek(sources, name) for name in INPUT_OPTIONS}
    return {flag: path for flag, path in paths.items() if path}


def _parse_what_is_known(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Return the flags that name files, however wrong the rest is, and the other words, which may name inputs."""
    parser = Parser("gpuvalidate", "", add_help=False)
    for name in ("config", "textfile", "node-name", *REPORT_OPTIONS, *INPUT_OPTIONS):
        parser.add_argument(f"--{name}", nargs="?")
    flags, others = parser.parse_known_args(arguments)
    if "--anonymize" in others:
        flags.anonymize = True
    return flags, others + [word.partition("=")[2] for word in others if "=" in word]
