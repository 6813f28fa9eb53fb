"""The probes are safe beside running work, and fit NVIDIA's real libraries."""

import os
import re
import select
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from gpuvalidate.node.access.child import Child
from gpuvalidate.node.access.facts import Facts
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.driver.layout import Driver
from gpuvalidate.node.driver.libraries import CUDA, NVML, PTX_JIT
from gpuvalidate.node.probes import cuda_calls
from gpuvalidate.node.probes.confinement import CAP_SYS_MODULE, forbid_module_loading
from gpuvalidate.node.probes.cuda import kernel_text
from gpuvalidate.node.probes.nvml import sysfs_address
from gpuvalidate.node.probes.probe import library_to_probe
from gpuvalidate.node.probes.scratch_dev import enter_scratch_dev
from gpuvalidate.node.probes.surveys import cuda_survey, nvml_survey
from tests.support import parts
from tests.support.inside import inside
from tests.support.node import A100, H100, P4

HAS_GPU = os.path.exists("/dev/nvidiactl") and os.path.exists("/proc/driver/nvidia/version")
THE_HOST, A_POD = "pid:[4026531836]", "pid:[4026532900]"
OPTIONAL_NVML = {  # newer than a supported driver: its absence only leaves a fact unknown
    "nvmlDeviceGetSramEccErrorStatus",
    "nvmlDeviceGetComputeRunningProcesses_v3",
    "nvmlDeviceGetCurrentClocksEventReasons",
    "nvmlDeviceGetGpuFabricInfo",
    "nvmlDeviceGetGpuFabricInfoV",
    "nvmlDeviceGetMemoryInfo_v2",
    "nvmlDeviceGetNumaNodeId",
    "nvmlSystemGetConfComputeState",
}


@pytest.fixture
def trace(tmp_path):
    (file := tmp_path / "calls").touch()
    return file


def contexts(trace):
    """The GPUs on which a context was taken."""
    return sorted(map(int, re.findall(r"cuDevicePrimaryCtxRetain (\d+)", trace.read_text())))


def exported(library):
    return set(subprocess.check_output([parts.program("nm"), "-D", "--defined-only", library], text=True).split())


@pytest.mark.parametrize("work", [{"processes": {1: 2}}, {"used_mib": {1: 900}}])
def test_a_busy_gpu_gets_no_context(node, validate, trace, work):
    node.healthy(gpus=6).nvml(**work)
    node.link("/proc/self/ns/pid", A_POD)
    node.cuda(trace=trace)
    outcome = validate(node, "--only", "cuda")
    assert (outcome.status, outcome.report["inventory"]["workload"]) == (0, {"tested": 5, "busy": 1})
    assert contexts(trace) == [0, 2, 3, 4, 5]
    assert outcome.report["inventory"]["workload_uuids"] == [node.uuid(index) for index in contexts(trace)]
    assert outcome.check("cuda.kernel")["subjects"] == [f"gpu {node.addresses[index]}" for index in contexts(trace)]
    assert validate(node, "--only", "cuda", "--require-workload").status == 3


@pytest.mark.parametrize(("namespace", "status"), [(THE_HOST, 1), (A_POD, 0)])
def test_memory_is_work_only_where_a_process_could_be_hidden(node, validate, namespace, status):
    node.healthy(gpus=1).nvml(used_mib=400, graphics_processes=1)
    node.process(8000, "Xorg")
    node.cuda(wrong_result=1)
    node.link("/proc/self/ns/pid", namespace)
    assert validate(node, "--only", "cuda").status == status


@pytest.mark.parametrize(
    ("memory", "status", "tested"),
    [({}, 0, [0, 1]), ({"used_mib": {1: 900}}, 0, [0]), ({"nvmlDeviceGetMemoryInfo_v2": {1: 3}}, 3, [0])],
)
def test_without_a_process_count_memory_decides(node, validate, trace, memory, status, tested):
    node.healthy().nvml(nvmlDeviceGetComputeRunningProcesses_v3=999, **memory)
    node.cuda(trace=trace)
    assert (validate(node, "--only", "cuda").status, contexts(trace)) == (status, tested)


@pytest.mark.parametrize("driver", [{"without": ["nvmlDeviceGetMemoryInfo_v2"]}, {"reserved_mib": 500}])
def test_old_and_new_drivers_tell_the_memory_that_a_hidden_job_uses(node, validate, trace, driver):
    node.healthy().nvml(used_mib={1: 900}, **driver)
    node.link("/proc/self/ns/pid", A_POD)
    node.cuda(trace=trace)
    assert (validate(node, "--only", "cuda").status, contexts(trace)) == (0, [0])


