"""Each engine's config is read as the engine reads it, and working layouts raise no alarm."""

import json

import msgspec
import pytest
import yaml

from gpuvalidate.node.access.facts import Facts, Unreadable
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.engines.cdi import cdi_spec
from gpuvalidate.node.engines.discovery import find_engines
from gpuvalidate.node.engines.injection import Injection
from gpuvalidate.node.engines.toolkit import find_toolkit
from tests.support.node import CONTAINERD_CONFIG, OPERATOR_TOOLKIT, TOOLKIT_CONFIG
from tests.support.toolkits import CRI, DAEMON_JSON, RUNTIME, V2, cdi_only, kubelet, nvidia, on_docker, set_cli


def root_of(node):
    return Root(str(node.root), Facts())


def k3s_with_wiped_arguments(node):
    node.healthy().write("/var/lib/rancher/k3s/agent/etc/containerd/config.toml", node.read(CONTAINERD_CONFIG))
    node.write(CONTAINERD_CONFIG, V2)
    node.process(811, "containerd", cgroup="/system.slice/k3s-agent.service", environ={"PATH": ""})


def k0s(node):
    node.healthy().write("/etc/k0s/containerd.toml", V2 + 'imports = ["/etc/k0s/containerd.d/*.toml"]\n')
    node.write("/etc/k0s/containerd.d/nvidia.toml", nvidia())
    node.process(810, "/var/lib/k0s/bin/containerd", "--config=/etc/k0s/containerd.toml")


def microk8s(node):
    node.healthy().containerd("nvidia-container-runtime", "/var/snap/microk8s/7394/args/containerd.toml")


def config_version_4(node):
    node.healthy().containerd(version="2.3.0")
    node.write(CONTAINERD_CONFIG, "version = 4\n" + nvidia('plugins."io.containerd.cri.v1.runtime"'))


def docker_gpus_flag_only(node):
    on_docker(node).remove(DAEMON_JSON)
    node.containerd()
    node.write(CONTAINERD_CONFIG, 'disabled_plugins = ["cri"]\n')


def dockers_own_containerd(node):
    on_docker(node).process(821, "containerd", "--config", "/var/run/docker/containerd/containerd.toml")


def docker_by_flags(node):
    on_docker(node).remove(DAEMON_JSON)
    node.process(820, "/usr/bin/dockerd", "--add-runtime", f"nvidia={RUNTIME}", "--default-runtime=nvidia")


def docker_beside_kubernetes(node):
    kubelet(node.under_operator(), containerRuntimeEndpoint="unix:///run/containerd/containerd.sock")
    node.docker()
    node.remove(DAEMON_JSON)


def engine_of_a_container(node):
    node.healthy().process(3000, "containerd", "--config", "/inner.toml", host=False)


def crio_drop_in(node):
    node.healthy().crio('[crio.runtime.runtimes.nvidia]\nruntime_path = "/gone/nvidia-container-runtime"\n')
    node.write("/etc/crio/crio.conf.d/99-nvidia.toml", f'[crio.runtime.runtimes.nvidia]\nruntime_path = "{RUNTIME}"\n')


def nri(node):
    node.under_operator().write(CONTAINERD_CONFIG, V2)
    node.socket("/run/nri/nri.sock")
    edits = {"deviceNodes": [{"path": "/dev/nvidia0", "hostPath": "/run/nvidia/driver/dev/nvidia0"}]}
    spec = {"cdiVersion": "0.5.0", "kind": "management.nvidia.com/gpu", "devices": [{"name": "all"}]}
    node.write("/run/cdi/management.nvidia.com-gpu.yaml", yaml.safe_dump(spec | {"containerEdits": edits}))


def leftover_operator_toolkit(node):
    node.healthy().set(driver_root="/run/nvidia/driver").operator_toolkit()


def gke(node):
    node.healthy(libdir="/home/kubernetes/bin/nvidia/lib64").without_toolkit()
    node.write(CONTAINERD_CONFIG, V2)


def bottlerocket(node):
    node.healthy(libdir="/usr/lib/nvidia/tesla").containerd("nvidia-oci")
    node.program("/usr/bin/nvidia-oci")
    node.os_release("bottlerocket")
    set_cli(node, 'root = "/"')


def talos(node):
    node.healthy(libdir="/usr/local/glibc/usr/lib").without_toolkit()
    node._toolkit_files("1.17.8", "/usr/local/bin", "/usr/local/lib")
    node.containerd("/usr/local/bin/nvidia-container-runtime", "/etc/cri/containerd.toml")
    node.process(700, "/usr/bin/containerd", "--address", "/system/run/containerd/containerd.sock")
    node.write(CONTAINERD_CONFIG, V2 + 'disabled_plugins = ["io.containerd.grpc.v1.cri"]\n')
    node.os_release("talos")


def nixos(node):
    cdi_only(node).without_toolkit()
    node.program("/nix/store/abc-toolkit/bin/nvidia-cdi-hook")
    node.replace("/etc/cdi/nvidia.json", "/usr/bin/nvidia-cdi", "/nix/store/abc-toolkit/bin/nvidia-cdi")
    node.os_release("nixos")


