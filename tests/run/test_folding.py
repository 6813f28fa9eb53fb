"""From what checks say to causes, statuses and a verdict."""

import itertools

import pytest

from gpuvalidate import (
    GPU,
    LIBRARIES,
    MODULE,
    SOME_GPU,
    Caution,
    Code,
    Examined,
    Fault,
    Measurement,
    Missing,
    NotApplicable,
    Note,
    Unreadable,
    check,
)
from gpuvalidate.api.checks import CheckOptions
from gpuvalidate.report.model import Report
from gpuvalidate.run.engine.discovery import Check
from gpuvalidate.run.folding import conclude
from gpuvalidate.run.outcome import observe


def said(name, *things, **options):
    @check(**options)
    def function():
        for thing in things:
            if isinstance(thing, Exception):
                raise thing
            yield thing

    return observe(Check(f"v.{name}", "v", function, function.check_options), function)


def fault(subject="node", kind=Fault, **more):
    return kind("broken", ["seen"], "fix it", subject=subject, **more)


def report_of(*outcomes, **tuning):
    report = Report(node="n", verdict="undecided")
    conclude(report, list(outcomes), {f"v.{name}": weight for name, weight in tuning.items()})
    return report


def causes(report):
    return {cause.code: sorted(cause.explains) for cause in report.causes}


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_chain_folds_under_its_first_cause_in_any_order(order):
    chain = [
        said("module", fault(), breaks=MODULE),
        said("libraries", fault(), needs=MODULE, breaks=LIBRARIES),
        said("nvml", fault(), needs=LIBRARIES),
    ]
    report = report_of(*(chain[index] for index in order))
    assert causes(report) == {"v.module": ["v.libraries", "v.nvml"]}
    assert sorted(result.status for result in report.checks) == ["blocked", "blocked", "failed"]


@pytest.mark.parametrize(
    ("cause", "symptom", "folds"),
    [
        ("node", "gpu 1", True),
        ("gpu 1", "gpu 1", True),
        ("gpu 1", SOME_GPU, True),
        ("gpu 1", "gpu 2", False),
        ("gpu 1", "node", False),
        ("root /jail", SOME_GPU, False),
    ],
)
def test_a_cause_folds_only_what_its_subject_contains(cause, symptom, folds):
    report = report_of(said("cause", fault(cause), breaks=GPU), said("symptom", fault(symptom), needs=GPU))
    assert len(report.causes) == (1 if folds else 2)


def test_faults_that_explain_each_other_leave_one_cause():
    both = {"needs": GPU, "breaks": GPU}
    report = report_of(said("b", fault(), needs=GPU | MODULE, breaks=GPU), said("a", fault(), **both))
    assert causes(report) == {"v.a": ["v.b"]}


def test_a_warning_folds_nothing():
    report = report_of(said("soon", fault(kind=Caution), breaks=GPU), said("now", fault(), needs=GPU))
    assert (causes(report), len(report.warnings)) == ({"v.now": []}, 1)


def test_a_fixtures_fault_is_reported_once_and_fails_its_owner():
    gone = Missing(fault(code=Code("v.gone", "")))
    report = report_of(said("a", gone), said("owner", gone, owns=["v.gone"]), said("b", gone))
    assert causes(report) == {"v.gone": ["v.a", "v.b"]}
    assert [result.status for result in report.checks] == ["blocked", "failed", "blocked"]


@pytest.mark.parametrize(
    ("outcomes", "verdict"),
    [
        ([], "undecided"),
        ([said("a", NotApplicable("no"))], "undecided"),
        ([said("a"), said("b", NotApplicable("no"))], "pass"),
        ([said("a", fault(kind=Caution))], "pass"),
        ([said("a"), said("b", Unreadable("no"))], "undecided"),
        ([said("a"), said("b", Unreadable("no"), required=False)], "pass"),
        ([said("a"), said("b", KeyError("bug"), required=False)], "undecided"),
        ([said("a"), said("b", "not a finding")], "undecided"),
        ([said("a", fault()), said("b", Unreadable("no"))], "fail"),
        ([said("a", fault(), Unreadable("no"))], "fail"),
    ],
)
def test_verdicts(outcomes, verdict):
    assert report_of(*outcomes).verdict == verdict


def test_the_config_reweighs_a_code_and_the_report_says_so():
    outcomes = [said("a", fault()), said("b", fault()), said("c", fault(kind=Caution))]
    report = report_of(*outcomes, a="ignore", b="warn", c="fail")
    tuned = [[(f.code, f.tuned) for f in group] for group in (report.ignored, report.warnings, report.causes)]
    assert tuned == [[("v.a", "fail -> ignore")], [("v.b", "fail -> warn")], [("v.c", "warn -> fail")]]


def test_the_symptom_of_an_ignored_cause_stands():
    report = report_of(said("cause", fault(), breaks=GPU), said("symptom", fault(), needs=GPU), cause="ignore")
    assert causes(report) == {"v.symptom": []}


@pytest.mark.parametrize(
    ("built_in", "things", "status"),
    [
        (True, [], "skipped"),
        (True, [Note("seen")], "skipped"),
        (True, [Examined("gpu 1")], "passed"),
        (True, [fault(kind=Caution)], "warned"),
        (False, [], "passed"),
    ],
)
def test_a_built_in_check_passes_only_for_what_it_examined(built_in, things, status):
    outcome = observe(Check("v.a", "v", list, CheckOptions(), built_in=built_in), lambda: iter(things))
    assert report_of(outcome).checks[0].status == status


def test_under_strict_every_warning_is_a_cause_that_folds_nothing():
    outcomes = [
        said("lowered", fault(), breaks=GPU),
        said("warning", fault(kind=Caution), breaks=GPU),
        said("ignored", fault(kind=Caution)),
        said("real", fault(), needs=GPU),
    ]
    report = Report(node="n", verdict="undecided")
    conclude(report, outcomes, {"v.lowered": "warn", "v.ignored": "ignore"}, strict=True)
    tuned = {cause.code: cause.tuned for cause in report.causes}
    assert tuned == {"v.lowered": "warn -> fail", "v.warning": "warn -> fail", "v.real": ""}
    assert (report.warnings, len(report.ignored)) == ([], 1)


def test_finite_measurements_reach_the_report():
    speed = Measurement("copy", 54.1, "GB/s", "gpu 1")
    assert report_of(said("a", speed, Measurement("copy", float("nan")))).measurements == [speed]
