import msgspec
import pytest

from gpuvalidate import Examined, NotApplicable, Settings, inventory
from gpuvalidate.gate.flaws import Flaw, flaws_in, upgraded
from gpuvalidate.gate.proof import flaws_after, is_healed, tried_the_kernel
from gpuvalidate.node.access.facts import NotChecked
from gpuvalidate.report.model import CheckResult, Finding, Report
from gpuvalidate.run.outcome import observe
from gpuvalidate.run.selection import validator_of, waivers_of
from tests.support.gpu_reports import ECC_ERRORS, KERNEL, WRONG, catalog, real_check, run_on, subject
from tests.support.load import ONLY_LOAD, install_nccl
from tests.support.network import add_adapters, port_down, port_up
from tests.support.node import Node

GPU_CHECKS = "--only=driver,health,cuda"


@pytest.fixture
def report(node, validate):
    """report(*arguments) is the Report of a real run on the simulated node."""
    return lambda *arguments: msgspec.convert(validate(node, *arguments).report, Report)


def reopens(closing, *later):
    flaws = flaws_after([], closing, now=1)
    assert flaws
    for report in later:
        flaws = flaws_after(msgspec.json.decode(msgspec.json.encode(flaws), type=list[Flaw]), report, now=2)
    return not flaws


def heals(check, later):
    return is_healed(Flaw(code="x.broken", subject="node", checks=(check,)), later)


def failed(check, code, status="failed", **finding):
    cause = Finding(code, "x", "node", "It is broken", [], "Fix it", **finding)
    return Report(node="n", verdict="fail", causes=[cause], checks=[CheckResult(check, "x", status, codes=[code])])


def passing(check, status="passed", **result):
    return Report(node="n", verdict="pass", checks=[CheckResult(check, "x", status, **result)])


@pytest.mark.parametrize("closed_by_release", [False, True])
@pytest.mark.parametrize(
    ("later", "proven"),
    [
        ({}, True),
        ({"busy": [0]}, True),
        ({"busy": [1]}, False),
        ({"busy": [0, 1]}, False),
        ({"kernel": False}, False),
        ({"wrong": [1]}, False),
        ({"replayed": True}, False),
        ({"gpus": {0: "GPU-a", 1: "GPU-new"}}, True),
        ({"gpus": {0: "GPU-a", 5: "GPU-new"}}, True),
        ({"gpus": {0: "GPU-a", 5: "GPU-new"}, "busy": [5]}, False),
        ({"gpus": {0: "GPU-b", 1: "GPU-a"}, "busy": [0]}, False),
        ({"gpus": {0: "GPU-b", 1: "GPU-a"}, "busy": [1]}, True),
        ({"gpus": {0: "GPU-a"}}, False),
        ({"gpus": {1: "GPU-a"}}, False),
        ({"released": True}, True),
        ({"released": True, "busy": [1]}, False),
        ({"released": True, "busy": [0, 1]}, False),
        ({"kernel": False, "waivers": ["cuda"]}, True),
        ({"kernel": False, "waivers": [KERNEL]}, True),
        ({"kernel": False, "waivers": [WRONG]}, True),
        ({"kernel": False, "waivers": ["health", ECC_ERRORS]}, False),
    ],
    ids=str,
)
def test_a_wrong_result_needs_a_kernel_on_that_gpu(closed_by_release, later, proven):
    assert reopens(run_on(wrong=[1], released=closed_by_release), run_on(**later)) == proven


def test_proofs_add_up_over_several_runs():
    assert not reopens(run_on(wrong=[0, 1]), run_on(busy=[0]), run_on(busy=[0]))
    assert reopens(run_on(wrong=[0, 1]), run_on(busy=[0]), run_on(busy=[1]))


def test_a_later_cause_does_not_replace_an_earlier_one():
    assert not reopens(run_on(wrong=[1]), run_on(ecc=[0], kernel=False), run_on(kernel=False))


def test_a_run_cannot_prove_what_was_seen_after_it_began():
    first = flaws_after([], run_on(wrong=[1]), now=1)
    again = flaws_after(first, run_on(wrong=[1]), now=2)
    assert [flaw.since for flaw in again] == [1]
    assert flaws_after(first, run_on(), now=3, known=[]) == first
    assert flaws_after(again, run_on(), now=3, known=first) == again
    assert flaws_after(again, run_on(), now=3, known=again) == []


