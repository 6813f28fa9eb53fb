import json

import pytest
import yaml

from tests.support.node import BOOTED, CONTAINERD_CONFIG, DRIVER_CONTAINER, OPERATOR_TOOLKIT, TOOLKIT_CONFIG, UVM_MAJOR
from tests.support.toolkits import (
    CRI,
    DAEMON_JSON,
    RKE2_CONFIG,
    cdi_only,
    device_plugin,
    kubelet,
    on_docker,
    on_rke2,
    set_cli,
)
from tests.support.twins import twins

NO_PLUGIN = ["--skip", "device-plugin"]


@twins("toolkit.engine-not-running", clues=["containerd is not running"], fix="restart containerd", warning=True)
def test_the_only_engine_is_down(node, broken):
    node.healthy()
    if broken:
        node.remove("/proc/810", "/run/containerd")


@twins("toolkit.engine-not-running", clues=["Docker is not running"], warning=True)
def test_docker_starts_on_demand(node, broken):
    on_docker(node).remove("/proc/820")
    node.write("/usr/lib/systemd/system/docker.socket")
    listening = "/run/other.sock" if broken else "/run/docker.sock"
    node.write("/proc/1/net/unix", f"0000: 00000002 00000000 00010000 0001 01 1234 {listening}\n")


@pytest.mark.parametrize("name", ["nvidia-container-cli", "nvidia-container-runtime"])
@twins("toolkit.program-crashes", clues=["SIGSEGV"], fix="--reinstall")
def test_a_toolkit_program_crashes(node, broken, name):
    node.healthy().program(f"/usr/bin/{name}", "1.17.8", status="crash" if broken else 0)


@twins("toolkit.engine-config-rejected", clues=[r"daemon\.json:\d"], fix="before the engine restarts", warning=True)
def test_running_docker_with_broken_json(node, broken):
    on_docker(node).replace(DAEMON_JSON, '"args": []', '"args": [],' if broken else '"args": [ ]')


@twins("toolkit.engine-config-rejected", clues=["Docker cannot start", "default_runtime"], fix="restart docker")
def test_docker_is_down_for_a_misspelled_key(node, broken):
    on_docker(node).remove("/proc/820")
    if broken:
        node.replace(DAEMON_JSON, "default-runtime", "default_runtime")


@twins("toolkit.engine-config-rejected", clues=["default_runtime_name is gpu"])
def test_default_runtime_is_undefined(node, broken):
    node.healthy().replace(CONTAINERD_CONFIG, '= "nvidia"', '= "gpu"' if broken else '= "runc"')


@twins("toolkit.engine-config-rejected", clues=["disabled_plugins"])
def test_cri_is_disabled(node, broken):
    plugin = "grpc.v1.cri" if broken else "snapshotter.v1.zfs"
    node.healthy().replace(CONTAINERD_CONFIG, "= 2\n", f'= 2\ndisabled_plugins = ["io.containerd.{plugin}"]\n')


@twins("toolkit.engine-not-restarted", clues=["config.toml was modified"], fix="restart containerd", warning=True)
def test_config_changed_since_start(node, broken):
    node.healthy().set(mtime=BOOTED + (600 if broken else 9)).touch(CONTAINERD_CONFIG)


@twins("toolkit.cgroup-driver-mismatch", clues=["SystemdCgroup = false", "cgroupDriver is systemd"])
def test_cgroup_driver(node, broken):
    kubelet(node.healthy(), cgroupDriver="systemd")
    if broken:
        node.replace(CONTAINERD_CONFIG, 'runtime"\nSystemdCgroup = true\n', 'runtime"\n')
    return NO_PLUGIN


@twins("toolkit.not-installed", clues=["Docker"], fix="apt-get install .*nvidia-ctk runtime configure --runtime=docker")
def test_docker_without_toolkit(node, broken):
    on_docker(node).remove(DAEMON_JSON)
    if broken:
        node.without_toolkit()


@twins("toolkit.runtime-not-configured", clues=["containerd has no nvidia runtime"], fix="--runtime=containerd")
def test_never_configured(node, broken):
    node.healthy().replace(CONTAINERD_CONFIG, 'default_runtime_name = "nvidia"', "")
    if broken:
        node.write(CONTAINERD_CONFIG, "version = 2\n")


