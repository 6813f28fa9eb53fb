"""What a pytest user expects works in a site's validator: alone, in xdist workers and in a team's own pytest."""

import os
import subprocess
import sys

import pytest
from junitparser import JUnitXml

from tests.support.captures import capture, replay
from tests.support.command import run_installed, run_main
from tests.support.sites import statuses, validator_directory

FINE = "@check()\ndef fine():\n    yield Note('fine')\n"
STRICT = {"PYTHONWARNINGS": "error"}

FEATURES = """
run_tests = True

@pytest.mark.skipif(True)
@check()
def skipped():
    yield Fault("ran", [], "")

@pytest.mark.skipif(False)
@check()
def not_skipped():
    yield Note()

@pytest.mark.xfail(reason="known")
@check()
def known_fault():
    yield Fault("known", [], "")

@pytest.mark.xfail(True)
@check()
def healed():
    yield Note()

@pytest.mark.xfail(strict=True, reason="known")
def test_strictly_known():
    pass

@pytest.mark.xfail(raises=KeyError)
def test_known_error():
    {}["key"]

@pytest.mark.xfail(raises=KeyError)
def test_other_than_known():
    assert 1 == 2

def test_gives_up():
    pytest.xfail("not today")

@pytest.mark.parametrize("path", ["/etc", "/No_Such, @dir", pytest.param("/slow", marks=pytest.mark.skip)])
@check()
def present(node, path):
    if not node.stat(path):
        yield Fault(f"{path} is missing", [], "")

@pytest.fixture(params=["a", "A"])
def letter(request):
    return request.param

def test_letter(letter, tmp_path, monkeypatch):
    monkeypatch.setenv("LETTER", letter)
    (tmp_path / "file").write_text(os.environ["LETTER"])
    assert (tmp_path / "file").read_text() == letter

def pytest_generate_tests(metafunc):
    if "number" in metafunc.fixturenames:
        metafunc.parametrize("number", [1])

class TestDisk:
    @pytest.fixture
    def used(self):
        return "95%"

    def test_room(self, used, number):
        assert used == "5%"

def pytest_runtest_setup(item):
    if "by-hook" in item.name:
        pytest.skip("the hook was called")

@check()
def by_hook():
    yield Fault("ran", [], "")
"""
STATUSES = {
    "acme.skipped": "skipped",
    "acme.not-skipped": "passed",
    "acme.known-fault": "skipped",
    "acme.healed": "passed",
    "acme.test-strictly-known": "failed",
    "acme.test-known-error": "skipped",
    "acme.test-other-than-known": "failed",
    "acme.test-gives-up": "skipped",
    "acme.present[/etc]": "passed",
    "acme.present[/no-such-dir]": "failed",
    "acme.present[/slow]": "skipped",
    "acme.test-letter[a]": "passed",
    "acme.test-letter[a-2]": "passed",
    "acme.testdisk-test-room[1]": "failed",
    "acme.by-hook": "skipped",
}


@pytest.fixture
def bare(node):
    node.write("/etc/hostname", "gpu-7")
    return node


def team_pytest(directory, options, *more):
    directory.mkdir(exist_ok=True)
    option = "--gpuvalidate=" + " ".join(map(str, options))
    command = [sys.executable, "-m", "pytest", "-p", "gpuvalidate.pytest_plugin", option, "--strict-markers", *more]
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True, env=os.environ | STRICT)
    return done.stdout + done.stderr


@pytest.mark.parametrize("workers", [0, 2])
def test_marks_cases_fixtures_and_hooks(bare, validate, tmp_path, workers):
    (temporary := tmp_path / "tmp").mkdir()
    arguments = [*validator_directory(tmp_path, checks=FEATURES), "--only=acme", "--junit-xml", tmp_path / "j.xml"]
    environment = os.environ | STRICT | {"TMPDIR": str(temporary)}
    outcome = validate(bare, *arguments, "-n", workers, installed=True, env=environment)
    assert (statuses(outcome), outcome.report["problems"], outcome.log) == (STATUSES, [], ""), outcome
    assert outcome.check("acme.known-fault")["reason"] == "expected to fail: known"
    assert outcome.finding("acme.testdisk-test-room[1]")["evidence"][0] == "assert '95%' == '5%'"
    cases = {case.name: case for suite in JUnitXml.fromfile(str(tmp_path / "j.xml")) for case in suite}
    assert cases["acme.present[/etc]"].is_passed
    assert cases["acme.present[/no-such-dir]"].result[0].message == "/No_Such, @dir is missing"
    assert list(temporary.iterdir()) == []


