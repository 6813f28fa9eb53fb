"""pytest, and so a site's hooks, are told how each check really ended."""

import ast
import json
import os

import pytest

from tests.support.paths import PROJECT
from tests.support.sites import statuses, validator_directory

ENDINGS = """
run_tests = True
def test_passes(): pass
def test_asserts(): assert 1 == 2
def test_raises(): 1 / 0
def test_blocked(nvml_gpus): pass
@pytest.fixture
def absent(): raise NotApplicable("none here")
def test_needs_what_is_absent(absent): pass
@check()
def faulty(): yield Fault("broken", [], "")
@check()
def warns(): yield Caution("worn", [], "")
@check()
def cannot_look(): raise Unreadable("denied")
@check(scope="container")
def elsewhere(absent): yield Fault("ran", [], "")

@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    report.check, report.raised = item.name, call.excinfo and call.excinfo.typename
    return report

def pytest_runtest_logreport(report):
    import json
    if (report.when == "call" or not report.passed) and "PYTEST_XDIST_WORKER" not in os.environ:
        with open(os.environ["TOLD"], "a") as file:
            print(json.dumps([report.check, f"{report.when} {report.outcome} {report.raised}"]), file=file)
"""
REPORTED_AND_TOLD = {
    "driver.module-loaded": ("failed", "call failed Failed"),
    "acme.test-passes": ("passed", "call passed None"),
    "acme.test-asserts": ("failed", "call failed AssertionError"),
    "acme.test-raises": ("error", "call failed ZeroDivisionError"),
    "acme.test-blocked": ("blocked", "setup failed Failed"),
    "acme.test-needs-what-is-absent": ("skipped", "setup skipped Skipped"),
    "acme.faulty": ("failed", "call failed Failed"),
    "acme.warns": ("warned", "call passed None"),
    "acme.cannot-look": ("error", "call failed Failed"),
    "acme.elsewhere": ("skipped", "setup skipped Skipped"),
}


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sites_hooks_are_told_the_true_outcome(node, validate, tmp_path, workers):
    arguments = [*validator_directory(tmp_path, checks=ENDINGS), "--only=acme,driver.module-loaded", f"-n{workers}"]
    environment = os.environ | {"TOLD": str(tmp_path / "told")}
    outcome = validate(node.installed(), *arguments, installed=True, env=environment)
    told = dict(map(json.loads, (tmp_path / "told").read_text().splitlines()))
    assert {name: (status, told[name]) for name, status in statuses(outcome).items()} == REPORTED_AND_TOLD, outcome
    assert outcome.check("acme.elsewhere")["skip_kind"] == "other-scope"


HOOKS = {
    "fails the report": """
        @pytest.hookimpl(wrapper=True, tryfirst=True)
        def pytest_runtest_makereport(call):
            report = yield
            if call.when == "call":
                report.outcome, report.longrepr = "failed", "too slow"
            return report
    """,
    "raises after the call": """
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_call():
            yield
            raise ValueError("too slow")
    """,
}


@pytest.mark.parametrize("how", HOOKS)
def test_a_check_that_a_hook_fails_does_not_pass(node, validate, tmp_path, how):
    directory = validator_directory(tmp_path, checks="def test_fine(): pass", hooks=HOOKS[how])
    outcome = validate(node.installed(), *directory, "--only=acme")
    assert (outcome.status, "too slow" in outcome.check("acme.test-fine")["reason"]) == (3, True), outcome


def test_only_one_file_uses_private_names_of_pytest():
    files = [file for top in ("gpuvalidate", "plugins", "suites") for file in (PROJECT / top).rglob("*.py")]
    private = []
    for file in (file for file in files if "pytest" in file.read_text()):
        for node in ast.walk(ast.parse(file.read_text())):
            match node:
                case ast.ImportFrom(module=str(name)) | ast.alias(name=name) if name.startswith("_pytest"):
                    private.append(f"{file.name}: {name}")
                case ast.Attribute(value=ast.Name(id="self" | "os")):
                    pass
                case ast.Attribute(attr=name) if name.startswith("_") and not name.endswith("__"):
                    private.append(f"{file.name}: {name}")
    assert set(private) == {"asserts.py: _pytest.assertion", "asserts.py: _saferepr", "asserts.py: _format_assertmsg"}
