"""Further ways to set up a node's engine, for the toolkit and devchar tests."""

import yaml

from tests.support.node import CONTAINERD_CONFIG, TOOLKIT_CONFIG

CRI = 'plugins."io.containerd.grpc.v1.cri"'
CRI_3 = 'plugins."io.containerd.cri.v1.runtime"'
V2, V3 = "version = 2\n", "version = 3\n"
RUNTIME = "/usr/bin/nvidia-container-runtime"
DAEMON_JSON = "/etc/docker/daemon.json"
MICROK8S_CONFIG = "/var/snap/microk8s/current/args/containerd.toml"
RKE2_CONFIG = "/var/lib/rancher/rke2/agent/etc/containerd/config.toml"


def nvidia(plugin=CRI, binary="BinaryName"):
    runtime = f"{plugin}.containerd.runtimes.nvidia"
    return (
        f'[{plugin}.containerd]\ndefault_runtime_name = "nvidia"\n'
        f'[{runtime}]\nruntime_type = "io.containerd.runc.v2"\n[{runtime}.options]\n{binary} = "{RUNTIME}"\n'
    )


def on_docker(node, **docker):
    node.healthy().without_containerd()
    node.docker(**docker)
    return node


def on_rke2(node):
    node.write(RKE2_CONFIG, node.read(CONTAINERD_CONFIG))
    node.process(810, "containerd", "-c", RKE2_CONFIG)


def on_bundle(node, path, config, version="1.7.24"):
    """containerd runs on that distribution's config, and /etc/containerd is gone."""
    node.containerd(path=path, version=version)
    node.write(path, config)
    node.remove("/etc/containerd")


def on_microk8s(node):
    """MicroK8s with its two stock runtimes, in the template and in the config made from it."""
    config = V2
    for name in ("runc", "nvidia-container-runtime"):
        config += f'[{CRI}.containerd.runtimes.{name}]\nruntime_type = "io.containerd.runc.v2"\n'
    config += f'[{CRI}.containerd.runtimes.{name}.options]\nBinaryName = "{name}"\n'
    on_bundle(node, MICROK8S_CONFIG, config)
    node.write(MICROK8S_CONFIG.replace(".toml", "-template.toml"), config)


def cdi_only(node):
    node.healthy().cdi()
    node.remove("/usr/bin/nvidia-container-*", f"{node.system_libdir}/libnvidia-container*")
    node.write(CONTAINERD_CONFIG, f"version = 2\n[{CRI}]\nenable_cdi = true\n")
    node.ldconfig()
    return node


def set_cli(node, line):
    node.replace(TOOLKIT_CONFIG, "[nvidia-container-cli]\n", f"[nvidia-container-cli]\n{line}\n")


def kubelet(node, **config):
    node.write("/var/lib/kubelet/config.yaml", yaml.safe_dump({"kind": "KubeletConfiguration", **config}))
    node.process(900, "/usr/bin/kubelet", "--config=/var/lib/kubelet/config.yaml")


def device_plugin(node, **variables):
    node.process(950, "nvidia-device-plugin", host=False, environ=variables)
