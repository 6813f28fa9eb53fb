"""Import a validator's modules. In a site's modules, a failed `assert` explains itself."""

import ast
import contextlib
import fnmatch
import importlib
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

TEST_FILES = ("test_*.py", "*_test.py")  # as in pytest


def import_directory(directory: str, validator: str, notices: list[str]) -> list[ModuleType]:
    """Return a package made of the directory, and then its modules. Add to `notices` what is left out.

    As it is a package, two directories may hold files of one name.
    """
    if not os.path.isdir(directory):
        raise FileNotFoundError(f"{directory} is not a directory")
    name = package_of(validator)
    for earlier in [each for each in sys.modules if each.startswith(f"{name}.")]:
        del sys.modules[earlier]  # of another directory with this name
    _new_package(name, directory)
    return import_tree(name, explain_asserts=True, notices=notices)


def import_file(package: ModuleType, directory: Path, file: Path, notices: list[str]) -> list[ModuleType]:
    """Import a file beneath a package's directory, whatever its name. If it skips itself, say so in `notices`."""
    import pytest  # slow to import, and some commands load no validator

    module, parts = package, file.relative_to(directory).parts
    try:
        for part in parts:
            directory /= part
            module = _import_child(module.__name__, directory)
    except pytest.skip.Exception as skip:
        notices.append(f"the module {'.'.join(parts).removesuffix('.py')} is skipped: {skip.msg}")
        return []
    return [module]


def _import_child(parent: str, path: Path) -> ModuleType:
    """Import a file or directory of a package. One that `import` cannot reach gets a name that it cannot spell."""
    name = f"{parent}.{path.name.removesuffix('.py')}"
    if name.rpartition(".")[0] == parent and path.name != "__init__.py":
        usual = importlib.util.find_spec(name)
        if usual and str(path) in (usual.origin, *(usual.submodule_search_locations or ())):
            return import_module(name, explain_asserts=True)
    name = f"{parent}.<{path.name.replace('.', ' ')}>"
    if name in sys.modules:
        return sys.modules[name]
    if path.is_dir():
        return _new_package(name, str(path))
    loader = _RewritingLoader(name, str(path))
    spec = ModuleSpec(name, loader, origin=str(path))
    spec.has_location = True
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        with _rewriting_asserts(name.partition(".")[0]):
            loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _new_package(name: str, directory: str) -> ModuleType:
    spec = ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = [directory]
    sys.modules[name] = importlib.util.module_from_spec(spec)
    return sys.modules[name]


def is_test_file(path: str) -> bool:
    return any(fnmatch.fnmatch(os.path.basename(path), pattern) for pattern in TEST_FILES)


def package_of(validator: str) -> str:
    return f"gpuvalidate_site_{validator.replace('-', '_')}"


def import_tree(name: str, explain_asserts: bool, notices: list[str]) -> list[ModuleType]:
    """Import a module, or a package and every module beneath it. One that skips itself is named in `notices`."""
    package = import_module(name, explain_asserts)
    children = [f"{name}.{child.name}" for child in pkgutil.iter_modules(getattr(package, "__path__", []))]
    return [package, *_import_each(children, explain_asserts, notices)]


def _import_each(names: list[str], explain_asserts: bool, notices: list[str]) -> list[ModuleType]:
    import pytest  # slow to import, and some commands load no validator

    modules = []
    for name in names:
        try:
            modules += import_tree(name, explain_asserts, notices)
        except pytest.skip.Exception as skip:
            notices.append(f"the module {name.partition('.')[2]} is skipped: {skip.msg}")
    return modules


def import_module(name: str, explain_asserts: bool) -> ModuleType:
    if not explain_asserts:
        return importlib.import_module(name)
    with _rewriting_asserts(name.partition(".")[0]):
        return importlib.import_module(name)


@contextlib.contextmanager
def _rewriting_asserts(package: str) -> Iterator[None]:
    """pytest's own import hook needs a running session, and validators load before there is one."""
    finder = _Finder(package)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _Finder:
    """Gives the source files of one top-level package to the loader that rewrites asserts."""

    def __init__(self, package: str) -> None:
        self.package = package

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] != self.package:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _RewritingLoader(name, spec.loader.path)
        return spec


class _RewritingLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType | None:
        source = self.get_data(self.path)
        if b"assert" not in source:
            return super().get_code(fullname)
        from _pytest.assertion.rewrite import rewrite_asserts

        tree = ast.parse(source, self.path)
        rewrite_asserts(tree, source, self.path)
        for statement in tree.body:
            if isinstance(statement, ast.Import) and statement.names[0].asname == "@pytest_ar":
                statement.names[0].name = "gpuvalidate.run.engine.asserts"
        return compile(tree, self.path, "exec", dont_inherit=True)