@pytest.mark.parametrize("workers", [0, 2])
def test_the_same_in_a_teams_pytest(bare, tmp_path, workers):
    options = ["--host-root", bare.root, "--only=acme", *validator_directory(tmp_path, checks=FEATURES)]
    text = team_pytest(tmp_path / "team", options, f"-n{workers}")
    assert "4 failed, 4 passed, 3 skipped, 3 xfailed, 1 xpassed" in text, text
    assert "assert '95%' == '5%'" in text


def test_a_teams_pytest_refuses_an_option_whose_checks_are_left_out(bare, tmp_path):
    text = team_pytest(tmp_path / "team", ["--host-root", bare.root, "--only=glibc", "--load-test=1s"])
    assert "--load-test gets no answer" in text, text


def test_a_whole_run_uses_nothing_deprecated(node, validate):
    outcome = validate(node.healthy(gpus=1), installed=True, env=os.environ | STRICT)
    assert (outcome.status, outcome.log) == (0, ""), outcome


CASES = """
@pytest.mark.parametrize("disk", ["sd_A", pytest.param("sdb", marks=pytest.mark.slow)])
def test_disk(disk):
    assert disk != "sdb"
"""


@pytest.mark.parametrize(
    ("arguments", "ran", "status"),
    [
        ("--only acme.test_disk", ["sd-a", "sdb"], 1),
        ("--only acme.test_disk[sd_A]", ["sd-a"], 0),
        ("--only acme --skip acme.test-disk[sdb]", ["sd-a"], 0),
        ("-k test_disk[sd_A]", ["sd-a"], 0),
        ("-m slow", ["sdb"], 1),
        ("--only acme --findings acme.test-disk=warn", ["sd-a", "sdb"], 0),
        ("--only acme --findings acme.test-disk[sd-a]=warn", ["sd-a", "sdb"], 1),
    ],
)
def test_a_case_is_selected_by_its_id(bare, validate, tmp_path, arguments, ran, status):
    outcome = validate(bare, *validator_directory(tmp_path, test_disks=CASES), *arguments.split())
    assert (list(statuses(outcome)), outcome.status) == ([f"acme.test-disk[{case}]" for case in ran], status), outcome


@pytest.mark.parametrize("arguments", ["--skip acme.test-disk[sdc]", "--skip acme.test-disk[sdc] -n 2", "-m slwo"])
def test_an_unknown_case_or_marker_is_refused(bare, validate, tmp_path, arguments):
    outcome = validate(bare, *validator_directory(tmp_path, test_disks=CASES), *arguments.split())
    assert (outcome.status, "unknown" in outcome.log) == (2, True), outcome


def test_a_failed_assert_is_a_cause_and_replays(bare, tmp_path):
    text = "def test_scratch(node):\n    assert node.value('/etc/hostname') == 'gpu-8'\n"
    directory = validator_directory(tmp_path, checks=text)
    outcome = replay(capture(bare, tmp_path / "c", *directory, "--only=acme"), *directory)
    assert (outcome.status, outcome.codes) == (1, ["acme.test-scratch"]), outcome
    assert outcome.causes[0]["evidence"][0] == "assert 'gpu-7' == 'gpu-8'"
    assert f"{tmp_path}/acme/checks.py:5" in outcome.causes[0]["evidence"][-1]


def test_a_test_that_gives_no_verdict_is_undecided_and_the_others_run(bare, validate, tmp_path):
    text = """
        def test_false(): return False
        def test_error(): 1 / 0
        def test_exit(): pytest.exit("enough")
        @pytest.mark.skipif("1 +")
        def test_mark_with_a_typo(): pass
        def test_generator(): yield
        @pytest.mark.parametrize("typo", [1])
        def test_uncollectable(): pass
        @pytest.mark.parametrize("crash", [True, False])
        def test_crash(crash): crash and os.abort()
        import unittest
        class Disks(unittest.TestCase):
            def test_room(self): pass
        class TestWithConstructor:
            def __init__(self, size): pass
            def test_room(self): pass
        def test_fail(): pytest.fail("no")
    """
    found = statuses(validate(bare, *validator_directory(tmp_path, checks=text), "--only=acme"))
    assert (found.pop("acme.test-crash[false]"), found.pop("acme.test-fail")) == ("passed", "failed")
    assert list(found.values()) == ["error"] * 9


