"""The arguments of built-in checks and fixtures. Each names a fixture, and its annotation says if it is optional.

| Annotation         | The function gets                                                          |
| `Nvml`             | the value. It does not run without one                                     |
| `IfRecorded[Nvml]` | None if a replayed file lacks it                                           |
| `IfKnown[Nvml]`    | None also if it is unreadable, does not apply, or is blocked by a fault    |
| `Lazy[Nvml]`       | a function that gives the value. Until it is called, nothing is read       |

`Lazy[IfKnown[Nvml]]` is both. Plain arguments are set up first, then the optional ones in their order.
"""

import functools
import inspect
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

from gpuvalidate.api.findings import Missing, NotApplicable
from gpuvalidate.node.access.facts import NotRecorded, Unreadable
from gpuvalidate.node.access.optional import Fallback, if_recorded

Value = TypeVar("Value")
LAZY = "lazy"

IfRecorded = Annotated[Value | None, if_recorded]
IfKnown = Annotated[Value | None, Fallback(NotRecorded, Unreadable, NotApplicable, Missing)]
Lazy = Annotated[Callable[[], Value], LAZY]


class _Fixture(NamedTuple):
    arguments: list[str]
    probes: bool
    reads: Sequence[str]


_FIXTURES: dict[str, _Fixture] = {}  # by name; pytest does not see their arguments until they are asked for


def fixture(*, probes: bool = False, reads: Sequence[str] = ()) -> Callable[[Callable[..., Any]], Any]:
    """Mark a built-in fixture. It is set up at most once in a run.

    probes: it calls the driver. Under xdist, all checks that may reach it share one worker.
    reads: options that add to what it gives, such as "pid". The checks that take it must answer them.
    """
    import pytest  # every command imports this module, and most run no check

    def mark(function: Callable[..., Any]) -> Any:
        _FIXTURES[function.__name__] = _Fixture(arguments_of(function), probes, reads)
        return pytest.fixture(scope="session", name=own_name(function.__name__))(call_with_fixtures(function))

    return mark


def arguments_of(function: Callable[..., Any]) -> list[str]:
    """Return the names of the fixtures that a check or a fixture takes, the optional ones too."""
    return list(inspect.signature(function).parameters)


def may_probe(names: Iterable[str]) -> bool:
    """Return whether one of these fixtures, or one that it takes, calls the driver."""
    fixtures = [_FIXTURES[name] for name in names if name in _FIXTURES]
    return any(each.probes or may_probe(each.arguments) for each in fixtures)


def options_read_by(names: Iterable[str]) -> list[str]:
    """Return the options that add to what these fixtures give."""
    return [option for name in names if name in _FIXTURES for option in _FIXTURES[name].reads]


def fixture_names() -> list[str]:
    """Return the names of gpuvalidate's fixtures."""
    return ["node", "settings", *_FIXTURES]


def own_name(name: str) -> str:
    """Return the name under which pytest knows a fixture of ours.

    In pytest the nearest fixture of a name wins, even as the argument of another fixture. Under plain names, a site's
    `driver` would reach our `nvml_gpus`.
    """
    return f"gpuvalidate.{name}"


def call_with_fixtures(function: Callable[..., Any]) -> Callable[[Any], Any]:
    """Return a built-in check or fixture as pytest must see it: it asks pytest's `request` for each argument."""

    def call(request: Any) -> Any:
        annotations = inspect.get_annotations(function)
        kinds = {name: annotations.get(name) for name in arguments_of(function)}
        plain_first = sorted(kinds, key=lambda name: bool(_mark_of(kinds[name])))
        return function(**{name: _argument(request, name, kinds[name]) for name in plain_first})

    return call


def _argument(request: Any, name: str, kind: Any) -> Any:
    """Return the fixture of this name, in the form that its annotation asks for."""
    mark = _mark_of(kind)
    if mark is LAZY:
        _, result_kind = typing.get_args(kind.__origin__)
        return functools.partial(_argument, request, name, result_kind)
    if mark:
        return mark(otherwise=None)(request.getfixturevalue)(own_name(name))
    return request.getfixturevalue(own_name(name))


def _mark_of(kind: Any) -> Any:
    """Return what makes this annotation optional: LAZY or a Fallback. None for a plain one."""
    marks = getattr(kind, "__metadata__", ())
    return next((mark for mark in marks if mark is LAZY or isinstance(mark, Fallback)), None)
