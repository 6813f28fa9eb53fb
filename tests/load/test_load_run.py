"""What the load test measures, in which order it works, and how it ends."""

import contextlib
import json
import os
import re
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpuvalidate.load import clock, probing, rounds
from gpuvalidate.load.context import Context
from gpuvalidate.load.nccl_setup import nccl_variables
from gpuvalidate.load.results import AllReduce, Conditions, Readings
from gpuvalidate.node.probes.answers import CallFailed, Failure
from gpuvalidate.suites.load.conditions import _slowdowns
from tests.support.captures import capture, findings, replay
from tests.support.command import COMMAND, validate
from tests.support.daemons import eventually
from tests.support.load import (
    ONE_ROUND,
    ONLY_LOAD,
    add_rdma_adapter,
    assert_undecided,
    install_nccl,
    load_test,
    log_under_load,
    measured,
)
from tests.support.node import A100, K80, P4

FIRST, SECOND = "gpu 0000:1a:00.0", "gpu 0000:28:00.0"


def test_a_plain_run_shows_nothing_of_it(node):
    outcome = validate(node.healthy())
    assert outcome.status == 0, outcome
    assert "load" not in {check["validator"] for check in outcome.report["checks"]}
    assert not re.search(r"\bload\b", outcome.text + outcome.log)


def test_it_does_not_run_without_its_option(node):
    outcome = validate(node.healthy(), "--only", "load")
    assert (outcome.status, outcome.check("load.run")["reason"]) == (3, "needs --load-test")


def test_each_measurement_is_the_work_that_was_done_over_the_time_that_it_took(node):
    """The stand-in counts the bytes and operations that it interprets, and takes its time from these speeds."""
    node.healthy().cuda(memory_gbs=250, host_gbs=21, peer_gbs=180, fp32_mflops=70, tensor_mflops=900)
    install_nccl(node, bus_gbs={0: 160, 1: 20})
    add_rdma_adapter(node)
    outcome = validate(node, *ONE_ROUND)
    assert (outcome.status, outcome.warnings) == (0, []), outcome
    parts = "run host-copies pcie memory arithmetic conditions ecc xids peer-copies nccl nccl-rdma answered lost"
    assert {outcome.check(f"load.{part}")["status"] for part in parts.split()} == {"passed"}
    on_each_gpu = {"memory-bandwidth": 250, "host-to-device": 21, "device-to-host": 21, "peer-copy": 180}
    for name, value in (on_each_gpu | {"fp32": 70e-6, "tensor-fp16": 900e-6}).items():
        assert measured(outcome, name) == {FIRST: value, SECOND: value}
    assert measured(outcome, "all-reduce") == {"node": 160}
    assert measured(outcome, "all-reduce-rdma") == {"node": 20}
    assert "not yet calibrated" in outcome.text
    assert set(outcome.report["inventory"]["load_conditions"][FIRST]) == {"before", "during", "after"}
    assert re.findall(r"round 1: (\w+)", outcome.log) == ["host", "copies", "NCCL", "NCCL"]


def test_gpus_copy_one_at_a_time_and_then_work_together(node, tmp_path):
    node.healthy(model=P4, gpus=3).cuda(trace=tmp_path / "trace")
    assert load_test(node, "--skip", "load.peer-copies").status == 0
    calls = (tmp_path / "trace").read_text().splitlines()
    first_load = next(position for position, call in enumerate(calls) if call.startswith("under_load"))
    copying = [call[-1] for call in calls[:first_load] if "Async" in call]  # the link is read again afterwards
    assert copying == sorted(copying)
    assert set(copying) == {"0", "1", "2"}
    assert not any("Peer" in call for call in calls)
    last_copy = max(position for position, call in enumerate(calls) if "DtoHAsync" in call)
    assert not any(call.startswith("under_load") for call in calls[:last_copy])


def test_pinned_memory_is_taken_on_the_gpus_own_cpus(node):
    cpu = min(os.sched_getaffinity(0))
    node.healthy(gpus=1).cuda(only_on_cpu=cpu)
    node.write(f"{node.pci_folder(node.addresses[0])}/local_cpulist", f"{cpu},900-903\n")
    assert load_test(node).check("load.host-copies")["status"] == "passed"


@pytest.mark.parametrize("model", [K80, P4], ids=lambda model: model.name)
def test_a_gpu_without_tensor_cores_gets_fp32_alone(node, model):
    outcome = load_test(node.healthy(model=model, gpus=1, version="470.256.02"))
    assert outcome.status == 0, outcome
    assert (list(measured(outcome, "fp32")), measured(outcome, "tensor-fp16")) == ([FIRST], {})