def test_a_lost_gpu_must_come_back():
    lost = run_on(ecc=[1])
    del lost.inventory["gpus"][1]
    assert not reopens(lost, run_on(gpus={0: "GPU-a"}))
    assert reopens(lost, run_on())


@pytest.mark.parametrize(("ran", "proven"), [(["MIG-1"], False), (["MIG-1", "MIG-2"], True)])
def test_every_mig_instance_must_run_the_kernel(ran, proven):
    later = run_on()
    later.inventory["gpus"][1]["mig_instances"] = ["MIG-1", "MIG-2"]
    later.inventory["workload_uuids"] = ran
    assert reopens(run_on(wrong=[1]), later) == proven


def test_a_kernel_fault_that_was_folded_under_another_cause_needs_proof_too():
    closing = run_on(ecc=[1])
    closing.checks[1].status, closing.checks[1].codes = "blocked", [ECC_ERRORS]
    assert not reopens(closing, run_on(kernel=False))
    assert reopens(closing, run_on())


def test_ignoring_a_cause_does_not_clear_the_wrong_result_under_it(node, report, tmp_path):
    node.healthy(gpus=2).nvml(ecc_errors={1: 4})
    node.cuda(wrong_result={1: True})
    closing, config = report(GPU_CHECKS), tmp_path / "config.yaml"
    assert [flaw.code for flaw in flaws_in(closing)] == [ECC_ERRORS, WRONG]
    config.write_text(f"findings: {{{ECC_ERRORS}: ignore}}")
    assert not reopens(closing, report(GPU_CHECKS, "-m", "not workload", "--config", config))


def test_a_folded_kernel_that_ran_on_no_gpu_needs_proof_too(node, report):
    node.healthy(gpus=1).nvml(ecc_errors={0: 4})
    node.cuda(cuLaunchKernel={0: 719})
    closing = report(GPU_CHECKS)
    assert [flaw.code for flaw in flaws_in(closing)] == [ECC_ERRORS, "cuda.kernel-failed"]
    node.nvml()
    node.cuda()
    assert not reopens(closing, report(GPU_CHECKS, "-m", "not workload"))
    assert reopens(closing, report(GPU_CHECKS))


@pytest.mark.parametrize(("library", "error"), [("cuda", 999), ("nvml", 15)])
def test_a_cause_that_names_no_gpu_is_not_cleared_by_losing_one(node, report, validate, tmp_path, library, error):
    getattr(node.healthy(gpus=3), library)(init=error)
    closing = report(GPU_CHECKS)
    smaller = msgspec.convert(validate(Node(tmp_path / "roots/two").healthy(gpus=2), GPU_CHECKS).report, Report)
    assert (smaller.verdict, reopens(closing, smaller)) == ("pass", False)
    getattr(node, library)()
    assert reopens(closing, report(GPU_CHECKS))


def test_a_missing_gpu_is_cleared_by_expecting_fewer(node, validate, tmp_path):
    options = [GPU_CHECKS, "--state-dir", tmp_path / "state"]
    validate(node.healthy(gpus=3), *options)
    smaller = Node(tmp_path / "roots/two").healthy(gpus=2)
    closing, blind, expecting = (
        msgspec.convert(validate(smaller, *arguments).report, Report)
        for arguments in (options, [GPU_CHECKS], [*options, "--expect-gpus=2"])
    )
    assert not reopens(closing, blind)
    assert reopens(closing, expecting)


def test_a_kernel_that_failed_on_several_gpus_must_pass_on_each():
    closing = run_on(gpus={0: "GPU-a", 1: "GPU-b", 2: "GPU-c"})
    closing.causes = failed(KERNEL, "cuda.kernel-failed").causes
    closing.checks[1] = CheckResult(KERNEL, "cuda", "failed", codes=["cuda.kernel-failed"], subjects=[subject(0)])
    assert [flaw.subject for flaw in flaws_in(closing)] == [subject(1), subject(2)]


def skipped(check, error):
    """A passing report in which this real check raised the error."""

    def run():
        raise error

    return Report(node="n", verdict="pass", checks=[observe(real_check(check), run).result])


@pytest.mark.parametrize(
    ("check", "proven"),
    [
        ("driver.expected-gpus", False),
        ("device-plugin.workload-pod", False),
        ("driver.module-loadable", True),
        ("toolkit.libraries", True),
    ],
)
def test_a_skip_proves_only_that_the_faulty_thing_is_gone(check, proven):
    closing = failed(check, "x.broken")
    assert reopens(closing, skipped(check, NotApplicable("there is none"))) == proven
    assert not reopens(closing, skipped(check, NotChecked("there is none")))


