"""containerd, on its own or as a Kubernetes distribution bundles it."""

import copy
from typing import Any

from gpuvalidate.node.access.facts import Unreadable, fact
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.engines.bundles import BUNDLES, MICROK8S_STOCK_RUNTIME, PLAIN, RANCHER, bundle_of, default_config
from gpuvalidate.node.engines.containerd_config import (
    CRI_TABLES,
    DISTINCT_RELEASES,
    ContainerdConfig,
    Release,
    load_config,
)
from gpuvalidate.node.engines.containerd_refusals import refusals
from gpuvalidate.node.engines.containerd_unused import runtime_program, unused_runtimes
from gpuvalidate.node.engines.engine import (
    Engine,
    Runtime,
    arguments_of,
    describe_process,
    reading_config,
    setting,
    table,
    texts,
)
from gpuvalidate.node.system.machine import version_key
from gpuvalidate.node.system.processes import Process, last_flag_value

CDI_SINCE = (1, 7)
RUNC_V1, RUNC_V2, LINUX_V1 = "io.containerd.runc.v1", "io.containerd.runc.v2", "io.containerd.runtime.v1.linux"


@fact
def containerd_engine(root: Root, process: Process | None) -> Engine | None:
    """This containerd, or without a process the installed one. None for the one that dockerd runs for itself."""
    arguments = arguments_of(root, process)
    config = last_flag_value(arguments, "--config", "-config", "-c")
    if "docker/containerd/" in config:
        return None
    flavour = bundle_of(root, process, config) if process else ""
    layout = BUNDLES.get(flavour, PLAIN)
    engine = Engine("containerd", config or default_config(root, flavour, process), layout.restart, flavour)
    engine.socket = last_flag_value(arguments, "--address", "-address", "-a")
    describe_process(root, engine, process, "containerd", "containerd")
    if engine.version:
        engine = as_read_by(root, engine, version_key(engine.version))
    else:
        engine = _as_read_by_any_release(root, engine)
    engine.socket = engine.socket or layout.socket
    return engine


def as_read_by(root: Root, described: Engine, release: Release) -> Engine:
    """A copy of the engine, with its config filled in as that release of containerd reads it."""
    engine = copy.deepcopy(described)
    with reading_config(engine):
        config = load_config(root, engine.config, release)
        if engine.flavour in RANCHER and not config.files:
            raise Unreadable(f"cannot find the config that {engine.flavour} wrote: there is no {engine.config}")
        _add_files(engine, config)
        _add_runtimes(root, engine, config)
        _add_cdi(engine, config)
        if not engine.nvidia_runtimes:
            engine.unused = unused_runtimes(root, engine, config)
    return engine


def _as_read_by_any_release(root: Root, described: Engine) -> Engine:
    """The newest release's reading, if all releases agree on what matters. Otherwise the engine is unreadable."""
    readings = [as_read_by(root, described, release) for release in DISTINCT_RELEASES]
    if all(_essentials(reading) == _essentials(readings[0]) for reading in readings):
        return readings[-1]
    described.files = readings[-1].files
    described.unreadable = (
        f"cannot tell the version of {described.title} from `{described.program or 'containerd'} --version`,"
        f" and its releases read {described.config} in different ways"
    )
    return described


def _essentials(engine: Engine) -> list[object]:
    """What decides whether the engine starts, and gives a container an nvidia runtime."""
    runtimes = [(runtime.name, runtime.program, runtime.flaw) for runtime in engine.nvidia_runtimes]
    has_default = engine.default in engine.runtimes
    return [bool(engine.rejected), bool(engine.disabled), engine.unreadable, engine.default, has_default, runtimes]


def _add_files(engine: Engine, config: ContainerdConfig) -> None:
    """Fill in the files that the engine reads, any reason to refuse them, and its socket."""
    engine.files = [file.path for file in config.files]
    engine.config_version = config.version
    # A k0s that writes version = 2 is from before 1.36, whichever containerd release we try.
    newer_k0s = engine.flavour == "k0s" and (bool(engine.version) or config.version >= 3)
    refused = refusals(config, by_k0s=newer_k0s)
    engine.rejected = "\n".join(refusal.reason for refusal in refused)
    engine.remedy = ". ".join(refusal.remedy for refusal in refused)
    if file := config.disables_cri():
        engine.disabled = f"{file.path}: disabled_plugins lists cri"
        engine.faulty_file = file.path
    if refused:
        engine.faulty_file = refused[0].file
    for file in reversed(config.files):
        address = setting(file.plugins, "io.containerd.server.v1.grpc/address", "")
        engine.socket = engine.socket or address or setting(file.content, "grpc/address", "")


