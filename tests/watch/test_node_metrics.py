"""What is recorded on the Node is a finding until it is cleared."""

import logging

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from gpuvalidate.gate.flaws import Flaw, flaws_in
from gpuvalidate.gate.kubernetes.record import Record
from gpuvalidate.report.model import CheckResult, Finding, Report
from gpuvalidate.watch.gate_metrics import add_gate_metrics
from gpuvalidate.watch.node_metrics import NodeMetrics, render
from gpuvalidate.writers import prometheus
from tests.support.daemons import promtool, sample
from tests.support.gpu_reports import KERNEL, WRONG, run_on, subject

FLAW = Flaw(code=WRONG, subject=subject(1), checks=(KERNEL,), action="reset-gpu", serial="165", since=100)
PASS = run_on(kernel=False)
UNDECIDED = Report(node="gpu-1", verdict="undecided", problems=["could not look"])


def series(text, name, *labels):
    """These labels and the value of each series that is not 0."""
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples if each.name == name]
    return sorted((*(each.labels[label] for label in labels), each.value) for each in samples if each.value)


def findings(text):
    return series(text, "gpuvalidate_findings", "kind", "code", "subject")


@pytest.mark.parametrize("last", [None, PASS, UNDECIDED], ids=["no run", "pass", "undecided"])
def test_a_recorded_cause_fails_the_node_whatever_the_last_run_says(last):
    text = render("gpu-1", last, [FLAW])
    assert series(text, "gpuvalidate_verdict", "verdict") == [("fail", 1)]
    assert findings(text) == [("cause", WRONG, subject(1), 1)]
    assert series(text, "gpuvalidate_actions", "code", "action") == [(WRONG, "reset-gpu", 1)]
    assert (sample(text, "gpuvalidate_last_run_timestamp_seconds") is None) == (last is None)


def test_without_a_record_the_metrics_are_those_of_a_single_run():
    report = run_on(wrong=[0], started="2026-03-02T10:00:00Z")
    assert render("gpu-1", report, []) == prometheus.render(report)


def test_a_cause_that_the_run_and_two_checks_found_counts_once_with_the_runs_action():
    report = run_on(wrong=[1])
    report.causes[0].action = "inspect-hardware"
    text = render("gpu-1", report, [FLAW, replace(FLAW, checks=("load.arithmetic",))])
    assert findings(text) == [("cause", WRONG, subject(1), 1)]
    assert series(text, "gpuvalidate_actions", "action") == [("inspect-hardware", 1)]


@pytest.mark.parametrize("kind", ["warnings", "ignored"])
def test_what_a_stricter_run_made_a_cause_is_no_lesser_finding_too(kind):
    lesser = [Finding(WRONG, "cuda", subject(slot), "", [], "") for slot in (0, 1)]
    text = render("gpu-1", replace(PASS, **{kind: lesser}), [FLAW])
    assert findings(text) == [("cause", WRONG, subject(1), 1), (kind.removesuffix("s"), WRONG, subject(0), 1)]


def test_a_kernel_that_fails_on_several_gpus_has_the_same_series_while_they_are_busy():
    code = "cuda.kernel-failed"
    report = replace(run_on(), verdict="fail", causes=[Finding(code, "cuda", "node", "", [], "")])
    report.checks[1] = CheckResult(KERNEL, "cuda", "failed", codes=[code])
    flaws = flaws_in(report)
    each_gpu = [("cause", code, subject(slot), 1) for slot in (0, 1)]
    assert findings(render("gpu-1", report, flaws)) == findings(render("gpu-1", run_on(busy=[0, 1]), flaws)) == each_gpu
    assert ("cause", code, "node", 1) in findings(render("gpu-1", report, flaws[:1]))


def test_a_cause_from_an_earlier_release_has_no_action():
    text = render("gpu-1", PASS, [Flaw(code=WRONG, subject="node")])
    assert (findings(text), sample(text, "gpuvalidate_actions")) == ([("cause", WRONG, "node", 1)], None)


def test_the_textfile_follows_the_record_and_keeps_its_old_text_until_there_is_news(tmp_path):
    file = tmp_path / "node.prom"
    file.write_text(old := prometheus.render(run_on(wrong=[0])))
    metrics = NodeMetrics(str(file))
    metrics.update("gpu-1", None, [])
    assert (metrics.text, file.read_text()) == ("", old)
    for last, flaws, verdict in [(None, [FLAW], "fail"), (None, [], "undecided"), (PASS, [], "pass")]:
        metrics.update("gpu-1", last, flaws)
        assert file.read_text() == metrics.text
        assert series(metrics.text, "gpuvalidate_verdict", "verdict") == [(verdict, 1)]


def test_a_textfile_that_cannot_be_written_is_logged_and_the_page_goes_on(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("gpuvalidate"), "propagate", True)  # an earlier command turns it off
    file = tmp_path / "other.prom"
    file.write_text("node_load1 1\n")
    metrics = NodeMetrics(str(file))
    metrics.update("gpu-1", PASS, [])
    assert (file.read_text(), sample(metrics.text, "gpuvalidate_verdict", verdict="pass")) == ("node_load1 1\n", 1)
    assert f"cannot write {file}" in caplog.text


def test_the_gates_metrics_tell_each_recorded_cause_once_and_the_repair():
    odd = Flaw(code="site.x", subject='a"} 1\n# \\ \x1b', serial="\n", since=1)
    flaws = [replace(FLAW, checks=("load.arithmetic",), since=200), FLAW, odd]
    page = prometheus.Page("gpu-1")
    add_gate_metrics(page, Record(flaws=flaws, repair="reboot"))
    assert series(page.text(), "gpuvalidate_gate_cause_timestamp_seconds", "code", "serial", "waits_for") == [
        (WRONG, "165", f"cuda.kernel to pass on {subject(1)}", 100),
        ("site.x", " ", "a pass", 1),
    ]
    assert series(page.text(), "gpuvalidate_gate_repair", "repair") == [("reboot", 1)]
    assert promtool("check", "metrics", text=render("gpu-1", PASS, flaws) + page.text()) == (0, "")
