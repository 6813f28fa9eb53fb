"""What a user relies on when attaching a capture to a bug report, and when replaying someone else's."""

import gzip
import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.captures import capture, content, findings, replay
from tests.support.command import run_main
from tests.support.node import CONTAINERD_CONFIG, H100, OPERATOR_TOOLKIT, TOOLKIT_CONFIG
from tests.support.paths import STORED

SECRET = "hunter2SECRET"
AUTH = f'\n[plugins."io.containerd.grpc.v1.cri".registry.configs."r.example".auth]\npassword = "{SECRET}"\n'
PROXY = f"https://me:{SECRET}@proxy.example"
VARIABLES = {"REGISTRY_TOKEN": SECRET, "HTTPS_PROXY": PROXY}
CHECKPOINT = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"


def in_containerd(node):
    node.healthy()
    node.append(CONTAINERD_CONFIG, AUTH)
    node.replace(CONTAINERD_CONFIG, "SystemdCgroup = true\n", f'SystemdCgroup = true\nToken = "{SECRET}"\n')
    node.append(TOOLKIT_CONFIG, f'token = "{SECRET}"\n')
    node.replace(TOOLKIT_CONFIG, "[nvidia-container-cli]\n", f'[nvidia-container-cli]\nenvironment = ["T={SECRET}"]\n')


def in_docker(node):
    node.healthy()
    node.docker()
    config = json.loads(node.read("/etc/docker/daemon.json")) | {"proxies": {"https-proxy": PROXY}}
    config["runtimes"]["nvidia"]["runtimeArgs"] = [f"--token={SECRET}"]
    node.write("/etc/docker/daemon.json", json.dumps(config | {"log-opts": {"splunk-token": SECRET}}))
    node.process(820, "/usr/bin/dockerd", "--log-opt", f"splunk-token={SECRET}", "--https-proxy", PROXY)


def in_crio(node):
    node.healthy()
    runtime = '[crio.runtime.runtimes.nvidia]\nruntime_path = "/usr/bin/nvidia-container-runtime"\n'
    node.crio(f'[crio.runtime]\ndefault_env = ["T={SECRET}"]\n{runtime}monitor_env = ["T={SECRET}"]\n')


def in_processes(node):
    node.healthy()
    node.process(810, "/usr/bin/containerd", f"--token={SECRET}", "--config", CONTAINERD_CONFIG, environ=VARIABLES)
    node.process(900, "/usr/bin/kubelet", "--token", SECRET, "--root-dir=/var/lib/kubelet", environ=VARIABLES)
    node.process(901, "/usr/local/bin/k3s", "agent", "--token", SECRET, environ=VARIABLES)
    node.process(902, "/usr/bin/python3", "train.py", f"--key={SECRET}", uid=1000, host=False, environ=VARIABLES)
    node.link("/proc/902/root", str(node.container().root))
    node.write("/proc/902/maps")
    node.write("/proc/902/mountinfo", f"1 0 0:1 / /data rw - cifs //files/data rw,password={SECRET}\n")
    return ["--pid", 902]


def in_the_system(node):
    node.healthy()
    node.write("/proc/cmdline", f"root=/dev/vda1 iscsi_password={SECRET} ignition.config.url={PROXY} iommu=pt\n")
    node.mount("/data", "cifs", f"rw,password={SECRET}")
    node.log(f"iscsi: login with {SECRET}")
    node.log(f"nvidia-job: token {SECRET}", facility=1)
    node.write("/etc/modprobe.d/iscsi.conf", f"options iscsi password={SECRET}\ninstall vault /bin/unlock {SECRET}\n")
    node.write("/etc/systemd/system/containerd.service.d/proxy.conf", f"[Service]\nEnvironment=HTTPS_PROXY={PROXY}\n")