@twins("toolkit.runtime-not-configured", clues=[r"config\.d/99-nvidia\.toml", "never imports"], fix="to imports")
def test_drop_in_is_not_imported(node, broken):
    node.healthy()
    node.write(f"/etc/containerd/{'config' if broken else 'conf'}.d/99-nvidia.toml", node.read(CONTAINERD_CONFIG))
    node.write(CONTAINERD_CONFIG, 'version = 2\nimports = ["/etc/containerd/conf.d/*.toml"]\n')


@twins("toolkit.runtime-not-configured", clues=[r"mirrors\.toml replaces"])
def test_import_replaces_the_table_in_containerd_1(node, broken):
    node.healthy().containerd(version="1.7.24" if broken else "2.1.4")
    node.replace(CONTAINERD_CONFIG, "= 2\n", '= 2\nimports = ["/etc/containerd/mirrors.toml"]\n')
    node.write("/etc/containerd/mirrors.toml", f'version = 2\n[{CRI}.registry]\nconfig_path = "/etc/certs.d"\n')


@twins("toolkit.runtime-not-configured", clues=["version = 3", r"io\.containerd\.cri\.v1\.runtime"])
def test_old_table_in_version_3(node, broken):
    node.healthy().containerd(version="2.0.4")
    node.replace(CONTAINERD_CONFIG, "version = 2", "version = 3")
    if not broken:
        node.replace(CONTAINERD_CONFIG, "grpc.v1.cri", "cri.v1.runtime")


@twins("toolkit.runtime-not-configured", clues=["rancher/rke2", CONTAINERD_CONFIG], fix=r"config\.toml\.tmpl")
def test_wrong_containerd_configured(node, broken):
    on_rke2(node.healthy())
    if broken:
        node.write(RKE2_CONFIG, "version = 2\n")
    return NO_PLUGIN


@twins("toolkit.runtime-not-configured", clues=["kubelet uses Docker"], fix="--set-as-default")
def test_pods_on_docker_need_the_default_runtime(node, broken):
    kubelet(on_docker(node), containerRuntimeEndpoint="unix:///run/cri-dockerd.sock")
    if broken:
        node.replace(DAEMON_JSON, ': "nvidia"', ': "runc"')
    return NO_PLUGIN


@twins("toolkit.runtime-not-configured", clues=["/var/snap/docker"], fix="snap restart docker")
def test_snap_docker_reads_its_own_file(node, broken):
    own = "/var/snap/docker/2963/config/daemon.json"
    on_docker(node).write(own, "{}" if broken else node.read(DAEMON_JSON))
    node.process(820, "dockerd", f"--config-file={own}")


@pytest.mark.parametrize(
    "lost",
    [
        "/usr/bin/nvidia-container-runtime",
        "/usr/bin/nvidia-container-runtime-hook",
        "/usr/bin/nvidia-container-cli",
        "/usr/bin/runc",
    ],
)
@twins("toolkit.program-missing", clues=["nvidia-container-"])
def test_program_missing(node, broken, lost):
    node.healthy().remove(lost if broken else "/usr/bin/nvidia-cdi-hook")


@twins("toolkit.program-missing", clues=[r"runtime\.real"], fix="kubectl delete pod")
def test_wrapper_without_its_program(node, broken):
    node.under_operator().remove(f"{OPERATOR_TOOLKIT}/nvidia-{'container-runtime' if broken else 'ctk'}.real")


@twins("toolkit.program-missing", clues=["OCI hook of CRI-O", "/opt/gone"])
def test_crio_hook(node, broken):
    node.healthy().crio("")
    hook = {"hook": {"path": "/opt/gone" if broken else "/usr/bin/nvidia-container-runtime-hook"}}
    node.write("/usr/share/containers/oci/hooks.d/oci-nvidia-hook.json", json.dumps(hook))


@twins("toolkit.config-invalid", clues=[r"config\.toml:\d"])
def test_toolkit_config_repeats_a_key(node, broken):
    set_cli(node.healthy(), "load-kmods = true" if broken else "debug = '/var/log/toolkit.log'")


@twins("toolkit.config-invalid", clues=["csv"], fix="mode=auto")
def test_mode_for_another_platform(node, broken):
    node.healthy().replace(TOOLKIT_CONFIG, "auto", "csv" if broken else "legacy")


