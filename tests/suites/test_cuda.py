import pytest

from gpuvalidate.node.probes.probe import Probe
from tests.support.inside import inside
from tests.support.node import A100, H100, K80, V100
from tests.support.twins import twins


@twins("cuda.unloadable", clues=["libcuda.so.1"])
def test_unloadable(node, broken):
    node.healthy()
    if broken:
        node.remove(f"{node.libs}/libcuda.*")
    return ["--only", "cuda"]


@twins("cuda.hang", clues=["cuInit: no answer"])
def test_hang(node, broken):
    node.healthy().cuda(init="hang" if broken else 0)
    return ["--probe-timeout", "1s"] if broken else []


@twins("cuda.crash", clues=["cuDeviceGetName", "SIGSEGV"])
def test_crash(node, broken):
    node.healthy().cuda(cuDeviceGetName="crash" if broken else 0)


@twins("cuda.init-failed", clues=["cuInit returned 3 .CUDA_ERROR_NOT_INITIALIZED"], fix="nvidia_uvm")
def test_only_cuinit_fails(node, broken):
    node.healthy().cuda(init=3 if broken else 0)


@twins("cuda.devices-hidden", clues=["CUDA_VISIBLE_DEVICES=5"], workload=True)
def test_hidden(node, broken, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5" if broken else "1")
    return inside(node)


@twins("cuda.no-mig-instance", clues=["MIG"], workload=True)
def test_mig_everywhere_without_instances(node, broken):
    node.healthy(model=A100)
    for library in (node.nvml, node.cuda):
        library(mig=True, mig_instances={1: 0 if broken else 1})


@twins("cuda.uvm-not-loaded", warning=True, fix="--load-modules")
def test_uvm_loads_at_first_use(node, broken):
    node.installed().start(uvm=not broken)
    node.program("/usr/bin/nvidia-modprobe", mode=0o4755)
    node.cuda(init="crash" if broken else 0)  # it must not even be called
    return ["--only", "cuda"]


def test_uvm_that_nothing_will_load_is_one_cause(node, validate):
    node.installed().start(uvm=False)
    outcome = validate(node, "--only", "driver,cuda")
    assert (outcome.codes, outcome.warning_codes) == (["driver.uvm-not-loaded"], []), outcome
    assert validate(node, "--only", "cuda").codes == ["cuda.uvm-not-loaded"]


@twins("cuda.gpu-unseen", clues=["GPU 1 "])
def test_unseen(node, broken):
    node.healthy().cuda(gpus=1 if broken else 2)


@pytest.mark.parametrize("behaviour", ["wrong_result", "skip_launch"])
@twins("cuda.wrong-result", clues=["GPU 1 ", "of 4000 values differ"], workload=True)
def test_wrong_result(node, broken, behaviour):
    node.healthy().cuda(**{behaviour: {1: broken}})


@twins("cuda.kernel-failed", clues=["2 devices", "libnvidia-ptxjitcompiler"], workload=True)
def test_no_jit_compiler_is_one_cause(node, broken):
    node.healthy().cuda(cuModuleLoadData=221 if broken else 0)


@twins("cuda.kernel-failed", clues=["GPU 0 ", "returned 46"], workload=True)
def test_an_unavailable_gpu_is_only_busy_in_exclusive_mode(node, broken, monkeypatch):
    monkeypatch.setattr(Probe, "refused_devices", lambda probe: {})
    node.healthy().cuda(cuDevicePrimaryCtxRetain={0: 46})
    node.nvml(compute_mode=0 if broken else 3)


@twins("cuda.driver-too-old", clues=["13.0", "580", "12.4"])
def test_driver_too_old(node, broken):
    node.healthy()
    return ["--cuda-version", "13.0" if broken else "11.8"]


@twins("cuda.driver-too-old")
def test_a_container_may_bring_a_forward_compatible_libcuda(node, broken):
    container = node.healthy().container()
    container.cuda("580.65.06", "/usr/local/cuda/compat")
    path = [] if broken else ["--library-path", "/usr/local/cuda/compat"]
    return ["--only", "cuda", "--cuda-version", "13.0", "--container-root", container.root, *path]


@twins("cuda.minor-version-compatibility", warning=True, clues=["12.8"], fix="570")
def test_minor_version(node, broken):
    node.healthy()
    return ["--cuda-version", "12.8" if broken else "12.4.1"]


@twins("cuda.gpu-too-old", clues=["Volta", "12.x"])
def test_gpu_dropped(node, broken):
    node.healthy(model=V100, version="580.65.06", proprietary=True)
    return ["--cuda-version", "13" if broken else "12.9"]


@twins("cuda.gpu-too-new", warning=True, clues=["Hopper", "11.8"])
def test_gpu_newer(node, broken):
    node.healthy(model=H100)
    return ["--cuda-version", "11.4" if broken else "11.8"]


@pytest.mark.parametrize(
    ("model", "driver", "wanted", "words"),
    [(V100, "535.216.01", "12.9", "to branch 580, the last"), (K80, "470.256.02", "11.8", "Do not upgrade")],
)
def test_the_recommended_driver_still_serves_the_gpu(node, validate, model, driver, wanted, words):
    node.healthy(model=model, version=driver)
    outcome = validate(node, "--only", "cuda.version", "--cuda-version", wanted)
    assert words in outcome.finding("cuda.minor-version-compatibility")["fix"]


@twins("cuda.confidential-without-persistence", warning=True, fix="nvidia-persistenced")
def test_cuda_is_not_started_on_a_confidential_gpu_without_persistence(node, broken):
    node.healthy(model=H100).nvml(confidential=1, persistence=not broken)
    node.cuda(init="crash" if broken else 0)
    return ["--only", "cuda"]


def test_a_container_that_waits_for_mps_is_not_told_to_reboot(node, validate):
    args = inside(node)
    node.write("/tmp/nvidia-mps/control")
    node.cuda(mps_daemon_waits=1)
    finding = validate(node, *args, "--only", "cuda.init", "--probe-timeout", "2s").finding("cuda.hang")
    assert "MPS" in finding["summary"]
    assert "reboot" not in finding["fix"]


def process_with(node, gpus, **environ):
    """Process 4000, in a container that has this many of the node's two GPUs."""
    node.healthy().process(4000, "python3", host=False, environ=environ)
    node.mkdir("/srv/container/dev")
    for index in range(gpus):
        node.mknod(f"/srv/container/dev/nvidia{index}", 195, index)
    node.link("/proc/4000/root", str(node / "/srv/container"))
    return ["--only", "cuda.variables", "--pid", 4000]


@pytest.mark.parametrize(
    ("bad", "good"),
    [("", "0"), ("1", "0"), ("-1", " 0,"), ('"0"', "GPU-c0ffee00"), ("0,0", "0"), ("GPU-dead", "GPU-C0FFEE")],
)
@twins("cuda.devices-hidden", clues=["every GPU from process 4000", "CUDA_VISIBLE_DEVICES="])
def test_cuda_visible_devices_of_a_process(node, broken, bad, good):
    return process_with(node, 1, CUDA_VISIBLE_DEVICES=bad if broken else good)


@twins("cuda.devices-hidden", warning=True, clues=["some of the GPUs", "'5'"])
def test_cuda_stops_at_the_first_entry_that_is_not_valid(node, broken):
    return process_with(node, 2, CUDA_VISIBLE_DEVICES="0,5,1" if broken else "1,0")


@pytest.mark.parametrize("value", ["void", "none", "7"])
@twins("cuda.devices-hidden", clues=["NVIDIA_VISIBLE_DEVICES gives process 4000 no GPU"])
def test_nvidia_visible_devices_matters_only_without_a_gpu(node, broken, value):
    return process_with(node, 0 if broken else 1, NVIDIA_VISIBLE_DEVICES=value)


@twins("cuda.devices-hidden", warning=True, clues=["started here", "CUDA_VISIBLE_DEVICES=2"])
def test_our_own_variable_only_warns_on_a_node(node, broken, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2" if broken else "1")
    node.healthy()
    return ["--only", "cuda"]


def test_the_fix_for_nvidia_uvm_names_the_suspend(node, validate, monkeypatch):
    monkeypatch.setattr(Probe, "refused_devices", lambda probe: {})
    node.healthy().cuda(init=999)
    node.write("/sys/power/suspend_stats/success", "2\n")
    finding = validate(node, "--only", "cuda.init").finding("cuda.init-failed")
    assert "/sys/power/suspend_stats/success: 2" in finding["evidence"]
    assert "suspend" in finding["fix"]


def test_a_driver_containers_module_is_not_unloaded_from_the_node(node, validate):
    node.under_operator().cuda(init=3)
    assert "rmmod" not in validate(node, "--only", "cuda.init").finding("cuda.init-failed")["fix"]
