"""Readers that a check can do without. Each says so once, where it is declared.

`otherwise` must never be the answer that lets a check pass: what could not be read is not good news.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

from gpuvalidate.node.access.facts import NotRecorded, Unreadable

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")
Reader = TypeVar("Reader", bound=Callable[..., Any])


class Fallback:
    """Makes a decorator. The function gives `otherwise` in place of one of these errors."""

    def __init__(self, *errors: type[Exception]) -> None:
        self._errors = errors

    @overload
    def __call__(
        self, otherwise: None
    ) -> Callable[[Callable[Arguments, Value]], Callable[Arguments, Value | None]]: ...

    @overload
    def __call__(self, otherwise: object) -> Callable[[Reader], Reader]: ...

    def __call__(self, otherwise: object) -> Callable[[Any], Any]:
        def decorate(reader: Callable[..., Any]) -> Callable[..., Any]:
            if inspect.isgeneratorfunction(reader):
                raise TypeError(f"{reader.__name__} is a generator, so its errors come only after it has returned")

            @functools.wraps(reader)
            def read(*arguments: Any, **named: Any) -> Any:
                try:
                    return reader(*arguments, **named)
                except self._errors:
                    return otherwise

            return read

        return decorate


if_recorded = Fallback(NotRecorded)
"""For what a replayed file may lack. Where the node itself is unreadable, the check is still undecided."""

if_known = Fallback(NotRecorded, Unreadable)
"""For what only refines a finding or its fix. The check goes on even where the node is unreadable."""
