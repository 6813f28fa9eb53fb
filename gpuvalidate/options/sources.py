"""Where an option's value comes from: its flag, else its GPUVALIDATE_* variable, else the config file."""

import argparse
import difflib
import os
from collections.abc import Mapping
from typing import Any, TypeVar

from msgspec import Struct

from gpuvalidate.api.option import Option, Table, variable_of
from gpuvalidate.errors import UsageError
from gpuvalidate.options import table
from gpuvalidate.options.config import Config

CLOSE_ENOUGH = 0.93  # about one wrong letter
SomeSettings = TypeVar("SomeSettings", bound=Struct)


class Sources:
    """The flags, variables and config file of one command. Making one reads the config file."""

    def __init__(
        self, flags: argparse.Namespace, environ: Mapping[str, str] = os.environ, with_config: bool = True
    ) -> None:
        self.flags = flags
        self.environ = environ
        path = None
        if with_config:
            path = getattr(flags, "config", None) or environ.get("GPUVALIDATE_CONFIG")
        self.config = Config(path)

    def settings(self, struct: type[SomeSettings], command: str) -> SomeSettings:
        """Return the Struct, with the values of those of its options that the command takes. Raises UsageError."""
        return struct(**self.read(table.of(command, struct)))

    def read(self, options: Table) -> dict[str, Any]:
        """Return the value of each of these options that is set, by field name. Raises UsageError.

        The variables and config keys of other commands are left alone.
        """
        if self.config.error:
            raise self.config.error
        found = {option.field: self._value(option) for option in options.values()}
        return {field: value for field, value in found.items() if value is not None}

    def on_command_line(self, options: Table) -> tuple[str, ...]:
        """Return the names of those of these options that a flag sets."""
        return tuple(name for name, option in options.items() if getattr(self.flags, option.field, None) is not None)

    def from_config(self, options: Table) -> tuple[str, ...]:
        """Return the names of those of these options whose value comes from the config file."""
        flags = self.on_command_line(options)
        in_file = [option for name, option in options.items() if name in self.config.values and name not in flags]
        return tuple(option.name for option in in_file if not self.environ.get(option.variable, "").strip())

    def peek(self, option: Option) -> Any:
        """Return one option's value even if others are wrong, or None if it is itself wrong or not set."""
        try:
            return self._value(option)
        except UsageError:
            return None

    def _value(self, option: Option) -> Any:
        """Return the parsed value from the flag, the variable or the config. None if none sets it."""
        flag = getattr(self.flags, option.field, None)
        if flag is not None:
            return option.value_of(flag, option.flag)
        if self.environ.get(option.variable, "").strip():
            return option.value_of(self.environ[option.variable], option.variable)
        if option.name in self.config.values:
            # A wrong indent can make a secret part of another key's value. The line number is enough to find it.
            return option.value_of(self.config.values[option.name], self.config.source_of(option.name), quote=False)
        return None


def misspelt_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Return each GPUVALIDATE_* variable that is nearly an option's, with the name that was probably meant.

    An unknown variable is no error: Kubernetes sets some, such as GPUVALIDATE_PORT, for a Service of our name.
    """
    valid = {variable_of(name) for name in (*table.ALL_NAMES, "config")}
    misspelt = {}
    for variable in environ:
        if not variable.startswith("GPUVALIDATE_") or variable in valid:
            continue
        if nearest := difflib.get_close_matches(variable, valid, n=1, cutoff=CLOSE_ENOUGH):
            misspelt[variable] = nearest[0]
    return misspelt
