"""What a failed `assert` in a site's code shows: numbers, plain paths, and the short texts that it compared.

pytest would show every object on the way to the result, such as all of os.environ. No option or hook stops that, and
its text cannot be cleaned afterwards: a site may catch the error and quote it in any way. So this file, and no other,
uses private names of pytest: the two functions with which a rewritten assert prints a value.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import pytest
from _pytest.assertion import rewrite

from gpuvalidate.redaction import PATH, without_secrets

LONGEST_TEXT, MOST_NUMBERS = 80, 16


@contextlib.contextmanager
def discreet_asserts() -> Iterator[None]:
    """Let the asserts that fail meanwhile keep their values to themselves."""
    format_text = rewrite._format_assertmsg

    def format_message(message: object) -> str:
        return format_text(message if isinstance(message, str) else _shown(message))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rewrite, "_saferepr", _shown)
        patch.setattr(rewrite, "_format_assertmsg", format_message)
        yield


class Comparisons:
    """A pytest plugin that explains a failed comparison in one line, in place of pytest's diff."""

    def pytest_assertrepr_compare(self, config: pytest.Config, op: str, left: Any, right: Any) -> list[str] | None:
        if rewrite._saferepr is not _shown:  # in a team's own test
            return None
        text = f"{_compared(left)} {op} {_type_of(right) if op in ('in', 'not in') else _compared(right)}"
        if config.getoption("--assert") == "plain":  # then pytest does not escape it, but the site's code formats it
            text = text.replace("%", "%%")
        return [text]


def _compared(value: object) -> str:
    if isinstance(value, str) and len(value) <= LONGEST_TEXT and value.strip().isprintable():
        return without_secrets(repr(value))
    return _shown(value)


def _shown(value: object) -> str:
    """Return a number, some numbers or a plain path. Of anything else, only its name or its type."""
    if isinstance(value, str) and len(value) <= LONGEST_TEXT and PATH.fullmatch(value):
        return without_secrets(repr(value))
    items = value if isinstance(value, list | tuple | set) else [value]
    if len(items) <= MOST_NUMBERS and all(isinstance(item, int | float | None) for item in items):
        return repr(value)
    if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        return str(getattr(value, "__name__", "<function>"))
    return _type_of(value)


def _type_of(value: object) -> str:
    return f"<{type(value).__name__}>"
