import pytest

from gpuvalidate.node.probes.probe import Probe
from tests.support.inside import inside
from tests.support.node import A100, UPTIME
from tests.support.twins import twins


def deny(monkeypatch, *paths):
    """What a device cgroup does. Making a real one needs root."""
    monkeypatch.setattr(Probe, "refused_devices", lambda probe: dict.fromkeys(paths, "EPERM"))


@twins("driver.nvml-unloadable", clues=["libnvidia-ml.so.1"])
def test_unloadable(node, broken):
    node.healthy()
    if broken:
        node.write(f"{node.libs}/libnvidia-ml.so.{node.version}")
    return ["--only", "driver.nvml"]


@twins("driver.nvml-hang", clues=["nvmlInitWithFlags: no answer in 1 s"])
def test_hang(node, broken):
    node.healthy()
    if broken:
        node.nvml(init="freeze")
        return ["--probe-timeout", "1s"]
    return []


@twins("driver.nvml-hang", clues=["4321", "stuck"])
def test_a_probe_of_an_earlier_run_is_stuck(node, broken):
    node.healthy()
    node.process(4321, "gpuval-probe", state="D", started=100 if broken else UPTIME - 1)
    node.append("/proc/4321/status", "Threads:\t1\nShdPnd:\t0000000000000100\n")


@twins("driver.nvml-crash", clues=["SIGSEGV", "nvmlDeviceGetTotalEccErrors for GPU 1"])
def test_crash(node, broken):
    node.healthy().nvml(nvmlDeviceGetTotalEccErrors={1: "crash" if broken else 3})


@twins("driver.nvml-error", clues=["power cables", "returned 8"])
def test_error(node, broken):
    node.healthy().nvml(init=8 if broken else 0)


@twins("driver.gpu-not-answering", clues=["GPU 1 .0000:28:00.0, GPU-c0ffee", "reset"])
def test_one_gpu_does_not_answer(node, broken):
    node.healthy().nvml(nvmlDeviceGetHandleByIndex_v2={1: 16 if broken else 0})


@twins("driver.gpu-unseen", clues=["0000:28:00.0"])
def test_unseen_unless_excluded(node, broken, monkeypatch):
    deny(monkeypatch)  # nothing: without root, the probe would find no device files in our own /dev
    node.healthy().nvml(gpus=1)
    node.cuda(gpus=1)
    if not broken:
        node.replace("/proc/driver/nvidia/gpus/0000:28:00.0/information", "\t No", "\t Yes")


@twins("driver.container-gpu-count", clues=["has 2 ", "not 3"])
def test_allocation_counts_mig_instances(node, broken):
    args = inside(node.set(model=A100, gpus=1))
    node.nvml(mig_instances=2)
    node.cuda(mig_instances=2)
    return [*args, "--expect-gpus", 3 if broken else 2]


@pytest.fixture
def denied(node, broken, monkeypatch):
    def container(started):
        args = inside(node, started)
        if broken:
            node.nvml(init=999)
            deny(monkeypatch, "/dev/nvidiactl", "/dev/nvidia0", "/dev/nvidia1")
        return args

    return container


@twins("driver.access-never-granted", clues=["no-cgroups", "/dev/nvidiactl"], fix="no-cgroups=false")
def test_no_cgroups(node, broken, denied):
    return denied(started=UPTIME - 1)


@twins("driver.access-lost-to-cpu-manager", clues=["2-3, of 0-63"], fix="PASS_DEVICE_SPECS")
def test_static_cpu_manager(node, broken, denied, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "kubernetes.invalid")
    node.write("/sys/devices/system/cpu/online", "0-63\n")
    node.write("/sys/fs/cgroup/cpuset.cpus.effective", "2-3\n")
    return denied(started=UPTIME - 60)


@twins("driver.access-lost-to-reload", clues=["systemd", "999"], fix="/dev/char")
def test_daemon_reload(node, broken, denied):
    return denied(started=100)


def test_a_slurm_job_is_rightly_denied_the_gpus_of_others(node, validate, monkeypatch):
    args = inside(node)
    node.nvml(nvmlDeviceGetHandleByIndex_v2={1: 4})
    node.cuda(gpus=1)
    deny(monkeypatch, "/dev/nvidia1")
    outcome = validate(node, *args, "--expect-gpus", 1)
    assert (outcome.status, outcome.warning_codes) == (0, []), outcome


@pytest.mark.parametrize("behaviour", [{"init": 999}, {"init": 17}, {"gpus": 0}, {"gpus": 1}])
def test_access_denied_to_our_own_pod_is_not_the_nodes_fault(node, validate, monkeypatch, behaviour):
    node.healthy().nvml(**behaviour)
    deny(monkeypatch, "/dev/nvidia1")
    outcome = validate(node, "--only", "driver.nvml,cuda,health")
    assert (outcome.status, outcome.codes) == (3, []), outcome
    assert "our own process cannot open /dev/nvidia1" in outcome.text


@pytest.mark.parametrize(("code", "words"), [(9, "kernel module"), (18, "differ in version"), (4242, "unknown error")])
def test_return_codes_are_explained(node, validate, monkeypatch, code, words):
    node.healthy().nvml(init=code)
    deny(monkeypatch)
    outcome = validate(node, "--only", "driver.nvml,cuda,health")
    assert outcome.codes == ["driver.nvml-error"], outcome
    assert words in outcome.causes[0]["summary"]
    assert (outcome.check("driver.nvml")["status"], outcome.check("cuda.init")["status"]) == ("failed", "blocked")


@twins("driver.slow-start", clues=["persistence mode is off on 2 ", "Docker"], fix="nvidia-persistenced")
def test_too_slow_for_the_legacy_hook(node, broken, monkeypatch):
    monkeypatch.setattr("gpuvalidate.suites.driver.nvml_start_time.HOOK_SECONDS", 0)
    node.healthy().nvml(persistence=0)
    if broken:
        node.docker()
    node.toolkit("1.14.3" if broken else "1.18.0")
    return ["--only", "driver.start-time"]


def test_a_name_that_is_not_utf8(node, validate):
    node.healthy().nvml(garbled_name=1)
    outcome = validate(node, "--only", "driver.nvml,health")
    assert outcome.status == 0, outcome
    assert outcome.report["inventory"]["gpus"][0]["name"] == "\ufffd\ufffdTesla T4"


@pytest.mark.parametrize(("name", "status"), [("1", 0), ("9", 3)])
def test_the_gpus_that_are_asked_for_must_be_there(node, validate, name, status):
    assert validate(node.healthy(), "--only", "driver.selection", "--gpus", name).status == status


def test_wsl_is_not_told_of_nvidiactl(node, validate):
    node.set(gpus=0).system()
    node.machine()
    node.set(gpus=1, libdir="/usr/lib/wsl/lib").nvml(init=9)
    node.cuda()
    node.mknod("/dev/dxg", 10, 127)
    fix = validate(node, "--only", "driver.nvml").finding("driver.nvml-error")["fix"]
    assert "Windows" in fix
    assert "nvidiactl" not in fix
