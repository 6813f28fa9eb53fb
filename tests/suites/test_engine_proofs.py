"""The toolkit validator passes only what it could examine, and stock platform configs raise no alarm."""

import json
import os
import subprocess

import pytest

from tests.support import parts
from tests.support.node import CONTAINERD_CONFIG, TOOLKIT_CONFIG
from tests.support.toolkits import (
    CRI,
    CRI_3,
    DAEMON_JSON,
    MICROK8S_CONFIG,
    V2,
    V3,
    cdi_only,
    device_plugin,
    kubelet,
    nvidia,
    on_bundle,
    on_docker,
    on_microk8s,
    set_cli,
)


@pytest.fixture
def toolkit(node, validate):
    return lambda: validate(node, "--only", "toolkit")


def assert_quiet(outcome):
    assert (outcome.status, outcome.warning_codes) == (0, []), outcome


def test_a_config_typo_hides_no_missing_toolkit(node, toolkit):
    node.healthy().without_toolkit()
    node.append(CONTAINERD_CONFIG, "oops\n")
    assert toolkit().codes == ["toolkit.not-installed"]


def test_a_config_typo_hides_no_fault_of_the_toolkit(node, toolkit):
    set_cli(node.healthy(), "no-cgroups = true")
    node.append(CONTAINERD_CONFIG, "oops\n")
    assert toolkit().codes == ["toolkit.no-cgroups"]


@pytest.mark.parametrize(
    ("config", "status"),
    [(V2 + nvidia(), 0), (V2 + nvidia(CRI_3), 3), (V3 + nvidia(CRI_3), 3), (nvidia("plugins.cri"), 3), (V2, 1)],
    ids=["all agree", "table of 2.x", "version 3", "version 1", "all agree that it is wrong"],
)
def test_an_unknown_containerd_passes_only_where_all_releases_would(node, toolkit, config, status):
    node.healthy().write(CONTAINERD_CONFIG, config)
    node.program("/usr/bin/containerd", status="crash")
    assert toolkit().status == status


@pytest.mark.parametrize("program", ["containerd", "dockerd"])
def test_cdi_is_not_assumed_of_an_unknown_engine(node, toolkit, program):
    cdi_only(node)
    if program == "dockerd":
        node.without_containerd()
        node.docker()
        node.remove(DAEMON_JSON)
    node.program(f"/usr/bin/{program}", status="crash")
    assert toolkit().status == 3


@pytest.mark.parametrize(("version", "refused"), [("2.2.1", False), ("2.3.0", True), ("2.3.4", True), ("2.4.0", False)])
def test_a_drop_in_newer_than_the_main_file(node, toolkit, version, refused):
    node.healthy().containerd(version=version)
    node.write(CONTAINERD_CONFIG, V2 + 'imports = ["conf.d/*.toml"]\n')
    node.write("/etc/containerd/conf.d/99-nvidia.toml", V3 + nvidia(CRI_3))
    outcome = toolkit()
    assert (outcome.status, outcome.warning_codes) == (0, ["toolkit.engine-config-rejected"] * refused), outcome


def test_containerd_2_3_migrates_each_file(node, toolkit):
    node.healthy().containerd(version="2.3.1")
    node.write(CONTAINERD_CONFIG, V3 + 'imports = ["conf.d/*.toml"]\n')
    node.write("/etc/containerd/conf.d/1-nvidia.toml", V2 + nvidia())
    node.write("/etc/containerd/conf.d/2-other.toml", V3)
    assert_quiet(toolkit())


@pytest.mark.parametrize("content", ["", "not a program"], ids=["empty", "garbage"])
@pytest.mark.parametrize(
    ("path", "code"),
    [
        ("/usr/bin/runc", "toolkit.program-missing"),
        ("/usr/bin/containerd-shim-runc-v2", "toolkit.program-missing"),
        ("/usr/sbin/ldconfig", "toolkit.ldconfig"),
        ("/usr/bin/nvidia-container-runtime-hook", "toolkit.program-crashes"),
    ],
)
def test_a_damaged_program(node, toolkit, path, code, content):
    node.healthy().write(path, content, 0o755)
    assert toolkit().codes == [code]


@pytest.mark.parametrize("lost", ["/usr/bin/runc", "/usr/bin/containerd-shim-runc-v2"])
def test_cdi_needs_runc_and_the_shim_too(node, toolkit, lost):
    cdi_only(node).remove(lost)
    assert toolkit().codes == ["toolkit.program-missing"]


