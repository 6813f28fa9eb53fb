"""Have pytest make the items of a validator: one for each check, or for each case of a parametrized one.

In a site's modules, pytest finds the tests, classes, cases, marks and fixtures. Its tree of collectors decides which
fixtures a check sees, the nearest first: those of its class, of its module, of its validator, and gpuvalidate's.
"""

import functools
import inspect
import logging
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import pytest
from msgspec.structs import replace

from gpuvalidate.arguments import call_with_fixtures, fixture_names, own_name
from gpuvalidate.run.engine.discovery import Check, is_marked
from gpuvalidate.run.engine.loading import Loaded
from gpuvalidate.run.selection import case_id

log = logging.getLogger(__name__)
Kind = TypeVar("Kind", bound=pytest.Module)
# pytest reads these from a module, and they are meant for that module alone.
OF_ONE_MODULE = {
    "pytestmark",
    "setup_module",
    "teardown_module",
    "setUpModule",
    "tearDownModule",
    "setup_function",
    "teardown_function",
}


class SiteModule(pytest.Module):
    """A module that is imported already."""

    @classmethod
    def of(cls: type[Kind], module: ModuleType, parent: pytest.Collector, name: str, nodeid: str) -> Kind:
        # pytest 8 tells by the node id where a fixture is visible, so each needs its own.
        collector = cls.from_parent(parent, path=parent.path, name=name, nodeid=nodeid)
        collector.obj = module
        marks = getattr(module, "pytestmark", [])
        for mark in marks if isinstance(marks, list) else [marks]:
            collector.add_marker(mark)
        return collector


class Suite(SiteModule):
    """Offers fixtures to the checks beneath it, and holds no test of its own."""

    validator: Loaded | None = None

    def collect(self) -> list[Any]:
        list(super().collect())  # this registers the fixtures
        return []


class BuiltInItem(pytest.Function):
    """A check of ours."""

    def reportinfo(self) -> tuple[Path, int, str]:
        """Give no real line number: pytest would read each function's source for it."""
        return self.path, 0, self.name


class Collecting:
    """A pytest plugin: it has a site's checks collected as tests are, and lets nothing be passed over in silence."""

    @pytest.hookimpl(wrapper=True, specname="pytest_pycollect_makeitem")
    def pytest_pycollect_keep_errors(self, collector: pytest.Module, name: str) -> Generator[None, Any, Any]:
        """Let a mistake, as in a `parametrize` mark, cost one check and not the whole run."""
        try:
            return (yield)
        except (Exception, pytest.fail.Exception, pytest.skip.Exception) as error:
            if not collector.getparent(SiteModule):
                raise
            log.debug("cannot collect %s", name, exc_info=True)
            return [_uncollectable(collector, name, error)]

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: pytest.Module, name: str, obj: object) -> Any:
        if not collector.getparent(SiteModule):
            return None
        if isinstance(collector, Suite):
            return []
        if inspect.isclass(obj) and (reason := _why_unsupported(collector, name, obj)):
            methods = [each for each in dir(obj) if collector.istestfunction(getattr(obj, each, None), each)]
            return [_uncollectable(collector, f"{name}.{method}", TypeError(reason)) for method in methods]
        if is_marked(obj) or (inspect.isgeneratorfunction(obj) and collector.istestfunction(obj, name)):
            return collector.ihook.pytest_pycollect_makeitem(collector=collector, name=name, obj=_as_a_test(obj))
        return None

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        """Let a validator's own hooks parametrize its checks, and no others."""
        suite = metafunc.definition.getparent(Suite)
        for module in suite.validator.fixture_modules if suite and suite.validator else ():
            # pytest itself calls the hook in a test's own module.
            if hasattr(module, "pytest_generate_tests") and module is not metafunc.module:
                module.pytest_generate_tests(metafunc)


def _why_unsupported(collector: pytest.Module, name: str, cls: Any) -> str:
    """Return why pytest would leave out the tests of this class, or ""."""
    if any(base.__module__ == "unittest.case" for base in cls.__mro__):  # told without importing unittest
        return "unittest.TestCase is not supported; write a plain test function"
    if collector.istestclass(cls, name) and (cls.__init__, cls.__new__) != (object.__init__, object.__new__):
        return "a test class cannot have a constructor"
    return ""


def _as_a_test(function: Any) -> Callable[..., None]:
    """Return what pytest takes for a test with this function's arguments. Its items call the function itself."""
    stand_in = functools.wraps(function, updated=())(lambda: None)
    vars(stand_in).update(__test__=True, pytestmark=getattr(function, "pytestmark", []))
    return stand_in


