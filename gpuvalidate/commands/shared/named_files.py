"""The files that a command was told to read and write, and which of its outputs it must refuse.

An output replaces only an empty file or an earlier output of its own kind, and never an input.
"""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuvalidate.errors import UsageError
from gpuvalidate.options import table, values
from gpuvalidate.options.option import field_of, flag_of, flatten
from gpuvalidate.options.sources import Sources
from gpuvalidate.writers.files import can_write, is_same_file, is_special, why_not_replaced
from gpuvalidate.writers.own_files import CAPTURE, TERMINATION, Kind

INPUT_FIELDS = ("replay", "kubeconfig", "baseline", "nccl_library")
NAMES = {field_of(name): (name, option) for name, option in flatten(table.RUN, table.CAPTURE, table.MERGE).items()}


class Arguments(NamedTuple):
    """A command's positional arguments that name files."""

    inputs: Sequence[str] = ()  # files or directories
    capture: str | None = None  # the one to write


class NamedFiles:
    """Making one looks at each output's file, and changes none. `kinds` are the command's reports."""

    def __init__(self, sources: Sources, kinds: Mapping[str, Kind], arguments: Arguments | None = None) -> None:
        arguments = arguments or Arguments()
        self.writable_reports: dict[str, str] = {}  # by the field of Settings; stdout is not among them
        self._refusals: list[str] = []
        self._inputs = dict.fromkeys(arguments.inputs, "this command") | input_options(sources)
        self._taken: dict[str, str] = {}  # a path -> the output that writes there
        if peek(sources, "format") == "npd" and "textfile" in kinds:  # only a node's run has a --format
            self._taken["-"] = "--format npd"
        if arguments.capture:
            self._claim("the capture", values.output(arguments.capture), CAPTURE)
        for field, kind in kinds.items():
            path = peek(sources, field)
            if path and self._claim(flag_of(field), path, kind) and path != "-":
                self.writable_reports[field] = path

    def verify(self) -> None:
        """Raise UsageError, before a long run, for an output that may not or cannot be written after it."""
        if self._refusals:
            raise UsageError(self._refusals[0])

    def _claim(self, output: str, path: str, kind: Kind) -> bool:
        """Note that this output goes to the path, and return whether it may."""
        refusal = self._clash(output, path)
        if not refusal and path != "-":
            refusal = self._refusal(output, path, kind)
        self._taken.setdefault(path, output)
        if refusal:
            self._refusals.append(refusal)
        return not refusal

    def _clash(self, output: str, path: str) -> str | None:
        if path == "-":
            if path in self._taken:
                return f"{self._taken[path]} and {output} both write to stdout"
            return None
        for other, first in self._taken.items():
            if other not in ("-", os.devnull) and is_same_file(path, other):
                return f"{first} and {output} both write to {path}"
        return None

    def _refusal(self, output: str, path: str, kind: Kind) -> str | None:
        if not can_write(path):
            return f"{output}: cannot write {path}"
        if is_special(path):
            return None
        for other, reader in self._inputs.items():
            if is_same_file(path, other):
                return f"{output} would overwrite {path}, which {reader} reads"
        if kind == TERMINATION and not self._is_in_an_input_directory(path):
            return None  # other programs of a pod write there too
        if reason := why_not_replaced(path, kind):
            return f"{output} would overwrite {path}, but {reason}; name another file, or remove that one"
        return None

    def _is_in_an_input_directory(self, path: str) -> bool:
        directories = [os.path.realpath(other) for other in self._inputs if os.path.isdir(other)]
        return any(os.path.realpath(path).startswith(os.path.join(directory, "")) for directory in directories)


def peek(sources: Sources, field: str) -> str | None:
    """Return one option's value even if other options are wrong."""
    value: str | None = sources.peek(*NAMES[field])
    return value


def input_options(sources: Sources) -> dict[str, str]:
    """Return the files that options name for reading, each with its flag."""
    paths = {"--config": sources.config.path} | {flag_of(field): peek(sources, field) for field in INPUT_FIELDS}
    return {path: flag for flag, path in paths.items() if path}