def test_driver_470_says_invalid_device_for_an_exclusive_gpu_in_use(node, validate):
    node.healthy(version="470.256.02").nvml(compute_mode=3)
    node.cuda(cuDevicePrimaryCtxRetain={0: 101})
    outcome = validate(node, "--only", "cuda")
    assert (outcome.status, outcome.report["inventory"]["workload"]) == (0, {"tested": 1, "busy": 1})


def test_a_kernel_that_did_not_run_examined_nothing(node, validate):
    node.healthy().cuda(cuModuleLoadData={0: 218})
    outcome = validate(node, "--only", "cuda.kernel")
    assert outcome.report["inventory"]["workload_uuids"] == [node.uuid(1)]
    assert outcome.check("cuda.kernel")["subjects"] == ["gpu 0000:28:00.0"]


def test_a_required_workload_is_undecided_with_every_gpu_passed_through(node, validate):
    node.installed()
    for address in node.addresses:
        node.bind(address, "vfio-pci")
    outcome = validate(node, "--only", "cuda", "--require-workload")
    assert (outcome.status, outcome.check("cuda.kernel")["status"]) == (3, "error"), outcome


def test_the_time_limit_is_for_each_call(node):
    node.healthy(gpus=12).nvml(nvmlDeviceGetUUID="sleep 200")
    root = Root(str(node.root), Facts(), time_limit=2)
    nvml = nvml_survey(root, library_to_probe(root, Driver(root), NVML, False))
    assert (nvml.failure, len(nvml.working)) == (None, 12)


def test_the_start_is_timed(node):
    node.healthy().nvml(init="sleep 1000")
    root = Root(str(node.root), Facts())
    assert nvml_survey(root, library_to_probe(root, Driver(root), NVML, False)).start_seconds >= 1


@pytest.mark.parametrize(("call", "heals"), [("init", True), ("nvmlDeviceGetUUID", False)])
def test_only_a_slow_start_is_worth_waiting_for(node, validate, call, heals):
    node.healthy().nvml(**{call: "hang"})
    outcome = validate(node, "--only", "driver.nvml", "--probe-timeout", "1s")
    assert outcome.finding("driver.nvml-hang")["heals"] is heals


@pytest.mark.parametrize("daemon", [False, True])
def test_a_confidential_machine_is_probed_only_under_nvidia_persistenced(node, validate, trace, daemon):
    node.healthy(model=H100).nvml(trace=trace)
    node.mknod("/dev/tdx_guest", 10, 122)
    if daemon:
        node.process(700, "nvidia-persistenced", uid=114)
    outcome = validate(node, "--only", "driver.nvml,cuda")
    assert (outcome.status, bool(trace.read_text())) == ((0, True) if daemon else (3, False)), outcome


def test_no_program_that_a_probe_runs_may_load_a_module():
    def capabilities_of_a_program():
        forbid_module_loading()
        return subprocess.check_output([parts.program("cat"), "/proc/self/status"], text=True)

    status = Child(capabilities_of_a_program, 10).result(str)
    assert not int(re.search(r"CapPrm:\s*(\w+)", status)[1], 16) >> CAP_SYS_MODULE & 1
    assert re.search(r"NoNewPrivs:\s*1", status)


def test_a_node_is_tested_beside_an_mps_daemon(node, validate):
    node.healthy().cuda(mps_daemon_waits=1)
    outcome = validate(node, "--only", "cuda", "--probe-timeout", "10s")
    assert (outcome.status, outcome.report["inventory"]["workload"]["tested"]) == (0, 2)


@pytest.mark.parametrize("container", [False, True])
def test_the_real_libcuda_calls_the_mps_daemon_only_from_a_container(node, monkeypatch, container):
    if os.geteuid() == 0 and not Child(lambda: enter_scratch_dev({}), 10).result(bool):
        pytest.skip("root without a private /dev: the libraries would make device files here")
    node.system()
    node.real_userspace(535)
    root = Root(str(node.root), Facts(), time_limit=3)
    with tempfile.TemporaryDirectory() as pipes, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as daemon:
        daemon.bind(f"{pipes}/control")
        daemon.listen()
        monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", pipes)
        cuda_survey(root, library_to_probe(root, Driver(root), CUDA, container, PTX_JIT), "")
        assert bool(select.select([daemon], [], [], 0)[0]) is container


