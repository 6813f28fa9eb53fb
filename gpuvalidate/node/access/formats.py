"""Parse JSON, TOML and YAML. An error gives a position and never the content, which may be a secret."""

import json
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from gpuvalidate.node.access.facts import Malformed

# Past these limits, a file of a few hundred kB can cost a parser minutes or gigabytes.
MOST_TOML_KEYS = 100_000
MOST_KEY_PARTS = 32
MOST_YAML_VALUES = 200_000
DEEPEST_YAML = 100
LONGEST_NUMBER = 1000
CHARACTERS_PER_VALUE = 64  # a long YAML text counts as several values, since aliases can repeat it

# The closing quotes are optional, so that a string without them is not scanned again and again.
TOML_STRING_OR_COMMENT = re.compile(
    r"""  "{3} .*? (?:"{3,5}|\Z)  |  '{3} .*? (?:'{3,5}|\Z)  |  "[^"\n]*"?  |  '[^'\n]*'?  |  \#[^\n]*  """,
    re.DOTALL | re.VERBOSE,
)
TOO_MANY_KEY_PARTS = re.compile(rf"(?:\.[^.=,\n]*){{{MOST_KEY_PARTS}}}")
TOO_LONG_A_NUMBER = re.compile(rf"(?<!\w)[0-9]\w{{{LONGEST_NUMBER}}}")


def _malformed(path: str, line: int, language: str, problem: str) -> Malformed:
    """Return the error for a file that does not parse, without any text from the file."""
    # Parsers quote the text that they could not read. Only a single quoted character is safe to repeat.
    problem = re.sub(r"""(['"]).{2,}\1""", "...", problem)
    return Malformed(f"{path}:{line}: not valid {language} at line {line}: {problem}", path)


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def parse_json(text: str, path: str) -> Any:
    """Return the JSON's content. Raises Malformed, which names `path`."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise _malformed(path, error.lineno, "JSON", error.msg.removesuffix(" at")) from None
    except (RecursionError, ValueError):
        raise _malformed(path, 1, "JSON", "nested too deeply, or a number too long") from None


def parse_toml(text: str, path: str, parse_float: Callable[[str], Any] = float) -> dict[str, Any]:
    """Return the TOML's content. Raises Malformed, which names `path`."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    _refuse_costly_toml(text, path)
    try:
        return tomllib.loads(text, parse_float=parse_float)
    except (RecursionError, ValueError) as error:
        line = _line_at(text, len(text.rstrip()))
        if found := re.search(r"at line (\d+)", str(error)):
            line = int(found[1])
        raise _malformed(path, line, "TOML", str(error).partition(" (at ")[0]) from None


def _refuse_costly_toml(text: str, path: str) -> None:
    """Raise Malformed past the limits. tomllib's time and memory grow with the square of a dotted key's length."""
    without_escapes = re.sub(r'\\["\\]', "_", text)
    structure = TOML_STRING_OR_COMMENT.sub(lambda found: "\n" * found[0].count("\n"), without_escapes)
    if found := TOO_MANY_KEY_PARTS.search(structure):
        raise _malformed(path, _line_at(structure, found.start()), "TOML", f"a key has over {MOST_KEY_PARTS} parts")
    if found := TOO_LONG_A_NUMBER.search(structure):
        raise _malformed(path, _line_at(structure, found.start()), "TOML", "a number is too long")
    if sum(map(structure.count, ".=[{")) > MOST_TOML_KEYS:
        raise _malformed(path, 1, "TOML", "too many keys and tables")


def parse_yaml(text: str, path: str, as_text: bool = False) -> Any:
    """Return the YAML's content. With `as_text`, every scalar stays a string. Raises Malformed, which names `path`."""
    import yaml

    name = "BaseLoader" if as_text else "SafeLoader"
    loader = getattr(yaml, f"C{name}", getattr(yaml, name))
    try:
        _refuse_costly_yaml(text, path, loader)
        return yaml.load(text, loader)
    except yaml.YAMLError as error:
        raise _yaml_problem(error, text, path) from None
    except (ValueError, ArithmeticError, AttributeError, LookupError):  # a value that does not fit its type
        raise _malformed(path, 1, "YAML", "unreadable value") from None


def _yaml_problem(error: Exception, text: str, path: str) -> Malformed:
    """Return PyYAML's error as a Malformed with its line number."""
    problem = getattr(error, "problem", None) or "unreadable value"
    line = _line_at(text, getattr(error, "position", 0))
    if mark := getattr(error, "problem_mark", None):
        line = mark.line + 1
        if text[mark.index : mark.index + 1] == "\t":
            problem = "a tab; indent with spaces"
    return _malformed(path, line, "YAML", problem)


class _OpenCollection(NamedTuple):
    """A YAML list or mapping whose end has not been reached."""

    start: Any  # the parser's event
    values_before: int
    children: list[str | None]  # the text of each scalar, and None for anything else


def _refuse_costly_yaml(text: str, path: str, loader: Any) -> None:
    """Raise Malformed for what would overflow the C parser's stack or explode through aliases, and repeated keys."""
    import yaml

    values = 0  # so far, with aliases expanded
    sizes: dict[str | None, int] = {}  # the values under each anchor
    unfinished: list[_OpenCollection] = []
    for event in yaml.parse(text, loader):
        if isinstance(event, yaml.CollectionEndEvent):
            collection = unfinished.pop()
            sizes[collection.start.anchor] = values - collection.values_before
            if isinstance(event, yaml.MappingEndEvent):
                _refuse_repeated_key(collection, path)
        if not isinstance(event, yaml.NodeEvent):
            continue
        if unfinished:
            unfinished[-1].children.append(getattr(event, "value", None))
        if isinstance(event, yaml.AliasEvent):
            values += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = _size_of_scalar(event, path)
            values += sizes[event.anchor]
        else:
            unfinished.append(_OpenCollection(event, values, []))
            sizes[event.anchor] = MOST_YAML_VALUES  # until it ends, an alias to it would be endless
            values += 1
        if values > MOST_YAML_VALUES or len(unfinished) > DEEPEST_YAML:
            raise _malformed(path, _line_of(event), "YAML", "too many values, or nested too deeply")


def _size_of_scalar(event: Any, path: str) -> int:
    """Return how many values a scalar counts as. Raises Malformed for a huge number, such as 1:2:3... in base 60."""
    if len(event.value) > LONGEST_NUMBER and re.fullmatch(r"[-+0-9_:.]+", event.value):
        raise _malformed(path, _line_of(event), "YAML", "a number is too long")
    return 1 + len(event.value) // CHARACTERS_PER_VALUE


def _refuse_repeated_key(mapping: _OpenCollection, path: str) -> None:
    keys = [key for key in mapping.children[::2] if key not in (None, "<<")]
    if len(set(keys)) < len(keys):
        raise _malformed(path, _line_of(mapping.start), "YAML", "the mapping that starts here repeats a key")


def _line_of(event: Any) -> int:
    return int(event.start_mark.line) + 1
