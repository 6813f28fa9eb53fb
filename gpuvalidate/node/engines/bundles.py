"""The Kubernetes distributions that bring their own containerd, and write its config at each start."""

import contextlib
import re
from typing import NamedTuple

from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.access.formats import parse_yaml
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.engines.engine import setting
from gpuvalidate.node.system.processes import Process

RANCHER = ("k3s", "rke2")
BELOW_DATA_DIR = "agent/etc/containerd/config.toml"
RANCHER_SOCKET = "/run/k3s/containerd/containerd.sock"
MICROK8S_TEMPLATE = "/var/snap/microk8s/current/args/containerd-template.toml"
MICROK8S_STOCK_RUNTIME = "nvidia-container-runtime"  # its template always defines this one
K0S_DROP_INS = "/etc/k0s/containerd.d"


class ContainerdSetup(NamedTuple):
    """Where a containerd keeps its config and socket, and what restarts it."""

    config: str
    socket: str
    restart: str
    runc: str = ""  # its own, if it brings one


PLAIN = ContainerdSetup(
    "/etc/containerd/config.toml", "/run/containerd/containerd.sock", "systemctl restart containerd"
)
BUNDLES = {
    "k3s": ContainerdSetup(
        f"/var/lib/rancher/k3s/{BELOW_DATA_DIR}",
        RANCHER_SOCKET,
        "systemctl try-restart 'k3s*.service'",
        "/var/lib/rancher/k3s/data/current/bin/runc",
    ),
    "rke2": ContainerdSetup(
        f"/var/lib/rancher/rke2/{BELOW_DATA_DIR}",
        RANCHER_SOCKET,
        "systemctl try-restart 'rke2*.service'",
        "/var/lib/rancher/rke2/bin/runc",
    ),
    "microk8s": ContainerdSetup(
        "/var/snap/microk8s/current/args/containerd.toml",
        "/var/snap/microk8s/common/run/containerd.sock",
        "snap restart microk8s.daemon-containerd",
        "/snap/microk8s/current/bin/runc",
    ),
    "k0s": ContainerdSetup(
        "/etc/k0s/containerd.toml",
        "/run/k0s/containerd.sock",
        "systemctl try-restart 'k0s*.service'",
        "/var/lib/k0s/bin/runc",
    ),
}


def bundle_of(root: Root, process: Process, config: str) -> str:
    """The key of BUNDLES that runs this containerd, or "". `config` is its --config, which k3s hides."""
    if config and not config.endswith(BELOW_DATA_DIR):
        return _named_in(config)
    cgroup = root.text(f"/proc/{process.pid}/cgroup") or ""
    return _named_in(cgroup) or _named_in(config) or _named_in(process.program or "") or _by_socket(root)


def _named_in(text: str) -> str:
    """Return the key of BUNDLES that is part of a path in this text, or ""."""
    return next((name for name in BUNDLES if f"/{name}" in text), "")


def _by_socket(root: Root) -> str:
    """Return the key of BUNDLES whose socket and config exist, or "" if a plain containerd's socket does."""
    if root.known_to_exist(PLAIN.socket):
        return ""
    for name, bundle in BUNDLES.items():
        if root.known_to_exist(bundle.socket) and root.known_to_exist(bundle.config):
            return name
    return ""


def default_config(root: Root, flavour: str, process: Process | None) -> str:
    """The config of a containerd that shows no --config. For k3s and RKE2 it moves with --data-dir."""
    usual = BUNDLES.get(flavour, PLAIN).config
    if flavour not in RANCHER or not process:
        return usual
    unpacked = re.fullmatch(r"(.+)/data/[^/]+/bin/[^/]+", process.program or "")
    if unpacked and root.known_to_exist(f"{unpacked[1]}/{BELOW_DATA_DIR}"):
        return f"{unpacked[1]}/{BELOW_DATA_DIR}"
    if data_dir := _configured_data_dir(root, flavour):
        return f"{data_dir.rstrip('/')}/{BELOW_DATA_DIR}"
    return usual


def _configured_data_dir(root: Root, flavour: str) -> str:
    """Return the data-dir in the config of k3s or RKE2, or ""."""
    main, data_dir = f"/etc/rancher/{flavour}/config.yaml", ""
    with contextlib.suppress(Unreadable):
        for path in [main, *root.glob(f"{main}.d/*.yaml")]:
            data_dir = setting(parse_yaml(root.text(path) or "", path, as_text=True), "data-dir", data_dir)
    return data_dir
