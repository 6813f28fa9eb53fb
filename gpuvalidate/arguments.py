"""The arguments of checks and fixtures. Each names a fixture, and its annotation says whether it is optional.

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
from typing import Annotated, Any, NamedTuple, TypeVar, cast

from gpuvalidate.node.access.optional import if_known, if_recorded

Value = TypeVar("Value")
Function = TypeVar("Function", bound=Callable[..., Any])
LAZY = "lazy"

IfRecorded = Annotated[Value | None, if_recorded]
IfKnown = Annotated[Value | None, if_known]
Lazy = Annotated[Callable[[], Value], LAZY]


class _Fixture(NamedTuple):
    arguments: list[str]
    probes: bool
    reads: Sequence[str]


_FIXTURES: dict[str, _Fixture] = {}  # by name; pytest does not see their optional arguments until they are asked for


def fixture(*, probes: bool = False, reads: Sequence[str] = ()) -> Callable[[Callable[..., Any]], Any]:
    """Mark a built-in fixture. It is set up at most once in a run.

    probes: it calls the driver. Under xdist, all checks that may reach it share one worker.
    reads: options that add to what it gives, such as "pid". The checks that take it must answer them.
    """
    import pytest  # every command imports this module, and most run no check

    def mark(function: Callable[..., Any]) -> Any:
        _FIXTURES[function.__name__] = _Fixture(arguments_of(function), probes, reads)
        return pytest.fixture(scope="session")(with_optional_arguments(function))

    return mark


def arguments_of(function: Callable[..., Any]) -> list[str]:
    """Return the names of the fixtures that a check or a fixture takes, the optional ones too."""
    return list(inspect.signature(getattr(function, "as_written", function)).parameters)


def may_probe(names: Iterable[str]) -> bool:
    """Return whether one of these fixtures, or one that it takes, calls the driver."""
    fixtures = [_FIXTURES[name] for name in names if name in _FIXTURES]
    return any(each.probes or may_probe(each.arguments) for each in fixtures)


def options_read_by(names: Iterable[str]) -> list[str]:
    """Return the options that add to what these fixtures give."""
    return [option for name in names if name in _FIXTURES for option in _FIXTURES[name].reads]


def with_optional_arguments(function: Function) -> Function:
    """Return the function as pytest must see it: with `request` in place of its optional arguments."""
    try:
        optional = {name: kind for name, kind in inspect.get_annotations(function).items() if _mark_of(kind)}
    except NameError:  # from Python 3.14 on, a site's annotation may name what was never imported
        return function
    if not optional:
        return function

    @functools.wraps(function)
    def call(request: Any, **plain: Any) -> Any:
        given = {name: _argument(request, name, kind) for name, kind in optional.items()}
        return function(**plain, **given)

    names = ["request", *(name for name in arguments_of(function) if name not in optional)]
    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    vars(call).update(__signature__=inspect.Signature(parameters), as_written=function)
    del call.__wrapped__  # or pytest would unwrap it
    return cast(Function, call)


def _argument(request: Any, name: str, kind: Any) -> Any:
    """Return the fixture of this name, in the form that its annotation asks for."""
    mark = _mark_of(kind)
    if mark is LAZY:
        _, result_kind = typing.get_args(kind.__origin__)
        return functools.partial(_argument, request, name, result_kind)
    if mark:
        return mark(otherwise=None)(request.getfixturevalue)(name)
    return request.getfixturevalue(name)


def _mark_of(kind: Any) -> Any:
    """Return what makes this annotation optional: LAZY, `if_recorded` or `if_known`. None for a plain one."""
    marks = getattr(kind, "__metadata__", ())
    return next((mark for mark in marks if mark in (LAZY, if_recorded, if_known)), None)