@twins("toolkit.wrong-driver-root", clues=[DRIVER_CONTAINER], fix="root=/ ")
def test_root_names_a_driver_container(node, broken):
    set_cli(node.healthy(), f'root = "{DRIVER_CONTAINER if broken else "/"}"')


@twins("toolkit.wrong-driver-root", clues=["root is not set"])
def test_root_misses_the_driver_container(node, broken):
    node.under_operator()
    if broken:
        node.replace(f"{OPERATOR_TOOLKIT}/.config/nvidia-container-runtime/config.toml", "root =", "#root =")


@pytest.mark.parametrize("wrong", ["@/sbin/ldconfig.real", "/sbin/ldconfig"])
@twins("toolkit.ldconfig", clues=["/sbin/ldconfig"], fix="ldconfig=@/sbin/ldconfig$")
def test_ldconfig(node, broken, wrong):
    node.healthy().replace(TOOLKIT_CONFIG, "@/sbin/ldconfig", wrong if broken else "@/usr/sbin/ldconfig")


@twins("toolkit.too-old-for-cgroup-v2", clues=[r"1\.7\.0"])
def test_old_toolkit(node, broken):
    node.healthy().without_toolkit()
    node.toolkit("1.7.0" if broken else "1.8.0")
    node.ldconfig()


@twins("toolkit.bpf-jit-harden", fix="sysctl", warning=True)
def test_bpf_hardening(node, broken):
    node.healthy().write("/proc/sys/net/core/bpf_jit_harden", "2\n" if broken else "1\n")


@twins("toolkit.requests-ignored", clues=["as-volume-mounts"])
def test_plugin_strategy(node, broken):
    device_plugin(node.healthy(), DEVICE_LIST_STRATEGY="volume-mounts" if broken else "envvar")
    return NO_PLUGIN


@twins("toolkit.no-cgroups", clues=["Unknown Error"], fix="no-cgroups=false")
def test_no_cgroups_under_a_root_daemon(node, broken):
    set_cli(node.healthy(), "no-cgroups = true")
    if not broken:
        node.without_containerd()
        node.program("/usr/bin/podman", "podman version 4.9.3")
        node.cdi()


@twins("toolkit.static-cpu-manager", clues=["cpuManagerPolicy is static", "Unknown Error"], fix="PASS_DEVICE_SPECS")
def test_static_cpu_manager(node, broken):
    kubelet(node.healthy(), cpuManagerPolicy="static")
    device_plugin(node, PASS_DEVICE_SPECS="false" if broken else "true")
    return NO_PLUGIN


@twins("toolkit.reboot-deadlock", clues=["default runtime", "no fallback"], warning=True)
def test_next_reboot_deadlocks(node, broken):
    node.under_operator(fallback=not broken)


@pytest.mark.parametrize("fallback", [False, True])
def test_deadlock_is_the_only_cause_and_does_not_heal(node, validate, fallback):
    node.under_operator(fallback=fallback)
    node.remove("/run/nvidia/*", "/proc/driver", "/sys/module/*", "/dev/char/*", "/sys/devices/*/*/driver")
    node.mkdir(DRIVER_CONTAINER)
    node.machine()
    outcome = validate(node, "-m", "not workload")
    assert len(outcome.codes) == 1, outcome
    assert (outcome.codes == ["toolkit.reboot-deadlock"]) != fallback, outcome
    assert outcome.causes[0]["heals"] == fallback


@twins("toolkit.cdi-not-enabled", clues=["enable_cdi", "nvidia.json"], fix="enable_cdi = true")
def test_cdi_is_off_by_default_in_containerd_1(node, broken):
    cdi_only(node).containerd(version="1.7.24" if broken else "2.0.0")
    node.write(CONTAINERD_CONFIG, "version = 2\n")


@twins("toolkit.cdi-not-enabled", clues=["features.cdi"], fix="drain")
def test_cdi_is_off_by_default_in_older_docker(node, broken):
    cdi_only(node).without_containerd()
    node.docker(version="28.1.1" if broken else "28.2.0")
    node.remove(DAEMON_JSON)