@pytest.mark.parametrize("release", ["ID=rhcos\n", "ID=rhel\nVARIANT_ID=coreos\n"])
def test_openshift_without_a_toolkit(node, toolkit, release):
    node.healthy().crio("")
    node.without_toolkit()
    node.write("/etc/os-release", release)
    fix = toolkit().finding("toolkit.not-installed")["fix"]
    assert "GPU Operator" in fix
    assert not any(command in fix for command in ("yum", "dnf", "nvidia-ctk"))


def test_a_stale_spec_that_nothing_uses_warns(node, toolkit):
    node.healthy().containerd(version="2.1.4")
    node.cdi("535.104.05")
    outcome = toolkit()
    assert (outcome.status, outcome.warning_codes) == (0, ["toolkit.cdi-spec-stale"]), outcome


@pytest.mark.parametrize(("version", "status"), [("29.1.0", 0), ("29.2.0", 1)])
def test_new_docker_takes_gpus_from_a_stale_spec(node, toolkit, version, status):
    on_docker(node, version=version).remove(DAEMON_JSON)
    node.cdi("535.104.05")
    assert toolkit().status == status


@pytest.mark.parametrize("looped", ["/etc/cdi", "/etc/cdi/nvidia.yaml"])
def test_a_looped_link_among_unused_specs_is_only_listed(node, toolkit, looped):
    node.healthy().link(looped, looped)
    outcome = toolkit()
    assert_quiet(outcome)
    assert outcome.check("toolkit.cdi-found")["unchecked"]


def test_a_path_too_long_to_exist_is_not_printed(node, toolkit):
    spec = cdi_only(node).cdi()
    spec["containerEdits"]["mounts"].append({"hostPath": "/a" * 500_000})
    node.write("/etc/cdi/nvidia.json", json.dumps(spec))
    outcome = toolkit()
    assert outcome.codes == ["toolkit.cdi-spec-invalid"]
    assert len(outcome.text) < 5000


def test_stock_eks_config(node, toolkit):
    node.healthy().containerd(version="2.1.4")
    node.write(CONTAINERD_CONFIG, V3 + nvidia(CRI_3) + "SystemdCgroup = true\n")
    assert_quiet(toolkit())


def test_stock_microk8s_runtime_beside_the_operators(node, toolkit):
    operators = node.under_operator().read(CONTAINERD_CONFIG)
    on_microk8s(node)
    stock = node.read(MICROK8S_CONFIG)
    node.write(MICROK8S_CONFIG, operators + stock[stock.index(f"[{CRI}.containerd.runtimes.nvidia-container") :])
    assert_quiet(toolkit())


def test_stock_microk8s_runtime_is_no_toolkit(node, toolkit):
    node.healthy().without_toolkit()
    on_microk8s(node)
    assert toolkit().codes == ["toolkit.not-installed"]


def test_k0s_refuses_an_old_drop_in(node, toolkit):
    on_bundle(node.healthy(), "/etc/k0s/containerd.toml", V3 + 'imports = ["containerd.d/*.toml"]\n', "2.1.4")
    node.write("/etc/k0s/containerd.d/nvidia.toml", V2 + nvidia())
    assert "k0s 1.36" in toolkit().finding("toolkit.engine-config-rejected")["evidence"][0]


def test_k3s_data_dir_from_its_config_file(node, toolkit):
    node.healthy().write("/srv/k/agent/etc/containerd/config.toml", node.read(CONTAINERD_CONFIG))
    node.remove("/etc/containerd")
    node.process(810, "containerd", cgroup="/system.slice/k3s.service")
    assert toolkit().status == 3
    node.write("/etc/rancher/k3s/config.yaml", "data-dir: /srv/k\n")
    assert_quiet(toolkit())


def test_the_kubelets_socket_chooses_among_containerds(node, toolkit):
    node.healthy().write("/etc/other.toml", V2 + '[grpc]\naddress = "/run/other.sock"\n')
    node.process(700, "/usr/bin/containerd", "--config", "/etc/other.toml")
    kubelet(node, containerRuntimeEndpoint="unix:///var/run/containerd/containerd.sock")
    assert_quiet(toolkit())
    kubelet(node, containerRuntimeEndpoint="unix:///run/other.sock")
    assert toolkit().codes == ["toolkit.runtime-not-configured"]


def test_leftover_operator_files_are_not_the_toolkit(node, toolkit):
    on_docker(node).set(driver_root="/run/nvidia/driver").operator_toolkit()
    node.remove(DAEMON_JSON)
    assert_quiet(toolkit())
    node.without_toolkit()
    assert toolkit().codes == ["toolkit.not-installed"]


@pytest.mark.parametrize(("socket", "status"), [("dra.sock", 0), ("checkpoint.json", 1)])
def test_a_leftover_dra_directory_gives_no_gpu(node, toolkit, socket, status):
    cdi_only(node).remove("/etc/cdi")
    node.socket(f"/var/lib/kubelet/plugins/gpu.nvidia.com/{socket}")
    assert toolkit().status == status


