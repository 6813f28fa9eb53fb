"""One rule tells the load test, the kernel and --expect-idle whether someone works on a GPU."""

import re
from pathlib import Path

import pytest

from tests.support.command import run_main, validate
from tests.support.load import ONE_ROUND
from tests.support.machine import A100, P4, Model

GH200 = Model("NVIDIA GH200 480GB", 0x2342, 61)  # without tensor cores, which the stand-in is slow to interpret
GB200 = GH200._replace(name="NVIDIA GB200")
HOST, POD = "pid:[4026531836]", "pid:[4026532999]"
NO_PERMISSION, NOT_SUPPORTED = 4, 3
KERNEL_AND_LOAD = ("--only", "cuda.kernel,load.run", *ONE_ROUND)
STORED = Path(__file__).parents[1] / "stored/before-idle-use"


def gpu(node, namespace, model=P4, drawing=(), computing=(), cache_mib=None, **nvml):
    """A node with one GPU, on which NVML lists processes of these names."""
    node.healthy(model=model, gpus=1).link("/proc/self/ns/pid", namespace)
    for pid, name in [*enumerate(computing, start=7000), *enumerate(drawing, start=8000)]:
        node.process(pid, name)
    if cache_mib is not None:
        nvml["numa_node"] = 1
        half = cache_mib * 512
        sizes = {"Active(anon)": 9 << 20, "Active(file)": half, "Inactive(file)": half, "FilePages": 9 << 20}
        lines = [f"Node 1 {name}: {size:8} kB\n" for name, size in sizes.items()]
        node.write("/sys/devices/system/node/node1/meminfo", "".join(lines))
    node.nvml(processes=len(computing), graphics_processes=len(drawing), **nvml)
    node.cuda(trace=node.root.parent / "trace")


def took_a_context(node):
    return "cuDevicePrimaryCtxRetain" in (node.root.parent / "trace").read_text()


AT_WORK = {
    "a graphics job": (HOST, {"drawing": ["blender"], "used_mib": 30000}),
    "a small graphics job": (HOST, {"drawing": ["glxgears"], "used_mib": 6}),
    "a graphics job beside Xorg": (HOST, {"drawing": ["Xorg", "carla"], "used_mib": 900}),
    "a display server that holds much": (HOST, {"drawing": ["Xorg"], "used_mib": 30000}),
    "a hidden job beside Xorg": (POD, {"drawing": ["Xorg"], "used_mib": 900}),
    "work without a process": (HOST, {"used_mib": 7000, "utilization": 100}),
    "an MPS server": (HOST, {"computing": ["nvidia-cuda-mps-server"], "used_mib": 30}),
    "graphics not listed": (HOST, {"nvmlDeviceGetGraphicsRunningProcesses_v2": NO_PERMISSION, "used_mib": 900}),
    "a hidden job, memory not told": (POD, {"nvmlDeviceGetMemoryInfo_v2": NOT_SUPPORTED, "utilization": 90}),
    "one hidden context on a GH200": (POD, {"model": GH200, "used_mib": 550, "cache_mib": 0}),
    "a small hidden job at work on a GH200": (POD, {"model": GH200, "used_mib": 300, "utilization": 40}),
    "a hidden job beside a page cache": (POD, {"model": GH200, "used_mib": 9550, "cache_mib": 9000}),
    "a hidden job, page cache not counted": (POD, {"model": GH200, "used_mib": 4000, "cache_mib": 9000}),
    "a GH200 whose page cache is not known": (POD, {"model": GH200, "used_mib": 9000, "numa_node": 1}),
    "what an idle GH200 holds, on another GPU": (POD, {"used_mib": 300}),
}
ONLY_FOR_THE_LOAD_TEST = ("work without a process", "a small graphics job", "a graphics job beside Xorg")
IDLE = {
    "Xorg on a server": (HOST, {"drawing": ["Xorg"], "used_mib": 4}),
    "an empty desktop": (HOST, {"drawing": ["Xorg", "gnome-shell"], "used_mib": 400}),
    "a hidden Xorg": (POD, {"used_mib": 14}),
    "busy only with its own start": (POD, {"utilization": 3}),
    "memory not told": (POD, {"nvmlDeviceGetMemoryInfo_v2": NOT_SUPPORTED}),
    "a GH200": (POD, {"model": GH200, "used_mib": 300}),
    "a GH200 with a page cache": (POD, {"model": GH200, "used_mib": 9300, "cache_mib": 9000}),
    "a GB200, page cache not counted": (POD, {"model": GB200, "used_mib": 300, "cache_mib": 9000}),
}