@pytest.mark.parametrize("arguments", [["--skip=toolkit.libraries"], ["-k", "installed"], ["--scope=container"]])
def test_a_check_that_was_left_out_proves_nothing(node, report, arguments):
    node.healthy()
    later = report("--only=toolkit", *arguments)
    assert [result.status for result in later.checks if result.id == "toolkit.libraries"] == ["skipped"]
    assert not reopens(failed("toolkit.libraries", "x.broken"), later)


SITE_CHECK = """
from gpuvalidate import Fault, NotApplicable, check

@check(skip_heals={skip_heals})
def bmc(node):
    if reason := node.value("/why"):
        raise NotApplicable(reason)
    yield Fault("The BMC does not answer", [], "Reset it")
"""


@pytest.mark.parametrize(
    ("reason", "skip_heals"),
    [
        ("no BMC tool in virtual machines", False),
        ("every GPU is passed through to virtual machines", False),
        ("only in nodes with a BMC", True),
    ],
)
def test_a_sites_skip_counts_by_its_declaration_whatever_it_says(node, report, tmp_path, reason, skip_heals):
    (site := tmp_path / "acme").mkdir()
    (site / "checks.py").write_text(SITE_CHECK.format(skip_heals=skip_heals))
    node.healthy()
    options = ["--check-dirs", site, "--only=acme,driver.module-loaded"]
    closing = report(*options)
    node.write("/why", reason)
    later = report(*options)
    assert (closing.verdict, later.verdict) == ("fail", "pass")
    assert reopens(closing, later) == skip_heals


SKIPPING_SITE = """
import pytest
from gpuvalidate import NotApplicable, check

@pytest.fixture
def bmc():
    raise NotApplicable("there is no BMC")

@pytest.fixture
def tool():
    pytest.skip("no ipmitool")

@check(skip_heals=True)
def gone(bmc): ...

@check(skip_heals=True)
def lacks_a_tool(tool): ...

@check(skip_heals=True)
def lacks_a_library():
    pytest.importorskip("no_such_library")

@check(skip_heals=True)
def expected_to_fail():
    pytest.xfail("known")

@check(skip_heals=True)
def has_no_answer(nvml_gpus): ...
"""


def test_a_check_that_was_not_tried_heals_nothing_even_if_its_skip_does(node, report, tmp_path):
    (site := tmp_path / "acme").mkdir()
    (site / "checks.py").write_text(SKIPPING_SITE)
    node.healthy(gpus=1).nvml(lost={0: True})
    later = report("--check-dirs", site, "--only=acme")
    skips = [result.id for result in later.checks if result.validator == "acme" and result.status == "skipped"]
    assert len(skips) == 5
    assert [check for check in skips if heals(check, later)] == ["acme.gone"]


def test_a_toolkit_config_that_does_not_parse_heals_nothing_that_was_wrong_in_it(node, report):
    node.healthy().write("/etc/nvidia-container-runtime/config.toml", "[broken")
    later = report("--only=toolkit")
    blind = [result.id for result in later.checks if result.reason == "the toolkit's config does not parse"]
    assert blind
    assert not any(heals(check, later) for check in blind)


@pytest.mark.parametrize(
    ("code", "waiver", "proven"),
    [
        ("health.gpu-lost", "health.lost", True),
        ("health.gpu-lost", "health", True),
        ("health.gpu-lost", "health.ecc", False),
        ("load.hang", "health", False),
    ],
)
@pytest.mark.parametrize("stored_without_kinds", [False, True])
def test_waiving_a_check_waives_what_its_repetition_found(code, waiver, proven, stored_without_kinds):
    result = observe(real_check("load.lost"), lambda: [Examined()]).result
    result.status, result.codes = "failed", [code]
    cause = Finding(code, validator_of(code), "node", "It is broken", [], "Fix it")
    [flaw] = flaws_in(Report(node="n", verdict="fail", causes=[cause], checks=[result]))
    if stored_without_kinds:
        flaw = upgraded(msgspec.structs.replace(flaw, kind=None, repeats=()))
    assert is_healed(flaw, Report(node="n", verdict="pass", waivers=[waiver])) == proven


