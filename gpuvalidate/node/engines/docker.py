"""Docker's config, as dockerd reads it: daemon.json and its flags."""

import codecs
import contextlib
import re
import shlex
from collections.abc import Iterator
from typing import Any

from gpuvalidate.node.access.facts import Malformed, Unreadable, fact
from gpuvalidate.node.access.formats import parse_json
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.engines.engine import (
    Engine,
    Runtime,
    Unused,
    arguments_of,
    cgroup_v2,
    describe_process,
    known_matches,
    mistyped,
    reading_config,
    setting,
    table,
    texts,
)
from gpuvalidate.node.system.machine import UNIT_FOLDERS, version_key
from gpuvalidate.node.system.processes import Process, flag_values, last_flag_value
from gpuvalidate.text import decode

CONFIG, SOCKET = "/etc/docker/daemon.json", "/run/docker.sock"
SNAP_RUNC = "/snap/docker/current/bin/runc"
READS_BOM_SINCE, CDI_SINCE, CDI_BY_DEFAULT_SINCE = (23,), (25,), (28, 2)
TYPES: dict[str, type] = {
    "runtimes": dict,
    "default-runtime": str,
    "exec-opts": list,
    "cdi-spec-dirs": list,
    "hosts": list,
    "features": dict,
    "features/cdi": bool,
}
RUNTIME_TYPES: dict[str, type] = {"path": str, "runtimeArgs": list, "runtimeType": str, "options": dict}
# dockerd refuses a key of the file beside one of these flags. Runtimes may come from both.
FLAGS = {
    "default-runtime": ("--default-runtime",),
    "exec-opts": ("--exec-opt",),
    "cdi-spec-dirs": ("--cdi-spec-dir",),
    "hosts": ("-H", "--host"),
}


@fact
def docker_engine(root: Root, process: Process | None) -> Engine:
    """This dockerd, or without a process the installed one."""
    arguments = arguments_of(root, process)
    path = last_flag_value(arguments, "--config-file", default=CONFIG)
    engine = Engine("Docker", path, "systemctl restart docker")
    if path.startswith("/var/snap/") or (process and (process.program or "").startswith("/snap/")):
        engine.flavour, engine.restart = "snap", "snap restart docker"
    describe_process(root, engine, process, "dockerd", "Docker")
    with reading_config(engine):
        config = _load(root, engine)
        engine.rejected = "\n".join(f"{path}: {reason}" for reason in refusals(config, arguments))
        if engine.rejected:
            engine.faulty_file = path
        _add_runtimes(engine, config, arguments)
        _add_cdi(engine, config, arguments)
        engine.systemd_cgroup = _uses_systemd_cgroups(root, config, arguments)
    if path != CONFIG:
        engine.unused = _unused_runtime(root, path)
    return engine


@fact
def starts_on_demand(root: Root) -> bool:
    """Whether systemd listens on Docker's socket, and starts dockerd for the first client."""
    units = [path for folder in UNIT_FOLDERS for path in known_matches(root, f"{folder}/*.wants/docker.socket")]
    has_unit = bool(units) or any(root.known_to_exist(f"{folder}/docker.socket") for folder in UNIT_FOLDERS)
    if not has_unit or not root.known_to_exist(SOCKET):
        return False
    # The socket's file outlives a stopped docker.socket.
    with contextlib.suppress(Unreadable):
        if sockets := root.text("/proc/1/net/unix"):
            return bool(re.search(r"/run/docker\.sock$", sockets, re.MULTILINE))
    return True


def _load(root: Root, engine: Engine) -> dict[str, Any]:
    """Return the parsed daemon.json, and add it to the engine's files. Raises Malformed."""
    path = engine.config
    data = root.read(path)
    if data is None:
        return {}
    engine.files.append(path)
    has_bom = data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if has_bom and engine.version and version_key(engine.version) < READS_BOM_SINCE:
        raise Malformed(f"{path}:1: line 1 starts with a byte order mark (BOM), which Docker before 23.0 rejects", path)
    config = parse_json(decode(data).rstrip() or "{}", path)
    if not isinstance(config, dict | None):
        raise Malformed(f"{path}:1: not a JSON object", path)
    return config or {}


