"""Find the checks and the plain pytest tests in a module."""

import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from msgspec import Struct

from gpuvalidate.api.checks import CheckOptions, Validator
from gpuvalidate.run.selection import validator_of


class Check(Struct, frozen=True):
    """A function marked with @check, or a plain pytest test."""

    id: str
    validator: str
    function: Callable[..., Any]
    options: CheckOptions
    built_in: bool = False
    is_test: bool = False
    module: ModuleType | None = None
    path: tuple[str, ...] = ()  # the names that lead from the module to the function, through any test class
    own_markers: frozenset[str] = frozenset()

    @property
    def description(self) -> str:
        return inspect.getdoc(self.function) or ""

    @property
    def is_defined_there(self) -> bool:
        """Whether its module defines it, and did not only import it."""
        return bool(self.module and self.function.__module__ == self.module.__name__)

    @property
    def given_markers(self) -> set[str]:
        """The markers that gpuvalidate adds to the function's own."""
        markers = {self.validator, self.validator.replace("-", "_")}
        if self.options.workload:
            markers.add("workload")
        if self.options.repeats:
            markers.add(validator_of(self.options.repeats))
        return markers

    @property
    def markers(self) -> set[str]:
        return self.given_markers | self.own_markers

    @property
    def scope_reason(self) -> str:
        """Why the check is skipped in a scope that is not its own."""
        return f"only in {self.options.scope} scope"

    def applies_in(self, scope: str) -> bool:
        return self.options.scope in (None, scope)


def checks_in(module: ModuleType, validator: str, spec: Validator) -> Iterator[Check]:
    """Yield the functions marked with @check that the module defines or imports."""
    for name, function in vars(module).items():
        if inspect.isfunction(function) and _is_marked(function):
            options: CheckOptions = vars(function)["check_options"]
            yield Check(
                _id(validator, function.__name__),
                validator,
                function,
                options.within(spec),
                module=module,
                path=(name,),
                own_markers=_markers_of([module, function]),
            )


def tests_in(module: ModuleType, validator: str, spec: Validator) -> Iterator[Check]:
    """Yield the module's plain tests, found by pytest's default names."""
    return _tests_in([module], (), validator, spec)


def _tests_in(parents: list[Any], path: tuple[str, ...], validator: str, spec: Validator) -> Iterator[Check]:
    """`parents` is a module and any test classes, from the outside in."""
    if not getattr(parents[-1], "__test__", True):
        return
    for name, member in _members_of(parents[-1]):
        if inspect.isclass(member) and (name.startswith("Test") or is_unittest(member)):
            yield from _tests_in([*parents, member], (*path, name), validator, spec)
        elif name.startswith("test") and _is_test_function(member):
            yield Check(
                _id(validator, "-".join([*path, name])),
                validator,
                member,
                CheckOptions().within(spec),
                is_test=True,
                module=parents[0],
                path=(*path, name),
                own_markers=_markers_of([*parents, member]),
            )


def _is_marked(function: Callable[..., Any]) -> bool:
    return "check_options" in vars(function)


def _members_of(parent: Any) -> list[tuple[str, Any]]:
    """Return what a class has or inherits, or the functions and classes that a module defines or imports."""
    if inspect.isclass(parent):
        return inspect.getmembers(parent)
    return [
        (name, member) for name, member in vars(parent).items() if inspect.isfunction(member) or inspect.isclass(member)
    ]


def is_unittest(cls: type) -> bool:
    """Whether this is a unittest.TestCase, told without importing unittest."""
    return any(base.__module__ == "unittest.case" for base in cls.__mro__)


def _is_test_function(member: Any) -> bool:
    from _pytest.fixtures import getfixturemarker

    if not (inspect.isfunction(member) or inspect.ismethod(member)) or getfixturemarker(member):
        return False
    return not _is_marked(member) and bool(getattr(member, "__test__", True))


def _id(validator: str, function_name: str) -> str:
    return f"{validator}.{function_name.lower().replace('_', '-').strip('-')}"


def _markers_of(holders: list[Any]) -> frozenset[str]:
    """Return the names of the pytest marks on these modules, classes and functions."""
    names: set[str] = set()
    for holder in holders:
        marks = getattr(holder, "pytestmark", [])
        if not isinstance(marks, list):
            marks = [marks]
        names.update(mark.name for mark in marks)
    return frozenset(names)
