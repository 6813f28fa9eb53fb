"""The kubelet and its GPU plugins, as the node's files and processes show them."""

import contextlib
import os
import re
import socket
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from gpuvalidate.node.access.facts import Malformed, Unreadable, fact
from gpuvalidate.node.access.formats import parse_json
from gpuvalidate.node.access.optional import if_recorded
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.kernel.loaded import driver_gpus
from gpuvalidate.node.kernel.pci import PciDevice
from gpuvalidate.node.kubernetes.operator_paths import VALIDATIONS, WORKLOAD_TYPE
from gpuvalidate.node.system.processes import Process, daemons, process_flag, process_variable, processes

T = TypeVar("T")
HOME = "/var/lib/kubelet"
CHECKPOINT_LIMIT = 32 << 20
KUBELETS = ("kubelet", "kubelite", "hyperkube", "k3s", "k3s-server", "k3s-agent")
PLUGINS = ("nvidia-device-plugin", "nvidia-gpu-device-plugin", "k8s-device-plugin")
DRA_PLUGINS = ("gpu-kubelet-plugin", "nvidia-dra-plugin")
# nvidia-gpu.sock, nvidia-mig-1g.5gb.sock, GKE's nvidiaGPU-1700000000.sock
GPU_SOCKET = re.compile(r"nvidia|gpu", re.IGNORECASE)
# Plugins that stand beside the GPUs' own. The Network Operator's has sockets such as nvidia.com_hostdev.sock.
OTHER_SOCKET = re.compile(r"amd|intel|\befa\b|rdma|sriov|kubevirt|nvidia\.com_", re.IGNORECASE)
GPU_RESOURCE = re.compile(r"(?!.*(amd|intel)).*(gpu|/mig-)", re.IGNORECASE)
MIG_INSTANCES = "/proc/driver/nvidia/capabilities/gpu*/mig/gi*/ci*"
HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"
Answer = Literal["answers", "does not answer", "refuses connections"]


class Kubelet(Struct, frozen=True):
    """Where the running kubelet keeps its files."""

    directory: str  # device-plugins
    home: str  # its --root-dir

    @property
    def socket(self) -> str:
        return f"{self.directory}/kubelet.sock"

    @property
    def checkpoint(self) -> str:
        return f"{self.directory}/kubelet_internal_checkpoint"


class _Registrations(Struct):
    RegisteredDevices: dict[str, list[str] | None] | None = None


class _CheckpointOfRegistrations(Struct):
    Data: _Registrations


def find_kubelet(root: Root) -> Kubelet | None:
    """Return the running kubelet, if any. Its files alone do not count: they stay when it is stopped or removed."""
    try:
        running = daemons(root, *KUBELETS)
    except Unreadable:
        if not root.stat(HOME):
            return None
        raise
    home = HOME
    if running:
        home = process_flag(root, running[0].pid, "--root-dir") or HOME
    for directory in dict.fromkeys([f"{HOME}/device-plugins", f"{home}/device-plugins"]):
        kubelet = Kubelet(directory, home)
        if running and root.stat(directory):
            return kubelet
        # A kubelet with another process name still answers. A socket that we may not open does not count.
        with contextlib.suppress(Unreadable):
            if root.stat(kubelet.socket) and knock(root, kubelet.socket) == "answers":
                return kubelet
    return None


def sockets(root: Root, kubelet: Kubelet) -> list[str]:
    """Return the sockets of every device plugin that may offer NVIDIA's GPUs."""
    paths = [path for path in root.glob(f"{kubelet.directory}/*") if not OTHER_SOCKET.search(os.path.basename(path))]
    return _only_sockets(root, [path for path in paths if path != kubelet.socket])


def gpu_sockets(root: Root, kubelet: Kubelet) -> list[str]:
    """Return the device plugins' sockets that are named after NVIDIA or GPUs."""
    return [path for path in sockets(root, kubelet) if GPU_SOCKET.search(os.path.basename(path))]


def dra_sockets(root: Root, kubelet: Kubelet) -> list[str]:
    """Return the sockets of NVIDIA's DRA driver."""
    patterns = ("plugins_registry/gpu.nvidia.com*", "plugins/gpu.nvidia.com/*.sock")
    return _only_sockets(root, [path for pattern in patterns for path in root.glob(f"{kubelet.home}/{pattern}")])


def plugin_processes(root: Root, dra: bool = False) -> list[Process]:
    """Return the processes of NVIDIA's device plugin or, with `dra`, of its DRA driver."""
    if dra:
        return processes(root, *DRA_PLUGINS)
    return processes(root, *PLUGINS)