@twins("toolkit.cdi-spec-missing", clues=["/etc/cdi"], fix="nvidia-ctk cdi generate")
def test_spec_has_a_name_that_is_not_read(node, broken):
    cdi_only(node).write(f"/var/run/cdi/nvidia.{'yml' if broken else 'yaml'}", yaml.safe_dump(node.cdi()))
    node.remove("/etc/cdi")


@twins("toolkit.cdi-spec-missing", clues=["cdi mode"])
def test_cdi_mode_without_a_spec(node, broken):
    node.healthy().replace(TOOLKIT_CONFIG, "auto", "cdi")
    if not broken:
        node.cdi()


@twins("toolkit.cdi-spec-invalid", clues=[r"nvidia\.json:\d"])
def test_spec_is_cut_short(node, broken):
    cdi_only(node).write("/etc/cdi/nvidia.json", node.read("/etc/cdi/nvidia.json")[: 300 if broken else None])


@twins("toolkit.cdi-conflict", clues=[r"nvidia\.json", r"nvidia\.yaml", "nvidia.com/gpu=all"], fix="rm /etc/cdi")
def test_two_specs_in_one_folder(node, broken):
    cdi_only(node).write(f"{'/etc' if broken else '/run'}/cdi/nvidia.yaml", yaml.safe_dump(node.cdi()))


@twins("toolkit.cdi-spec-stale", clues=[r"535\.104\.05"], fix="--output=/etc/cdi/nvidia.json")
def test_spec_of_another_driver(node, broken):
    cdi_only(node).cdi("535.104.05" if broken else "")


@twins("toolkit.cdi-spec-stale", clues=["not in use"], fix="^rm", warning=True)
def test_forgotten_spec_is_overridden(node, broken):
    cdi_only(node).cdi(path="/run/cdi/nvidia.json")
    node.cdi("535.104.05" if broken else "")


@twins("toolkit.cdi-spec-stale", clues=["nvidia-uvm to major 234"])
def test_spec_pins_a_major(node, broken):
    spec = cdi_only(node).cdi()
    spec["containerEdits"]["deviceNodes"][1]["major"] = 234 if broken else UVM_MAJOR
    node.write("/etc/cdi/nvidia.json", json.dumps(spec))


@twins("toolkit.cdi-spec-stale", clues=["lacks GPU 0000:28:00.0"])
def test_spec_predates_a_gpu(node, broken):
    cdi_only(node).set(gpus=1 if broken else 2).cdi()


@twins("toolkit.cdi-spec-stale", clues=["GPU-deadbeef.* is not in this node"])
def test_spec_names_a_replaced_gpu(node, broken):
    cdi_only(node).replace("/etc/cdi/nvidia.json", "c0ffee00", "deadbeef" if broken else "c0ffee00")


@twins("toolkit.cdi-not-enabled", clues=["cdi-cri"])
def test_device_plugin_relies_on_cdi(node, broken):
    kubelet(node.healthy())
    device_plugin(node, DEVICE_LIST_STRATEGY="cdi-cri" if broken else "envvar,cdi-cri")
    return NO_PLUGIN


@twins("toolkit.runtime-not-configured", clues=["Docker has no nvidia runtime"])
def test_gpus_flag_needs_a_mode_that_allows_the_hook(node, broken):
    on_docker(node).remove(DAEMON_JSON)
    node.replace(TOOLKIT_CONFIG, "auto", "cdi" if broken else "legacy")


@twins("toolkit.cdi-spec-invalid", clues=["device name"])
def test_device_name_with_a_space(node, broken):
    cdi_only(node).replace("/etc/cdi/nvidia.json", '"name": "1"', '"name": "gpu 1"' if broken else '"name": "gpu1"')


@twins("toolkit.library-missing", clues=["libnvidia-container-go"])
def test_go_library_missing(node, broken):
    node.set(centos7=True).healthy().without_toolkit()
    node.toolkit("1.17.8" if broken else "1.7.0")
    node.remove("/usr/lib64/libnvidia-container-go*")


@twins("toolkit.mixed-versions", clues=[r"1\.17\.8", r"1\.19\.0"], warning=True)
def test_half_a_toolkit_upgrade(node, broken):
    node.healthy().program("/usr/bin/nvidia-ctk", f"version {'1.19.0' if broken else '1.17.9'}")