def in_cdi_and_the_kubelet(node):
    node.healthy()
    spec = node.cdi()
    spec["annotations"] = {"token": SECRET}
    for edits in (spec["containerEdits"], spec["devices"][0]["containerEdits"], spec["containerEdits"]["hooks"][0]):
        edits["env"] = [f"TOKEN={SECRET}"]
    spec["containerEdits"]["hooks"][0]["args"].append(f"--token={SECRET}")
    node.write("/etc/cdi/nvidia.json", json.dumps(spec))
    node.write("/etc/cdi/other.yaml", f"kind: other.example/nic\ncontainerEdits:\n  env: [TOKEN={SECRET}]\n")
    node.process(900, "/usr/bin/kubelet")
    entries = [{"PodUID": "1", "ResourceName": "nvidia.com/gpu", "DeviceIDs": {"0": []}, "AllocResp": SECRET}]
    devices = {"nvidia.com/gpu": [node.uuid(0), node.uuid(1)]}
    node.write(CHECKPOINT, json.dumps({"Data": {"PodDeviceEntries": entries, "RegisteredDevices": devices}}))
    node.write("/var/lib/kubelet/config.yaml", f"cgroupDriver: systemd\nstaticPodURLHeader:\n  Token: [{SECRET}]\n")


def in_a_wrapper_script(node):
    node.under_operator()
    node.replace(f"{OPERATOR_TOOLKIT}/nvidia-container-runtime", "\nPATH=", f"\nTOKEN={SECRET} \\\nPATH=")
    node.replace(f"{OPERATOR_TOOLKIT}/nvidia-container-cli", '\t"$@"', f'--token={SECRET} "$@"')


def in_malformed_files(node):
    node.healthy()
    node.docker()
    node.process(900, "/usr/bin/kubelet")
    node.append(CONTAINERD_CONFIG, f"password = {SECRET}\n")
    node.append(TOOLKIT_CONFIG, f"[{SECRET}]\n[{SECRET}]\n")
    for path in ("/etc/docker/daemon.json", "/etc/cdi/nvidia.json", CHECKPOINT):
        node.write(path, f'{{"token": "{SECRET}" {SECRET}}}')
    node.write("/etc/cdi/nvidia.yaml", f"kind: nvidia.com/gpu\ntoken: !{SECRET} x\n")
    node.write("/var/lib/kubelet/config.yaml", f"token: *{SECRET}\n")


def in_values_of_the_wrong_type(node):
    node.healthy()
    node.docker()
    node.write("/etc/docker/daemon.json", json.dumps({"runtimes": {"nvidia": {"path": {"token": SECRET}}}}))
    node.replace(CONTAINERD_CONFIG, 'default_runtime_name = "nvidia"', f'default_runtime_name = {{a = "{SECRET}"}}')
    node.write("/etc/cdi/nvidia.json", json.dumps({"kind": "nvidia.com/gpu", "containerEdits": [f"TOKEN={SECRET}"]}))


@pytest.mark.parametrize("plant", [value for name, value in list(globals().items()) if name.startswith("in_")])
def test_a_planted_secret_is_in_no_capture_report_or_log(node, tmp_path, monkeypatch, plant):
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)
    arguments = ["--host-root", node.root, *(plant(node) or []), "--site", f"token={SECRET}", "--log-level", "debug"]
    files = {name: tmp_path / name for name in ("json", "junit-xml", "html", "textfile", "termination-log")}
    outcome = run_main("capture", tmp_path / "c", *arguments, *(f"--{name}={path}" for name, path in files.items()))
    assert outcome.status == 0 and "read /etc/" in outcome.log, outcome
    texts = {name: path.read_text() for name, path in files.items()} | {"stdout": outcome.text, "log": outcome.log}
    texts |= {label: json.dumps([label, entry]) for label, entry in content(tmp_path / "c")["facts"].items()}
    texts["capture"] = json.dumps(content(tmp_path / "c"))
    assert [name for name, text in texts.items() if SECRET.lower() in text.lower()] == []


