"""What an option is: one row of a command's table."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gpuvalidate.errors import UsageError
from gpuvalidate.options import values


class Option(NamedTuple):
    parse: Callable[[Any], Any]  # one of those in values.py
    metavar: str  # empty for a switch
    help: str
    repeatable: bool = False
    short: str = ""

    def value_of(self, written: Any, source: str, quote: bool = True) -> Any:
        """Parse what the user wrote. The UsageError for a wrong value starts with its source, such as "--wait"."""
        try:
            return self.parse(written)
        except values.WrongValue as error:
            raise UsageError(f"{source}: {error if quote else error.expectation}") from None
        except UsageError as error:
            raise UsageError(f"{source}: {error}") from None


Table = Mapping[str, Mapping[str, Option]]  # a heading in --help -> its options, by name


def switch(help: str) -> Option:
    """Return an option that is on or off: --NAME or --no-NAME."""
    return Option(values.flag, "", help)


def repeatable(parse: Callable[[Any], Any], metavar: str, help: str) -> Option:
    """Return an option whose flag may be given several times."""
    return Option(parse, metavar, help, repeatable=True)


def flatten(*tables: Table) -> dict[str, Option]:
    """Return the options of these tables by name, without the headings."""
    return {name: option for table in tables for group in table.values() for name, option in group.items()}


def field_of(name: str) -> str:
    """Return "log_level" for "log-level"."""
    return name.replace("-", "_")


def flag_of(field: str) -> str:
    """Return "--log-level" for "log_level"."""
    return "--" + field.replace("_", "-")


def variable_of(name: str) -> str:
    """Return "GPUVALIDATE_LOG_LEVEL" for "log-level"."""
    return "GPUVALIDATE_" + field_of(name).upper()
