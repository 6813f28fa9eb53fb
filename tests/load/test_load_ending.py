"""However the load test ends, it keeps what it has found. Starts and closes use none of its time."""

import faulthandler
import os
import signal
import time
from types import SimpleNamespace

import pytest

from gpuvalidate.load import clock, context, guard, rounds, witness
from gpuvalidate.node.access import child
from tests.support.daemons import eventually
from tests.support.kubelet import CHECKPOINT, POD, give_to_pod, run_pod
from tests.support.load import add_rdma_adapter, assert_undecided, install_nccl, load_test
from tests.support.node import P4
from tests.support.slurm import run_job

STUCK_BIT = {"stuck_bit": 0x80010}
NCCL_ONLY = ("--skip", "load.peer-copies")


@pytest.mark.parametrize("teardown", ["hang", "crash", 3])
def test_wrong_sums_outlast_nccls_teardown(node, teardown):
    install_nccl(node.healthy(model=P4), lost_ranks=1, ncclCommDestroy=teardown)
    assert load_test(node, *NCCL_ONLY, "--probe-timeout", "2s").codes == ["load.all-reduce-wrong"]


def test_an_nccl_that_does_not_close_is_no_fault_of_the_gpus(node):
    install_nccl(node.healthy(model=P4), ncclCommDestroy="crash")
    assert_undecided(load_test(node, *NCCL_ONLY), "load.nccl", "does not close: ncclCommDestroy: killed by SIGSEGV")


@pytest.mark.parametrize(
    ("fault", "call", "code"),
    [
        (STUCK_BIT, "cuDevicePrimaryCtxRelease", "load.memory-corrupt"),
        (STUCK_BIT, "under_load", "load.memory-corrupt"),
        ({"bad_fp32_sm": 3}, "cuDevicePrimaryCtxRelease", "load.wrong-result"),
        ({"corrupt_download": 1}, "cuMemFreeHost", "load.copy-corrupt"),
    ],
)
@pytest.mark.parametrize("then", ["hang", "crash"])
def test_wrong_data_is_the_cause_whatever_the_gpu_does_next(node, fault, call, code, then):
    node.healthy(model=P4, gpus=1).cuda(**fault, **{call: then})
    assert load_test(node, "--probe-timeout", "2s").codes == [code]


def test_memory_that_erred_in_one_launch_outlasts_a_crash_in_the_next(node, tmp_path):
    loaded = tmp_path / "loaded"
    node.healthy(model=P4, gpus=1).cuda(
        wrong_while_computing=1, load_marker=loaded, cuLaunchKernel=f"0 then crash {loaded}"
    )
    assert load_test(node).codes == ["load.memory-corrupt"]


def test_children_that_are_slow_to_die_are_waited_for_together(monkeypatch):
    waits = []
    monkeypatch.setattr(child, "reap", lambda pid, seconds: (waits.append(seconds), os.waitpid(pid, 0)))
    children = [child.Child(signal.pause, 60) for _ in range(2)]
    for each in children:
        each.interrupt()
    time.sleep(child.GRACE_SECONDS)
    for each in children:
        each.kill()
    assert len(waits) == 2
    assert max(waits) <= 0


def test_a_corrupt_peer_copy_outlasts_a_crash(node):
    node.healthy(model=P4).cuda(corrupt_peer_copy={1: 4}, cuCtxDisablePeerAccess="crash")
    assert load_test(node).codes == ["load.peer-copy-corrupt"]


def test_wrong_data_outlasts_the_end_of_the_time(node, tmp_path, monkeypatch):
    loaded = tmp_path / "loaded"
    monkeypatch.setattr(clock.Clock, "is_over", property(lambda _: loaded.exists()))
    node.healthy(model=P4, gpus=1).cuda(**STUCK_BIT, load_marker=loaded, under_load="hang")
    outcome = load_test(node)
    assert outcome.codes == ["load.memory-corrupt"], outcome
    assert "the time ran out" in outcome.check("load.run")["reason"]


def test_wrong_data_outlasts_the_runs_timeout(node, tmp_path, monkeypatch):
    loaded = tmp_path / "loaded"
    monkeypatch.setattr(guard, "run_ends_within", lambda node, _: node.deadline and loaded.exists())
    node.healthy(model=P4, gpus=1).cuda(**STUCK_BIT, load_marker=loaded, under_load="hang")
    outcome = load_test(node)
    assert outcome.codes == ["load.memory-corrupt"], outcome
    assert "give --timeout more" in outcome.check("load.run")["reason"]


