"""Import a validator's modules. In a site's modules, a failed `assert` explains itself as it does in pytest."""

import ast
import contextlib
import fnmatch
import glob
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
    """Import every module in a directory, and add to `notices` what is left out.

    The directory becomes a package, so two directories may hold files of one name.
    """
    if not os.path.isdir(directory):
        raise FileNotFoundError(f"{directory} is not a directory")
    spec = ModuleSpec(_package_of(validator), None, is_package=True)
    spec.submodule_search_locations = [directory]
    for earlier in [name for name in sys.modules if name.startswith(f"{spec.name}.")]:
        del sys.modules[earlier]  # of another directory with this name
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    init_file = Path(directory, "__init__.py")
    if init_file.is_file() and b"def " in init_file.read_bytes():
        notices.append("__init__.py is not run. Move its functions to another file")
    return import_tree(spec.name, explain_asserts=True, notices=notices)[1:]


def loose_test_files(directory: str) -> list[str]:
    """Return the test files that import_directory misses, because a directory above them has no __init__.py."""
    loose = []
    for path in map(Path, sorted(glob.glob("*/**/*.py", root_dir=directory, recursive=True))):
        in_package = all(Path(directory, parent, "__init__.py").exists() for parent in path.parents[:-1])
        is_wanted = is_test_file(path.name) or path.name == "conftest.py"
        if is_wanted and not in_package and "site-packages" not in path.parts:
            loose.append(str(path))
    return loose


def import_files(files: list[str], validator: str, notices: list[str]) -> list[ModuleType]:
    """Import more files of a directory that import_directory has imported."""
    names = [".".join([_package_of(validator), *Path(file).with_suffix("").parts]) for file in files]
    return _import_each(names, explain_asserts=True, notices=notices)


def is_test_file(path: str) -> bool:
    return any(fnmatch.fnmatch(os.path.basename(path), pattern) for pattern in TEST_FILES)


def _package_of(validator: str) -> str:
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
        return compile(tree, self.path, "exec", dont_inherit=True)
