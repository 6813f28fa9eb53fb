"""How an option is declared: as an annotated field of a Struct.

    expect_gpus: Annotated[int | None, Option("the node's GPUs", "N", count, kept=True)] = None

That gives the flag --expect-gpus, the variable GPUVALIDATE_EXPECT_GPUS and the config key expect-gpus.
"""

import functools
import typing
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gpuvalidate.api import values
from gpuvalidate.errors import UsageError


class Option(Struct, frozen=True):
    """Everything about an option but its name, type and default value, which its field gives."""

    help: str
    metavar: str = ""  # empty for a switch
    parse: Callable[[Any], Any] = values.flag  # one of those in values.py
    details: str = ""  # more sentences, which only the manual shows
    default: str = ""  # in words; needed only where the field's value does not say it
    heading: str = ""  # in --help; without one, it stands under that of the option above it
    short: str = ""

    also: tuple[str, ...] = ()  # the commands that take it, beside those that take all options of its Struct
    # A capture holds it, and sets it on replay. So it must hold no secret, and must not write, run or load anything.
    kept: bool = False
    to_nodes: bool = False  # `cluster` takes it, and passes it to each node's Job
    not_in_a_job: bool = False  # `cluster` refuses it after --
    reads_file: bool = False  # no output may replace that file
    changes_node: bool = False  # it cannot go with --replay
    writer: str = ""  # see `report_file`
    fleet_writer: str = ""

    # `declared` fills these in.
    name: str = ""
    repeatable: bool = False

    @property
    def field(self) -> str:
        return field_of(self.name)

    @property
    def flag(self) -> str:
        return f"--{self.name}"

    @property
    def variable(self) -> str:
        return variable_of(self.name)

    def value_of(self, written: Any, source: str, quote: bool = True) -> Any:
        """Parse what the user wrote. The UsageError for a wrong value starts with its source, such as "--wait"."""
        try:
            return self.parse(written)
        except values.WrongValue as error:
            raise UsageError(f"{source}: {error if quote else error.expectation}") from None
        except UsageError as error:
            raise UsageError(f"{source}: {error}") from None


Table = Mapping[str, Option]  # by name


def report_file(help: str, writer: str, fleet_writer: str = "", not_in_a_job: bool = True) -> Option:
    """Declare a format of the report. With a `fleet_writer`, `merge` and `cluster` write it too.

    A writer is the name of a module in gpuvalidate/writers. It has `render`, and a `SIGNATURE` by which an earlier
    output of it is known.
    """
    option = Option(help, "FILE", values.output, writer=writer, not_in_a_job=not_in_a_job)
    if fleet_writer:
        return replace(option, fleet_writer=fleet_writer, also=("merge", "cluster"))
    return option


@functools.cache
def declared(settings: type[Struct]) -> Table:
    """Return the options that this Struct's fields declare, in their order."""
    options = {}
    heading = ""
    defaults = settings()
    for field, annotation in typing.get_type_hints(settings, include_extras=True).items():
        match typing.get_args(annotation):
            case (field_type, Option() as option):
                name = field.replace("_", "-")
                heading = option.heading or heading
                default = option.default or _in_words(getattr(defaults, field))
                options[name] = replace(
                    option, name=name, heading=heading, default=default, repeatable=_is_collection(field_type)
                )
    return options


def _is_collection(field_type: Any) -> bool:
    return typing.get_origin(field_type) is dict or ... in typing.get_args(field_type)


def _in_words(default: object) -> str:
    """Return a default as a user would write it, or "" for one that means off. A float is a duration."""
    if not default:
        return ""
    if not isinstance(default, float):
        return str(default)
    if default % 60:
        return f"{default:g}s"
    return f"{default / 60:g}m"


def field_of(name: str) -> str:
    """Return "log_level" for "log-level"."""
    return name.replace("-", "_")


def variable_of(name: str) -> str:
    """Return "GPUVALIDATE_LOG_LEVEL" for "log-level"."""
    return "GPUVALIDATE_" + field_of(name).upper()
