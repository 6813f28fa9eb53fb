"""--tolerate."""

from xml.etree import ElementTree

import pytest

from gpuvalidate import writers
from gpuvalidate.fleet.summary import summarize
from tests.fleet.test_merge import merged, save
from tests.support.command import run_main
from tests.support.reports import report_of


def fleet_of(passed, failed=0, undecided=0):
    reports = [report_of(f"good-{number}") for number in range(passed)]
    reports += [report_of(f"bad-{number}", "A GPU fell off the bus") for number in range(failed)]
    return reports + [report_of(f"vague-{number}", verdict="undecided") for number in range(undecided)]


@pytest.mark.parametrize(
    ("counts", "limit", "verdict", "tolerated"),
    [
        ((499, 1), "1", "pass", 1),
        ((495, 5), "1%", "pass", 5),
        ((494, 6), "1%", "fail", 0),
        ((98, 1), "1%", "fail", 0),
        ((3, 1), "0", "fail", 0),
        ((3, 1, 1), "2", "pass", 2),
        ((3, 1, 1), "1", "fail", 0),
        ((3, 0, 2), "1", "undecided", 0),
        ((0, 2), "100%", "fail", 0),
        ((0, 0, 1), "5", "undecided", 0),
        ((0, 0), "5", "undecided", 0),
        ((2, 0), "5", "pass", 0),
    ],
)
def test_how_many_nodes_may_be_bad(counts, limit, verdict, tolerated):
    fleet = summarize(fleet_of(*counts), tolerate=limit)
    assert (fleet.verdict, len(fleet.tolerance.nodes)) == (verdict, tolerated)


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ({"problems": ["Gating failed"]}, "the run itself had a problem"),
        ({"expect_nodes": 11}, "nodes are missing"),
        ({"max_failed": 1}, "--max-failed 1 was reached"),
    ],
)
def test_trouble_of_the_whole_run_is_never_tolerated(trouble, words):
    fleet = summarize(fleet_of(9, 1), tolerate="5", **trouble)
    assert (fleet.exit_status, fleet.tolerance.nodes) == (1, [])
    assert f"not tolerated, because {words}" in writers.render("fleet_terminal", fleet)


def test_a_node_that_reported_twice_does_not_raise_the_share():
    assert summarize(fleet_of(9, 1), distinct=9, tolerate="10%").verdict == "fail"


def test_a_tolerated_node_stays_failed_in_every_format(tmp_path):
    (tmp_path / "in").mkdir()
    files = {"--junit-xml": tmp_path / "junit", "--html": tmp_path / "page", "--termination-log": tmp_path / "end"}
    options = [f"{flag}={path}" for flag, path in files.items()]
    outcome = merged(save(tmp_path / "in", *fleet_of(9, 1)), "--tolerate=10%", *options)
    assert (outcome.status, outcome.report["verdict"], outcome.causes[0]["nodes"]) == (0, "pass", ["bad-0"])
    assert (outcome.report["tolerance"]["nodes"], outcome.report["nodes"][0]["verdict"]) == (["bad-0"], "fail")
    for text in (outcome.log, *(path.read_text() for path in files.values())):
        assert "1 node tolerated (--tolerate 10% allows 1)" in text
        assert "A GPU fell off the bus" in text
    failed = ElementTree.parse(tmp_path / "junit").iterfind(".//testcase[failure]")
    assert [case.get("name") for case in failed] == ["bad-0/health.xid"]


def test_the_next_merge_does_not_inherit_it(tmp_path):
    (tmp_path / "fleet.json").write_text(writers.render("fleet_json", summarize(fleet_of(9, 1), tolerate="1")))
    assert merged(tmp_path / "fleet.json").status == 1


@pytest.mark.parametrize("limit", ["101%", "-1", "some"])
def test_a_wrong_limit_is_named(tmp_path, limit):
    outcome = run_main("merge", save(tmp_path, *fleet_of(1)), f"--tolerate={limit}")
    assert (outcome.status, "--tolerate: expected" in outcome.log) == (2, True), outcome