@pytest.mark.parametrize("workers", [0, 2])
def test_a_fixture_that_fails_in_its_teardown_does_not_pass(bare, validate, tmp_path, workers):
    text = """
        @pytest.fixture
        def no_errors_afterwards():
            yield
            assert False, "an error was logged"
        def test_copy(no_errors_afterwards): pass
    """
    outcome = validate(bare, *validator_directory(tmp_path, checks=text), "--only=acme", f"-n{workers}")
    assert (outcome.status, statuses(outcome)) == (3, {"acme.test-copy": "error"})
    assert "teardown: AssertionError: an error was logged" in outcome.report["problems"][0]


@pytest.mark.parametrize("workers", [0, 2])
def test_the_filterwarnings_mark_is_obeyed(bare, validate, tmp_path, workers):
    text = """
        import warnings
        @pytest.mark.filterwarnings("error")
        def test_strict(): warnings.warn("worn")
        @pytest.mark.filterwarnings("always")
        def test_lenient(): warnings.warn("only worn")
    """
    outcome = validate(bare, *validator_directory(tmp_path, checks=text), "--only=acme", f"-n{workers}")
    assert statuses(outcome) == {"acme.test-strict": "error", "acme.test-lenient": "passed"}
    assert "only worn" in outcome.log


def test_a_repair_that_raises_is_undecided_and_the_checks_run(bare, validate, tmp_path):
    text = "def repair(node, settings):\n    yield 'mounted'\n    1 / 0\nvalidator = Validator(repair=repair)\n" + FINE
    outcome = validate(bare, *validator_directory(tmp_path, checks=text), "--only=acme", "--fix")
    assert (outcome.status, statuses(outcome)) == (3, {"acme.fine": "passed", "acme.repair": "error"})
    assert outcome.report["repairs"] == ["mounted"]


def test_each_test_file_has_its_own_fixtures_and_marks_and_all_have_those_of_conftest(bare, validate, tmp_path):
    text = "@pytest.fixture\ndef own(): return '{0}'\ndef test_{0}(own, shared): assert (own, shared) == ('{0}', 1)\n"
    directory = validator_directory(
        tmp_path,
        conftest="@pytest.fixture\ndef shared(): return 1\n",
        test_a=text.format("a"),
        test_b=text.format("b"),
        test_c="pytestmark = pytest.mark.skip\ndef test_c(): assert False\n",
    )
    assert list(statuses(validate(bare, *directory, "--only=acme")).values()) == ["passed", "passed", "skipped"]


def test_unit_tests_beside_checks_are_named_and_not_run(bare, validate, tmp_path):
    unit_tests = "@pytest.fixture(autouse=True)\ndef mock(): 1 / 0\ndef test_fine(): assert False\n"
    directory = validator_directory(tmp_path, checks=FINE, test_checks=unit_tests)
    outcome = validate(bare, *directory, "--only=acme")
    assert (outcome.status, statuses(outcome)) == (0, {"acme.fine": "passed"}), outcome
    (notice,) = outcome.report["notices"]
    assert "test_checks.py were not run: test_fine" in notice
    assert notice in run_main("list", *directory).text


def test_tests_in_a_plain_subdirectory_run_and_its_scripts_do_not(bare, validate, tmp_path):
    directory = validator_directory(tmp_path, test_top="def test_top(): pass\n")
    (storage := tmp_path / "acme/site/storage").mkdir(parents=True)
    (storage / "conftest.py").write_text("import pytest\n@pytest.fixture\ndef free(): return 0\n")
    (storage / "test_room.py").write_text("def test_room(free): assert free\n")
    (storage / "script.py").write_text("1 / 0\n")
    outcome = validate(bare, *directory, "--only=acme")
    assert (outcome.status, statuses(outcome)) == (1, {"acme.test-top": "passed", "acme.test-room": "failed"}), outcome


