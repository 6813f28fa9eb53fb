"""Parsers for option values. Each takes text, or a config's list or table, and raises UsageError."""

import os
import re
from collections.abc import Callable
from typing import Any

from gpuvalidate.errors import UsageError, unknown

SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
LONGEST = 365 * 86400
LONGEST_TEXT = 128 << 10  # what Linux allows for one argument
LONGEST_PATH = 4096
FURTHER_PAIR = re.compile(r"[\w.-]+=[^=].*|[a-z_.-]+=")


class WrongValue(UsageError):
    """A value is not of the expected form. `expectation` says so without quoting it."""

    def __init__(self, expected: str, value: str, message: str = "") -> None:
        self.expectation = f"expected {expected}"
        super().__init__(message or f"{self.expectation}, not {value!r}")


def text(value: Any) -> str:
    """One value as text, stripped."""
    if isinstance(value, (list, dict)):
        raise UsageError("expected a single value")
    if "\0" in str(value):
        raise UsageError("the value holds a NUL byte")
    if len(str(value)) > LONGEST_TEXT:
        raise UsageError(f"the value is longer than {LONGEST_TEXT >> 10} KiB")
    return str(value).strip()


def flag(value: Any) -> bool:
    """True or false, in any usual spelling."""
    word = text(value).lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise WrongValue("true or false", word)
    return word in ("true", "yes", "on", "1")


def count(value: Any) -> int:
    """A whole number, 0 or more."""
    if not re.fullmatch(r"[0-9]{1,9}", text(value)):
        raise WrongValue("a whole number", text(value))
    return int(text(value))


def duration(value: Any) -> float:
    """Seconds from `90`, `1.5s`, `500ms` or `1h30m`."""
    word = "".join(text(value).lower().split())
    number = r"[0-9]{1,9}(?:\.[0-9]{1,9})?"
    if re.fullmatch(number, word):
        word += "s"
    if not re.fullmatch(rf"(?:{number}(?:ms|s|m|h|d)){{1,5}}", word):
        raise WrongValue("a duration such as 30s, 5m or 1h30m", text(value))
    seconds = sum(float(amount) * SECONDS[unit] for amount, unit in re.findall(rf"({number})(ms|s|m|h|d)", word))
    if seconds > LONGEST:
        raise UsageError("the duration is longer than a year")
    return float(seconds)


def time_limit(value: Any) -> float:
    """A duration of more than zero."""
    seconds = duration(value)
    if not seconds:
        raise UsageError("a time limit must be more than zero")
    return seconds


def matching(pattern: str, example: str) -> Callable[[Any], str]:
    """Return a parser of text that matches the pattern. Its error shows the example."""

    def parse(value: Any) -> str:
        if not re.fullmatch(pattern, text(value)):
            raise WrongValue(f"something like {example}", text(value))
        return text(value)

    return parse


def one_of(*choices: str, **aliases: str) -> Callable[[Any], str]:
    """Return a parser of one of these words, in any case. An alias is another spelling of a choice."""

    def parse(value: Any) -> str:
        word = text(value).lower()
        if aliases.get(word, word) not in choices:
            raise WrongValue(" or ".join(choices), word, str(unknown("value", word, choices)))
        return aliases.get(word, word)

    return parse


def name(value: Any) -> str:
    """A validator, check or finding code, in whichever case and with - or _."""
    return text(value).lower().replace("_", "-")


def several(parse: Callable[[Any], Any], commas: bool = True) -> Callable[[Any], tuple[Any, ...]]:
    """Return a parser of a list, without repeats. With `commas`, each item is also split at commas and spaces."""

    def parse_all(value: Any) -> tuple[Any, ...]:
        if not isinstance(value, list):
            value = [value]
        words = [text(item) for item in value]
        if commas:
            words = re.split(r"[,\s]+", ",".join(words))
        return tuple(dict.fromkeys(parse(word) for word in words if word))

    return parse_all


def pairs(parse_key: Callable[[Any], str], parse_value: Callable[[Any], Any]) -> Callable[[Any], dict[str, Any]]:
    """Return a parser of a table, or of KEY=VALUE words."""

    def parse(value: Any) -> dict[str, Any]:
        if not isinstance(value, dict):
            words = several(text)(value)
            if bad := [word for word in words if "=" not in word]:
                raise WrongValue("KEY=VALUE", bad[0])
            value = dict(word.split("=", 1) for word in words)
        parsed: dict[str, Any] = {}
        for key, item in value.items():
            if isinstance(item, dict):  # TOML reads the bare key driver.xid as a table within a table
                parsed |= {parse_key(f"{key}.{inner}"): parse_value(item[inner]) for inner in item}
            else:
                parsed[parse_key(key)] = parse_value(item)
        return parsed

    return parse


def table(value: Any) -> dict[str, Any]:
    """Any table as it is, or KEY=VALUE words. An error quotes nothing, since a value may be a secret."""
    if isinstance(value, dict):
        return value
    for item in value if isinstance(value, list) else [value]:
        words = several(text)(item)
        # The rest of a value that was cut at a space must not become a key, as "dG9rZW4=" of a token would.
        if not all("=" in word for word in words) or not all(map(FURTHER_PAIR.fullmatch, words[1:])):
            raise UsageError("expected KEY=VALUE. A value with a comma or a space goes in a table in the config")
    return pairs(text, text)(value)


def _path_text(value: Any) -> str:
    if len(text(value)) > LONGEST_PATH:
        raise UsageError(f"the path is longer than {LONGEST_PATH} characters")
    return text(value)


def path(value: Any) -> str:
    """A path on this machine, made absolute."""
    if not _path_text(value):
        raise UsageError("expected a path, not an empty value")
    return os.path.abspath(text(value))


def program(value: Any) -> str:
    """A path, or a bare name that no file here has."""
    if "/" in text(value) or os.path.lexists(path(value)):
        return path(value)
    return text(value)


def node_path(value: Any) -> str:
    """An absolute path as the node sees it."""
    if not _path_text(value).startswith("/"):
        raise WrongValue("an absolute path, as the node sees it", text(value))
    return "/" + os.path.normpath(text(value)).lstrip("/")


def input_file(value: Any) -> str:
    """A path, or "-" for stdin."""
    if text(value) == "-":
        return "-"
    return path(value)


def output(value: Any) -> str:
    """A path, or "-" for any name of stdout."""
    if text(value) in ("-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"):
        return "-"
    return path(value)


def address(value: Any) -> tuple[str, int]:
    """The host and port of HOST:PORT. The host may be empty."""
    found = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9.-]*)):([0-9]{1,5})", text(value))
    if not found or int(found[3]) > 65535:
        raise WrongValue("HOST:PORT, such as 127.0.0.1:9405, [::1]:9405 or :9405", text(value))
    return found[1] or found[2], int(found[3])


number_or_share = matching(r"[0-9]{1,6}|(100|[0-9]{1,2})%", "5 or 10%")
