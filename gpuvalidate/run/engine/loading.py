"""Load one validator: its checks, its plain pytest tests and its finding codes."""

import importlib
import inspect
import os
import sys
from collections.abc import Collection
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gpuvalidate.api.checks import MARKED, Validator
from gpuvalidate.api.findings import Code
from gpuvalidate.run.engine.discovery import Check, checks_in, tests_in
from gpuvalidate.run.engine.importing import (
    import_directory,
    import_file,
    import_module,
    import_tree,
    is_test_file,
    package_of,
)
from gpuvalidate.run.engine.site_files import (
    CONFTEST,
    OPT_IN,
    belongs_to_tests,
    declares_checks,
    defines_tests,
    python_files,
)
from gpuvalidate.run.engine.sources import is_built_in


class Loaded(Struct, frozen=True, kw_only=True):
    """A validator whose modules were imported."""

    name: str
    built_in: bool
    description: str
    spec: Validator
    hook_modules: list[ModuleType]
    fixture_modules: list[ModuleType]  # their fixtures serve all of its checks
    checks: list[Check]
    codes: list[Code]
    notices: list[str]


class File(NamedTuple):
    directory: Path  # of the package that holds it
    path: Path


def load(name: str, source: str, others: Collection[str] = ()) -> Loaded:
    """Import a validator from a module name or a directory. Raises whatever its modules raise.

    `others` are the directories of all validators, since one may lie inside another.
    """
    if is_built_in(source):
        return _load_built_in(name, source)
    return _load_site(name, source, others)


def _load_built_in(name: str, source: str) -> Loaded:
    """Import one of gpuvalidate's own validators."""
    main = importlib.import_module(source)
    plugins = [main, *map(importlib.import_module, vars(main).get("pytest_plugins", ()))]
    spec: Validator = main.validator
    suite = import_tree(spec.suite or source, explain_asserts=False, notices=[])
    checks = _without_duplicates(_checks_in_all(suite, name, spec))
    return Loaded(
        name=name,
        built_in=True,
        description=_first_line(main),
        spec=spec,
        hook_modules=plugins,
        fixture_modules=plugins,
        checks=[replace(check, built_in=True) for check in checks],
        codes=_codes_in(plugins + suite),
        notices=[],
    )


def _load_site(name: str, source: str, others: Collection[str]) -> Loaded:
    """Import a site's validator. Raises ValueError if it has nothing to run, or a check that cannot run."""
    MARKED.clear()
    notices: list[str] = []
    if os.path.isabs(source):
        plugins = _import_directory(name, source, others, notices)
    else:
        plugins = [import_module(source, explain_asserts=True)]
    spec, _ = _declared_in(plugins)
    suite = []
    if spec.suite:
        suite = import_tree(spec.suite, explain_asserts=True, notices=notices)
        suite += _import_stray_checks(suite[0], suite, others, notices)[0]
    elif not os.path.isabs(source):
        plugins += _import_stray_checks(plugins[0], plugins, others, notices)[0]
    return _assembled(name, source, plugins, suite, list(dict.fromkeys(notices)))


def _import_directory(name: str, directory: str, others: Collection[str], notices: list[str]) -> list[ModuleType]:
    """Import a directory's modules, the checks beneath it and, if it has no check, the tests beneath it."""
    package, *modules = import_directory(directory, name, notices)
    more, tests = _import_stray_checks(package, modules, others, notices)
    modules += more
    spec, _ = _declared_in(modules)
    if not (spec.suite or _site_checks(modules, name, spec)):
        modules += _import_files(package, tests, notices)
    elif tests:  # they may have imports that a node lacks
        files = ", ".join(str(test.path.relative_to(directory)) for test in tests)
        notices.append(f"these files were not loaded, as they may be unit tests of the checks: {files}")
    return modules


def _import_stray_checks(
    package: ModuleType, imported: list[ModuleType], others: Collection[str], notices: list[str]
) -> tuple[list[ModuleType], list[File]]:
    """Import the package's other files that hold checks, and their conftest.py. Return those, and its other tests."""
    known = {os.path.realpath(vars(module).get("__file__") or "") for module in imported}
    strays = []
    for directory in map(Path, vars(package).get("__path__", ())):
        for file in python_files(directory, others):
            if os.path.realpath(file) not in known:
                known.add(os.path.realpath(file))
                strays.append(File(directory, file))
    with_checks, tests = [], []
    for stray in strays:
        parts = stray.path.relative_to(stray.directory).parts
        hidden = any(part.startswith(".") for part in parts)
        if declares_checks(stray.path):
            if hidden:  # such as an editor's copy
                notices.append(f"{os.path.join(*parts)} is hidden, so its checks were not run")
            else:
                with_checks.append(stray)
        elif parts == ("__init__.py",) and b"def " in stray.path.read_bytes():
            notices.append("__init__.py is not run. Move its functions to another file")
        elif not hidden and (belongs_to_tests(stray.path) or (len(parts) == 1 and defines_tests(stray.path))):
            tests.append(stray)
    above_checks = {parent / CONFTEST for stray in with_checks for parent in stray.path.parents}
    conftests = [test for test in tests if test.path in above_checks]
    return _import_files(package, conftests + with_checks, notices), [test for test in tests if test not in conftests]


