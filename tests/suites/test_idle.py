"""--expect-idle."""

import pytest

from tests.support.command import run_main
from tests.support.machine import A100
from tests.support.twins import twins

IDLE = ("--only", "health.idle", "--expect-idle")


@pytest.mark.parametrize(("kind", "pid"), [("processes", 7000), ("graphics_processes", 8000)])
@twins("health.leaked-process", clues=[r"python3 \(pid [78]000\) is still on GPU 1 "], fix="ps .* -p [78]000")
def test_leaked_process(node, broken, kind, pid):
    node.healthy().nvml(**{kind: {1: 1}})
    node.process(pid, "python3" if broken else "Xorg")
    return ["--expect-idle"]


def test_services_do_not_hide_a_process_beside_them(node, validate):
    node.healthy().nvml(processes={0: 5})
    for pid, name in enumerate(["nvidia-cuda-mps-server", "nv-hostengine", "dcgm-exporter", "train"], start=7000):
        node.process(pid, name)
    (cause,) = validate(node, *IDLE).causes
    assert cause["evidence"] == ["NVML lists train (pid 7003)", "NVML lists job7004 (pid 7004)"]
    assert cause["heals"]


def test_only_the_option_and_only_the_named_gpus_count(node, validate):
    node.healthy().nvml(processes={0: 1})
    assert validate(node, "--only", "health").check("health.idle")["status"] == "skipped"
    other = validate(node, *IDLE, "--gpus=1")
    assert (other.status, other.check("health.idle")["subjects"]) == (0, [f"gpu {node.addresses[1]}"]), other


def test_a_mig_instance_is_judged_without_its_neighbours(node, validate):
    node.healthy(model=A100).nvml(mig_instances={0: 2}, processes={0: 1})
    busy, free = validate(node, "--only", "driver.nvml").report["inventory"]["gpus"][0]["mig_instances"]
    assert validate(node, *IDLE, "--gpus", free).status == 0
    assert busy in validate(node, *IDLE, "--gpus", busy).causes[0]["summary"]


def test_processes_that_cannot_be_listed_are_no_pass(node, validate):
    node.healthy().nvml(nvmlDeviceGetComputeRunningProcesses_v3={1: 4})
    outcome = validate(node, *IDLE)
    assert (outcome.status, "every process on GPU 1" in outcome.text) == (3, True), outcome


def test_a_capture_names_the_process_too(node, validate, tmp_path):
    node.healthy().nvml(processes={0: 1})
    node.process(7000, "python3")
    run_main("capture", tmp_path / "node.json.gz", "--host-root", node.root, *IDLE)
    assert "python3 (pid 7000)" in validate(None, "--replay", tmp_path / "node.json.gz", *IDLE).causes[0]["summary"]
