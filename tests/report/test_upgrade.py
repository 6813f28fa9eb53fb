"""An earlier release's report gets the keys that a run of today would write."""

import gzip
import json

import msgspec
import pytest

from gpuvalidate.fleet.codes import CODES
from gpuvalidate.fleet.kernels import kernels_on
from gpuvalidate.gate.policy import Policy
from gpuvalidate.report import upgrade
from gpuvalidate.writers.json import parse, report_from
from tests.support.gpu_reports import catalog, real_check, run_on, without_new_keys
from tests.support.paths import STORED


def test_the_real_codes_and_checks_declare_what_was_once_listed():
    codes = catalog().codes | {code.name: code for code in CODES}
    assert {name: codes[name].kind for name in upgrade.KINDS} == upgrade.KINDS
    assert {name: real_check(name).options.repeats for name in upgrade.REPEATS} == upgrade.REPEATS
    healing = [check for check in catalog().checks if {check.id, check.validator} & upgrade.SKIP_HEALS]
    assert [check.id for check in healing if not check.options.skip_heals] == []


def pass_through(node):
    node.installed()
    for address in node.addresses:
        node.bind(address, "vfio-pci")


@pytest.mark.parametrize(
    ("arrange", "arguments"),
    [
        (lambda node: node.healthy(), ["--expect-gpus=2", "--expect-driver=570"]),
        (lambda node: node.installed(), []),
        (pass_through, []),
    ],
    ids=["healthy", "no module", "passed through"],
)
def test_it_gives_the_kinds_that_a_real_run_gives(node, validate, arrange, arguments):
    arrange(node)
    today = validate(node, *arguments).report
    upgraded = upgrade.upgraded(without_new_keys(today))
    assert [check["skip_kind"] for check in upgraded["checks"]] == [check["skip_kind"] for check in today["checks"]]
    assert (upgraded["causes"], upgraded["warnings"]) == (today["causes"], today["warnings"])


def test_an_old_site_checks_words_do_not_make_its_skip_a_proof():
    old = without_new_keys(msgspec.to_builtins(run_on()))
    old["checks"][0] |= {"id": "acme.bmc", "status": "skipped", "reason": "no BMC tool in virtual machines"}
    assert upgrade.upgraded(old)["checks"][0]["skip_kind"] == "not-applicable"


def test_the_last_releases_report_of_another_driver_still_taints_no_node():
    report = parse(gzip.decompress((STORED / "closed-by-8a3c90c/report.json.gz").read_bytes()), "report")
    assert [cause.kind for cause in report.causes] == ["other-version"]
    assert Policy().accepts(report)


def test_the_first_releases_kernel_counts_for_each_gpu():
    [content] = json.loads((STORED / "release-0.1.0/fleet.json").read_text())["nodes"]
    assert kernels_on(report_from(content, "fleet")) == (2, 2)


@pytest.mark.parametrize("content", [None, [], {}, {"node": 3}, {"node": "a", "verdict": "pass", "checks": [3]}])
def test_what_is_no_report_comes_back_as_it_is(content):
    assert upgrade.upgraded(content) is content
