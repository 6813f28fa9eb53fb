"""How a failed `assert` in a site's code explains itself. Its rewritten code calls this module in place of pytest's.

pytest would print every object on the way to the result, such as all of os.environ, and cut it at any character.
So only single, short values are shown here.
"""

import inspect
from collections.abc import Collection, Sequence
from typing import Any

from _pytest.assertion import rewrite

from gpuvalidate.redaction import without_secrets

LONGEST_TEXT = 80
MOST_NUMBERS = 16
Number = int | float | None


def __getattr__(name: str) -> Any:
    return getattr(rewrite, name)


def _saferepr(value: object) -> str:
    """Return a number, some numbers or one short line. Of anything else, only its name or its type."""
    if isinstance(value, Number):
        return repr(value)
    if isinstance(value, str) and len(value) <= LONGEST_TEXT and value.strip().isprintable():
        return without_secrets(repr(value))
    if isinstance(value, list | tuple | set) and _are_a_few_numbers(value):
        return repr(value)
    if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        return str(getattr(value, "__name__", "<function>"))
    return f"<{type(value).__name__}>"


def _are_a_few_numbers(items: Collection[object]) -> bool:
    return len(items) <= MOST_NUMBERS and all(isinstance(item, Number) for item in items)


def _format_assertmsg(message: object) -> str:
    if not isinstance(message, str):
        message = _saferepr(message)
    return rewrite._format_assertmsg(message)


def _call_reprcompare(
    operators: Sequence[str], results: Sequence[bool], explanations: Sequence[str], operands: Sequence[object]
) -> str:
    """Explain the comparison that failed, without pytest's diff and without what `in` searched through."""
    position = next((index for index, result in enumerate(results) if result is False), len(results) - 1)
    if operators[position] in ("in", "not in"):
        sought, searched = operands[position : position + 2]
        return f"{_saferepr(sought)} {operators[position]} <{type(searched).__name__}>"
    return explanations[position]
