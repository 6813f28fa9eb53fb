"""--max-drained."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuvalidate.gate.slurm.cap import Cap
from gpuvalidate.gate.slurm.draining import SlurmGate
from gpuvalidate.gate.slurm.program import SlurmError
from gpuvalidate.gate.slurm.store import Store
from gpuvalidate.options.slurm import SlurmSettings
from gpuvalidate.report.model import Finding, Report

OURS = "gpuvalidate: health.gpu-lost: GPU 3 is lost"
BROKEN = Report(node="", verdict="fail", causes=[Finding("health.gpu-lost", "health", "node", "It is lost", [], "")])


def gate_of(hooks, name="gpu-7", limit="10%"):
    return SlurmGate(name, Store(hooks.directory / f"state-{name}"), SlurmSettings(max_drained=limit), boot="")


@pytest.mark.parametrize(
    ("state", "reason", "counts"),
    [
        ("MIXED+DRAIN", OURS, True),
        ("DOWN+DRAIN+REBOOT_ISSUED", f"{OURS} : reboot issued", True),
        ("DOWN", f"{OURS} : reboot issued : reboot timed out", True),
        ("IDLE+DRAIN", "new fans, and then gpuvalidate: ok?", False),
        ("DOWN+NOT_RESPONDING", "Not responding", False),
    ],
)
def test_only_our_own_drains_count(hooks, state, reason, counts):
    hooks.show(state, reason, name="gpu-8")
    gate_of(hooks).close(BROKEN, [])
    assert hooks.is_drained != counts


@pytest.mark.parametrize(("limit", "gpu_nodes", "drained"), [("10%", 19, False), ("10%", 20, True), ("1", 20, False)])
def test_a_share_is_of_the_gpu_nodes(hooks, limit, gpu_nodes, drained):
    for number in range(2, gpu_nodes):
        hooks.show("IDLE", name=f"gpu-1{number}")
        hooks.show("IDLE", name=f"cpu-{number}")
    hooks.show("IDLE+DRAIN", OURS, name="gpu-8")
    gate_of(hooks, limit=limit).close(BROKEN, [])
    assert hooks.is_drained == drained


def test_nodes_that_decide_at_one_moment_fill_the_cap_and_no_more(hooks, monkeypatch):
    names = [f"gpu-{number}" for number in range(8)]
    for name in names:
        hooks.show("IDLE", name=name)
    all_are_drained, recount = threading.Barrier(len(names), timeout=60), Cap.keeps_its_place
    all_have_counted, record = threading.Barrier(len(names), timeout=60), Store.record
    first_record = threading.local()

    def record_together(store, drain):
        if not vars(first_record):
            first_record.is_done = True
            all_have_counted.wait()
        record(store, drain)

    def recount_together(cap, before):
        all_are_drained.wait()
        return recount(cap, before)

    monkeypatch.setattr(Store, "record", record_together)
    monkeypatch.setattr(Cap, "keeps_its_place", recount_together)
    monkeypatch.setattr("gpuvalidate.gate.slurm.cap.RECOUNTS", 100)
    with ThreadPoolExecutor(len(names)) as pool:
        decisions = list(pool.map(lambda name: gate_of(hooks, name, "2").close(BROKEN, []), names))
    assert [name for name in names if "DRAIN" in (hooks.directory / "nodes" / name).read_text()] == names[:2]
    assert [not decision.why_not for decision in decisions] == [True] * 2 + [False] * 6


@pytest.mark.parametrize("mishap", ["a rival stays", "the second count fails", "an administrator takes the node"])
def test_a_drain_without_a_sure_place_is_taken_back(hooks, monkeypatch, mishap):
    recount = Cap.keeps_its_place

    def late(cap, before):
        if mishap == "the second count fails":
            raise SlurmError("timed out")
        if mishap == "an administrator takes the node":
            hooks.show("IDLE+DRAIN", "new fans")
        hooks.show("IDLE+DRAIN", OURS, name="gpu-9")
        return recount(cap, before)

    monkeypatch.setattr(Cap, "keeps_its_place", late)
    monkeypatch.setattr("gpuvalidate.gate.slurm.cap.SECONDS_BETWEEN_COUNTS", 0)
    assert gate_of(hooks).close(BROKEN, []).why_not
    assert hooks.is_drained == (mishap == "an administrator takes the node")


def test_at_the_cap_the_hooks_log_and_succeed_until_there_is_room(hooks):
    hooks.show("IDLE+DRAIN", OURS, name="gpu-8")
    first = hooks.run("prolog")
    assert (first.status, "fix: " in first.text, "--max-drained 10%" in first.text) == (0, True, True), first
    again = hooks.run("epilog")
    assert (again.status, again.text.count("\n"), "health.ecc-errors" in again.text) == (0, 1, True), again
    assert hooks.run("health-check")[::2] == (0, "")
    assert (hooks.calls("update"), hooks.calls("requeue"), len(hooks.reports)) == ([], [], 1)
    hooks.show("IDLE", name="gpu-8")
    assert (hooks.run("health-check").status, hooks.is_drained) == (1, True)


@pytest.mark.parametrize("failing", ["show", "update"])
def test_without_the_controller_slurm_is_not_made_to_drain_and_the_fault_is_remembered(hooks, node, failing):
    node.nvml()
    node.cuda(wrong_result={0: True})
    (hooks.directory / f"{failing}-fails").touch()
    outcome = hooks.run("prolog")
    assert (outcome.status, "Unable to contact" in outcome.text, hooks.is_drained) == (3, True, False), outcome
    (hooks.directory / f"{failing}-fails").unlink()
    node.nvml(ecc_errors={1: 4}, processes={0: 1})
    assert hooks.run("health-check").status == 1
    node.nvml(processes={0: 1})
    assert "stays drained for cuda.wrong-result" in hooks.run("health-check").text


def test_a_wrong_cap_is_named(hooks):
    outcome = hooks.run("prolog", "--max-drained=half")
    assert (outcome.status, "--max-drained" in outcome.log, hooks.is_drained) == (2, True, False)
