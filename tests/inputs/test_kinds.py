"""Every command opens files through the declared kinds."""

import gzip
import json
import subprocess
import sys

import pytest

from gpuvalidate import writers
from gpuvalidate.fleet.summary import summarize
from gpuvalidate.inputs import hosts, kinds, opening
from gpuvalidate.inputs.kind import Shows, all_kinds
from gpuvalidate.inputs.reading import Input
from tests.support.command import run_main
from tests.support.nvidia_files import SOUND, SOUND_XML, bug_report, smi_text
from tests.support.reports import report_of

NEW_KIND = '''"""What acme-gpus prints: a title, and the driver's version."""

from gpuvalidate.inputs.kind import Kind, Replay, Shows
from gpuvalidate.inputs.recording import Recording
from gpuvalidate.node.access.facts import Malformed
from gpuvalidate.node.probes.nvml import Nvml, printed_survey


def _open(given):
    version = given.text.partition("\\n")[2].strip()
    if not version:
        raise Malformed("it names no version")
    recording = Recording()
    recording.add(printed_survey, value=Nvml(driver_version=version))
    yield Replay(facts=recording.facts, source="acme-gpus")


KIND = Kind(name="the output of acme-gpus", shows=Shows.FACTS, marks=(b"ACME GPU LIST",), open=_open)
'''
REPORT = writers.render("json", report_of("a", "broken"))


def labelled(host, text):
    return "".join(f"{host}: {line}\n" for line in text.splitlines())


@pytest.fixture
def new_kind(tmp_path, monkeypatch):
    """One more file in kinds/, and no other change."""
    (folder := tmp_path / "kinds").mkdir()
    (folder / "acme.py").write_text(NEW_KIND)
    monkeypatch.setattr(kinds, "__path__", [*kinds.__path__, str(folder)])
    monkeypatch.chdir(tmp_path)
    all_kinds.cache_clear()
    yield
    all_kinds.cache_clear()
    sys.modules.pop(f"{kinds.__name__}.acme", None)


def test_a_new_kind_is_one_file(new_kind, tmp_path):
    old, new = "ACME GPU LIST\n535.104.05\n", "ACME GPU LIST\n550.90.12\n"
    for name, text in {"old.txt": old, "new.txt": new, "all": labelled("a", old) + labelled("b", new)}.items():
        (tmp_path / name).write_text(text)

    report = json.loads(run_main("--replay", "old.txt", "--json", "-").text)
    assert (report["node"], report["source"], report["inventory"]["driver"]) == ("old", "acme-gpus", "535.104.05")
    assert "driver: 535.104.05 -> 550.90.12" in run_main("diff", "old.txt", "new.txt").text
    nodes = json.loads(run_main("merge", "all", "--json", "-").text)["nodes"]
    assert {node["node"]: node["inventory"]["driver"] for node in nodes} == {"a": "535.104.05", "b": "550.90.12"}
    assert "(it seems to be the output of acme-gpus)" in run_main("--json", "old.txt").log

    (tmp_path / "bare").write_text("ACME GPU LIST\n")
    assert "seems to be the output of acme-gpus, but it names no version" in run_main("--replay", "bare").log
    (tmp_path / "other").write_text("hello\n")
    assert "the output of acme-gpus" in run_main("--replay", "other").log


FILES = {
    "the output of nvidia-smi -q": SOUND,
    "the output of nvidia-smi -q -x": SOUND_XML,
    "nvidia-bug-report.log[.gz]": bug_report().decode("latin-1"),
    "a JSON report": REPORT,
    "a fleet's JSON report": writers.render("fleet_json", summarize([report_of("a", "broken")])),
    "a log with JSON reports": f"job 7 starts\n{REPORT}{REPORT}",
    "the output of several hosts": labelled("a", SOUND) + labelled("b", REPORT),
}
SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "packed powershell": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("form", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, kind, form):
    def opened(data):
        (tmp_path / "file").write_bytes(data)
        given = opening.read(str(tmp_path / "file"), Shows.ANYTHING)
        return opening.seems_to_be(given), [content for _, content in opening.open_all(given)]

    clean = FILES[kind]
    name, contents = opened(clean.encode())
    assert (name, bool(contents)) == (kind, True)
    assert opened(SAVED[form](clean)) == (name, contents)


def test_a_report_that_quotes_another_kinds_mark_is_still_a_report(tmp_path):
    report = report_of("a")
    report.notices = ["==============NVSMI LOG==============", "Start of NVIDIA bug report log file"]
    (tmp_path / "a.json").write_text(writers.render("json", report))
    outcome = run_main("--replay", tmp_path / "a.json")
    assert (outcome.status, "seems to be a JSON report" in outcome.log) == (2, True), outcome


def test_merge_says_which_node_of_a_fleet_is_damaged(tmp_path):
    fleet = writers.render("fleet_json", summarize([report_of("a"), report_of("b")]))
    (path := tmp_path / "fleet.json").write_text(fleet.replace('"node": "b"', '"node": 7'))
    assert f"node 2 in {path} is a damaged report" in run_main("merge", path).log


def test_diff_says_that_a_log_holds_two_reports(tmp_path):
    (path := tmp_path / "job.log").write_text(REPORT * 2)
    assert "job.log holds 2 reports; give it to gpuvalidate merge" in run_main("diff", path, path).log


def test_the_report_says_in_types_what_its_file_lacks(tmp_path):
    (tmp_path / "one-of-two").write_text(smi_text(gpus=1, attached=2))
    excerpt = json.loads(run_main("--replay", tmp_path / "one-of-two", "--json", "-").text)["excerpt"]
    assert (excerpt["only_some_gpus"], excerpt["cut_short"], excerpt["has_host_name"]) == (True, False, False)


def test_a_failed_list_of_hosts_may_have_several_ranges():
    log = labelled("a", SOUND) + "clush: r[1-2]n[08-09] (4): exited with exit code 1\n"
    assert [part.host for part in hosts.by_host(Input("log", log.encode()))] == [
        "a",
        "r1n08",
        "r1n09",
        "r2n08",
        "r2n09",
    ]


def test_a_live_run_imports_no_other_input_and_no_other_writer(tmp_path):
    code = "import sys; from gpuvalidate.cli import main; main(sys.argv[1:]); print(*sys.modules, file=sys.stderr)"
    arguments = ["--host-root", tmp_path, "--only", "glibc", "--json", tmp_path / "report.json"]
    modules = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True).stderr.split()
    ours = {name.removeprefix("gpuvalidate.") for name in modules if name.startswith("gpuvalidate.")}
    other_writers = {f"writers.{writer}" for _, writer in writers.formats() + writers.formats(for_fleet=True)}
    assert ours & other_writers == {"writers.json"}
    assert ours.isdisjoint({"inputs", "capture", "diff", "fleet"})
