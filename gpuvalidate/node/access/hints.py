"""Facts that only refine a finding or its fix. Failing to read one never stops a check."""

from collections.abc import Callable
from typing import Any, TypeVar

from gpuvalidate.node.access.facts import NotRecorded, Unreadable

Value = TypeVar("Value")
Default = TypeVar("Default")


def known_or(default: Default, reader: Callable[..., Value], *arguments: Any) -> Value | Default:
    """Return the reader's answer, or `default` if it is unreadable or a replayed file lacks it."""
    try:
        return reader(*arguments)
    except (Unreadable, NotRecorded):
        return default