def test_files_that_are_not_loaded_are_named(bare, validate, tmp_path):
    directory = validator_directory(tmp_path, checks=FINE, __init__="def test_never(): 1 / 0\n")
    (tmp_path / "acme/tests").mkdir()
    (tmp_path / "acme/tests/test_checks.py").write_text("import not_on_this_node\n")
    outcome = validate(bare, *directory, "--only=acme")
    assert (outcome.status, statuses(outcome)) == (0, {"acme.fine": "passed"}), outcome
    init_file, unit_tests = outcome.report["notices"]
    assert "__init__.py is not run" in init_file
    assert unit_tests.endswith("tests/test_checks.py")


def test_an_imported_test_runs_once(bare, validate, tmp_path):
    (library := tmp_path / "library").mkdir()
    (library / "acme_shared.py").write_text("def test_shared(): assert False\n")
    directory = validator_directory(
        tmp_path,
        test_a="from acme_shared import test_shared\nfrom .test_b import test_own\n",
        test_b="@pytest.fixture\ndef own(): return 1\ndef test_own(own): assert own\n",
    )
    search_path = os.pathsep.join(filter(None, [str(library), os.environ.get("PYTHONPATH")]))
    outcome = validate(bare, *directory, "--only=acme", installed=True, env=os.environ | {"PYTHONPATH": search_path})
    assert statuses(outcome) == {"acme.test-shared": "failed", "acme.test-own": "passed"}, outcome


def test_a_module_that_skips_itself_is_named_and_the_others_run(bare, validate, tmp_path):
    directory = validator_directory(
        tmp_path, test_a="pytest.importorskip('not_on_this_node')\n", test_b="def test_b(): assert False\n"
    )
    outcome = validate(bare, *directory, "--only=acme")
    assert (outcome.status, statuses(outcome)) == (1, {"acme.test-b": "failed"}), outcome
    (notice,) = outcome.report["notices"]
    assert "test_a is skipped: could not import 'not_on_this_node'" in notice


def test_a_validator_whose_modules_all_skip_is_undecided(bare, validate, tmp_path):
    directory = validator_directory(tmp_path, checks="pytest.importorskip('not_on_this_node')\n" + FINE)
    outcome = validate(bare, *directory, "--only=acme")
    assert outcome.status == 3
    assert "not_on_this_node" in str(outcome.report)


def test_a_helper_that_is_named_like_a_test_does_not_hide_its_files_fixtures(bare, validate, tmp_path):
    directory = validator_directory(
        tmp_path,
        helpers="def test_connection(host): return True\n@pytest.fixture\ndef server(): return 'nfs1'\n",
        checks="@check()\ndef nfs(server):\n    yield Note(server)\n",
    )
    outcome = validate(bare, *directory, "--only=acme")
    assert (outcome.status, statuses(outcome)) == (0, {"acme.nfs": "passed"}), outcome


def test_a_check_gets_the_fixture_of_its_own_file(bare, validate, tmp_path):
    text = (
        "@pytest.fixture\ndef own(): return '{0}'\n@check()\ndef {0}(own):\n    assert own == '{0}'\n    yield Note()\n"
    )
    directory = validator_directory(tmp_path, a=text.format("a"), b=text.format("b"))
    assert statuses(validate(bare, *directory, "--only=acme")) == {"acme.a": "passed", "acme.b": "passed"}


def test_a_check_in_a_test_class_is_refused(bare, validate, tmp_path):
    method = "class TestDisk:\n    @check()\n    def test_room(self):\n        yield Fault('full', [], '')\n"
    outcome = validate(bare, *validator_directory(tmp_path, checks=FINE + method), "--only=acme")
    assert outcome.status == 3
    assert "TestDisk.test_room is a method" in str(outcome.report)


def test_hooks_of_the_whole_session_are_called_unless_the_validator_is_skipped(bare, validate, tmp_path):
    hooks = f"""
        def note(word): print(word, file=open("{tmp_path}/called", "a"), flush=True)
        def pytest_configure(config): note("configure")
        def pytest_sessionfinish(): note("finish")
        def pytest_collection_modifyitems(items):
            for item in items: item.add_marker("added")
    """
    directory = validator_directory(tmp_path, checks=FINE, hooks=hooks)
    validate(bare, *directory, "--only=driver.module-loaded")
    assert not (tmp_path / "called").exists()
    assert validate(bare, *directory, "--only=acme", "-m", "added").status == 0
    assert (tmp_path / "called").read_text().split() == ["configure", "finish"]


