"""Load a site's validator, from a directory or an installed module.

That happens in a short pytest session of its own: pytest rewrites the asserts as the modules are imported, and
finds the tests. The session that runs the checks then needs only modules that are imported already.
"""

import importlib
import operator
import os
import sys
import warnings
from collections.abc import Collection
from types import ModuleType

import pytest

from gpuvalidate.api.checks import MARKED, CheckOptions, Validator
from gpuvalidate.run.engine.asserts import discreet_asserts
from gpuvalidate.run.engine.collectors import Collecting, items_in
from gpuvalidate.run.engine.discovery import Check, check_id, checks_in, is_marked
from gpuvalidate.run.engine.importing import add_package, import_file, import_tree, package_of
from gpuvalidate.run.engine.isolation import SITE_PLUGINS, isolated_pytest
from gpuvalidate.run.engine.loading import Loaded, codes_in, first_line, without_duplicates
from gpuvalidate.run.engine.site_files import OPT_IN, File, is_test_file, stray_files


def load_site(name: str, source: str, others: Collection[str] = ()) -> Loaded:
    """Raises whatever its modules raise, and ValueError if it has nothing to run, or a check that cannot run.

    `others` are the directories of all validators, since one may lie inside another.
    """
    loader = _Loader(name, source, others)
    dont_write_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # not beside a site's files
    try:
        isolated_pytest([], [loader, Collecting()], without=SITE_PLUGINS)
    finally:
        sys.dont_write_bytecode = dont_write_bytecode
    if isinstance(loader.result, BaseException):
        raise loader.result
    return loader.result


