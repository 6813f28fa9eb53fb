"""Where an option's value comes from: its flag, else its GPUVALIDATE_* variable, else the config file."""

import argparse
import difflib
import os
from collections.abc import Mapping
from typing import Any

from gpuvalidate.errors import UsageError
from gpuvalidate.options.config import Config
from gpuvalidate.options.option import Option, Table, field_of, flatten, variable_of
from gpuvalidate.options.table import ALL_NAMES, OPTIONS

CLOSE_ENOUGH = 0.93  # about one wrong letter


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

    def read(self, *tables: Table) -> dict[str, Any]:
        """Return the value of each of these options that is set, by field name. Raises UsageError.

        The variables and config keys of other commands are left alone.
        """
        if self.config.error:
            raise self.config.error
        found = {field_of(name): self._value(name, option) for name, option in flatten(*tables).items()}
        return {field: value for field, value in found.items() if value is not None}

    def on_command_line(self, *tables: Table) -> tuple[str, ...]:
        """Return the names of those of these options that a flag sets."""
        return tuple(name for name in flatten(*tables) if getattr(self.flags, field_of(name), None) is not None)

    def peek(self, name: str, option: Option) -> Any:
        """Return one option's value even if others are wrong, or None if it is itself wrong or not set."""
        try:
            return self._value(name, option)
        except UsageError:
            return None

    def _value(self, name: str, option: Option) -> Any:
        """Return the parsed value from the flag, the variable or the config. None if none sets it."""
        flag = getattr(self.flags, field_of(name), None)
        if flag is not None:
            return option.value_of(flag, f"--{name}")
        variable = variable_of(name)
        if self.environ.get(variable, "").strip():
            return option.value_of(self.environ[variable], variable)
        if name in self.config.values:
            # A wrong indent can make a secret part of another key's value. The line number is enough to find it.
            return option.value_of(self.config.values[name], self.config.source_of(name), quote=False)
        return None


def parse_value(name: str, written: Any, source: str) -> Any:
    """Parse the value of one of a run's options. The UsageError for a wrong value starts with `source`."""
    return OPTIONS[name].value_of(written, source)


def misspelt_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Return each GPUVALIDATE_* variable that is nearly an option's, with the name that was probably meant.

    An unknown variable is no error: Kubernetes sets some, such as GPUVALIDATE_PORT, for a Service of our name.
    """
    valid = {variable_of(name) for name in (*ALL_NAMES, "config")}
    misspelt = {}
    for variable in environ:
        if not variable.startswith("GPUVALIDATE_") or variable in valid:
            continue
        if nearest := difflib.get_close_matches(variable, valid, n=1, cutoff=CLOSE_ENOUGH):
            misspelt[variable] = nearest[0]
    return misspelt