def test_eight_gpus_and_a_full_kernel_log_fit_in_a_megabyte_with_no_binary(node, tmp_path):
    node.healthy(model=H100, gpus=8)
    node.nvswitches()
    node.cdi()
    line = "4,{0},{0},-;NVRM: Xid (PCI:0000:1a:00): 31, pid={0}, name=python, Ch {1:08x}, MMU Fault @ 0x{1:012x}\n"
    node.append("/dev/kmsg", "".join(line.format(number, number * 2654435761) for number in range(20_000)))
    unpacked = gzip.decompress(capture(node, tmp_path / "c", "--container-root", node.container().root).read_bytes())
    assert len(unpacked) < 1_000_000 and node.uuid(7).encode() in unpacked
    assert b"u007fELF" not in unpacked and b"f0VMR" not in unpacked, "an ELF header, as text or in base64"


# Python's audit events, which forked runs inherit, show whatever is opened, started, loaded or connected to.
AUDITED = """
import os, sys
from gpuvalidate.cli import script
ACTS = ("subprocess.", "os.exec", "os.posix_spawn", "os.system", "socket.connect", "socket.getaddrinfo", "os.symlink")
def hook(event, arguments):
    loads = event == "ctypes.dlopen" and any(name in str(arguments[0]) for name in ("nvidia", "cuda"))
    reads = event in ("open", "os.listdir", "os.scandir") and os.environ["NODE"] in str(arguments[0])
    if loads or reads or event.startswith(ACTS):
        os.write(os.open(os.environ["AUDIT"], os.O_WRONLY | os.O_APPEND), f"{event} {arguments[0]}\\n".encode())
sys.addaudithook(hook)
script()
"""


def test_a_replay_runs_loads_and_reads_nothing_of_the_node(node, tmp_path):
    def audited(*arguments):
        (log := tmp_path / "audit").write_text("")
        environment = os.environ | {"NODE": str(node.root.parent), "AUDIT": str(log)}
        done = subprocess.run([sys.executable, "-c", AUDITED, *arguments], env=environment, capture_output=True)
        assert done.returncode == 0, done
        return {line.split()[0] for line in log.read_text().splitlines()}

    node.healthy().cdi()
    roots = ["--host-root", node.root, "--container-root", node.container().root]
    assert {"open", "os.listdir"} <= audited("capture", tmp_path / "c", *roots)
    assert audited("--replay", tmp_path / "c") == set()

    shutil.rmtree(node.root.parent)
    assert findings(replay(tmp_path / "c").report) == findings(content(tmp_path / "c")["report"])
    assert findings(replay(tmp_path / "c", "-n", 2).report) == findings(content(tmp_path / "c")["report"])


@pytest.mark.parametrize("behaviour", ["hang", "crash"])
def test_a_driver_that_gives_no_answer_replays_as_it_ran(node, tmp_path, behaviour):
    node.healthy().nvml(init=behaviour)
    path = capture(node, tmp_path / "c", "--probe-timeout", "1s")
    replayed = replay(path)
    assert replayed.status == 1 and findings(replayed.report) == findings(content(path)["report"]), replayed


FORMAT_1 = STORED / "format-1"


def test_files_of_format_1_still_open():
    """Never regenerate these two: they stand for what users have stored."""
    outcome = replay(FORMAT_1 / "capture.json.gz")
    assert "driver.version-mismatch" in outcome.codes, outcome
    assert run_main("diff", FORMAT_1 / "capture.json.gz", FORMAT_1 / "report.json").status == 0
    assert run_main("merge", FORMAT_1 / "report.json").status == 1


RELEASE = STORED / "release-0.1.0"


def test_a_sound_nodes_files_from_release_0_1_0_still_open():
    """The release wrote the capture and the fleet's report, with this config. Never regenerate them."""
    outcome = replay(RELEASE / "capture.json.gz", "--config", RELEASE / "config.yaml")
    assert (outcome.status, outcome.warnings) == (0, []), outcome
    passed_then = {c["id"] for c in content(RELEASE / "capture.json.gz")["report"]["checks"] if c["status"] == "passed"}
    assert [
        check["id"] for check in outcome.report["checks"] if check["id"] in passed_then and check["unchecked"]
    ] == []
    merged = run_main("merge", RELEASE / "fleet.json")
    assert (merged.status, "Found 1 node, not the 2 expected" in merged.text) == (3, True), merged