class _Loader:
    """A pytest plugin that loads one validator in place of the usual collection."""

    def __init__(self, name: str, source: str, others: Collection[str]) -> None:
        self.name, self.source, self.others = name, source, others
        self.notices: list[str] = []
        self.markers: set[str] = set()
        self.result: Loaded | BaseException = RuntimeError("pytest did not start")

    def pytest_collection(self, session: pytest.Session) -> bool:
        MARKED.clear()
        try:
            with discreet_asserts(), warnings.catch_warnings():
                warnings.simplefilter("ignore", pytest.PytestUnknownMarkWarning)  # a site need not declare its marks
                warnings.simplefilter("ignore", pytest.PytestCollectionWarning)  # the run collects, and warns
                self.result = self._assembled(session, *self._import())
        except BaseException as error:  # pytest's skip and fail are not Exceptions
            self.result = error
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        """Stop before the cases are made. Their values may come from an iterator, which gives them only once."""
        self.markers |= {mark.name for mark in metafunc.definition.iter_markers()}
        pytest.skip("the run makes the cases")  # Collecting puts one item in their place

    def _import(self) -> tuple[list[ModuleType], list[ModuleType]]:
        """Return the validator's own modules, and those of the suite that it names."""
        is_directory = os.path.isabs(self.source)
        if is_directory:
            plugins = self._import_directory()
        else:
            pytest.register_assert_rewrite(self.source.partition(".")[0])
            plugins = [importlib.import_module(self.source)]
        spec, _ = _declared_in(plugins)
        if spec.suite:
            pytest.register_assert_rewrite(spec.suite.partition(".")[0])
            suite = import_tree(spec.suite, self.notices)
            return plugins, suite + self._import_stray_checks(suite[0], suite)[0]
        if not is_directory:
            plugins += self._import_stray_checks(plugins[0], plugins)[0]
        return plugins, []

    def _import_directory(self) -> list[ModuleType]:
        """Import a directory's modules, the checks beneath it and, if it has no check, the tests beneath it."""
        pytest.register_assert_rewrite(package_of(self.name))
        add_package(package_of(self.name), self.source)
        package, *modules = import_tree(package_of(self.name), self.notices)
        more, tests = self._import_stray_checks(package, modules)
        modules += more
        spec, _ = _declared_in(modules)
        if not (spec.suite or self._marked_in(modules, spec)):
            modules += self._import_files(package, tests)
        elif tests:  # they may have imports that a node lacks
            files = ", ".join(str(test.path.relative_to(self.source)) for test in tests)
            self.notices.append(f"these files were not loaded, as they may be unit tests of the checks: {files}")
        return modules

    def _import_stray_checks(self, package: ModuleType, known: list[ModuleType]) -> tuple[list[ModuleType], list[File]]:
        """Import the package's other files that hold checks. Return those, and its files that may hold tests."""
        with_checks, tests = stray_files(package, known, self.others, self.notices)
        return self._import_files(package, with_checks), tests

    def _import_files(self, package: ModuleType, files: list[File]) -> list[ModuleType]:
        return [module for directory, file in files for module in import_file(package, directory, file, self.notices)]

    def _assembled(self, session: pytest.Session, plugins: list[ModuleType], suite: list[ModuleType]) -> Loaded:
        spec, main = _declared_in(plugins)
        modules = list(dict.fromkeys(suite + plugins))
        marked = self._marked_in(modules, spec)
        self._refuse_lost_checks(marked, modules)
        collected = {module: items_in(module, session) for module in modules}
        tests = self._tests_in({module: collected[module] for module in suite or plugins}, spec)
        notices = list(dict.fromkeys(self.notices))
        if not (marked or tests or spec.suite):
            raise ValueError("; ".join([f"{self.source} holds no function marked with @check, and no test", *notices]))
        unit_tests = [test for test in tests if marked and vars(test.module).get(OPT_IN) is not True]
        return Loaded(
            name=self.name,
            built_in=False,
            description=first_line(main or plugins[0]),
            spec=spec,
            hook_modules=_without_test_modules(plugins, unit_tests, marked),
            fixture_modules=_without_test_modules(plugins, tests, marked),
            checks=without_duplicates(marked + [test for test in tests if test not in unit_tests]),
            codes=codes_in(modules),
            markers=self.markers,
            notices=[f"{self.name}: {notice}" for notice in notices + _unit_test_notices(unit_tests)],
        )

    def _marked_in(self, modules: list[ModuleType], spec: Validator) -> list[Check]:
        """Return the checks that these modules define, or get from a library or a helper's function."""
        found = [check for module in modules for check in checks_in(module, self.name, spec)]
        by_function: dict[object, Check] = {}
        for check in sorted(found, key=lambda check: not check.is_defined_there):
            if not check.function.__module__.startswith("gpuvalidate."):
                by_function.setdefault(check.function, check)
        return list(by_function.values())

    def _tests_in(self, collected: dict[ModuleType, dict[str, list[pytest.Function]]], spec: Validator) -> list[Check]:
        """Return the plain tests. One that a module imports from another of these counts only where it is defined."""
        options = CheckOptions().within(spec)
        tests = []
        for module, paths in collected.items():
            others = {other.__name__ for other in collected if other is not module}
            for path in paths:
                function, function_or_class = operator.attrgetter(path, path.partition(".")[0])(module)
                if not is_marked(function) and function_or_class.__module__ not in others:
                    name = check_id(self.name, path)
                    tests.append(Check(name, self.name, function, options, is_test=True, module=module, path=path))
        return tests

    def _refuse_lost_checks(self, found: list[Check], modules: list[ModuleType]) -> None:
        """Raise ValueError if these modules marked something with @check that is not among the checks found."""
        # A wrapper made with functools.wraps shares the options of the function that it wraps.
        kept = {id(vars(check.function)["check_options"]) for check in found}
        names = {module.__name__ for module in modules}
        names |= {name for name in sys.modules if name.startswith(f"{package_of(self.name)}.")}  # a directory's helpers
        for function in MARKED:
            if id(vars(function)["check_options"]) in kept or function.__module__ not in names:
                continue
            name = getattr(function, "__qualname__", type(function).__name__)
            if "." in name.rpartition("<locals>.")[2]:
                raise ValueError(f"{name} is a method, and @check takes only plain functions")
            raise ValueError(
                f"the check {name} cannot run: it must be a function at the top of a file, with a name of its own,"
                " and any decorator above @check must use functools.wraps"
            )


def _declared_in(modules: list[ModuleType]) -> tuple[Validator, ModuleType | None]:
    """Return the first `validator = Validator(...)` and its module, or the defaults."""
    for module in modules:
        if isinstance(vars(module).get("validator"), Validator):
            return module.validator, module
    return Validator(), None


def _without_test_modules(modules: list[ModuleType], tests: list[Check], marked: list[Check]) -> list[ModuleType]:
    """Leave out the modules that hold one of these tests and no @check."""
    only_tests = {test.module for test in tests} - {check.module for check in marked}
    if marked:  # a helper of the checks may be named like a test: test_connection(host)
        only_tests = {module for module in only_tests if is_test_file(vars(module)["__file__"])}
    return [module for module in modules if module not in only_tests]


def _unit_test_notices(unit_tests: list[Check]) -> list[str]:
    """Return a notice for each file whose tests are not run."""
    by_file: dict[str, list[str]] = {}
    for test in unit_tests:
        by_file.setdefault(os.path.basename(vars(test.module)["__file__"]), []).append(test.path.replace(".", "::"))
    return [
        f"these tests in {file} were not run: {', '.join(names)}. If they test the node, and not the"
        f" checks, add `{OPT_IN} = True` to that file"
        for file, names in by_file.items()
    ]
