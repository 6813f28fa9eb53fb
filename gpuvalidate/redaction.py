"""Keep the values of `site` settings and of variables out of text that a site's code did not mean to publish.

What counts as secret is kept for the whole process, since imports, asserts and log lines have no settings at hand.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

# A shorter value would be found inside ordinary words and numbers.
SHORTEST_SETTING, SHORTEST_WORD = 4, 8
PATH = re.compile(r"/[\w./-]*")  # reports are full of paths, and would be of no use without them

_site: dict[str, str] = {}  # a value, or a word of one -> its key
_withholding = False


def remember_site(settings: Mapping[str, Any]) -> None:
    """Take these `site` settings as the secrets of this process."""
    _site.clear()
    for key, setting in settings.items():
        for value in _values_in(setting):
            words = re.findall(rf"[^\s:@=,;&?]{{{SHORTEST_WORD},}}", value)  # the token of "Bearer TOKEN"
            if len(value) >= SHORTEST_SETTING and not PATH.fullmatch(value):
                _site.update(dict.fromkeys([value, *words], key))


def _values_in(setting: Any) -> list[str]:
    if isinstance(setting, dict):
        setting = list(setting.values())
    if isinstance(setting, list):
        return [value for item in setting for value in _values_in(item)]
    return [str(setting)]


def without_secrets(text: str) -> str:
    """Return the text with `<site.KEY>` for the value of a setting, and `$NAME` for that of a variable."""
    stand_ins: dict[str, str] = {}
    for name, value in os.environ.items():
        if value:
            stand_ins |= {f"{name}={value}": f"{name}=...", f"{name!r}: {value!r}": f"{name!r}: ..."}
        if len(value) >= SHORTEST_WORD and not PATH.fullmatch(value):
            stand_ins[value] = f"${name}"
    return _replaced(text, stand_ins | {value: f"<site.{key}>" for value, key in _site.items()})


def data_without_secrets(data: Any) -> Any:
    """Return plain data with `without_secrets` applied to each text that is a value."""
    match data:
        case str():
            return without_secrets(data)
        case dict():
            return {key: data_without_secrets(item) for key, item in data.items()}
        case list() | tuple():
            return list(map(data_without_secrets, data))
    return data


def without_site_values(text: str) -> str:
    """Return the text with a stand-in for each setting's value. A short checksum tells it from another value's."""
    stand_ins = {}
    for value, key in _site.items():
        stand_ins[value] = f"<site.{key} {hashlib.sha256(ascii(value).encode()).hexdigest()[:3]}>"
    return _replaced(text, stand_ins)


def _replaced(text: str, stand_ins: dict[str, str]) -> str:
    escaped = {repr(secret)[1:-1]: stand_in for secret, stand_in in stand_ins.items()}
    found = {secret: stand_in for secret, stand_in in (stand_ins | escaped).items() if secret in text}
    if not found:
        return text
    longest_first = "|".join(map(re.escape, sorted(found, key=len, reverse=True)))
    return re.sub(longest_first, lambda match: found[match[0]], text)


def error_text(error: BaseException) -> str:
    """Return an exception's type and message, as a report may show them."""
    return f"{type(error).__name__}: {quoted(str(error))}".removesuffix(": ")


def quoted(message: str) -> str:
    """Return as much of an exception's message as a report may show."""
    if _withholding:
        return "(the message is left out of an anonymized capture)"
    return without_secrets(message).rstrip()


def is_withholding() -> bool:
    return _withholding


@contextlib.contextmanager
def withholding() -> Iterator[None]:
    """Let the runs that start meanwhile quote no exception at all. It may hold anything that a site's code read."""
    global _withholding
    _withholding = True
    try:
        yield
    finally:
        _withholding = False
