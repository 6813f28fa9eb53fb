"""The command-line parser of every command."""

import argparse
import re
from typing import Any, NoReturn

from gpuvalidate.api.option import Option, Table
from gpuvalidate.errors import UsageError, unknown

QUOTES_A_WORD = re.compile("unrecognized arguments|invalid choice|ignored explicit argument")  # in argparse's errors


class Parser(argparse.ArgumentParser):
    """An argument parser that raises UsageError and names the nearest valid option."""

    def __init__(self, prog: str, description: str, **more: Any) -> None:
        super().__init__(prog, description=description, allow_abbrev=False, **more)
        self._has_site = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._has_site |= any(word.partition("=")[0] == "--site" for word in args or ())
        return super().parse_known_args(args, namespace)

    def add_options(self, options: Table) -> None:
        """Add --config and a flag for each option. The values stay text: `Sources` parses them."""
        self.add_argument("--config", metavar="FILE", help="YAML or TOML file whose keys are these options' names")
        headings = dict.fromkeys(option.heading for option in options.values())
        groups = {heading: self.add_argument_group(heading) for heading in headings}
        for option in options.values():
            flags = filter(None, [option.short, option.flag])
            groups[option.heading].add_argument(*flags, help=_help(option), **_how_to_store(option))

    def error(self, message: str) -> NoReturn:
        found = re.match(r"unrecognized arguments:.*? (-[^\s=]+)", message)
        is_long_option = found and re.fullmatch("--[a-z-]+", found[1])
        if self._has_site and not is_long_option and QUOTES_A_WORD.search(message):
            raise UsageError("an argument is not understood. It is not shown, as it may be the rest of a --site value")
        if found:
            raise unknown("option", found[1], self._option_string_actions)
        raise UsageError(message)


def _help(option: Option) -> str:
    text = option.help
    if option.default:
        text += f" (default: {option.default})"
    return text.replace("%", "%%")


def _how_to_store(option: Option) -> dict[str, Any]:
    """Return the arguments of argparse's add_argument for this option."""
    if not option.metavar:
        return {"action": argparse.BooleanOptionalAction}
    if option.repeatable:
        return {"action": "append", "metavar": option.metavar}
    return {"metavar": option.metavar}