def wsl2(node):
    set_cli(on_docker(node), "no-cgroups = true")
    node.mknod("/dev/dxg", 10, 127)


def jetson(node):
    on_docker(node).write("/etc/nv_tegra_release", "# R36\n")
    node.replace(TOOLKIT_CONFIG, "auto", "csv")


def no_containers(node):
    node.healthy().without_containerd()
    node.without_toolkit()
    node.program("/usr/bin/podman", "podman version 4.9.3")


def passthrough(node):
    node.installed().without_toolkit()
    for address in node.addresses:
        node.bind(address, "vfio-pci")


@pytest.mark.parametrize(
    "layout",
    [
        *(k3s_with_wiped_arguments, k0s, microk8s, config_version_4, engine_of_a_container, crio_drop_in, nri),
        *(docker_gpus_flag_only, dockers_own_containerd, docker_by_flags, docker_beside_kubernetes),
        *(leftover_operator_toolkit, gke, bottlerocket, talos, nixos, wsl2, jetson, no_containers, passthrough),
    ],
)
def test_no_alarm(node, validate, layout):
    layout(node)
    outcome = validate(node, "--only", "toolkit,devchar")
    assert outcome.codes + outcome.warning_codes == [], outcome
    assert not [check for check in outcome.report["checks"] if check["status"] == "error"], outcome


def test_inventory(node, validate):
    inventory = validate(node.under_operator(), "--only", "toolkit").report["inventory"]
    assert (inventory["toolkit"], inventory["engines"]) == ("1.16.1", {"containerd": "1.7.24"})


def test_programs_behind_wrappers(node):
    cli = find_toolkit(root_of(node.under_operator())).program("nvidia-container-cli")
    assert (cli.path, cli.library_path) == (f"{OPERATOR_TOOLKIT}/nvidia-container-cli.real", OPERATOR_TOOLKIT)


@pytest.mark.parametrize(("version", "rejected"), [("20.10.24", True), ("23.0.0", False)])
def test_bom_in_daemon_json(node, version, rejected):
    on_docker(node, version=version).write(DAEMON_JSON, "\ufeff" + node.read(DAEMON_JSON).replace("path", "Path"))
    (engine,) = find_engines(root_of(node))
    assert ("BOM" in engine.rejected, bool(engine.nvidia_default)) == (rejected, not rejected)


def test_flag_and_file_conflict(node):
    on_docker(node).process(820, "dockerd", "--default-runtime=nvidia")
    assert "--default-runtime" in find_engines(root_of(node))[0].rejected


def test_unreadable_config_is_undecided(node, validate):
    on_docker(node).remove(DAEMON_JSON)
    node.mkdir(DAEMON_JSON)
    assert validate(node, "--only", "toolkit").status == 3


def test_a_spec_reads_the_same_however_it_was_saved(node):
    spec = node.healthy().cdi()
    forms = {
        "a.json": "\ufeff" + json.dumps(spec, indent=1, sort_keys=True).replace("\n", "\r\n"),
        "b.yaml": "---\n# generated\n" + yaml.safe_dump(spec).replace("'", ""),
        "c.yaml": yaml.safe_dump(spec, default_flow_style=True, default_style='"').encode("utf-16"),
    }
    expected = cdi_spec(root_of(node), "/etc/cdi/nvidia.json")
    assert set(expected.devices) >= {"0", "all"}
    for name, content in forms.items():
        node.write(f"/{name}", content)
        assert msgspec.structs.replace(cdi_spec(root_of(node), f"/{name}"), path=expected.path) == expected


@pytest.mark.parametrize("ending", ['"\n', "\n"], ids=["valid", "broken"])
def test_no_secret_is_recorded_and_the_facts_replay(node, ending):
    node.healthy().append(CONTAINERD_CONFIG, f'[{CRI}.registry.configs.r.auth]\npassword = "hunter2{ending}')
    node.process(900, "kubelet", "--bootstrap-token=hunter2", environ={"TOKEN": "hunter2"})
    root = root_of(node)
    engines = find_engines(root)
    Injection(root, engines, find_toolkit(root)).using()
    recorded = json.dumps(root.facts.recorded())
    assert "hunter2" not in recorded
    assert find_engines(Root("/nowhere", Facts(json.loads(recorded)))) == engines


@pytest.mark.parametrize("private", [CONTAINERD_CONFIG, "/etc/cdi/nvidia.json"])
def test_a_needed_file_for_root_alone_is_named_and_the_run_is_undecided(node, validate, monkeypatch, private):
    cdi_only(node)
    read = Root.read

    def as_another_user(root, path, *limit):
        if path == private:
            raise Unreadable(f"cannot read {path}: Permission denied (needs root)")
        return read(root, path, *limit)

    monkeypatch.setattr(Root, "read", as_another_user)
    outcome = validate(node, "--only", "toolkit")
    assert outcome.status == 3, outcome
    assert any(private in check["reason"] for check in outcome.report["checks"] if check["status"] == "error")
