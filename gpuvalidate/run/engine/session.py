"""The pytest plugin that adds a catalog's checks to a session."""

import json
import logging
from collections.abc import Callable, Generator
from typing import Any

import msgspec
import pytest

from gpuvalidate.errors import UsageError, unknown
from gpuvalidate.node.access.root import Root
from gpuvalidate.run.demands import Demands
from gpuvalidate.run.engine import hooks
from gpuvalidate.run.engine.catalog import Catalog
from gpuvalidate.run.engine.collectors import Suite
from gpuvalidate.run.engine.discovery import Check
from gpuvalidate.run.engine.fixtures import PUBLIC, BuiltInFixtures
from gpuvalidate.run.engine.items import PROPERTY, CheckItem
from gpuvalidate.run.engine.loading import Loaded
from gpuvalidate.run.expectations import demands_of
from gpuvalidate.run.plan import START, Plan
from gpuvalidate.run.selection import selected, skipped, validator_selected, without_case

log = logging.getLogger(__name__)


class Checks:
    """Collects the selected checks, and those that a stated expectation brings along."""

    def __init__(self, plan: Plan, catalog: Catalog, node: Root, announce: Callable[[str], None] = log.debug) -> None:
        """`announce` is told when a site's code is about to run, so that a hang in it is not blamed on us."""
        self.plan, self.catalog, self.node, self.announce = plan, catalog, node, announce
        self.demands = demands_of(plan, catalog) if plan.expectations else Demands()
        self.cases: dict[str, list[str]] = {}  # a collected check -> the ids of its cases, selected or not
        self.of_another_scope: list[Check] = []  # skipped without becoming pytest items

    def pytest_configure(self, config: pytest.Config) -> None:
        self._fixtures = BuiltInFixtures(self.catalog, self.plan.settings, self.node)
        if not self.plan.supervised:
            config.pluginmanager.register(self._fixtures.forwarders(PUBLIC))  # for the team's own tests
        for marker in {"workload", "xdist_group"}.union(*(check.markers for check in self.catalog.checks)):
            config.addinivalue_line("markers", f"{marker}: gpuvalidate")
        for validator in self.catalog.enabled(self.plan.settings):
            if validator.built_in or validator_selected(self.plan.settings, validator.name):
                for module in validator.hook_modules:
                    hooks.register_hooks(config, module)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """Send the plan to an xdist worker."""
        plan = msgspec.structs.replace(self.plan, broken=self.catalog.broken)
        node.workerinput[PROPERTY] = json.dumps(msgspec.to_builtins(plan))

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if suite := metafunc.definition.getparent(Suite):
            hooks.generate_tests(suite.validator, metafunc)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, session: pytest.Session, items: list[pytest.Item]) -> Generator[None]:
        validators = self.catalog.enabled(self.plan.settings)
        collected = [item for validator in validators for item in self._collect(session, validator)]
        ours = [item for item in collected if self._is_wanted(item.name) and item.name not in self.plan.done]
        for item in ours:
            item.plan, item.demands = self.plan, self.demands
            item.brought_along = not selected(self.plan.settings, item.name)
            session.config.hook.pytest_itemcollected(item=item)
        items += ours

        yield  # pytest applies -m and -k, and the validators' hooks run

        self._verify_names(collected)
        if self.plan.supervised:  # a team's -m and -k are about its whole session, and stay as they are
            self._bring_back(ours, items)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for notice in self.catalog.notices(self.plan.settings):
            terminalreporter.write_line(f"gpuvalidate: {notice}")

    def _bring_back(self, ours: list[CheckItem], kept: list[pytest.Item]) -> None:
        """Add to `kept` the checks that -m or -k left out although they enforce a stated expectation."""
        for item in ours:
            if without_case(item.name) in self.demands.enforcing and item not in kept:
                item.brought_along = True
                kept.append(item)

    def _is_wanted(self, check_id: str) -> bool:
        if without_case(check_id) in self.demands.enforcing:
            return not skipped(self.plan.settings, check_id)
        return selected(self.plan.settings, check_id)

    def _collect(self, session: pytest.Session, validator: Loaded) -> list[CheckItem]:
        checks = [check for check in validator.checks if self._is_wanted(check.id)]
        checks = self._without_other_scopes(checks)
        if not checks:
            return []
        self.announce(f"{validator.name}.load")
        suite = Suite.from_parent(self._fixtures.parent_of(validator, session), validator=validator)
        items = []
        for check in checks:
            cases = suite.items_of(check)
            self.cases[check.id] = [case.name for case in cases]
            items += cases
        self.announce(START)
        return items

    def _without_other_scopes(self, checks: list[Check]) -> list[Check]:
        """Set aside the built-in checks of another scope. In a container they are most, and each item costs time."""
        settings = self.plan.settings
        if not self.plan.supervised or settings.markers or settings.keywords or settings.workers:
            return checks  # pytest must see them all
        kept = []
        for check in checks:
            if check.built_in and not check.applies_in(settings.scope):
                self.of_another_scope.append(check)
            else:
                kept.append(check)
        return kept

    def _verify_names(self, collected: list[CheckItem]) -> None:
        """Refuse the cases and markers in the settings that no collected check has."""
        settings = self.plan.settings
        try:
            for word in (*settings.only, *settings.skip, *settings.findings):
                cases = self.cases.get(without_case(word))
                if cases and "[" in word and word not in cases:
                    raise unknown("case", word, cases)
            if self.catalog.site_validators:
                self.catalog.verify_markers(settings, (mark.name for item in collected for mark in item.iter_markers()))
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None