@pytest.mark.parametrize(("runc", "status"), [("1.0.0-rc93", 1), ("1.0.0", 0)])
def test_static_cpu_manager_under_cgroupfs(node, toolkit, runc, status):
    kubelet(node.healthy(), cpuManagerPolicy="static")
    device_plugin(node)
    node.replace(CONTAINERD_CONFIG, "SystemdCgroup = true", "")
    node.runc(runc)
    assert toolkit().status == status


@pytest.mark.parametrize(("skips", "status"), [("true", 0), ("false", 1)])
def test_an_oci_hook_needs_legacy_mode(node, toolkit, skips, status):
    node.healthy().crio("")
    hook = {"hook": {"path": "/usr/bin/nvidia-container-runtime-hook"}}
    node.write("/usr/share/containers/oci/hooks.d/oci-nvidia-hook.json", json.dumps(hook))
    node.replace(TOOLKIT_CONFIG, "auto", "jit-cdi")
    node.append(TOOLKIT_CONFIG, f"[nvidia-container-runtime-hook]\nskip-mode-detection = {skips}\n")
    assert toolkit().status == status


def test_every_mistake_in_daemon_json_is_named_at_once(node, toolkit):
    on_docker(node).write(DAEMON_JSON, json.dumps({"default_runtime": "nvidia", "exec-opts": "a", "runtime": {}}))
    assert len(toolkit().finding("toolkit.engine-config-rejected")["evidence"]) == 3


def test_an_unknown_path_hides_no_missing_runc(node, toolkit):
    node.healthy().write("/proc/810/environ")
    assert_quiet(toolkit())
    node.remove("/usr/bin/runc")
    assert toolkit().status == 3


def test_an_unreadable_kubelet_config_is_listed(node, toolkit):
    kubelet(node.healthy())
    node.link("/var/lib/kubelet/config.yaml", "config.yaml")
    outcome = toolkit()
    assert outcome.check("toolkit.cpu-manager")["unchecked"]
    assert outcome.check("toolkit.cgroup-driver")["unchecked"]


GO_CRASH = "SIGILL: illegal instruction\nPC=0x4a1b2c m=0 sigcode=2\n\ngoroutine 1 gp=0xc000002380 m=0 [running]:"
NO_SYMBOL = "runc: symbol lookup error: runc: undefined symbol: seccomp_notify_respond"


@pytest.mark.parametrize(
    ("path", "code"),
    [
        ("/usr/bin/runc", "toolkit.program-missing"),
        ("/usr/bin/containerd-shim-runc-v2", "toolkit.program-missing"),
        ("/usr/sbin/ldconfig", "toolkit.ldconfig"),
    ],
)
@pytest.mark.parametrize(
    ("status", "output", "clue"),
    [
        ("crash", "", "crashed: killed by SIGSEGV"),
        (2, GO_CRASH, "crashed: SIGILL"),
        (127, NO_SYMBOL, "seccomp_notify_respond"),
        (2, "flag provided but not defined: -v", None),
        (2, "runtime/cgo: pthread_create failed: Resource temporarily unavailable\n\ngoroutine 0 [idle]:", None),
    ],
)
def test_a_program_that_crashes(node, toolkit, path, code, status, output, clue):
    node.healthy().program(path, output, status=status)
    if clue:
        assert clue in toolkit().finding(code)["summary"]
    else:
        assert_quiet(toolkit())


@pytest.mark.parametrize("release", ["containerd-1.6", "containerd-1.7", "containerd-2"])
def test_a_real_shim_only_prints_its_version(release):
    assert "Version:" in subprocess.check_output([*parts.engine(release, "containerd-shim-runc-v2"), "-v"], text=True)


def test_a_generated_import_asks_for_no_restart(node, toolkit):
    node.healthy().write("/run/k0s/containerd-cri.toml", node.read(CONTAINERD_CONFIG))
    node.write(CONTAINERD_CONFIG, V2 + 'imports = ["/run/k0s/containerd-cri.toml"]\n')
    os.utime(node / "/run/k0s/containerd-cri.toml")
    assert_quiet(toolkit())


def test_crio_without_conmon_is_told_where_to_name_it(node, toolkit):
    node.healthy().crio('[crio.runtime.runtimes.nvidia]\nruntime_path = "/usr/bin/nvidia-container-runtime"\n')
    node.remove("/usr/bin/conmon")
    assert "Set monitor_path of runtime nvidia" in toolkit().finding("toolkit.engine-config-rejected")["fix"]