def test_each_mig_instance_is_tested_and_measured_by_its_size(node, tmp_path):
    node.healthy(model=A100, gpus=1).nvml(mig_instances=2)
    node.cuda(mig_instances=2, trace=tmp_path / "trace")
    outcome = load_test(node)
    assert outcome.status == 0, outcome
    assert (list(measured(outcome, "fp32-2sm-0gb")), measured(outcome, "fp32")) == ([FIRST], {})
    calls = (tmp_path / "trace").read_text()
    assert (calls.count("cuDevicePrimaryCtxRetain"), calls.count("cuMemHostAlloc")) == (2, 2)
    assert "not in MIG mode" in outcome.check("load.peer-copies")["reason"]


@pytest.mark.parametrize("compute_instances", [1, 3])
def test_the_compute_instances_of_one_gpu_instance_share_out_its_memory(node, tmp_path, compute_instances):
    """Where NVML calls them apart, each takes all, and so the test can tell."""
    node.healthy(model=A100, gpus=1).nvml(mig_instances=3, compute_instances=compute_instances)
    node.cuda(mig_instances=3, sm=60, memory_kib=4096, shared_memory=tmp_path / "pool")
    outcome = load_test(node)
    assert outcome.status == {1: 3, 3: 0}[compute_instances], outcome
    taken = sum(map(int, (tmp_path / "pool").read_text().split()))
    assert taken > 0.9 * (4096 << 10)


def test_a_compute_instance_that_is_tested_alone_takes_all_its_memory(node, tmp_path):
    node.healthy(model=A100, gpus=1).nvml(mig_instances=2, compute_instances=2)
    node.cuda(mig_instances=2, sm=60, shared_memory=tmp_path / "pool")
    assert load_test(node, "--gpus", "MIG-c0ffee00-1d2e-4f30-9a4b-000001000001").status == 0
    assert sum(map(int, (tmp_path / "pool").read_text().split())) > 0.9 * (1 << 20)


def test_the_watts_stand_beside_the_limit(node):
    node.healthy(model=P4).nvml(watts={0: 210, 1: 255})
    outcome = load_test(node, "--skip", "load.peer-copies")
    assert "drew 210 to 255 W of 300 W" in outcome.check("load.conditions")["notes"]
    during = outcome.report["inventory"]["load_conditions"][FIRST]["during"]
    assert (during["median_watts"], during["power_limit"]) == (210, 300)