def _uncollectable(parent: pytest.Collector, name: str, error: BaseException) -> pytest.Function:
    """Return an item that ends undecided, or skipped if `error` is a skip."""

    def refuse() -> None:
        if isinstance(error, pytest.skip.Exception):
            raise error
        raise ValueError(f"pytest cannot collect it: {error}")

    return pytest.Function.from_parent(parent, name=name, callobj=refuse)


def items_in(module: ModuleType, parent: pytest.Collector) -> dict[str, list[pytest.Function]]:
    """Return the items that pytest collects from a module, by their function's path, such as TestDisk.test_room."""
    found: dict[str, list[pytest.Function]] = {}
    name = module.__name__.partition(".")[2] or module.__name__
    for item in _beneath(SiteModule.of(module, parent, name, nodeid=f"{parent.nodeid}/{name}")):
        classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
        found.setdefault(".".join([*classes, item.originalname]), []).append(item)
    return found


def _beneath(collector: pytest.Collector) -> Iterator[pytest.Function]:
    for node in collector.collect():
        if isinstance(node, pytest.Collector):
            yield from _beneath(node)
        elif isinstance(node, pytest.Function):
            yield node


def built_in_items(session: pytest.Session, name: str, checks: list[Check]) -> Iterator[tuple[Check, pytest.Function]]:
    """Yield each of these checks of ours with its item."""
    suite = Suite.of(ModuleType(name), session, name, nodeid=name)
    for check in checks:
        yield check, BuiltInItem.from_parent(suite, name=check.id, callobj=call_with_fixtures(check.function))


def site_items(
    session: pytest.Session, validator: Loaded, checks: list[Check]
) -> Iterator[tuple[Check, pytest.Function]]:
    """Yield each case of these checks of a site, with its item."""
    suite = _site_suite(session, validator)
    modules = dict.fromkeys(check.module for check in checks)
    collected = {module: _items_in_suite(module, suite) for module in modules if module}
    for check in checks:
        assert check.module
        items = collected[check.module].get(check.path)
        taken: set[str] = set()
        for item in items or [_uncollectable(suite, check.path, LookupError("it is not taken for a test"))]:
            case = check
            if callspec := getattr(item, "callspec", None):
                case = replace(check, id=case_id(check.id, callspec.id, taken))
                taken.add(case.id)
            item.extra_keyword_matches.add(item.name)  # -k also takes the name that plain pytest shows
            item.name = case.id
            _give_marks_a_reason(item)
            yield case, item


def _items_in_suite(module: ModuleType, suite: Suite) -> dict[str, list[pytest.Function]]:
    own = [name for name, value in vars(module).items() if vars(suite.obj).get(name) is not value]
    with pytest.MonkeyPatch.context() as patch:
        # pytest finds fixtures with dir(). It would set one up twice if both the suite and the module offered it.
        patch.setitem(vars(module), "__dir__", lambda: own)
        # False has kept the file's tests out of the catalog. It does not hide a @check.
        patch.setitem(vars(module), "__test__", True)
        return items_in(module, suite)


def _give_marks_a_reason(item: pytest.Item) -> None:
    """Accept `skipif(True)` and `xfail(True)`, which pytest refuses without a reason."""
    for node in item.listchain():
        for index, mark in enumerate(node.own_markers):
            if mark.name in ("skipif", "xfail") and "reason" not in mark.kwargs:
                decorator = getattr(pytest.mark, mark.name)
                node.own_markers[index] = decorator(*mark.args, **mark.kwargs, reason=f"marked {mark.name}").mark


def _site_suite(session: pytest.Session, validator: Loaded) -> Suite:
    """Return the collector that offers a validator's fixtures to all of its checks, and above it ours."""
    name = validator.name
    ours = Suite.of(aliases(fixture_names()), session, name, nodeid=f"{name}.built-in")
    ours.collect()
    members = [member for module in validator.fixture_modules for member in vars(module).items()]
    shared = module_of({key: value for key, value in members if key not in OF_ONE_MODULE})
    suite = Suite.of(shared, ours, name, nodeid=name)
    suite.validator = validator
    suite.collect()
    return suite


def aliases(names: list[str]) -> ModuleType:
    """Return a module of fixtures that give ours under their plain names."""

    def alias(name: str) -> Any:
        return pytest.fixture(scope="session", name=name)(lambda request: request.getfixturevalue(own_name(name)))

    return module_of({name: alias(name) for name in names})


def module_of(members: Mapping[str, Any]) -> ModuleType:
    module = ModuleType("gpuvalidate-fixtures")
    vars(module).update(members)
    return module