@pytest.mark.parametrize(
    "hook", ["configure(): 1 / 0", "configure(typo): pass", "collection_modifyitems(): 1 / 0", "sessionfinish(): 1 / 0"]
)
def test_a_hook_that_fails_is_its_validators_error(bare, validate, tmp_path, hook):
    bad = validator_directory(tmp_path, "bad", checks=f"{FINE}def pytest_{hook}\n")
    outcome = validate(bare, *bad, *validator_directory(tmp_path, checks=FINE), "--only=acme,bad")
    assert (outcome.status, statuses(outcome)["acme.fine"]) == (3, "passed"), outcome
    assert "a pytest hook of the validator failed" in outcome.check("bad.load")["reason"]


OWN_NAMES = """
@pytest.fixture
def driver(): return "theirs"
@pytest.fixture
def nvml(): return "theirs"

@pytest.mark.parametrize("module", ["theirs"])
def test_gpus(nvml_gpus, driver, nvml, module):
    assert (driver, nvml, module) == ("theirs",) * 3
    assert [(gpu.index, isinstance(gpu, Gpu)) for gpu in nvml_gpus] == [(0, True)]
"""


def test_a_site_gets_the_gpus_although_its_fixtures_have_the_names_of_ours(node, validate, tmp_path):
    outcome = validate(node.healthy(gpus=1), *validator_directory(tmp_path, checks=OWN_NAMES), "--only=acme")
    assert statuses(outcome) == {"acme.test-gpus[theirs]": "passed"}, outcome


def test_a_test_of_the_gpus_is_blocked_by_our_cause_even_if_it_is_expected_to_fail(node, validate, tmp_path):
    text = "def test_one(nvml_gpus): pass\n@pytest.mark.xfail(strict=True)\ndef test_two(nvml_gpus): pass\n"
    outcome = validate(node.installed(), *validator_directory(tmp_path, checks=text), "--only=acme")
    assert (outcome.codes, list(statuses(outcome).values())) == (["driver.module-not-loaded"], ["blocked"] * 2), outcome


def test_a_teams_fixtures_do_not_replace_ours(node, tmp_path):
    (team := tmp_path / "team").mkdir()
    fixtures, _, test = OWN_NAMES.partition("\n\n")
    (team / "conftest.py").write_text(f"import pytest\n{fixtures}")
    (team / "test_own.py").write_text(f"import pytest\nfrom gpuvalidate import Gpu\n{test}")
    text = team_pytest(team, ["--host-root", node.healthy(gpus=1).root, "--only=driver.nvml"])
    assert "2 passed" in text, text


@pytest.mark.parametrize("workers", [0, 2])
def test_nothing_is_written_beside_a_sites_files_and_none_around_them_is_read(bare, validate, tmp_path, workers):
    directory = validator_directory(tmp_path, checks="def test_late():\n    from .lib import late\n    assert late\n")
    (tmp_path / "acme/lib").mkdir()
    (tmp_path / "acme/lib/late.py").touch()
    (tmp_path / "acme/pytest.ini").write_text("[pytest]\npython_functions = other")
    (tmp_path / "conftest.py").write_text("raise SystemExit(9)")
    before = set((tmp_path / "acme").rglob("*"))
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTEST_PLUGINS": "no_such_plugin"}
    outcome = validate(bare, *directory, "--only=acme", f"-n{workers}", installed=True, env=environment, cwd=tmp_path)
    assert statuses(outcome) == {"acme.test-late": "passed"}, outcome
    assert "acme.test-late" in run_installed("list", *directory, env=environment, cwd=tmp_path).text
    assert set((tmp_path / "acme").rglob("*")) == before


def test_a_fixtures_warning_ends_the_check_that_owns_it(bare, validate, tmp_path):
    text = """
        @pytest.fixture
        def disk(): raise Missing(Caution("no disk", [], "", Code("acme.no-disk", "")))
        @check(owns=["acme.no-disk"])
        def owner(disk): yield Fault("ran", [], "")
        @check()
        def user(disk): yield Fault("ran", [], "")
    """
    outcome = validate(bare, *validator_directory(tmp_path, checks=text), "--only=acme")
    assert statuses(outcome) == {"acme.owner": "warned", "acme.user": "skipped"}, outcome


def test_a_test_that_a_teams_ini_file_hides_is_not_dropped(bare, tmp_path):
    options = ["--host-root", bare.root, "--only=acme", *validator_directory(tmp_path, checks="def test_a(): pass")]
    text = team_pytest(tmp_path / "team", options, "-opython_functions=other")
    assert "1 failed" in text and "pytest cannot collect it" in text, text