def test_launch_blocking_is_not_inherited(node, monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    node.healthy(model=P4, gpus=1).cuda(refuses_launch_blocking=1)
    assert validate(node, *ONE_ROUND).status == 0


@pytest.mark.parametrize("lack", [{"unusable_kib": 200}, {"taken_kib": 4096}], ids=["refused", "taken"])
def test_too_little_memory_is_no_pass(node, lack):
    node.healthy(model=P4, gpus=1).cuda(**lack)
    assert_undecided(load_test(node), "load.memory", "too little memory could be tested on GPU 0")


def test_memory_in_pieces_is_tested_as_one(node):
    """The two addresses lie at the same place in two buffers."""
    node.healthy(model=P4, gpus=1).cuda(memory_kib=1190, largest_kib=256, shared_cell=0x80010)
    assert load_test(node).codes == ["load.memory-corrupt"]


def test_an_integrated_gpu_leaves_the_host_its_memory(node):
    """A bad bit in the middle of that memory is never reached."""
    node.healthy(model=P4, gpus=1).cuda(integrated=1, stuck_bit=0x80010, memory_gbs=50)
    outcome = load_test(node)
    assert (outcome.check("load.memory")["status"], outcome.warnings) == ("passed", []), outcome


def test_an_sm_that_took_no_work_is_no_pass(node):
    node.healthy(model=P4, gpus=1).cuda(working_sms=1)
    assert_undecided(load_test(node), "load.arithmetic", "fp32 ran on 1 of 2")


def test_a_gpu_that_drops_its_launches_is_no_pass(node):
    node.healthy(gpus=1).cuda(skip_launch=1)
    assert_undecided(load_test(node), "load.memory", "did not notice data that was wrong on purpose")


@pytest.mark.parametrize(
    "refusal",
    [{"cuDevicePrimaryCtxRetain": 46}, {"cuMemHostAlloc": 2}, {"cuModuleLoadData": 218}, {"cuLaunchKernel": 701}],
)
def test_being_kept_out_is_no_fault_and_no_pass(node, refusal):
    node.healthy(gpus=1).cuda(**refusal)
    assert_undecided(load_test(node), "load.run", "could not run on GPU 0")


def test_an_exclusive_gpu_is_waited_for_while_the_last_process_exits():
    class HeldAtFirst:
        refusals = 2

        def get(self, _kind, call, *_):
            if call == "cuDevicePrimaryCtxRetain" and self.refusals:
                self.refusals -= 1
                raise CallFailed(Failure(call, 46))
            return 7

        def __call__(self, *_):
            pass

    assert Context(HeldAtFirst(), 0).handle == 7


def test_a_gpu_that_cannot_be_judged_does_not_hide_anothers_fault(node):
    node.healthy(model=P4).cuda(stuck_bit={0: 0x80010}, skip_launch={1: 1})
    outcome = load_test(node)
    assert [(cause["code"], cause["subject"]) for cause in outcome.causes] == [("load.memory-corrupt", FIRST)], outcome
    assert "could not judge GPU 1" in outcome.check("load.run")["reason"]


def test_error_counters_that_were_not_read_are_no_pass(node, monkeypatch):
    late = Readings(failure=Failure("nvmlDeviceGetTotalEccErrors", None, "no answer before the time ran out"))
    monkeypatch.setattr(rounds.Witness, "readings", lambda *_, **__: late)
    assert_undecided(load_test(node.healthy(model=P4, gpus=1)), "load.ecc", "the error counters were not read")


@pytest.mark.parametrize(("arguments", "status"), [([], 0), (["--require-workload"], 3)])
def test_an_rdma_run_that_did_not_fit_is_undecided_where_everything_is_required(node, monkeypatch, arguments, status):
    monkeypatch.setattr(probing.Prober, "all_reduce", lambda *_, **__: AllReduce(cut_short="it had not begun"))
    install_nccl(node.healthy(model=P4))
    add_rdma_adapter(node)
    outcome = load_test(node, "--skip", "load.nccl,load.peer-copies", *arguments)
    assert (outcome.status, outcome.check("load.nccl-rdma")["unchecked"]) == (status, True), outcome


@pytest.mark.parametrize(
    ("call", "seconds", "hung"),
    [("cuLaunchKernel in the memory test", 8, True), ("cuLaunchKernel", 1, False), ("cuModuleLoadData", 30, False)],
)
def test_a_launch_that_has_long_been_silent_when_the_time_runs_out_is_a_hang(call, seconds, hung):
    child = SimpleNamespace(so_far=lambda kind: kind())
    part = probing._stopped(SimpleNamespace(current_call=call, seconds_in_call=seconds, child=child), AllReduce)
    assert (bool(part.failure and part.failure.hung), bool(part.cut_short)) == (hung, not hung)


@pytest.mark.parametrize(
    ("gpus", "apart", "warns"),
    [(4, {"peer_access": {1: 0}}, True), (4, {"nvlink": {1: 0}}, True), (3, {"nvlink": {1: 0}}, False), (4, {}, False)],
)
def test_one_gpu_outside_the_nvlink_mesh_warns(node, gpus, apart, warns):
    node.healthy(model=P4, gpus=gpus).cuda(**apart)
    outcome = load_test(node)
    found = [(warning["code"], warning["subject"]) for warning in outcome.report["warnings"]]
    assert (outcome.status, found) == (0, [("load.slow", SECOND)] * warns), outcome


def test_two_gpus_outside_the_nvlink_mesh_warn(node):
    node.healthy(model=P4, gpus=5).cuda(nvlink={1: 0, 2: 0})
    assert load_test(node).warning_codes == ["load.slow"] * 2


def test_a_timeout_must_allow_for_the_overrun(node):
    outcome = validate(node.healthy(gpus=1), "--only", "load", "--load-test", "1h", "--timeout", "3605s")
    assert_undecided(outcome, "load.run", "which may take 10 s more")


def test_a_timeout_that_the_test_cannot_fit_is_named_before_any_load(node, tmp_path):
    node.healthy(gpus=1).cuda(trace=tmp_path / "trace")
    outcome = validate(node, "--only", "load", "--load-test", "1h", "--timeout", "10m")
    assert_undecided(outcome, "load.run", "--timeout 600s is too short for --load-test 3600s")
    assert not (tmp_path / "trace").exists()


@pytest.mark.parametrize(
    ("clock_events", "warns"), [({0x8: 1, 0: 30}, False), ({0x8: 2, 0: 30}, True), ({0x48: 1, 0: 30}, True)]
)
def test_one_reading_of_a_hardware_slowdown_may_be_a_change_of_clock(clock_events, warns):
    assert bool(_slowdowns(Conditions(clock_events, *[None] * 5))) == warns


def test_a_node_that_has_not_loaded_uvm_is_undecided(node):
    node.installed().start(uvm=False).program("/usr/bin/nvidia-modprobe", mode=0o4755)
    outcome = validate(node, *ONE_ROUND)
    assert_undecided(outcome, "load.run", "no kernel can run")


def test_a_crash_of_one_gpus_process_does_not_hold_up_the_other(node):
    node.healthy(model=P4).cuda(cuMemHostAlloc={0: "crash"})
    outcome = load_test(node)
    assert (outcome.codes, outcome.causes[0]["subject"]) == (["load.failed"], FIRST), outcome
    assert list(measured(outcome, "fp32")) == [SECOND]


def test_a_bad_gpu_is_one_cause(node):
    node.healthy(model=P4).cuda(stuck_bit={1: 0x80010}, corrupt_peer_copy={1: 4})
    install_nccl(node)
    outcome = load_test(node)
    assert outcome.codes == ["load.memory-corrupt"], outcome
    assert "load.peer-copies" in outcome.causes[0]["explains"]


def test_a_link_that_does_not_carry_the_copies_is_not_judged(node):
    node.healthy(model=P4, gpus=1).nvml(pcie_width=1)
    node.cuda(host_gbs=360)
    outcome = load_test(node)
    assert (outcome.check("load.pcie")["status"], outcome.warnings) == ("skipped", []), outcome


def test_without_nccl_the_skip_says_how_to_get_it(node, monkeypatch):
    monkeypatch.setattr("gpuvalidate.load.nccl_setup.NCCL", "not-installed.so")
    node.healthy(model=P4).cuda(peer_access=0)
    outcome = load_test(node)
    assert outcome.status == 0, outcome
    assert re.search("pip install nvidia-nccl-cu12.*--nccl-library", outcome.check("load.nccl")["reason"])
    assert outcome.check("load.peer-copies")["reason"] == "no two GPUs can reach each other's memory"


def test_nccl_is_found_where_pip_put_it(node, monkeypatch):
    install_nccl(node.healthy(model=P4), "/site-packages/nvidia/nccl/lib/libnccl.so.2")
    monkeypatch.syspath_prepend(node / "/site-packages")
    assert load_test(node).check("load.nccl")["status"] == "passed"


def test_a_named_nccl_that_does_not_load_is_undecided(node):
    node.healthy(model=P4).write("/libnccl.so.2", "not a library")
    outcome = load_test(node, "--nccl-library", node / "/libnccl.so.2")
    assert_undecided(outcome, "load.nccl", "NCCL does not start: dlopen: .*libnccl.so.2")


def test_an_all_reduce_that_never_ends_is_a_hang(node):
    install_nccl(node.healthy(model=P4), stalls=1)
    outcome = load_test(node, "--probe-timeout", "2s")
    assert outcome.codes == ["load.hang"], outcome
    assert outcome.causes[0]["evidence"] == ["ncclAllReduce: no answer in 2 s"]


def test_an_nccl_that_is_slow_to_start_is_no_hang_of_the_gpus(node):
    install_nccl(node.healthy(model=P4), ncclCommInitAll="hang")
    outcome = load_test(node, "--probe-timeout", "3s", "--skip", "load.peer-copies")
    assert_undecided(outcome, "load.nccl", "NCCL does not start: ncclCommInitAll: no answer.*--probe-timeout")


@pytest.mark.parametrize("trouble", [{"ncclGroupEnd": {1: 2}}, {"ncclGroupEnd": {1: "hang"}}, {"stalls": {1: 1}}])
def test_adapters_that_never_connect_only_warn_and_a_burn_in_goes_on(node, monkeypatch, trouble):
    answers = [True, False]
    monkeypatch.setattr(rounds.RoundRunner, "has_time", lambda _: answers.pop(0))
    monkeypatch.setattr(clock, "GRACE_SECONDS", 120)
    install_nccl(node.healthy(model=P4), **trouble)
    add_rdma_adapter(node)
    outcome = load_test(node, "--probe-timeout", "3s", "--skip", "load.peer-copies,load.nccl")
    assert (outcome.status, outcome.warning_codes) == (0, ["load.rdma-error"]), outcome
    assert outcome.report["inventory"]["load_test"]["rounds"] == 2


@pytest.mark.parametrize("refusal", [{"ncclCommInitAll": {1: 5}}, {"ncclGroupEnd": {1: 1}}])
def test_rdma_that_nccl_cannot_use_is_listed_as_not_checked(node, refusal):
    install_nccl(node.healthy(model=P4), **refusal)
    add_rdma_adapter(node)
    outcome = load_test(node)
    assert (outcome.status, outcome.check("load.nccl-rdma")["unchecked"]) == (0, True), outcome


def test_the_operators_nccl_variables_cannot_reopen_the_short_ways(monkeypatch):
    monkeypatch.setenv("NCCL_NET", "Libfabric")
    monkeypatch.setenv("NCCL_P2P_DISABLE", "0")
    variables = nccl_variables(rdma=True)
    assert (variables["NCCL_NET"], variables["NCCL_P2P_DISABLE"]) == ("Libfabric", "1")


def test_what_does_not_fit_is_cut_short_and_named(node, monkeypatch):
    monkeypatch.setattr(clock, "GRACE_SECONDS", 0.5)
    node.healthy(model=P4, gpus=1).cuda(cuMemHostAlloc="sleep 50000")
    assert_undecided(load_test(node), "load.run", "time ran out on GPU 0.*longer duration")


def test_a_burn_in_reports_its_worst_round(node, monkeypatch):
    """The GPU is slow in its second round only."""
    real = rounds.RoundRunner.run_round
    speeds = [60, 40, 60]

    def run_round(schedule):
        node.cuda(fp32_mflops=speeds.pop(0))
        return real(schedule)

    monkeypatch.setattr(rounds.RoundRunner, "run_round", run_round)
    monkeypatch.setattr(rounds.RoundRunner, "has_time", lambda _: bool(speeds))
    outcome = load_test(node.healthy(model=P4, gpus=1))
    assert (outcome.report["inventory"]["load_test"]["rounds"], measured(outcome, "fp32")) == (3, {FIRST: 40e-6})


def test_a_burn_in_ends_at_the_first_wrong_round(node, monkeypatch):
    monkeypatch.setattr(rounds.RoundRunner, "has_time", lambda _: True)
    node.healthy(model=P4, gpus=1).cuda(bad_fp32_sm=0)
    outcome = load_test(node)
    assert (outcome.report["inventory"]["load_test"]["rounds"], outcome.codes) == (1, ["load.wrong-result"])


@pytest.mark.parametrize(("bus", "rounds_run"), [("1a", 1), ("28", 2)])
def test_only_an_xid_of_a_gpu_under_load_ends_a_burn_in(node, monkeypatch, bus, rounds_run):
    answers = [True, False]
    monkeypatch.setattr(rounds.RoundRunner, "has_time", lambda _: answers.pop(0))
    log_under_load(node.healthy(model=P4, gpus=1), f"NVRM: Xid (PCI:0000:{bus}:00): 119, Timeout waiting for RPC")
    assert load_test(node).report["inventory"]["load_test"]["rounds"] == rounds_run


def test_a_capture_replays_it_without_the_gpus(node, tmp_path):
    node.healthy(model=P4).cuda(bad_fp32_sm={1: 3})
    install_nccl(node)
    file = capture(node, tmp_path / "capture.json.gz", *ONLY_LOAD, "--json", tmp_path / "live.json")
    live = json.loads((tmp_path / "live.json").read_text())
    hidden = capture(node, tmp_path / "hidden.json.gz", *ONLY_LOAD, "--anonymize")
    node.remove("/usr")
    for replayed in (replay(file), replay(hidden)):
        assert (replayed.codes, replayed.report["measurements"]) == (["load.wrong-result"], live["measurements"])
    assert findings(replay(file).report)["inventory"] == live["inventory"]
    assert replay(file, "--only", "load.arithmetic").codes == ["load.wrong-result"]


def processes_with(word):
    """The ids of the living processes whose command line has this word."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if word.encode() in path.read_bytes():
                found.append(path.parent.name)
    return found


def test_ctrl_c_leaves_no_process_that_could_hold_a_gpu(node, tmp_path):
    node.healthy(model=P4).cuda(load_marker=tmp_path / "loaded", under_load="hang")
    command = [COMMAND, "--host-root", node.root, "--only", "load", "--load-test", "0.01s"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as run:
        eventually((tmp_path / "loaded").exists)
        assert len(processes_with(str(node.root))) > 2
        run.send_signal(signal.SIGINT)
        assert "ended by SIGINT, in load.run" in run.communicate(timeout=60)[0]
        assert run.returncode != 0
    eventually(lambda: not processes_with(str(node.root)))
