"""The command-line parser of every command."""

import argparse
import re
from typing import Any, NoReturn

from gpuvalidate.options.option import Option, Table
from gpuvalidate.process.errors import UsageError, unknown


class Parser(argparse.ArgumentParser):
    """An argument parser that raises UsageError and names the nearest valid option."""

    def __init__(self, prog: str, description: str, **more: Any) -> None:
        super().__init__(prog, description=description, allow_abbrev=False, **more)

    def add_options(self, *tables: Table) -> None:
        """Add --config and a flag for each option. The values stay text: `Sources.read` parses them."""
        self.add_argument("--config", metavar="FILE", help="YAML or TOML file whose keys are these options' names")
        for table in tables:
            for heading, options in table.items():
                group = self.add_argument_group(heading)
                for name, option in options.items():
                    flags = filter(None, [option.short, f"--{name}"])
                    group.add_argument(*flags, help=option.help, **_how_to_store(option))

    def error(self, message: str) -> NoReturn:
        if found := re.match(r"unrecognized arguments:.*? (-[^\s=]+)", message):
            raise unknown("option", found[1], self._option_string_actions)
        raise UsageError(message)


def _how_to_store(option: Option) -> dict[str, Any]:
    """Return the arguments of argparse's add_argument for this option."""
    if not option.metavar:
        return {"action": argparse.BooleanOptionalAction}
    if option.repeatable:
        return {"action": "append", "metavar": option.metavar}
    return {"metavar": option.metavar}
