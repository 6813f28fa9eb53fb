"""A check as the engine knows it, and how to find those that `@check` has marked."""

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
    path: str = ""  # from the module to the function, such as TestDisk.test_room

    @property
    def description(self) -> str:
        return inspect.getdoc(self.function) or ""

    @property
    def is_defined_there(self) -> bool:
        """Whether its module defines it, and did not only import it."""
        return bool(self.module and self.function.__module__ == self.module.__name__)

    @property
    def markers(self) -> set[str]:
        """The markers that gpuvalidate adds to the function's own."""
        markers = {self.validator, self.validator.replace("-", "_")}
        if self.options.workload:
            markers.add("workload")
        if self.options.repeats:
            markers.add(validator_of(self.options.repeats))
        return markers

    @property
    def scope_reason(self) -> str:
        """Why the check is skipped in a scope that is not its own."""
        return f"only in {self.options.scope} scope"

    def applies_in(self, scope: str) -> bool:
        return self.options.scope in (None, scope)


def checks_in(module: ModuleType, validator: str, spec: Validator) -> Iterator[Check]:
    """Yield the functions marked with @check that the module defines or imports."""
    for name, function in vars(module).items():
        if is_marked(function):
            options = function.check_options.within(spec)
            yield Check(check_id(validator, function.__name__), validator, function, options, module=module, path=name)


def is_marked(member: object) -> bool:
    """Return whether this is a function with @check."""
    return inspect.isfunction(member) and "check_options" in vars(member)


def check_id(validator: str, path: str) -> str:
    """Return the id of a function, or of a method such as TestDisk.test_room."""
    return f"{validator}.{path.lower().replace('_', '-').replace('.', '-').strip('-')}"
