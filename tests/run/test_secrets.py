"""No value of a setting or a variable, and no part of a person's name, leaves by accident."""

import json

import pytest

from gpuvalidate.node.probes.nvml import program_name
from tests.support.captures import capture, content, replay, save
from tests.support.command import run_main
from tests.support.nvidia_files import SOUND
from tests.support.sites import statuses, validator_directory

SECRET = "hunter2Hunter2"


@pytest.fixture
def bare(node):
    node.write("/etc/hostname", "gpu-7")
    return node


@pytest.mark.parametrize(
    ("way", "text"),
    [
        ("variable", f"auth=Bearer {SECRET}"),
        ("variable", f"auth=Basic {SECRET}=="),
        ("variable", f"auth=Basic {SECRET}="),
        ("flag", f"auth=a,{SECRET}"),
        ("flag", SECRET),
        ("unquoted", f"auth=Bearer {SECRET}"),
        ("unquoted", f"auth=Bearer -{SECRET}"),
        ("config", f"site: auth=Bearer {SECRET}"),
        ("config", f"wait: 10m\n  token={SECRET}"),
        ("config", f"scope: {SECRET}"),
        ("config", f"findings: [{SECRET}]"),
    ],
)
def test_an_error_does_not_quote_a_setting(bare, validate, tmp_path, monkeypatch, way, text):
    (tmp_path / "c.yaml").write_text(text)
    ways = {
        "flag": ["--site", text],
        "unquoted": ["--site", *text.split()],
        "config": ["--config", tmp_path / "c.yaml"],
    }
    if way == "variable":
        monkeypatch.setenv("GPUVALIDATE_SITE", text)
    outcome = validate(bare, *ways.get(way, []))
    assert (outcome.status, "hunter" in f"{outcome}{outcome.report}".lower()) == (2, False), outcome


CARELESS = """
run_tests = True
def test_in(): assert "X" in os.environ
def test_get(): assert os.environ.get("X")
def test_values(): assert "X" in " ".join(os.environ.values())
def test_diff(): assert dict(os.environ) == {}
def test_message(): assert False, os.environ
def test_fail(): pytest.fail(str(dict(os.environ)))
def test_one(): assert os.environ["OTHER"] == "x"
def test_settings(settings): assert settings.site.get("x")
def test_token(settings): assert settings.site["token"] == "x"
def test_error(settings): int(settings.site["token"])
def test_count(): assert len("ab") == 3
@pytest.fixture
def afterwards():
    yield
    int(os.environ["OTHER"])
def test_teardown(afterwards): pass
@fact
def ask(root: Root, token: str) -> int:
    return 200
@check()
def service(node, settings):
    yield Note(str(ask(node, "Bearer " + settings.site["token"])))
"""


def test_a_sites_asserts_and_exceptions_keep_other_values_out(bare, validate, tmp_path, monkeypatch):
    monkeypatch.setenv("OTHER", f"{SECRET}-variable")
    monkeypatch.setenv("SHORT", "hunter")
    site = [*validator_directory(tmp_path, checks=CARELESS), "--only=acme,bad", f"--site=token={SECRET}-setting"]
    site += validator_directory(tmp_path, "bad", checks="int(os.environ['OTHER'])")
    outcome = validate(bare, *site, "--log-level=debug")
    assert (len(outcome.causes), "hunter" in f"{outcome}{outcome.report}") == (10, False), outcome
    assert outcome.finding("acme.test-count")["evidence"][0] == "assert 2 == 3"
    assert outcome.finding("acme.test-token")["evidence"][0] == "assert '<site.token>' == 'x'"
    path = capture(bare, tmp_path / "c", *site)
    assert "hunter" not in json.dumps(content(path))
    assert statuses(replay(path, *site)) == statuses(outcome)
    assert statuses(replay(path, *site, "--site=token=another"))["acme.service"] == "skipped"


