"""gpuvalidate's fixtures, kept apart from those of a site or a team.

In pytest, the nearest fixture of a name wins, even as the argument of another fixture. A site's `driver` would then
reach our `nvml_gpus`. So only the built-in checks see our real fixtures. Others see fixtures of the same names that
take no arguments and give the same values.
"""

import inspect
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import pytest
from _pytest.fixtures import getfixturemarker

from gpuvalidate.api.settings import Settings
from gpuvalidate.node.access.root import Root
from gpuvalidate.run.engine.catalog import Catalog
from gpuvalidate.run.engine.collectors import ModuleFixtures
from gpuvalidate.run.engine.loading import Loaded

PUBLIC = ("node", "settings", "nvml_gpus")


class BuiltInFixtures:
    """`node`, `settings` and the fixtures of every built-in validator, for one pytest session."""

    def __init__(self, catalog: Catalog, settings: Settings, node: Root) -> None:
        self._definitions = {"node": _constant("node", node), "settings": _constant("settings", settings)}
        for validator in catalog.validators:
            if validator.built_in:
                self._definitions |= _fixtures_in(validator.fixture_modules)
        self._values: dict[str, Any] = {"request": self}
        self._built_in_parent: ModuleFixtures | None = None
        self._site_parent: ModuleFixtures | None = None

    def parent_of(self, validator: Loaded, session: pytest.Session) -> ModuleFixtures:
        """Return the collector that offers our fixtures to this validator's suite."""
        if validator.built_in:
            if not self._built_in_parent:
                self._built_in_parent = _collector(session, _module("gpuvalidate-built-in", self._definitions))
            return self._built_in_parent
        if not self._site_parent:
            self._site_parent = _collector(session, self.forwarders(self._definitions))
        return self._site_parent

    def forwarders(self, names: Iterable[str]) -> ModuleType:
        """Return a module of fixtures that give the values of ours."""
        return _module("gpuvalidate-fixtures", {name: self._forwarder(name) for name in names})

    def _forwarder(self, name: str) -> Any:
        return pytest.fixture(scope="session", name=name)(lambda: self.getfixturevalue(name))

    def getfixturevalue(self, name: str) -> Any:
        """Call one of our fixtures with our own as its arguments. This object stands in for pytest's `request`.

        Nothing is probed twice, since the node remembers its facts.
        """
        if name not in self._values:
            function = inspect.unwrap(self._definitions[name])
            arguments = {each: self.getfixturevalue(each) for each in inspect.signature(function).parameters}
            self._values[name] = function(**arguments)
        return self._values[name]


def _constant(name: str, value: object) -> Any:
    """Return a fixture that gives this value."""
    return pytest.fixture(scope="session", name=name)(lambda: value)


def _fixtures_in(modules: list[ModuleType]) -> dict[str, Any]:
    """Return the fixtures that these modules define, by name."""
    found = {}
    for module in modules:
        for name, value in vars(module).items():
            if marker := getfixturemarker(value):
                found[marker.name or name] = value
    return found


def _module(name: str, fixtures: dict[str, Any]) -> ModuleType:
    """Return a made-up module that holds these fixtures."""
    module = ModuleType(name)
    vars(module).update(fixtures)
    return module


def _collector(session: pytest.Session, module: ModuleType) -> ModuleFixtures:
    """Return a collector that offers the module's fixtures to those beneath it."""
    # It has no name, since -k would match that for every check.
    return ModuleFixtures.from_parent(session, source=module, name="", nodeid=module.__name__)
