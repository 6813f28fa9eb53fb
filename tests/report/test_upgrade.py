"""An earlier release's report gets the keys that a run of today would write."""

import gzip
import json

import msgspec
import pytest

from gpuvalidate.errors import UsageError
from gpuvalidate.fleet.codes import CODES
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
    today["checks"] = [check for check in today["checks"] if check["id"] != "health.service-logs"]  # no release had it
    old, new = upgrade.upgraded(without_new_keys(today)), upgrade.upgraded(today)
    assert [check.skip_kind for check in old.checks] == [check.skip_kind for check in new.checks]
    assert (old.causes, old.warnings) == (new.causes, new.warnings)


def test_an_old_site_checks_words_do_not_make_its_skip_a_proof():
    old = without_new_keys(msgspec.to_builtins(run_on()))
    old["checks"][0] |= {"id": "acme.bmc", "status": "skipped", "reason": "no BMC tool in virtual machines"}
    assert upgrade.upgraded(old).checks[0].skip_kind == "not-applicable"


def test_the_last_releases_report_of_another_driver_still_taints_no_node():
    report = parse(gzip.decompress((STORED / "closed-by-8a3c90c/report.json.gz").read_bytes()), "report")
    assert [cause.kind for cause in report.causes] == ["other-version"]
    assert Policy().accepts(report)


def test_the_first_releases_kernel_counts_for_each_gpu():
    [content] = json.loads((STORED / "release-0.1.0/fleet.json").read_text())["nodes"]
    assert report_from(content, "fleet").kernels == (2, 2)


@pytest.mark.parametrize("damage", [{"node": 3}, {"checks": [3]}, {"verdict": "caf\udce9"}, {"caf\udce9": 1}])
def test_a_damaged_old_report_is_refused(damage):
    with pytest.raises(UsageError, match="old is a damaged report"):
        report_from({"schema": 1, "node": "a", "verdict": "pass"} | damage, "old")
