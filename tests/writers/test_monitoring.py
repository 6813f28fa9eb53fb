import pytest

from gpuvalidate.report.model import CheckResult, Finding, Report
from gpuvalidate.writers import html, junit, npd, prometheus, terminal
from tests.support.command import run_main
from tests.support.daemons import promtool, sample

ONE_CHECK = ("--only", "driver.module-loaded")


def finding(summary="It is broken", code="driver.nvml", subject="node"):
    return Finding(code, "driver", subject, summary, [], "Mend it")


def test_the_textfile_follows_the_node(node, validate, tmp_path):
    file = tmp_path / "gpuvalidate.prom"
    validate(node.installed(), *ONE_CHECK, "--textfile", file)
    broken = file.read_text()
    assert sample(broken, "gpuvalidate_verdict", verdict="fail", node="gpu-7") == 1
    assert sample(broken, "gpuvalidate_verdict", verdict="pass") == 0
    assert sample(broken, "gpuvalidate_findings", code="driver.module-not-loaded", kind="cause") == 1

    validate(node.start(), *ONE_CHECK, "--textfile", file)
    mended = file.read_text()
    assert sample(mended, "gpuvalidate_verdict", verdict="pass") == 1
    assert sample(mended, "gpuvalidate_findings") is None
    assert sample(mended, "gpuvalidate_info", driver=node.version) == 1
    assert sample(mended, "gpuvalidate_last_run_timestamp_seconds") == pytest.approx(file.stat().st_mtime, abs=30)
    assert promtool("check", "metrics", text=broken) == promtool("check", "metrics", text=mended) == (0, "")


def test_wrong_usage_replaces_a_passing_textfile(tmp_path):
    file = tmp_path / "gpuvalidate.prom"
    file.write_text(prometheus.render(Report(node="gpu-7", verdict="pass")))
    assert run_main("--textfile", file, "--wait", "soon").status == 2
    assert sample(file.read_text(), "gpuvalidate_verdict", verdict="undecided") == 1


def test_odd_text_and_repeated_codes_stay_valid_metrics():
    odd = 'a"} 1\n# \\ \x1b \udcff'
    causes = [finding("one", subject=odd), finding("two", subject=odd)]
    text = prometheus.render(Report(node=odd, verdict="fail", causes=causes, inventory={"driver": odd}))
    assert sample(text, "gpuvalidate_findings", code="driver.nvml") == 2
    assert promtool("check", "metrics", text=text) == (0, "")


@pytest.mark.parametrize("letter", ["x", "é", "語", "\n", "\udcff"])
@pytest.mark.parametrize("length", [60, 61, 62, 63, 500])
def test_the_npd_message_is_one_line_of_80_bytes(letter, length):
    line = npd.render(Report(node="", verdict="fail", causes=[finding(letter * length), finding()]))
    assert line.startswith("driver.nvml: ")
    assert line.endswith(" (+1)\n")
    assert line.count("\n") == 1
    assert len(line.encode()) <= 81


def test_npd_names_each_verdict():
    passed = Report(node="", verdict="pass", warnings=[finding()])
    assert npd.render(passed) == "No fault was found, but no kernel ran (1 warning)\n"
    assert npd.render(Report(node="", verdict="fail", causes=[finding()])) == "driver.nvml: It is broken\n"
    assert npd.render(Report(node="", verdict="undecided", problems=["No check ran"])) == "Undecided: No check ran\n"


def test_an_action_has_a_metric_of_its_own():
    cause = finding()
    cause.action = "reboot"
    text = prometheus.render(Report(node="a", verdict="fail", causes=[cause], warnings=[finding(code="site.x")]))
    assert 'gpuvalidate_findings{code="driver.nvml",kind="cause",node="a",subject="node"} 1.0' in text
    assert sample(text, "gpuvalidate_actions", code="driver.nvml", action="reboot") == 1
    assert sample(text, "gpuvalidate_actions", code="site.x") is None


def test_each_writer_shows_how_much_was_proven():
    checks = [
        CheckResult("health.ecc", "health", "passed", subjects=["gpu 0000:1a:00.0", "gpu 0000:1b:00.0"]),
        CheckResult("health.xid", "health", "skipped", reason="cannot read /dev/kmsg", unchecked=True),
    ]
    report = Report(node="a", verdict="pass", checks=checks, notices=["A word on the run"])
    assert "1 check on 2 GPUs, 1 not checked" in terminal.render(report)
    assert sample(prometheus.render(report), "gpuvalidate_not_checked") == 1
    for writer in (terminal, html, junit):
        assert "not checked" in writer.render(report) and "A word on the run" in writer.render(report)
    for writer in (html, junit):
        assert "gpu 0000:1a:00.0, gpu 0000:1b:00.0" in writer.render(report)