@fact
def knock(root: Root, path: str) -> Answer:
    """Return whether a gRPC server greets us on the socket. No method is called: that can swallow a health event."""
    try:
        # By descriptor, because a socket's address holds only 108 bytes.
        handle = os.open(root.local(path), os.O_PATH)
    except FileNotFoundError:
        return "refuses connections"
    try:
        with socket.socket(socket.AF_UNIX) as client:
            client.settimeout(min(root.time_limit, 5))
            client.connect(f"/proc/self/fd/{handle}")
            client.sendall(HTTP2_GREETING)
            if client.recv(4096):
                return "answers"
            return "does not answer"
    except ConnectionRefusedError:
        return "refuses connections"
    except (TimeoutError, BlockingIOError, ConnectionError):
        return "does not answer"
    except OSError as error:
        hint = ""
        if os.geteuid():
            hint = " (needs root)"
        raise Unreadable(f"cannot connect to {root.show(path)}: {error.strerror}{hint}") from None
    finally:
        os.close(handle)


def read_checkpoint(root: Root, path: str, kind: type[T]) -> T | None:
    """Return the part of the kubelet's device checkpoint that `kind` describes. None if there is no such file."""
    if (text := root.text(path, CHECKPOINT_LIMIT)) is None:
        return None
    try:
        return msgspec.convert(parse_json(text, path), kind)
    except msgspec.ValidationError:
        raise Malformed(f"{path}:1: not a kubelet's device checkpoint") from None


@fact
def healthy_devices(root: Root, checkpoint: str) -> dict[str, list[str]] | None:
    """Return the IDs that were healthy when the kubelet last wrote its checkpoint, for each GPU resource."""
    if (content := read_checkpoint(root, checkpoint, _CheckpointOfRegistrations)) is None:
        return None
    registered = content.Data.RegisteredDevices or {}
    # Not all of nvidia.com/: the Network Operator offers NICs there.
    return {
        name: sorted(ids or ())
        for name, ids in registered.items()
        if GPU_RESOURCE.match(name) or any(each.startswith(("GPU-", "MIG-")) for each in ids or ())
    }


def device_of(offered: str) -> str:
    """Return the GPU or MIG instance behind an ID. A shared one has many: ID::1, ID-1, or on GKE nvidia0/vgpu1."""
    if replica := re.fullmatch(r"(GPU-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})\W.*", offered):
        return replica[1]
    return re.sub(r"(::|/vgpu)[0-9]+$", "", offered)


def is_mig(device: str) -> bool:
    return device.startswith("MIG-") or "/gi" in device


def mig_instances(root: Root) -> int:
    """Return how many MIG instances the node has."""
    return len(root.glob(MIG_INSTANCES))


def minors_with_mig_instances(root: Root) -> set[int]:
    """Return the device minor of each GPU that has a MIG instance."""
    return {int(minor) for path in root.glob(MIG_INSTANCES) for minor in re.findall(r"/gpu([0-9]{1,4})/", path)}


def gpus_to_offer(root: Root, gpus: list[PciDevice]) -> int:
    """Return how many GPUs the plugin should see: all, unless the module excludes some or it was given a list."""
    count = len({gpu.address for gpu in gpus} - {gpu.address for gpu in driver_gpus(root) if gpu.excluded})
    try:
        chosen = [process_variable(root, each.pid, "NVIDIA_VISIBLE_DEVICES") or "" for each in plugin_processes(root)]
    except Unreadable:
        return count
    if chosen and all(re.match(r"[0-9]|GPU-", value) for value in chosen):
        return min(count, len(set(",".join(chosen).split(","))))
    return count


def hosts_virtual_machines(root: Root) -> bool:
    """Whether the GPUs are for virtual machines. Another plugin then offers them, under names of its own."""
    workload = root.value(WORKLOAD_TYPE) or ""
    # Nothing removes that file when the node goes back to containers.
    if workload.startswith("vm-") and not _serves_containers(root):
        return True
    return bool(root.stat("/sys/module/nvidia_vgpu_vfio"))


@if_recorded(otherwise=False)
def _serves_containers(root: Root) -> bool:
    """Whether the device plugin runs, or the operator's validator for containers has passed its toolkit step."""
    if root.stat(f"{VALIDATIONS}/toolkit-ready"):
        return True
    with contextlib.suppress(Unreadable):
        return bool(plugin_processes(root))
    return False


def _only_sockets(root: Root, paths: list[str]) -> list[str]:
    return [path for path in paths if (entry := root.stat(path)) and entry.kind == "socket"]
