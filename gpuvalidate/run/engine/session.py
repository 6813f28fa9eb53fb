"""The pytest plugin that adds a catalog's checks to a session."""

import contextlib
import json
import logging
from collections.abc import Callable, Generator
from types import ModuleType
from typing import Any

import msgspec
import pytest

from gpuvalidate.api.settings import Settings
from gpuvalidate.arguments import arguments_of, may_probe, own_name
from gpuvalidate.errors import UsageError, unknown
from gpuvalidate.node.access.root import Root
from gpuvalidate.run.demands import Demands
from gpuvalidate.run.engine import hooks
from gpuvalidate.run.engine.asserts import Comparisons, discreet_asserts
from gpuvalidate.run.engine.catalog import Catalog
from gpuvalidate.run.engine.collectors import Collecting, aliases, built_in_items, module_of, site_items
from gpuvalidate.run.engine.discovery import Check
from gpuvalidate.run.engine.items import CASE, PROPERTY, Case, Running
from gpuvalidate.run.engine.loading import Loaded
from gpuvalidate.run.expectations import demands_of
from gpuvalidate.run.plan import START, Plan
from gpuvalidate.run.selection import selected, skipped, validator_selected, without_case

log = logging.getLogger(__name__)
PUBLIC = ["node", "settings", "nvml_gpus"]
PROBES_GROUP = "probes"  # under xdist these checks share one worker, so that the driver is probed once


class Checks:
    """Collects the selected checks, and those that a stated expectation brings along."""

    def __init__(self, plan: Plan, catalog: Catalog, node: Root, announce: Callable[[str], None] = log.debug) -> None:
        """`announce` is told when a site's code is about to run, so that a hang in it is not blamed on us."""
        self.plan, self.catalog, self.node, self.announce = plan, catalog, node, announce
        self.demands = demands_of(plan, catalog) if plan.expectations else Demands()
        self.cases: dict[str, list[str]] = {}  # a collected check -> the ids of its cases, selected or not
        self.by_node_id: dict[str, Check] = {}  # each case
        self.of_another_scope: list[Check] = []  # skipped without becoming pytest items

    def pytest_configure(self, config: pytest.Config) -> None:
        settings, plugins = self.plan.settings, config.pluginmanager
        for marker in {"xdist_group", *self.catalog.markers}:
            config.addinivalue_line("markers", f"{marker}: gpuvalidate")
        plugins.register(_fixtures_of_the_run(self.node, settings), "gpuvalidate-run")
        plugins.register(Comparisons())  # before a site's hooks, so that one of those can answer instead
        if not self.plan.supervised:
            plugins.register(aliases(PUBLIC), "gpuvalidate-public")  # for the team's own tests
        elif self.catalog.site_validators:  # their hooks may assert too
            session = contextlib.ExitStack()
            session.enter_context(discreet_asserts())
            config.add_cleanup(session.close)
        for validator in self.catalog.enabled(settings):
            if validator.built_in:
                for module in validator.fixture_modules:
                    if not plugins.is_registered(module):
                        plugins.register(module, module.__name__)
            elif validator_selected(settings, validator.name):
                for module in validator.hook_modules:
                    hooks.register_hooks(config, module)
        # Last, so that they are called before a site's hooks, and see what its wrappers have done.
        plugins.register(Collecting())
        plugins.register(Running(self.plan, self.demands))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """Send the plan to an xdist worker."""
        plan = msgspec.structs.replace(self.plan, broken=self.catalog.broken)
        node.workerinput[PROPERTY] = json.dumps(msgspec.to_builtins(plan))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, session: pytest.Session, items: list[pytest.Item]) -> Generator[None]:
        validators = self.catalog.enabled(self.plan.settings)
        collected = [item for validator in validators for item in self._collect(session, validator)]
        ours = [item for item in collected if self.is_wanted(item.name) and item.name not in self.plan.done]
        for item in ours:
            session.config.hook.pytest_itemcollected(item=item)
        items += ours

        yield  # pytest applies -m and -k, and the validators' hooks run

        self._verify_names(collected)
        if self.plan.supervised:  # a team's -m and -k are about its whole session, and stay as they are
            self._bring_back(ours, items)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for notice in self.catalog.notices(self.plan.settings):
            terminalreporter.write_line(f"gpuvalidate: {notice}")

    def _bring_back(self, ours: list[pytest.Function], kept: list[pytest.Item]) -> None:
        """Add to `kept` the checks that -m or -k left out although they enforce a stated expectation."""
        for item in ours:
            if without_case(item.name) in self.demands.enforcing and item not in kept:
                item.stash[CASE].brought_along = True
                kept.append(item)

    def is_wanted(self, check_id: str) -> bool:
        """Return whether --only and --skip, or a stated expectation, let this check run."""
        if without_case(check_id) in self.demands.enforcing:
            return not skipped(self.plan.settings, check_id)
        return selected(self.plan.settings, check_id)

    def _collect(self, session: pytest.Session, validator: Loaded) -> list[pytest.Function]:
        checks = [check for check in validator.checks if self.is_wanted(check.id)]
        checks = self._without_other_scopes(checks)
        if not checks:
            return []
        if validator.built_in:
            found = list(built_in_items(session, validator.name, checks))
        else:
            self.announce(f"{validator.name}.load")
            found = list(site_items(session, validator, checks))
            self.announce(START)
        self.cases |= {check.id: [] for check in checks}
        for case, item in found:
            self.cases[without_case(case.id)].append(case.id)
            self._adopt(item, case)
        return [item for _, item in found]

    def _adopt(self, item: pytest.Function, check: Check) -> None:
        """Tie an item to its check, and give it our marks."""
        settings = self.plan.settings
        self.by_node_id[item.nodeid] = check
        item.stash[CASE] = Case(check, brought_along=not selected(settings, check.id))
        for marker in check.markers:
            item.add_marker(marker)
        if not check.applies_in(settings.scope):
            item.add_marker(pytest.mark.skip(reason=check.scope_reason))
        if not hasattr(item.config, "workerinput"):  # only an xdist worker has use for groups
            return
        if check.options.workload or may_probe([*item.fixturenames, *arguments_of(check.function)]):
            item.add_marker(pytest.mark.xdist_group(PROBES_GROUP))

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

    def _verify_names(self, collected: list[pytest.Function]) -> None:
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


def _fixtures_of_the_run(node: Root, settings: Settings) -> ModuleType:
    def wanted_fixtures(request: pytest.FixtureRequest) -> set[str]:
        """The names of the fixtures that the selected checks take."""
        checks = [item.stash[CASE].check for item in request.session.items if CASE in item.stash]
        return {name for check in checks for name in arguments_of(check.function)}

    given: dict[str, Any] = {"node": lambda: node, "settings": lambda: settings, "wanted_fixtures": wanted_fixtures}
    return module_of({name: pytest.fixture(given[name], scope="session", name=own_name(name)) for name in given})