@pytest.mark.parametrize(("more", "imported"), [([], False), (["--skip=load.nccl"], True)])
def test_a_run_imports_the_load_test_only_if_it_has_use_for_it(bare, validate, tmp_path, more, imported):
    text = f"import sys\ndef test_it(): assert ('gpuvalidate.suites.load' in sys.modules) is {imported}"
    outcome = validate(bare, *validator_directory(tmp_path, checks=text), "--only=acme", *more, installed=True)
    assert outcome.status == 0, outcome


@pytest.mark.parametrize("workers", [0, 2])
def test_cases_from_an_iterator_all_run(bare, validate, tmp_path, workers):
    text = "@pytest.mark.parametrize('size', map(int, '10'))\ndef test_disk(size): assert size\n"
    outcome = validate(bare, *validator_directory(tmp_path, checks=text), "--only=acme", f"-n{workers}")
    assert statuses(outcome) == {"acme.test-disk[1]": "passed", "acme.test-disk[0]": "failed"}, outcome


def test_cases_are_made_once_and_never_for_a_unit_test(bare, validate, tmp_path):
    hook = f"def pytest_generate_tests(metafunc): open('{tmp_path}/made', 'a').write(metafunc.function.__name__)\n"
    directory = validator_directory(tmp_path, checks=hook + FINE, test_checks=hook + "def test_unit(): pass")
    assert (validate(bare, *directory, "--only=acme").status, (tmp_path / "made").read_text()) == (0, "fine")


def test_a_session_fixture_beside_a_check_is_set_up_once(bare, validate, tmp_path):
    lock = f"@pytest.fixture(scope='session')\ndef lock(): os.mkdir('{tmp_path}/lock')\n"
    own = "@pytest.fixture\ndef own(): return '{0}'\n@check()\ndef {0}(lock, own): assert own == '{0}'\n"
    directory = validator_directory(
        tmp_path, a=lock + own.format("a"), b=own.format("b"), c="from .a import lock\n" + own.format("c")
    )
    outcome = validate(bare, *directory, "--only=acme")
    assert statuses(outcome) == dict.fromkeys(["acme.a", "acme.b", "acme.c"], "passed"), outcome


def test_an_assert_that_cannot_fail_is_warned_of(bare, validate, tmp_path):
    directory = validator_directory(tmp_path, checks="def test_it(): assert (False, 'missing')")
    assert "assertion is always true" in validate(bare, *directory, "--only=acme", installed=True).log


def test_a_sites_hook_can_explain_a_comparison(bare, validate, tmp_path):
    hook = "def pytest_assertrepr_compare(left): return [f'only {left} disks']"
    directory = validator_directory(tmp_path, conftest=hook, test_disks="def test_it(): assert 1 == 2")
    assert validate(bare, *directory, "--only=acme").causes[0]["evidence"][0] == "assert only 1 disks"


def test_a_teams_pytest_shows_no_secret_of_a_check_and_all_of_its_own_tests(bare, tmp_path):
    (tmp_path / "password").write_text("hunter2")
    text = f"""
        @pytest.fixture
        def password():
            with open("{tmp_path}/password") as file:
                yield file.read()
            assert False, ["hunter" + "2"]
        def test_argument(password): assert password.startswith("x")
        def test_message(settings): assert False, [settings.site["token"], "x" * 300]
        def test_error(settings): int(settings.site["token"])
    """
    options = ["--host-root", bare.root, "--only=acme", "--site=token=hunter3"]
    (team := tmp_path / "team").mkdir()
    (team / "test_own.py").write_text("def test_own(): assert ['a'] == ['B'.lower()], {'k'.upper(): 1}")
    text = team_pytest(team, options + validator_directory(tmp_path, checks=text))
    assert ("4 failed, 1 error" in text, "hunter" in text) == (True, False), text
    assert "{'K': 1}" in text and "assert ['a'] == ['b']" in text, text


def test_a_file_that_is_hidden_from_pytest_runs_its_checks_and_not_its_tests(bare, validate, tmp_path):
    directory = validator_directory(tmp_path, checks="__test__ = False\nrun_tests = True\ndef test_it(): pass\n" + FINE)
    assert statuses(validate(bare, *directory, "--only=acme")) == {"acme.fine": "passed"}