def test_the_gate_knows_the_kernel_by_its_real_names():
    assert real_check(inventory.KERNEL).options.workload
    assert {inventory.WRONG_RESULT, inventory.KERNEL_FAILED} <= catalog().codes.keys()


def test_a_fixtures_cause_is_proven_by_a_check_that_it_blocked():
    closing = failed("cuda.init", "driver.module-not-loaded", "blocked")
    assert reopens(closing, passing("cuda.init"))
    assert not reopens(closing, passing("toolkit.installed"))


@pytest.mark.parametrize(("tuned", "proven"), [("warn -> fail", False), ("", True)])
def test_a_less_strict_run_proves_nothing_while_it_still_warns(tuned, proven):
    closing = failed("health.wear", "health.worn", tuned=tuned)
    later = passing("health.wear", "warned")
    later.warnings = closing.causes
    assert reopens(closing, later) == proven


def test_only_the_sites_lasting_settings_waive_a_check():
    findings = {WRONG: "ignore", ECC_ERRORS: "warn"}
    assert waivers_of(Settings(skip=("cuda",), findings=findings)) == [WRONG, "cuda"]
    assert waivers_of(Settings(skip=("cuda",), flags=("skip",))) == []


def test_a_node_whose_gpus_went_to_virtual_machines_needs_no_driver(node, report):
    node.installed()
    closing = report("--only=driver,cuda")
    for address in node.addresses:
        node.bind(address, "vfio-pci")
    later = report("--only=driver,cuda")
    assert reopens(closing, later)
    assert tried_the_kernel(later)
    assert not reopens(run_on(wrong=[1]), later)


def test_the_config_waives_a_check_in_a_real_run(node, report, tmp_path):
    node.healthy().cuda(wrong_result={1: True})
    closing, config = report("--only=driver,cuda"), tmp_path / "config.yaml"
    without_kernel = ["--only=driver,cuda", "-m", "not workload"]
    assert not reopens(closing, report(*without_kernel, "--skip", KERNEL))
    for waiver in (f"skip: [{KERNEL}]", "skip: [cuda]", f"findings: {{{WRONG}: ignore}}"):
        config.write_text(waiver)
        assert reopens(closing, report(*without_kernel, "--config", config)), waiver


def test_a_kernel_on_some_gpus_does_not_clear_a_fault_of_several(node, report):
    node.healthy(gpus=3).cuda(cuLaunchKernel={1: 719, 2: 719})
    closing, closing_on_two = report("--only=cuda"), report("--only=cuda", "--gpus=1,2")
    assert not reopens(closing, report("--only=cuda", "--gpus=0"))
    node.cuda()
    on_two = report("--only=cuda", "--gpus=1,2")
    assert reopens(closing_on_two, on_two)
    assert not reopens(closing, closing_on_two, on_two)
    assert reopens(closing, report("--only=cuda"))


def test_an_all_reduce_without_one_gpu_does_not_clear_wrong_sums(node, report):
    node.healthy(gpus=3).cuda(sm=60)
    install_nccl(node, lost_ranks={0: 1})
    closing = report(*ONLY_LOAD)
    assert [cause.code for cause in closing.causes] == ["load.all-reduce-wrong"]
    install_nccl(node)
    assert not reopens(closing, report(*ONLY_LOAD, "--gpus=0,1"))
    assert reopens(closing, report(*ONLY_LOAD))
    node.nvml(processes={2: 1})
    assert not reopens(closing, report(*ONLY_LOAD))


def test_a_fixtures_warning_that_strict_made_a_cause_needs_proof(node, report):
    node.installed().start(uvm=False)
    node.program("/usr/bin/nvidia-modprobe", mode=0o4755)
    closing = report("--only=cuda", "--strict")
    assert not reopens(closing, report("--only=cuda"))
    assert not reopens(closing, report("--only=driver.module-loaded"))
    node.start()
    assert reopens(closing, report("--only=cuda"))


def test_a_run_without_the_history_cannot_clear_what_only_the_history_shows(node, report, tmp_path):
    [port] = add_adapters(node.healthy(), 1)
    options = ["--only=network,driver.module-loaded", "--findings=network.port-down=fail"]
    with_history = [*options, "--state-dir", tmp_path / "state"]
    assert report(*with_history).verdict == "pass"
    port_down(node, port)
    closing, blind = report(*with_history), report(*options)
    assert (blind.verdict, reopens(closing, blind)) == ("pass", False)
    port_up(node, port)
    assert reopens(closing, report(*with_history))