def test_a_container_tests_a_time_sliced_gpu_unless_it_is_full(node, validate):
    args = inside(node)
    node.nvml(processes=3)
    node.cuda(cuDevicePrimaryCtxRetain={1: 2})
    outcome = validate(node, *args, "--only", "cuda")
    assert (outcome.status, outcome.report["inventory"]["workload"]) == (0, {"tested": 1, "busy": 1})


def test_each_free_mig_instance_is_tested(node, validate, trace):
    node.healthy(model=A100).nvml(mig_instances={0: 3}, processes={0: 1})
    node.cuda(mig_instances={0: 3}, trace=trace)
    outcome = validate(node)
    assert (outcome.status, outcome.warning_codes) == (0, []), outcome
    assert contexts(trace) == [0, 0, 1]
    assert validate(node, "--only", "cuda", "--gpus", node.uuid(0, 2)).report["inventory"]["workload"]["tested"] == 1


@pytest.mark.parametrize("name", ["1", "00000000:28:00.0", "GPU-C0FFEE00-1d2e-4f30-9a4b-000000000002"])
def test_only_the_chosen_gpu_is_judged(node, validate, trace, name):
    node.healthy().nvml(ecc_errors={0: 1})
    node.cuda(trace=trace)
    assert validate(node, "--only", "cuda,health", "--gpus", name).status == 0
    assert contexts(trace) == [1]


def test_an_unknown_gpu_is_undecided(node, validate):
    outcome = validate(node.healthy(), "--only", "cuda", "--gpus", "7")
    assert outcome.status == 3
    assert "--gpus 7: no such GPU" in outcome.text