@pytest.mark.parametrize("workers", [[], ["-n", "1"]])
def test_a_start_that_reaches_the_runs_timeout_is_stopped_before_it(node, workers):
    node.healthy(model=P4, gpus=1).cuda(cuOccupancyMaxActiveBlocksPerMultiprocessor="hang")
    assert_undecided(load_test(node, "--timeout", "10.1s", *workers), "load.run", "give --timeout more")


def test_starts_and_closes_use_none_of_the_time(node, tmp_path, monkeypatch):
    """To the load test's clock, each of these calls takes an hour."""
    trace, slow = tmp_path / "trace", ("cuInit", "ncclCommInitAll", "ncclCommDestroy")

    def monotonic():
        return time.monotonic() + 3600 * sum(map(trace.read_text().count, slow))

    trace.touch()
    monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=monotonic))
    node.healthy(model=P4).cuda(trace=trace, cuInit="sleep 200")
    install_nccl(node, trace=trace, ncclCommInitAll="sleep 200", ncclCommDestroy="sleep 200")
    add_rdma_adapter(node)
    outcome = load_test(node, "--require-workload")
    assert (outcome.status, outcome.check("load.nccl-rdma")["status"]) == (0, "passed"), outcome


def test_the_readings_of_a_long_test_never_wait_for_the_parent(node, tmp_path, monkeypatch):
    """There are more of them than a pipe holds, and nothing reads it while the GPUs work."""
    trace, run_round = tmp_path / "trace", rounds.RoundRunner.run_round

    def long_round(self):
        eventually(lambda: trace.read_text().count("nvmlDeviceGetPcieReplayCounter") > 500)
        return run_round(self)

    monkeypatch.setattr(witness, "READING_SECONDS", 0)
    monkeypatch.setattr(rounds.RoundRunner, "run_round", long_round)
    node.healthy(model=P4, gpus=1).nvml(trace=trace)
    assert load_test(node).status == 0


def once_under_load(tmp_path, monkeypatch, change):
    """Have `change` called before the guard's first look after the first arithmetic. Returns the load's marker."""
    loaded, look, pending = tmp_path / "loaded", guard.Guard._look, [change]

    def change_and_look(self):
        if pending and loaded.exists():
            pending.pop()()
        return look(self)

    monkeypatch.setattr(guard.Guard, "_look", change_and_look)
    monkeypatch.setattr(guard, "LOOK_SECONDS", 0)
    return loaded


def give_away_under_load(node, tmp_path, monkeypatch, index):
    run_pod(node, POD)
    return once_under_load(tmp_path, monkeypatch, lambda: give_to_pod(node, {"0": [node.uuid(index)]}))


def test_it_stops_when_a_gpu_under_test_is_given_to_a_pod(node, tmp_path, monkeypatch):
    monkeypatch.setattr(rounds.RoundRunner, "has_time", lambda _: True)
    loaded = give_away_under_load(node.healthy(model=P4), tmp_path, monkeypatch, index=1)
    node.cuda(load_marker=loaded, under_load="hang", trace=tmp_path / "trace")
    outcome = load_test(node)
    assert_undecided(outcome, "load.run", f"stopped, because GPU 1 .* was allocated to pod {POD}")
    assert "Peer" not in (tmp_path / "trace").read_text()


def test_it_goes_on_when_another_gpu_is_given_to_a_pod(node, tmp_path, monkeypatch):
    loaded = give_away_under_load(node.healthy(model=P4), tmp_path, monkeypatch, index=1)
    node.cuda(load_marker=loaded, under_load="sleep 100")
    assert load_test(node, "--gpus", "0").status == 0
    assert POD in (node / CHECKPOINT).read_text()


@pytest.mark.parametrize(("task", "status"), [({}, 0), ({"SLURM_JOB_GPUS": "1"}, 0), ({"SLURM_JOB_GPUS": "0"}, 3)])
def test_a_new_slurm_job_stops_it_once_it_shows_a_gpu_under_test(node, tmp_path, monkeypatch, task, status):
    loaded = once_under_load(tmp_path, monkeypatch, lambda: run_job(node, **task))
    node.healthy(model=P4).cuda(load_marker=loaded, under_load="sleep 100")
    assert load_test(node, "--gpus", "0").status == status
    assert (node / "/proc/4000").exists()


@pytest.mark.parametrize(("number", "codes"), [(signal.SIGKILL, []), (signal.SIGSEGV, ["load.failed"])])
def test_a_crash_is_a_fault_but_a_kill_from_outside_is_not(node, monkeypatch, number, codes):
    def die(*_):
        faulthandler.disable()
        os.kill(os.getpid(), number)  # the probe's own process

    monkeypatch.setattr(context.Context, "__init__", die)
    outcome = load_test(node.healthy(gpus=1, model=P4))
    assert outcome.codes == codes, outcome
    if not codes:
        assert_undecided(outcome, "load.run", "its memory limit is too low")