def test_a_failed_assert_shows_nothing_on_the_way_to_its_result(bare, validate, tmp_path):
    (tmp_path / "netrc").write_text(f"machine bmc\npassword {SECRET}\n")
    text = f"""
        run_tests = True
        def read(): return open("{tmp_path}/netrc").read()
        def test_where(): assert read().startswith("x")
        def test_not(): assert not read()
        def test_compared(): assert len(read().split()) == 3 or read() == ""
        def test_mixed(): assert len(read()) == 3 or not read(), "95% wrong"
        def test_message(): assert False, {{"password": read()}}
        def test_argument(): assert read().split()[-1].startswith("x")
        def test_chained(): assert 1 < len(read()) < 3
        def test_path(): assert os.path.exists("/no/such")
        def test_quoted():
            try: test_not()
            except AssertionError as error: pytest.fail(f"no: {{error!r}}")
        def test_own_words(): pytest.fail("BMC: assert event")
        @pytest.fixture
        def checked(): assert "x" in read().split()
        def test_fixture(checked): pass
        @check()
        def wrapped():
            try: test_not()
            except AssertionError as error: raise NotApplicable(f"gave up: {{error}}")
    """
    site = [*validator_directory(tmp_path, checks=text), "--only=acme,bad,hook,mend"]
    failing = f"assert open('{tmp_path}/netrc').read() == 'x'"
    outside_a_test = f"""
        def test_it(): pass
        def pytest_sessionstart(): {failing}
    """
    repairing = f"""
        def test_it(): pass
        def repair(node, settings): {failing}
        validator = Validator(repair=repair)
    """
    site += validator_directory(tmp_path, "bad", checks=failing)
    site += validator_directory(tmp_path, "hook", checks=outside_a_test)
    site += validator_directory(tmp_path, "mend", checks=repairing)
    outcome = validate(bare, *site, "--fix", "--log-level=debug", installed=True)
    assert {"bad.load", "hook.load", "mend.repair"} < set(statuses(outcome))
    assert "hunter" not in f"{outcome}{outcome.report}"
    assert [cause["summary"].partition("failed: ")[2] for cause in outcome.causes] == [
        "assert False",
        "assert not <str>",
        "assert (4 == 3 or <str> == '')",
        "95% wrong",
        "<dict>",
        "assert False",
        "assert 36 < 3",
        "assert False",
        "no: AssertionError('assert not <str>\\n +  where <str> = read()')",
        "BMC: assert event",
    ]
    assert "exists('/no/such')" in outcome.finding("acme.test-path")["evidence"][1]
    assert outcome.check("acme.test-fixture")["reason"].endswith("AssertionError: assert 'x' in <list>")


def test_an_anonymized_capture_quotes_nothing_that_a_sites_code_read(bare, tmp_path):
    (tmp_path / "password").write_text(SECRET)
    text = f"""
        run_tests = True
        def test_file(): assert open("{tmp_path}/password").read() == "x"
        def test_error(): int(open("{tmp_path}/password").read())
        @check()
        def told(settings): yield Fault("gpu-7 refused " + settings.site["token"], ["/home/Jane O'Doe/.netrc"], "")
        @check()
        def noted(settings):
            yield Note("", inventory=dict(settings.site))
            yield Measurement("latency", 1, "s", subject=settings.site["token"])
    """
    site = [*validator_directory(tmp_path, checks=text), "--only=acme", "--site=token=hunter3"]
    stored = content(capture(bare, tmp_path / "c", "--anonymize", *site))
    assert [word for word in ("hunter", "gpu-7", "Jane", "Doe") if word in json.dumps(stored)] == []
    assert [cause["code"] for cause in stored["report"]["causes"]] == ["acme.told", "acme.test-file"]


def test_no_part_of_a_persons_name_is_in_an_anonymized_capture(node, tmp_path):
    node.healthy(gpus=1, hostname="zeus.corp.example")
    node.process(77, "python3", environ={"LD_LIBRARY_PATH": "/home/Jane Doe/lib:/nfs/fs1.corp.example/lib"})
    node.link("/proc/77/root", "/")
    outcome = run_main("capture", tmp_path / "c", "--host-root", node.root, "--anonymize", "--only=glibc", "--pid=77")
    stored = json.dumps(content(tmp_path / "c"))
    assert (outcome.log.count("\n"), "/home/user-2/lib" in stored) == (1, True), outcome
    assert [word for word in ("Jane", "Doe", "corp") if word in stored] == []


def test_a_program_name_that_was_cut_from_a_path_is_dropped(tmp_path):
    listed = (
        "        Process ID : {}\n            Type : C\n            Name : {}\n            Used GPU Memory : 5 MiB\n"
    )
    processes = listed.format(7, "/home/Jane Doe/bin/python") + listed.format(8, "/usr/bin/python3")
    (tmp_path / "smi").write_text(SOUND.partition("    Processes")[0] + f"    Processes\n{processes}\n")
    assert run_main("capture", tmp_path / "plain", "--replay", tmp_path / "smi", "--expect-idle").status == 0
    as_released = json.dumps(content(tmp_path / "plain")).replace('"pid": 7, "name": ""', '"pid": 7, "name": "Jane"')
    save(tmp_path / "plain", json.loads(as_released))
    assert run_main("capture", tmp_path / "c", "--replay", tmp_path / "plain", "--anonymize").status == 0
    stored = json.dumps(content(tmp_path / "c"))
    assert ("Jane" in as_released, "Jane" in stored, "python3 (pid 8)" in stored) == (True, False, True)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("/home/Jane Doe/bin/python", ""),
        ("...Jane Doe/venv/bin/python", ""),
        ("C:\\Users\\Jane Doe\\python.exe", ""),
        ("/usr/bin/python3 jobs/train.py", "python3"),
        ("/opt/app/train --data /mnt/a b/c", "train"),
        ("python jobs/train.py", "python"),
    ],
)
def test_no_report_takes_a_part_of_a_directory_for_a_program(command, name):
    assert program_name(command) == name
