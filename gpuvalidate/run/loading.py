"""Load one validator: its checks, its plain pytest tests and its finding codes."""

import importlib
import inspect
import os
from types import ModuleType

from msgspec import Struct
from msgspec.structs import replace

from gpuvalidate.api.checks import Validator
from gpuvalidate.api.findings import Code
from gpuvalidate.run.discovery import Check, checks_in, tests_in
from gpuvalidate.run.importing import (
    import_directory,
    import_files,
    import_module,
    import_tree,
    is_test_file,
    loose_test_files,
)
from gpuvalidate.run.sources import is_built_in

OPT_IN = "run_tests"  # a module that sets this to True has its tests run beside the validator's checks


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


def load(name: str, source: str, renamed: dict[str, str]) -> Loaded:
    """Import a validator from a module name or a directory. Raises whatever its modules raise."""
    if is_built_in(source):
        return _load_built_in(name, source, renamed)
    if os.path.isabs(source):
        return _load_directory(name, source)
    return _load_site(name, source, [import_module(source, explain_asserts=True)], notices=[])


def _load_built_in(name: str, source: str, renamed: dict[str, str]) -> Loaded:
    """Import one of gpuvalidate's own validators. `renamed` has the new name of each that gave way to a site's."""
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
        checks=[replace(check, built_in=True, renamed=renamed) for check in checks],
        codes=[replace(code, name=renamed_code(code.name, renamed)) for code in _codes_in(plugins + suite)],
        notices=[],
    )


def _load_directory(name: str, directory: str) -> Loaded:
    notices: list[str] = []
    modules = import_directory(directory, name, notices)
    loose = loose_test_files(directory)
    spec, _ = _declared_in(modules)
    if not (spec.suite or _checks_in_all(modules, name, spec)):
        modules += import_files(loose, name, notices)
    elif loose:  # perhaps unit tests of the checks, with imports that a node lacks
        notices.append(f"these files were not loaded, as their directory has no __init__.py: {', '.join(loose)}")
    return _load_site(name, directory, modules, notices)


def _load_site(name: str, source: str, plugins: list[ModuleType], notices: list[str]) -> Loaded:
    """Return a site's validator, from its imported modules. Raises ValueError if it has nothing to run."""
    spec, main = _declared_in(plugins)
    suite = plugins
    if spec.suite:
        suite = import_tree(spec.suite, explain_asserts=True, notices=notices)
    marked = _checks_in_all(suite, name, spec)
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


def renamed_code(code: str, renamed: dict[str, str]) -> str:
    """Return a built-in finding code under the name that its validator has in this run."""
    validator, dot, rest = code.partition(".")
    return renamed.get(validator, validator) + dot + rest


def _declared_in(modules: list[ModuleType]) -> tuple[Validator, ModuleType | None]:
    """Return the first `validator = Validator(...)` and its module, or the defaults."""
    for module in modules:
        if isinstance(vars(module).get("validator"), Validator):
            return module.validator, module
    return Validator(), None


def _first_line(module: ModuleType) -> str:
    return (inspect.getdoc(module) or "").partition("\n")[0]


def _checks_in_all(modules: list[ModuleType], validator: str, spec: Validator) -> list[Check]:
    return [check for module in modules for check in checks_in(module, validator, spec)]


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