def refusals(config: dict[str, Any], arguments: list[str]) -> Iterator[str]:
    """Every reason that dockerd, with these arguments, has to refuse the settings that bear on GPUs."""
    spellings = {_without_style(key): key for key in TYPES}
    for written in config:
        meant = spellings.get(_without_style(written), written)
        if meant != written:
            yield f'"{written}" matches no configuration option; it is spelled "{meant}"'
    for key in mistyped(config, TYPES):
        yield f'"{key}" has a value of the wrong type'
    for key, flags in FLAGS.items():
        if key in config and flag_values(arguments, *flags):
            yield f'"{key}" is set both here and by dockerd\'s flag {flags[0]}'
    for name, entry in table(config, "runtimes").items():
        if not isinstance(entry, dict | None) or mistyped(entry or {}, RUNTIME_TYPES):
            yield f'the runtime "{name[:40]}" has a value of the wrong type'


def _without_style(key: str) -> str:
    """The key without case, separators and plural, so that its common misspellings are equal."""
    return key.lower().replace("_", "").replace("-", "").removesuffix("s")


def _add_runtimes(engine: Engine, config: dict[str, Any], arguments: list[str]) -> None:
    """Fill in the engine's runtimes and its default one."""
    engine.runtimes = {name: Runtime(name, "runc", "built in") for name in ("runc", "io.containerd.runc.v2")}
    for value in flag_values(arguments, "--add-runtime"):
        name, _, program = value.partition("=")
        engine.runtimes[name] = Runtime(name, program, "dockerd --add-runtime")
    for name, entry in table(config, "runtimes").items():
        program = setting(entry, "path", "") or setting(entry, "options/BinaryName", "")
        engine.runtimes[name] = Runtime(name, program, engine.config)
    engine.default = last_flag_value(
        arguments, "--default-runtime", default=setting(config, "default-runtime", "") or "runc"
    )
    if engine.default.count(".") >= 2:  # a shim's name needs no entry
        engine.runtimes.setdefault(engine.default, Runtime(engine.default, "", "built in"))


def _uses_systemd_cgroups(root: Root, config: dict[str, Any], arguments: list[str]) -> bool:
    for option in reversed(texts(config, "exec-opts") + flag_values(arguments, "--exec-opt")):
        key, _, driver = option.replace(" ", "").partition("=")
        if key.lower() == "native.cgroupdriver":
            return driver == "systemd"
    return cgroup_v2(root) and bool(root.stat("/run/systemd/system"))


def _add_cdi(engine: Engine, config: dict[str, Any], arguments: list[str]) -> None:
    """Fill in whether the engine takes CDI devices. An unknown version counts as the newest."""
    version = version_key(engine.version) or CDI_BY_DEFAULT_SINCE
    features = flag_values(arguments, "--feature")
    engine.cdi_asked = setting(config, "features/cdi", "cdi" in features or "cdi=true" in features)
    allowed = setting(config, "features/cdi", "cdi=false" not in features)
    engine.cdi = version >= CDI_SINCE and (engine.cdi_asked or (allowed and version >= CDI_BY_DEFAULT_SINCE))
    engine.cdi_folders = (
        texts(config, "cdi-spec-dirs") or flag_values(arguments, "--cdi-spec-dir") or engine.cdi_folders
    )


def _unused_runtime(root: Root, config_in_use: str) -> list[Unused]:
    """The nvidia runtime in the usual file, for a dockerd that reads another."""
    with contextlib.suppress(Unreadable):
        usual = parse_json(root.text(CONFIG) or "{}", CONFIG)
        if "nvidia" in table(usual, "runtimes"):
            remedy = f"Copy its runtime settings to {shlex.quote(config_in_use)}"
            is_default = setting(usual, "default-runtime", "") == "nvidia"
            return [Unused(CONFIG, f"dockerd reads {config_in_use} instead", remedy, is_default)]
    return []
