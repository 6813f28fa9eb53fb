"""No check that a site wrote is dropped in silence: it runs, or the run says why it cannot."""

import pytest

from gpuvalidate.run.engine.site import load_site
from tests.support.sites import IMPORTS, statuses, validator_directory

FINE = "@check()\ndef fine():\n    yield Note()\n"
BODY = "def bad():\n    yield Fault('bad', [], '')\n"
BAD = f"{IMPORTS}@check()\n{BODY}"
FACTORY = f"{IMPORTS}def make():\n @check()\n def bad(): yield Fault('bad', [], '')\n return bad\n"
NEVER = "raise SystemExit('this file must not run')\n"


@pytest.fixture
def run(node, validate, tmp_path):
    """Validates with a passing check and these further files."""
    node.write("/etc/hostname", "gpu-7")

    def with_files(files, *arguments):
        directory = validator_directory(tmp_path, checks=FINE)
        for name, text in files.items():
            (path := tmp_path / "acme" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return validate(node, *directory, "--only=acme", *arguments)

    return with_files


RUN = {
    "subdirectory": {"sub/a.py": BAD},
    "dots": {"checks.v2.py": f"from . import checks\n{BAD}"},
    "deep": {"conf.d/x y/a.py": f"from ...checks import fine\n{BAD}"},
    "beside a module of its name": {"checks/a.py": BAD},
    "behind a package of its name": {"a.py": BAD, "a/__init__.py": ""},
    "in __init__": {"__init__.py": BAD},
    "alias": {"sub/a.py": f"from gpuvalidate import Fault, check as c\n@c()\n{BODY}"},
    "attribute": {"sub/a.py": f"import gpuvalidate as gv\nFault = gv.Fault\n@gv.check()\n{BODY}"},
    "own decorator": {
        "h.py": f"{IMPORTS}ours = check()\n",
        "sub/a.py": f"{IMPORTS}from ..h import ours\n@ours\n{BODY}",
    },
    "factory": {
        "h.py": FACTORY,
        "a.py": "from .h import make\nbad = make()\n",
    },
    "only the site's imports": {
        "h.py": f"{IMPORTS}ours = check()\n",
        "sub/a.py": f"from ..h import Fault, ours\n@ours\n{BODY}",
    },
    "factory in a subdirectory": {"sub/a.py": f"{FACTORY}bad = make()"},
    "imported factory in a subdirectory": {
        "h.py": FACTORY,
        "sub/a.py": "from ..h import make\nbad = make()\n",
    },
    "conftest": {
        "sub/conftest.py": f"{IMPORTS}@pytest.fixture\ndef own(): return 1\n",
        "sub/a.py": BAD.replace("bad()", "bad(own)"),
    },
    "beside a suite": {"a.py": f"{BAD}validator = Validator(suite='gpuvalidate_site_acme.checks')\n"},
}


@pytest.mark.parametrize("place", RUN)
def test_a_check_runs_wherever_it_is(run, place):
    outcome = run(RUN[place])
    assert statuses(outcome) == {"acme.fine": "passed", "acme.bad": "failed"}, outcome


def test_plain_tests_run_in_a_file_with_dots_in_its_name(run):
    outcome = run({"checks.py": "def test_fine(): pass\n", "more.v2.py": "def test_bad(): assert False\n"})
    assert statuses(outcome) == {"acme.test-fine": "passed", "acme.test-bad": "failed"}, outcome


def test_a_package_that_an_entry_point_names_has_the_checks_of_its_files(tmp_path, monkeypatch):
    (package := tmp_path / "acme_of_an_entry_point").mkdir()
    for name, text in {"__init__": IMPORTS + FINE, "more": BAD, "script": NEVER}.items():
        (package / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    assert [check.id for check in load_site("acme", package.name).checks] == ["acme.fine", "acme.bad"]


def test_helpers_environments_and_unit_tests_do_not_run(run, tmp_path):
    files = {
        "tools/deploy.py": f"import subprocess\nfrom gpuvalidate import Root\nsubprocess.run('x', check=True)\n{NEVER}",
        "tools/python2.py": "print 'x'\n",
        "tests/test_checks.py": f"{IMPORTS}{NEVER}def test_it():\n    @check()\n    def sample(): pass\n",
        "tests/test_more.py": f"{IMPORTS}{NEVER}from .helpers import slow\n@slow\ndef test_it(): pass\n",
        "tests/helpers.py": f"from ..checks import fine\n{NEVER}def slow(test):\n    return list(fine())\n",
        "env/pyvenv.cfg": "",
        "env/lib/a.py": BAD,
        ".ipynb_checkpoints/a.py": BAD,
        "other/a.py": BAD,
    }
    outcome = run(files, "--check-dirs", tmp_path / "acme/other")
    assert (outcome.status, statuses(outcome)) == (0, {"acme.fine": "passed"}), outcome
    assert ".ipynb_checkpoints/a.py is hidden" in outcome.report["notices"][0]


REFUSED = {
    "method": ("class Disk:\n    @check()\n    def room(self): yield\n", "Disk.room is a method"),
    "same name": (f"@check()\n{BODY}@check()\n{BODY}", "check bad cannot run"),
    "hidden by a decorator": (f"@(lambda function: lambda: function())\n@check()\n{BODY}", "check bad cannot run"),
    "syntax": ("@check()\ndef (", "SyntaxError"),
    "async": (f"@check()\nasync {BODY}", "cannot be async"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_a_check_that_cannot_run_is_named(run, kind):
    text, reason = REFUSED[kind]
    outcome = run({"sub/a.py": IMPORTS + text})
    assert (outcome.status, reason in outcome.report["problems"][0]) == (3, True), outcome


def test_what_a_check_returns_counts(run):
    returned = {
        "Fault('a', [], '')": "failed",
        "Caution('b', [], '')": "warned",
        "[Note(), Fault('c', [], '')]": "failed",
        "[]": "passed",
        "False": "error",
        "''": "error",
    }
    text, expected = IMPORTS, {"acme.fine": "passed"}
    for number, (value, status) in enumerate(returned.items()):
        text += f"@check()\ndef plain{number}(): return {value}\n"
        text += f"@check()\ndef generator{number}():\n    yield Note()\n    return {value}\n"
        expected |= {f"acme.plain{number}": status, f"acme.generator{number}": status}
    assert statuses(run({"a.py": text})) == expected
