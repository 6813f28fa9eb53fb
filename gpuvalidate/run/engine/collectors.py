"""Turn a validator's checks into pytest items: one for each check, or for each case of a parametrized one.

The collectors form a tree that decides which fixtures a check sees, the nearest first: those of its test class, of
its test module, of its validator, and gpuvalidate's.
"""

import logging
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import pytest
from _pytest.fixtures import getfixturemarker
from msgspec.structs import replace

from gpuvalidate.arguments import arguments_of, may_probe
from gpuvalidate.run.engine.discovery import Check, is_unittest
from gpuvalidate.run.engine.items import CheckItem
from gpuvalidate.run.engine.loading import Loaded
from gpuvalidate.run.selection import case_id

log = logging.getLogger(__name__)
PROBES_GROUP = "probes"  # under xdist these checks share one worker, so that the driver is probed once


class _FixturesOnly:
    """Makes collect() register a collector's fixtures and find no test. The catalog has found them already."""

    def istestfunction(self, obj: object, name: str) -> bool:
        return False

    def istestclass(self, obj: object, name: str) -> bool:
        return False


class ClassFixtures(_FixturesOnly, pytest.Class):
    """Offers a test class's fixtures and marks to its methods."""


class ModuleFixtures(_FixturesOnly, pytest.Module):
    """Offers a module's fixtures and marks to the checks beneath it."""

    def __init__(self, *, source: ModuleType, parent: pytest.Collector, **arguments: Any) -> None:
        arguments["path"] = parent.path  # the module need not be a file
        super().__init__(parent=parent, **arguments)
        self._source = source
        self.collect()

    def _getobj(self) -> ModuleType:
        return self._source


class Suite(ModuleFixtures):
    """The checks of one validator."""

    def __init__(self, *, validator: Loaded, **arguments: Any) -> None:
        source = ModuleType(validator.name)
        if not validator.built_in:  # the built-in validators share their fixtures, in this suite's parent
            for module in validator.fixture_modules:
                vars(source).update(vars(module))
        # These belong to the module that declares them.
        vars(source).pop("pytestmark", None)
        vars(source).pop("pytest_generate_tests", None)
        super().__init__(source=source, name=validator.name, nodeid=validator.name, **arguments)
        self.validator = validator
        self._collectors: dict[tuple[str, ...], Any] = {}

    def items_of(self, check: Check) -> list[CheckItem]:
        """Return the check's items. If pytest cannot collect it, that is one item which ends undecided."""
        if check.built_in and not check.own_markers:  # nothing to parametrize, and this is quicker
            return [_item(self, check, check.function)]
        try:
            return list(self._cases_of(check))
        except (Exception, pytest.fail.Exception) as error:
            log.debug("cannot collect %s", check.id, exc_info=True)
            item = _item(self, check, lambda: None)
            item.collection_error = error
            return [item]

    def _cases_of(self, check: Check) -> Iterator[CheckItem]:
        parent, name = self._parent_of(check), check.path[-1]
        if parent is self:
            setattr(self.obj, name, check.function)  # pytest looks it up there
        taken: set[str] = set()
        for function in parent._genfunctions(name, check.function):
            callspec = getattr(function, "callspec", None)
            case = check
            if callspec:
                case = replace(check, id=case_id(check.id, callspec.id, taken))
                taken.add(case.id)
            item = _item(parent, case, function.obj, fixtureinfo=function._fixtureinfo)
            item.extra_keyword_matches.add(function.name)  # -k also takes the name that plain pytest shows
            if callspec:
                item.callspec = callspec
                item.own_markers += callspec.marks
                item.keywords.update({mark.name: mark for mark in callspec.marks})
            _give_marks_a_reason(item)
            yield item

    def _parent_of(self, check: Check) -> Any:
        """Return the collector of the check's test class or module, or the suite if it needs none."""
        assert check.module
        if not check.is_test and not self._needs_collector(check.module):
            return self
        key: tuple[str, ...] = (check.module.__name__,)
        if key not in self._collectors:
            name = check.module.__name__.partition(".")[2] or check.module.__name__
            self._collectors[key] = ModuleFixtures.from_parent(
                self, source=check.module, name=name, nodeid=f"{self.name}/{name}"
            )
        for name in check.path[:-1]:
            parent, key = self._collectors[key], (*key, name)
            if is_unittest(getattr(parent.obj, name)):
                raise TypeError("unittest.TestCase is not supported; write a plain test function")
            if key not in self._collectors:
                self._collectors[key] = ClassFixtures.from_parent(parent, name=name)
                self._collectors[key].collect()
        return self._collectors[key]

    def _needs_collector(self, module: ModuleType) -> bool:
        """Whether the module has marks, or a fixture that another module's of the same name hides in the suite."""
        if hasattr(module, "pytestmark"):
            return True
        if self.validator.built_in:
            return False
        hidden = [value for name, value in vars(module).items() if vars(self.obj).get(name, value) is not value]
        return any(map(getfixturemarker, hidden))


def _item(parent: pytest.Collector, check: Check, function: Any, **arguments: Any) -> CheckItem:
    item = CheckItem.from_parent(parent, name=check.id, callobj=function, **arguments)
    item.check = check
    for marker in check.given_markers:
        item.add_marker(marker)
    if (
        check.options.workload
        or may_probe([*item.fixturenames, *arguments_of(check.function)])
        or any(name.startswith("nvml") for name in item.fixturenames)
    ):
        item.add_marker(pytest.mark.xdist_group(PROBES_GROUP))
    return item


def _give_marks_a_reason(item: CheckItem) -> None:
    """Accept `skipif(True)` and `xfail(True)`, which pytest refuses without a reason."""
    for node in item.listchain():
        for index, mark in enumerate(node.own_markers):
            if mark.name in ("skipif", "xfail") and "reason" not in mark.kwargs:
                decorator = getattr(pytest.mark, mark.name)
                node.own_markers[index] = decorator(*mark.args, **mark.kwargs, reason=f"marked {mark.name}").mark
