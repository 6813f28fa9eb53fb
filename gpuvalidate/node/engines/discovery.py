"""The node's container engines, and which of them GPU containers are meant to come from."""

from msgspec.structs import replace

from gpuvalidate.node.access.optional import if_recorded
from gpuvalidate.node.access.programs import which
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.engines import docker
from gpuvalidate.node.engines.bundles import PLAIN
from gpuvalidate.node.engines.containerd import containerd_engine
from gpuvalidate.node.engines.crio import crio_engine
from gpuvalidate.node.engines.engine import Engine
from gpuvalidate.node.engines.podman import podman_engine
from gpuvalidate.node.kubernetes.kubelet_config import kubelet_config
from gpuvalidate.node.system.processes import daemons

# A word of the kubelet's runtime endpoint.
ENDPOINTS = {"docker": "Docker", "crio": "CRI-O", "containerd": "containerd"}
# These reach GPUs without any engine's config. Where one is installed, an idle engine is no fault.
OTHER_LAUNCHERS = ("nerdctl", "enroot", "apptainer", "singularity", "slurmd")
# Without Kubernetes, Docker comes before the containerd beneath it, and any daemon before Podman.
PRECEDENCE = ("Docker", "CRI-O", "containerd", "Podman")

_recorded_containerd = if_recorded(otherwise=None)(containerd_engine)
_recorded_on_demand = if_recorded(otherwise=False)(docker.starts_on_demand)


def find_engines(node: Root) -> list[Engine]:
    """Every engine that runs or is set up. `serves` is true for those that GPU containers come from."""
    engines = _running(node)
    engines += _stopped(node, {engine.name for engine in engines})
    if which(node, "podman"):
        engines.append(podman_engine(node))
    main = pod_engine(node, engines) or _sole_engine(node, engines)
    return [replace(engine, serves=engine is main or _also_serves(engine, main, engines)) for engine in engines]


def _running(node: Root) -> list[Engine]:
    """Return an engine for each running containerd, CRI-O and dockerd."""
    found = [containerd_engine(node, process) for process in daemons(node, "containerd")]
    found += [crio_engine(node, process) for process in daemons(node, "crio")]
    found += [docker.docker_engine(node, process) for process in daemons(node, "dockerd")]
    return [engine for engine in found if engine]


def _stopped(node: Root, running: set[str]) -> list[Engine]:
    """The engines that are installed and should run. One that is down may be down because of its config."""
    found: list[Engine | None] = []
    if "Docker" not in running and _docker_is_set_up(node):
        found.append(docker.docker_engine(node, None))
    if not running:
        if which(node, "containerd") and node.known_to_exist(PLAIN.config):
            found.append(containerd_engine(node, None))
        if which(node, "crio"):
            found.append(crio_engine(node, None))
    elif "containerd" not in running and _kubelet_socket(node) == PLAIN.socket and node.known_to_exist(PLAIN.config):
        found.append(_recorded_containerd(node, None))
    return [engine for engine in found if engine]


def _docker_is_set_up(node: Root) -> bool:
    """Whether dockerd is installed, and has a config or starts on demand."""
    if not which(node, "dockerd"):
        return False
    return node.known_to_exist(docker.CONFIG) or _recorded_on_demand(node)


def _also_serves(engine: Engine, main: Engine | None, engines: list[Engine]) -> bool:
    """Whether an engine beside the main one was set up for GPUs, and can be used."""
    has_bundled = any(other.name == "containerd" and other.flavour for other in engines)
    if engine.name == "containerd" and not engine.flavour and (engine.disabled or has_bundled):
        return False
    usable = bool(engine.pid) or engine.name == "Podman" or not main
    return usable and bool(engine.nvidia_runtimes or engine.hooks)


def _kubelet_socket(node: Root) -> str:
    """The path in the kubelet's runtime endpoint, or "" where that is not known."""
    kubelet = kubelet_config(node)
    if not kubelet:
        return ""
    return _socket_path(kubelet.get("containerRuntimeEndpoint"))


def _socket_path(address: str) -> str:
    """Return an endpoint as a path, in a form that can be compared."""
    return address.removeprefix("unix://").replace("/var/run/", "/run/", 1)


def pod_engine(node: Root, engines: list[Engine]) -> Engine | None:
    """The engine that the kubelet uses, where that is clear."""
    # Bottlerocket and Talos first start another containerd, which takes no pods.
    candidates = sorted(engines, key=lambda engine: (not engine.flavour, bool(engine.disabled)))
    if matching := _matching_endpoint(_kubelet_socket(node), candidates):
        return matching[0]
    running = [engine for engine in engines if engine.pid]
    if len(running) == 1 and kubelet_config(node):
        return running[0]
    return None


def _matching_endpoint(socket: str, engines: list[Engine]) -> list[Engine]:
    """The engines that listen on the kubelet's socket, or else those that its name points to."""
    listening = [engine for engine in engines if _socket_path(engine.socket) == socket]
    if socket and listening:
        return listening
    for word, name in ENDPOINTS.items():
        if word in socket:
            return [engine for engine in engines if engine.name == name]
    return [engine for engine in engines if _only_for_kubernetes(engine)]


def _only_for_kubernetes(engine: Engine) -> bool:
    """Whether this is a bundled containerd or a running CRI-O, which nothing but a kubelet uses."""
    return bool((engine.name == "containerd" and engine.flavour) or (engine.name == "CRI-O" and engine.pid))


def _sole_engine(node: Root, engines: list[Engine]) -> Engine | None:
    """The engine that people use on a node where the kubelet does not tell."""
    if any(which(node, name) for name in OTHER_LAUNCHERS):
        return None
    # Docker's packages ship a containerd that takes no pods.
    candidates = [engine for engine in engines if not engine.disabled or engine.nvidia_runtimes]
    if not candidates:
        return None
    first = min(candidates, key=lambda engine: (not engine.pid, PRECEDENCE.index(engine.name)))
    if first.name == "containerd" and not first.nvidia_runtimes:
        return next((engine for engine in candidates if engine.name == "Docker"), first)
    return first
