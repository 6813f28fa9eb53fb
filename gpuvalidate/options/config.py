"""Read the config file: YAML or TOML, with the options' names as keys."""

import re
from typing import Any

from gpuvalidate.errors import UsageError, unknown
from gpuvalidate.node.access.facts import Malformed
from gpuvalidate.node.access.formats import parse_toml, parse_yaml
from gpuvalidate.options.table import ALL_NAMES
from gpuvalidate.text import decode, shortened

LIMIT = 1 << 20
NO_VALUE = ("", "null", "~")


class Config:
    """A config file, read once because it may be a pipe.

    A mistake in it is kept in `error`, not raised: the report files that it names must still be found.
    """

    def __init__(self, path: str | None, text: str | None = None) -> None:
        """With `text`, the path only names it."""
        self.path = path
        self.values: dict[str, Any] = {}  # by option name, not yet parsed
        self.error: UsageError | None = None
        self._text = ""
        self._keys: dict[str, str] = {}  # an option's name -> how the file spells it
        if path:
            try:
                self._load(path, text)
            except UsageError as error:
                self.error = error

    def source_of(self, name: str) -> str:
        """Return where an option is set, such as "config.yaml:3: wait"."""
        return f"{self._position(self._keys[name])}: {name}"

    def _load(self, path: str, text: str | None) -> None:
        if text is None:
            text = _read(path)
        self._text = text
        content = _parse(self._text, path)
        names = {key: key.strip().lower().replace("_", "-").lstrip("-") for key in content}
        with_value = [key for key in content if content[key] not in NO_VALUE]
        self._keys = {names[key]: key for key in reversed(with_value)}  # of two spellings, the first
        self.values = {name: content[key] for name, key in self._keys.items()}
        for key, name in names.items():
            if name not in ALL_NAMES:
                raise UsageError(f"{self._position(key)}: {unknown('key', key, ALL_NAMES)}")
        for key in with_value:
            if self._keys[names[key]] != key:
                raise UsageError(f"{self._position(key)}: {names[key]} is set twice")

    def _position(self, key: str) -> str:
        """Return the path and the line where the key stands, or line 1 if it cannot be found."""
        pattern = rf"""^[ \t\[{{]*["']?{re.escape(shortened(key))}["']?[ \t]*[:=\].]"""
        line = 1
        if found := re.search(pattern, self._text, re.MULTILINE):
            line += self._text.count("\n", 0, found.start())
        return f"{self.path}:{line}"


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(LIMIT + 1)
    except OSError as error:
        raise UsageError(f"cannot read the config {path}: {error.strerror}") from None
    if len(data) > LIMIT:
        raise UsageError(f"the config {path} is larger than 1 MiB")
    return decode(data)


def _parse(text: str, path: str) -> dict[str, Any]:
    """Return the file's keys and values. Numbers stay text, so that CUDA 12.10 does not become 12.1."""
    try:
        if _is_toml(path, text):
            return parse_toml(text, path, parse_float=str)
        content = parse_yaml(text, path, as_text=True) or {}
    except Malformed as error:
        raise UsageError(str(error)) from None
    if not isinstance(content, dict):
        raise UsageError(f"{path}:1: expected option names with values, such as 'skip: [devchar]'")
    return content


def _is_toml(path: str, text: str) -> bool:
    if path.lower().endswith((".toml", ".yaml", ".yml", ".json")):
        return path.lower().endswith(".toml")
    return bool(re.search(r"""^[\w"'-]+[ \t]*=|^\[\w+\]""", text, re.MULTILINE))