def _import_files(package: ModuleType, files: list[File], notices: list[str]) -> list[ModuleType]:
    return [module for directory, file in files for module in import_file(package, directory, file, notices)]


def _assembled(
    name: str, source: str, plugins: list[ModuleType], suite: list[ModuleType], notices: list[str]
) -> Loaded:
    """Return a site's validator, from its imported modules."""
    spec, main = _declared_in(plugins)
    suite = suite or plugins
    marked = _site_checks(suite + plugins, name, spec)
    _refuse_lost_checks(name, marked, suite + plugins)
    tests = _tests_in_all(suite, name, spec)
    if not (marked or tests or spec.suite):
        raise ValueError("; ".join([f"{source} holds no function marked with @check, and no test", *notices]))
    unit_tests = [test for test in tests if marked and vars(test.module).get(OPT_IN) is not True]
    return Loaded(
        name=name,
        built_in=False,
        description=_first_line(main or plugins[0]),
        spec=spec,
        hook_modules=_without_test_modules(plugins, unit_tests, marked),
        fixture_modules=_without_test_modules(plugins, tests, marked),
        checks=_without_duplicates(marked + [test for test in tests if test not in unit_tests]),
        codes=_codes_in(plugins + suite),
        notices=[f"{name}: {notice}" for notice in notices + _unit_test_notices(unit_tests)],
    )


def _declared_in(modules: list[ModuleType]) -> tuple[Validator, ModuleType | None]:
    """Return the first `validator = Validator(...)` and its module, or the defaults."""
    for module in modules:
        if isinstance(vars(module).get("validator"), Validator):
            return module.validator, module
    return Validator(), None


def _first_line(module: ModuleType) -> str:
    return (inspect.getdoc(module) or "").partition("\n")[0]


def _checks_in_all(modules: list[ModuleType], validator: str, spec: Validator) -> list[Check]:
    """Return the checks that these modules define."""
    return [check for module in modules for check in checks_in(module, validator, spec) if check.is_defined_there]


def _site_checks(modules: list[ModuleType], validator: str, spec: Validator) -> list[Check]:
    """Return the checks that these modules define, or get from elsewhere: from a library, or a helper's function."""
    found = [check for module in modules for check in checks_in(module, validator, spec)]
    by_function: dict[object, Check] = {}
    for check in sorted(found, key=lambda check: not check.is_defined_there):
        if not check.function.__module__.startswith("gpuvalidate."):
            by_function.setdefault(check.function, check)
    return list(by_function.values())


def _refuse_lost_checks(validator: str, found: list[Check], modules: list[ModuleType]) -> None:
    """Raise ValueError if these modules marked something with @check that is not among the checks found."""
    # A wrapper made with functools.wraps shares the options of the function that it wraps.
    kept = {id(vars(check.function)["check_options"]) for check in found}
    names = {module.__name__ for module in modules}
    names |= {name for name in sys.modules if name.startswith(f"{package_of(validator)}.")}  # a directory's helpers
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


def _tests_in_all(modules: list[ModuleType], validator: str, spec: Validator) -> list[Check]:
    """Return the plain tests. One that a module imports from another of these counts only where it is defined."""
    names = {module.__name__ for module in modules}
    tests = []
    for module in modules:
        others = names - {module.__name__}
        for test in tests_in(module, validator, spec):
            function_or_class = vars(module)[test.path[0]]
            if function_or_class.__module__ not in others:
                tests.append(test)
    return tests


def _without_duplicates(checks: list[Check]) -> list[Check]:
    """One function under two names is one check. Two functions with one id are an error."""
    by_id: dict[str, Check] = {}
    for check in checks:
        if by_id.setdefault(check.id, check).function != check.function:
            raise ValueError(f"two checks have the id {check.id}")
    return list(by_id.values())


def _codes_in(modules: list[ModuleType]) -> list[Code]:
    codes = {value for module in modules for value in vars(module).values() if isinstance(value, Code)}
    return sorted(codes, key=lambda code: code.name)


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
        by_file.setdefault(os.path.basename(vars(test.module)["__file__"]), []).append("::".join(test.path))
    return [
        f"these tests in {file} were not run: {', '.join(names)}. If they test the node, and not the"
        f" checks, add `{OPT_IN} = True` to that file"
        for file, names in by_file.items()
    ]