def test_our_own_cuda_visible_devices_does_not_narrow_a_node(node, validate, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert validate(node.healthy(), "--only", "cuda").report["inventory"]["workload"]["tested"] == 2


def test_no_launch_follows_a_hang(node, validate, trace):
    node.healthy(gpus=8).cuda(cuCtxSynchronize={0: "freeze"}, trace=trace)
    outcome = validate(node, "--only", "cuda", "--probe-timeout", "2s")
    assert outcome.codes == ["cuda.kernel-failed"], outcome
    assert contexts(trace) == [0, 1, 2, 3]


@pytest.mark.parametrize("why", ["no module", "stuck probe"])
def test_the_driver_is_not_called(node, validate, trace, why):
    node.installed()
    if why == "stuck probe":
        node.start().process(4321, "gpuval-probe", state="Z")
        node.append("/proc/4321/status", "Threads:\t2\nShdPnd:\t0000000000000100\n")
    node.nvml(trace=trace)
    node.cuda(trace=trace)
    assert validate(node).status == 1
    assert trace.read_text() == ""


def test_nothing_in_a_container_root_is_loaded(node, validate, trace):
    container = node.healthy().container()
    container.nvml(trace=trace)
    container.cuda(trace=trace)
    assert validate(node, "--container-root", container.root, "--cuda-version", "12.4").status == 0
    assert trace.read_text() == ""


def test_an_old_driver_lacks_the_newer_calls(node, validate):
    node.healthy(version="470.256.02", model=P4).nvml(without=OPTIONAL_NVML)
    node.cuda(without=cuda_calls.OLDER_NAMES)
    outcome = validate(node, "--only", "driver.nvml,cuda,health")
    assert (outcome.status, outcome.warning_codes) == (0, [])
    assert outcome.report["inventory"]["workload"]["tested"] == 2
    features = {"compute_capability": "6.1", "mig": False, "time_slicing": True, "set_time_slice": False}
    assert outcome.report["inventory"]["gpu_features"] == {"Tesla P4": features}


@pytest.mark.parametrize("platform", ["wsl", "jetson", "vgpu guest", "vgpu host", "driver container"])
def test_no_false_alarm(node, validate, platform):
    if platform in ("wsl", "jetson"):
        node.set(gpus=0).system()
        node.machine()
        node.set(gpus=1, libdir="/usr/lib/wsl/lib" if platform == "wsl" else "/usr/lib/aarch64-linux-gnu/nvidia")
        node.cuda()
    if platform == "wsl":
        node.mknod("/dev/dxg", 10, 127)
        node.nvml(nvmlDeviceGetComputeRunningProcesses_v3=3, nvmlDeviceGetTotalEccErrors=3, used_mib=900)
    elif platform == "jetson":
        node.write("/etc/nv_tegra_release", "# R36 (release), REVISION: 4.0\n")
    elif platform == "driver container":
        node.under_operator()
    else:
        node.healthy(gpus=1).nvml(virtualization=2 if platform == "vgpu guest" else 3)
    outcome = validate(node, "--only", "driver.nvml,cuda,health")
    assert (outcome.status, outcome.warning_codes) == (0, []), outcome
    assert outcome.check("cuda.kernel")["status"] == ("skipped" if platform == "vgpu host" else "passed")


@pytest.mark.parametrize("written", ["00000000:3B:00.0", "0000:3b:00", "3b:00.0"])
def test_addresses(written):
    assert sysfs_address(written) == "0000:3b:00.0"


@pytest.mark.parametrize("architecture", [50, 52, 60, 61, 70, 75, 80, 86, 87, 89, 90, 100, 103, 120])
def test_the_kernel_assembles(tmp_path, architecture):
    (tmp_path / "kernel.ptx").write_bytes(kernel_text())
    subprocess.run([parts.ptxas(), f"-arch=sm_{architecture}", "kernel.ptx", "-o", "cubin"], cwd=tmp_path, check=True)
    assert b"multiply_add" in (tmp_path / "cubin").read_bytes()


@pytest.mark.parametrize("branch", [470, 535])
def test_every_symbol_that_we_call_exists(node, validate, trace, branch):
    assert set(cuda_calls.SIGNATURES) | set(cuda_calls.OLDER_NAMES.values()) <= exported(parts.nvidia(branch) / CUDA)
    # pynvml picks the symbols, so watch a run that takes every path.
    node.healthy(model=H100).nvml(trace=trace, mig_instances={0: 1}, virtualization=2)
    validate(node, "--only", "driver.nvml")
    called = set(re.findall(r"nvml\w+", trace.read_text()))
    assert len(called) > 20
    assert called - OPTIONAL_NVML <= exported(parts.nvidia(branch) / NVML)


@pytest.mark.parametrize("branch", [470, 535])
def test_the_real_libraries_answer_and_change_nothing(node, branch):
    if os.geteuid() == 0 and not Child(lambda: enter_scratch_dev({}), 10).result(bool):
        pytest.skip("root without a private /dev: the libraries would make device files here")
    node.system()
    node.real_userspace(branch)
    root = Root(str(node.root), Facts())
    before = sorted(Path("/dev").glob("nvidia*"))
    nvml = nvml_survey(root, library_to_probe(root, Driver(root), NVML, False))
    cuda = cuda_survey(root, library_to_probe(root, Driver(root), CUDA, False, PTX_JIT), "")
    assert cuda.version == {470: (11, 4), 535: (12, 2)}[branch]
    if not HAS_GPU:
        assert str(nvml.failure) == "nvmlInitWithFlags returned 9 (NVML_ERROR_DRIVER_NOT_LOADED)"
        assert str(cuda.failure) == "cuInit returned 100 (CUDA_ERROR_NO_DEVICE)"
    assert sorted(Path("/dev").glob("nvidia*")) == before
    assert not os.listdir(node / "/dev")


def test_the_scratch_dev_mirrors_the_nodes_or_leaves_ours(node):
    node.mknod("/dev/nvidia-caps/nvidia-cap1", 235, 1, 0o400)
    entry = Root(str(node.root), Facts()).stat("/dev/nvidia-caps/nvidia-cap1")
    ours = sorted(os.listdir("/dev"))

    def look():
        if not enter_scratch_dev({entry.path: entry}):
            return sorted(os.listdir("/dev")) == ours
        return Root("/", Facts()).stat(entry.path).device == (235, 1) and not os.path.exists("/dev/tty")

    assert Child(look, 10).result(bool)
    assert sorted(os.listdir("/dev")) == ours


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_GPU, reason="no NVIDIA GPU")
def test_a_real_gpu_runs_the_kernel(validate):
    outcome = validate(None, "--only", "driver.nvml,cuda,health", installed=True)
    assert outcome.status == 0, outcome
    inventory = outcome.report["inventory"]
    assert inventory["workload"]["tested"] + inventory["workload"]["busy"] >= 1
    listed = subprocess.check_output([parts.program("nvidia-smi"), "-L"], text=True)
    assert sorted(gpu["uuid"] for gpu in inventory["gpus"]) == sorted(re.findall(r"UUID: (GPU-[\w-]+)", listed))
