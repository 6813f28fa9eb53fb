"""Find the files of a site's validator that no import has reached, and tell without running them which hold checks."""

import ast
import fnmatch
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

CONFTEST = "conftest.py"
TEST_FILES = ("test_*.py", "*_test.py")  # as in pytest
OPT_IN = "run_tests"  # a module that sets this to True has its tests run beside the validator's checks
FOREIGN_NAMES = {".git", "lost+found", "site-packages", "dist-packages"}
FOREIGN_MARKS = ("pyvenv.cfg", "conda-meta")


class File(NamedTuple):
    directory: Path  # of the package that holds it
    path: Path


def stray_files(
    package: ModuleType, imported: list[ModuleType], others: Collection[str], notices: list[str]
) -> tuple[list[File], list[File]]:
    """Return the package's other files that hold checks, after their conftest.py, and those that may hold tests."""
    known = [vars(module).get("__file__") or "" for module in imported]
    with_checks, tests = [], []
    for directory in map(Path, vars(package).get("__path__", ())):
        for path in python_files(directory, [*others, *known]):
            parts = path.relative_to(directory).parts
            if any(part.startswith(".") for part in parts):  # such as an editor's copy
                if declares_checks(path):
                    notices.append(f"{os.path.join(*parts)} is hidden, so its checks were not run")
            elif declares_checks(path):
                with_checks.append(File(directory, path))
            elif parts == ("__init__.py",) and b"def " in path.read_bytes():
                notices.append("__init__.py is not run. Move its functions to another file")
            elif belongs_to_tests(path) or (len(parts) == 1 and defines_tests(path)):
                tests.append(File(directory, path))
    above_checks = {parent / CONFTEST for file in with_checks for parent in file.path.parents}
    conftests = [test for test in tests if test.path in above_checks]
    return conftests + with_checks, [test for test in tests if test not in conftests]


def python_files(directory: Path, left_out: Collection[str]) -> Iterator[Path]:
    """Yield the Python files at any depth, each once, but not those of an environment or in `left_out`."""
    seen = {os.path.realpath(path) for path in (str(directory), *left_out)}

    def walk(folder: Path) -> Iterator[Path]:
        for path in sorted(folder.iterdir()):
            if os.path.realpath(path) in seen:
                continue
            if path.suffix == ".py" and path.is_file():
                seen.add(os.path.realpath(path))
                yield path
            elif path.is_dir() and not _is_foreign(path):
                seen.add(os.path.realpath(path))
                yield from walk(path)

    return walk(directory)


def _is_foreign(directory: Path) -> bool:
    # A mounted ConfigMap keeps its files in ..data, and links to each.
    if directory.name.startswith("..") or directory.name in FOREIGN_NAMES:
        return True
    return any((directory / mark).exists() for mark in FOREIGN_MARKS)


def is_test_file(path: str) -> bool:
    return any(fnmatch.fnmatch(os.path.basename(path), pattern) for pattern in TEST_FILES)


def belongs_to_tests(path: Path) -> bool:
    """Whether pytest would load this file, by its name."""
    return is_test_file(path.name) or path.name == CONFTEST


def defines_tests(path: Path) -> bool:
    return bool(re.search(rb"(?m)^(def test|class Test)", path.read_bytes()))


def declares_checks(path: Path) -> bool:
    """Whether importing this file may mark a check, or ask for its tests to be run."""
    source = path.read_bytes()
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return b"@check" in source  # then importing it gives the error
    at_the_top = list(_run_on_import(tree))
    assignments = [node for node in at_the_top if isinstance(node, ast.Assign)]
    if f"{OPT_IN} = True" in map(ast.unparse, assignments):
        return True
    imports = [node for node in at_the_top if isinstance(node, (ast.Import, ast.ImportFrom))]
    ours = [alias for statement in imports if _is_ours(statement) for alias in statement.names]
    sites = [alias for statement in imports if getattr(statement, "level", 0) for alias in statement.names]
    if not (ours or sites):
        return False
    names = {"check"} | {alias.asname for alias in ours + sites if alias.name == "check"}
    if belongs_to_tests(path):  # a unit test may mark a sample in its body, and use the site's other decorators
        return not names.isdisjoint(_applied_in(at_the_top))
    # A decorator or a factory from the site's other files may wrap ours.
    wrappers = {alias.asname or alias.name for alias in sites}
    makers = _decorators(at_the_top) + [each.value for each in assignments if isinstance(each.value, ast.Call)]
    return bool(names & _applied_in(list(ast.walk(tree))) or wrappers & _names_in(makers))


def _applied_in(nodes: list[ast.AST]) -> set[str]:
    """Return the names of what these nodes call, or are decorated with."""
    return _names_in([node.func for node in nodes if isinstance(node, ast.Call)] + _decorators(nodes))


def _decorators(nodes: list[ast.AST]) -> list[ast.expr]:
    return [each for node in nodes for each in getattr(node, "decorator_list", ())]


def _run_on_import(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes outside the bodies of functions."""
    yield node
    if not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
        for child in ast.iter_child_nodes(node):
            yield from _run_on_import(child)


def _names_in(callables: list[ast.expr]) -> set[str]:
    """Return each part of the dotted names in expressions such as `gpuvalidate.check(needs=GPU)`."""
    return {part for each in callables for part in ast.unparse(each).partition("(")[0].split(".")}


def _is_ours(statement: ast.Import | ast.ImportFrom) -> bool:
    modules = [getattr(statement, "module", None) or "", *(alias.name for alias in statement.names)]
    return any(module.partition(".")[0] == "gpuvalidate" for module in modules)
