"""Memory that is held on a GPU without a process, and the sound states that look like it."""

import pytest

from gpuvalidate.node.probes import surveys
from tests.support.command import run_main
from tests.support.machine import A100, Model
from tests.support.slurm import renumber
from tests.support.tree import UPTIME
from tests.support.twins import twins

HELD = "cuda.memory-held"
KERNEL = ("--only", "cuda.kernel")
IDLE = ("--only", "health.idle", "--expect-idle")
OUT_OF_MEMORY = 2


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(surveys, "SECONDS_BETWEEN_LOOKS", 0)


def fill(node, used_mib=16000, **nvml):
    """GPU 1 has no room for a context, and we run in the host's PID namespace."""
    node.link("/proc/self/ns/pid", "pid:[4026531836]")
    node.nvml(used_mib={1: used_mib}, **nvml)
    node.cuda(cuDevicePrimaryCtxRetain={1: OUT_OF_MEMORY})


def hold(node, pid, name, device, **process):
    node.process(pid, name, **process)
    node.link(f"/proc/{pid}/fd/5", device)


@twins(
    HELD, clues=[r"GPU 1 .*16000 MiB", r"nvidia0 is held open by worker \(pid 5000\)$"], fix="5000\\.", workload=True
)
def test_the_holders_of_its_device_file_are_named(node, broken):
    renumber(node.healthy(), [1, 0])
    fill(node, graphics_processes={1: not broken})
    hold(node, 5000, "worker", "/dev/nvidia0")
    hold(node, 5001, "neighbour", "/dev/nvidia1")
    hold(node, 5002, "nvidia-persistenced", "/dev/nvidia0")


def test_without_a_holder_the_fix_is_a_reset_and_a_capture_agrees(node, validate, tmp_path):
    fill(node.healthy())
    hold(node, 5000, "neighbour", "/dev/nvidia10")
    options = ("--only", "cuda.kernel,health.idle", "--expect-idle")
    run_main("capture", tmp_path / "node.json.gz", "--host-root", node.root, *options)
    (cause,) = validate(None, "--replay", tmp_path / "node.json.gz", *options).causes
    assert (cause["code"], cause["action"], cause["heals"]) == (HELD, "reset-gpu", True)


@pytest.mark.parametrize("state", ["a pod", "container scope", "MPS", "starting", "graphics unknown"])
def test_where_somebody_may_be_at_work_it_stays_busy(node, validate, state):
    fill(node.healthy())
    if state == "a pod":
        node.link("/proc/self/ns/pid", "pid:[4026532999]")
    if state == "MPS":
        hold(node, 5000, "nvidia-cuda-mps-server", "/dev/nvidia1")
    if state == "starting":
        hold(node, 5000, "python3", "/dev/nvidia1", started=UPTIME - 2)
    if state == "graphics unknown":
        fill(node, nvmlDeviceGetGraphicsRunningProcesses_v2=4)
    outcome = validate(node, *KERNEL, "--scope", "container" if state == "container scope" else "node")
    assert (outcome.status, outcome.report["inventory"]["workload"]) == (0, {"tested": 1, "busy": 1}), outcome


@pytest.mark.parametrize(
    "change",
    [
        {"used_mib": "16000 then 0"},
        {"used_mib": "16000 then 16000", "processes": "0 then 1"},
        {"used_mib": "0 then 16000", "processes": "0 then 1"},
    ],
)
def test_a_process_that_comes_or_goes_during_the_run_is_no_fault(node, validate, tmp_path, change):
    fill(node.healthy())
    node.nvml(**{key: {1: f"{value} {tmp_path / 'calls'}"} for key, value in change.items()})
    node.cuda(cuDevicePrimaryCtxRetain={1: OUT_OF_MEMORY}, trace=tmp_path / "calls")
    outcome = validate(node, *KERNEL)
    assert (outcome.status, outcome.report["inventory"]["workload"]) == (0, {"tested": 1, "busy": 1}), outcome


def test_a_mig_instance_may_share_its_memory_with_a_busy_one(node, validate):
    fill(node.healthy(model=A100), mig_instances={1: 2}, processes={1: 1})
    node.cuda(mig_instances={1: 2}, cuDevicePrimaryCtxRetain={1: OUT_OF_MEMORY})
    assert validate(node, *KERNEL).status == 0


@pytest.mark.parametrize(("used", "causes"), [(16000, [HELD]), (9000, [HELD]), (900, [])])
def test_expect_idle_judges_without_a_kernel(node, validate, used, causes):
    fill(node.healthy(), used)
    outcome = validate(node, *IDLE)
    assert (outcome.codes, outcome.warning_codes) == (causes, []), outcome


@pytest.mark.parametrize(
    ("model", "nvml"), [(Model("NVIDIA GH200 480GB", 0x2342, 90), {}), (A100, {"virtualization": 3})]
)
def test_expect_idle_allows_a_page_cache_and_virtual_machines(node, validate, model, nvml):
    fill(node.healthy(model=model), **nvml)
    outcome = validate(node, *IDLE)
    assert (outcome.status, outcome.warning_codes) == (0, []), outcome


def test_a_full_gh200_is_told_to_drop_the_page_cache_before_any_reset(node, validate):
    fill(node.healthy(model=Model("NVIDIA GH200 480GB", 0x2342, 90)))
    fix = validate(node, *KERNEL).finding(HELD)["fix"]
    assert fix.index("drop_caches") < fix.index("--gpu-reset")