@pytest.mark.parametrize("state", AT_WORK)
def test_a_gpu_that_someone_works_on_gets_no_context(node, state):
    namespace, seen = AT_WORK[state]
    gpu(node, namespace, **seen)
    outcome = validate(node, "--only", "load", *ONE_ROUND)
    assert not took_a_context(node)
    assert re.search(r"no GPU is free: GPU 0 .*: busy", outcome.check("load.run")["reason"]), outcome
    validate(node, "--only", "cuda.kernel")
    assert took_a_context(node) == (state in ONLY_FOR_THE_LOAD_TEST)


@pytest.mark.parametrize("state", IDLE)
def test_an_idle_gpu_is_tested_and_meets_expect_idle(node, state):
    namespace, seen = IDLE[state]
    gpu(node, namespace, **seen)
    checks = ["cuda.kernel", "load.run", "health.idle"]
    outcome = validate(node, "--only", ",".join(checks), *ONE_ROUND, "--expect-idle")
    assert (outcome.status, {outcome.check(name)["status"] for name in checks}) == (0, {"passed"}), outcome


@pytest.mark.parametrize(
    "state",
    [
        "a graphics job beside Xorg",
        "a hidden job beside Xorg",
        "graphics not listed",
        "a hidden job beside a page cache",
    ],
)
def test_expect_idle_does_not_pass_a_gpu_with_a_job(node, state):
    namespace, seen = AT_WORK[state]
    gpu(node, namespace, **seen)
    assert validate(node, "--only", "health.idle", "--expect-idle").status in (1, 3)


@pytest.mark.parametrize(("used_mib", "taken"), [(9300, True), (9550, False)])
def test_a_container_loads_its_gh200_unless_it_shares_it(node, used_mib, taken):
    gpu(node, POD, GH200, used_mib=used_mib, cache_mib=9000)
    outcome = validate(node, "--only", "load.run", *ONE_ROUND, "--scope", "container")
    assert (took_a_context(node), outcome.status) == (taken, 0 if taken else 3), outcome


@pytest.mark.parametrize(("used_mib", "taken"), [(900, True), (30000, False)])
def test_on_wsl_more_memory_than_a_desktops_is_work(node, used_mib, taken):
    node.set(gpus=0).system()
    node.machine()
    node.set(gpus=1, model=P4, libdir="/usr/lib/wsl/lib").mknod("/dev/dxg", 10, 127)
    node.cuda(trace=node.root.parent / "trace")
    node.nvml(nvmlDeviceGetComputeRunningProcesses_v3=NOT_SUPPORTED, used_mib=used_mib)
    validate(node, "--only", "load.run", *ONE_ROUND)
    assert took_a_context(node) == taken


def test_a_job_on_another_mig_instance_keeps_the_whole_gpu(node):
    gpu(node, HOST, A100, drawing=["blender"], mig_instances=2)
    node.cuda(mig_instances=2, trace=node.root.parent / "trace")
    _, free = validate(node, "--only", "driver.nvml").report["inventory"]["gpus"][0]["mig_instances"]
    assert validate(node, "--only", "load.run", *ONE_ROUND, "--gpus", free).status == 3
    assert not took_a_context(node)


@pytest.mark.parametrize(("states", "state"), [(IDLE, "a GH200 with a page cache"), (AT_WORK, "a graphics job")])
def test_an_anonymized_capture_replays_the_same_choice(node, tmp_path, states, state):
    namespace, seen = states[state]
    gpu(node, namespace, **seen)
    run_main("capture", tmp_path / "node.json.gz", "--host-root", node.root, "--only=cuda.kernel", "--anonymize")
    check = validate(None, "--replay", tmp_path / "node.json.gz", "--only=cuda.kernel").check("cuda.kernel")
    assert (check["status"], check.get("unchecked", False)) == ("passed" if states is IDLE else "skipped", False)


@pytest.mark.parametrize("name", ["graphics-job", "gh200-from-a-pod"])
def test_an_older_capture_replays_the_choice_that_was_made_then(name):
    """Of two GPUs, the second has a graphics job and was tested, or is an idle GH200 and was left."""
    outcome = validate(None, "--replay", STORED / f"{name}.json.gz", *KERNEL_AND_LOAD)
    tested = 2 if name == "graphics-job" else 1
    assert (outcome.status, outcome.report["inventory"]["workload"]["tested"]) == (0, tested), outcome
    assert outcome.check("load.run")["status"] == "passed"