def _add_runtimes(root: Root, engine: Engine, config: ContainerdConfig) -> None:
    """Fill in the engine's runtimes, its default one and its cgroup driver."""
    cri = config.cri()
    engine.default = setting(cri, "containerd/default_runtime_name", "runc")
    entries = dict(table(cri, "containerd/runtimes"))
    if config.release >= (2,) or not entries:  # in containerd 1, any runtime in the config displaces the built-in one
        entries.setdefault("runc", {"runtime_type": RUNC_V2})
    if config.release < (2,) and setting(cri, "containerd/default_runtime/runtime_type", ""):
        engine.default = "default"
        entries["default"] = table(cri, "containerd/default_runtime")
    for name, entry in entries.items():
        engine.runtimes[name] = Runtime(
            name,
            program=runtime_program(entry),
            source=_defining_file(config, name) or engine.config,
            systemd_cgroup=setting(entry, "options/SystemdCgroup", setting(cri, "systemd_cgroup", False)),
            flaw=_why_runtime_cannot_start(root, engine, entry, config.release),
            shim=_shim(entry),
        )
    _drop_stock_runtime(root, engine)
    _add_runtime_of_first_shim(engine, config)
    chosen = [runtime for runtime in engine.runtimes.values() if runtime.name == engine.default]
    engine.systemd_cgroup = any(runtime.systemd_cgroup for runtime in engine.nvidia_runtimes or chosen)


def _defining_file(config: ContainerdConfig, runtime: str) -> str | None:
    """Return the path of the last file that defines this runtime."""
    for file in config.files[::-1]:
        if any(runtime in table(file.cri(name), "containerd/runtimes") for name in CRI_TABLES):
            return file.path
    return None


def _shim(entry: Any) -> str:
    """The shim of a runtime's table: io.containerd.runc.v2 gives containerd-shim-runc-v2."""
    kind = setting(entry, "runtime_path", "") or setting(entry, "runtime_type", "") or RUNC_V2
    if kind == LINUX_V1:
        return "containerd-shim"
    if kind.startswith("/"):
        return kind
    return "-".join(["containerd-shim", *kind.split(".")[-2:]])


def _why_runtime_cannot_start(root: Root, engine: Engine, entry: Any, release: Release) -> str:
    """Return why this runtime's runtime_type does not work in that release, or ""."""
    kind = setting(entry, "runtime_type", "")
    if release < (2,) and not kind:
        return "has no runtime_type"
    shim_is_gone = kind == LINUX_V1 or (kind == RUNC_V1 and not engine.locate(root, _shim(entry)))
    if release >= (2,) and shim_is_gone:
        return f"has runtime_type {kind}, whose shim containerd 2.0 removed"
    return ""


def _drop_stock_runtime(root: Root, engine: Engine) -> None:
    """Forget the nvidia runtime that MicroK8s always defines, also without a toolkit, unless it is in use."""
    stock = engine.runtimes.get(MICROK8S_STOCK_RUNTIME)
    if engine.flavour != "microk8s" or not stock or stock.name == engine.default:
        return
    if len(engine.nvidia_runtimes) > 1 or not engine.locate(root, stock.program):
        del engine.runtimes[stock.name]


def _add_runtime_of_first_shim(engine: Engine, config: ContainerdConfig) -> None:
    """Add the runtime that the oldest setups name in plugins.linux, for all containers."""
    if engine.nvidia_runtimes or not config.files or config.release >= (2,):
        return
    if program := setting(config.files[0].plugins, "linux/runtime", ""):
        engine.runtimes[engine.default] = Runtime(engine.default, program, engine.config)


def _add_cdi(engine: Engine, config: ContainerdConfig) -> None:
    """Fill in whether the engine takes CDI devices, and from which directories."""
    cri = config.cri()
    engine.cdi_asked = setting(cri, "enable_cdi", False)
    engine.cdi = config.release >= CDI_SINCE and setting(cri, "enable_cdi", config.release >= (2,))
    engine.cdi_folders = texts(cri, "cdi_spec_dirs") or engine.cdi_folders
