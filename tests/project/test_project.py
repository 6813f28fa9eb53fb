"""The layout, the catalogue and the docs hold together."""

import ast
from pathlib import Path

import tomli

import gpuvalidate
from gpuvalidate.run.engine.catalog import BUILT_IN, Catalog
from tests.support.twins import codes_with_twins

TOP = Path(__file__).parents[2]


def imports(*folders):
    for file in (file for folder in folders for file in (TOP / folder).rglob("*.py")):
        for statement in ast.walk(ast.parse(file.read_text())):
            if isinstance(statement, ast.Import):
                yield from ((file, alias.name, None) for alias in statement.names)
            elif isinstance(statement, ast.ImportFrom) and not statement.level:
                yield from ((file, statement.module, alias.name) for alias in statement.names)


def test_validators_take_only_public_names_from_the_top_of_the_package():
    for file, module, name in imports("plugins", "suites"):
        if module == "gpuvalidate":
            assert name in gpuvalidate.__all__, file


def test_facts_know_neither_pytest_nor_verdicts():
    for file, module, name in imports("gpuvalidate/node"):
        assert name in ("gpu_subject", "SOME_GPU") or module not in (
            "pytest",
            "gpuvalidate",
            "gpuvalidate.api.findings",
            "gpuvalidate.report.model",
        ), file


def test_every_validator_loads_and_every_check_says_what_it_is_for():
    catalog = Catalog(gpuvalidate.Settings())
    assert ([validator.name for validator in catalog.validators], catalog.broken) == (list(BUILT_IN), {})
    assert all(check.description for check in catalog.checks)


def test_every_code_has_a_node_that_raises_it_and_a_twin_that_does_not():
    assert set(Catalog(gpuvalidate.Settings()).codes) == codes_with_twins()


def test_every_code_has_an_action():
    assert [name for name, code in Catalog(gpuvalidate.Settings()).codes.items() if not code.action] == []


def test_the_wheel_lists_every_package():
    listed = tomli.loads((TOP / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    markers = [file for top in ("gpuvalidate", "plugins", "suites") for file in (TOP / top).rglob("__init__.py")]
    found = {".".join(file.parent.relative_to(TOP).parts) for file in markers}
    assert {name.removeprefix("gpuvalidate.") for name in listed} == {n.removeprefix("gpuvalidate.") for n in found}
