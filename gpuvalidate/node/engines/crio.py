"""CRI-O's config: crio.conf, its drop-ins and its flags."""

import shlex
from typing import Any

from gpuvalidate.node.access.facts import Malformed, fact
from gpuvalidate.node.access.formats import parse_toml
from gpuvalidate.node.access.root import Root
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
from gpuvalidate.node.engines.oci_hooks import add_hooks
from gpuvalidate.node.system.processes import Process, flag_values, last_flag_value

CONFIG, DROP_INS = "/etc/crio/crio.conf", "/etc/crio/crio.conf.d"


@fact
def crio_engine(root: Root, process: Process | None) -> Engine:
    """This CRI-O, or without a process the installed one."""
    arguments = arguments_of(root, process)
    path = last_flag_value(arguments, "--config", "-c", default=CONFIG)
    folder = last_flag_value(arguments, "--config-dir", "-d", default=DROP_INS)
    engine = Engine("CRI-O", path, "systemctl restart crio", cdi=True, systemd_cgroup=True)
    engine.runtimes = {name: Runtime(name, name, "built in") for name in ("runc", "crun")}
    describe_process(root, engine, process, "crio", "crio")
    with reading_config(engine):
        settings = _read_files(root, engine, folder)
        _apply(engine, settings, arguments)
        _require_conmon(root, engine, settings)
        add_hooks(root, engine, flag_values(arguments, "--hooks-dir") or texts(settings, "hooks_dir"))
    return engine


def _read_files(root: Root, engine: Engine, folder: str) -> dict[str, Any]:
    """Add each file's runtimes to the engine, and return the merged crio.runtime table."""
    paths = [engine.config]
    if folder:
        paths += root.glob(f"{folder}/*")  # CRI-O reads every file there, whatever its name
    merged: dict[str, Any] = {}
    for path in paths:
        entry = root.stat(path)
        if not entry or entry.kind == "directory":
            continue
        engine.files.append(path)
        settings = table(parse_toml(root.text(path) or "", path), "crio/runtime")
        for name, handler in table(settings, "runtimes").items():
            engine.runtimes[name] = Runtime(name, setting(handler, "runtime_path", "") or name, path)
        runtimes = table(merged, "runtimes") | table(settings, "runtimes")
        merged |= {key: value for key, value in settings.items() if value}
        merged["runtimes"] = runtimes
    return merged


def _apply(engine: Engine, settings: dict[str, Any], arguments: list[str]) -> None:
    """Fill in the engine's default runtime, cgroup driver and CDI directories. A flag overrides the files."""
    runtime = setting(settings, "default_runtime", engine.default)
    manager = setting(settings, "cgroup_manager", "systemd")
    engine.default = last_flag_value(arguments, "--default-runtime", default=runtime)
    engine.systemd_cgroup = last_flag_value(arguments, "--cgroup-manager", default=manager) == "systemd"
    engine.cdi_folders = texts(settings, "cdi_spec_dirs") or engine.cdi_folders


def _require_conmon(root: Root, engine: Engine, settings: dict[str, Any]) -> None:
    """Raise Malformed for an nvidia runtime whose monitor CRI-O cannot find: it does not start then."""
    for runtime in engine.nvidia_runtimes:
        monitor = setting(table(settings, "runtimes").get(runtime.name), "monitor_path", "")
        if engine.lacks(root, monitor or setting(settings, "conmon", "conmon")):
            source = shlex.quote(runtime.source)
            engine.remedy = f"Set monitor_path of runtime {runtime.name} in {source} to conmon's path, or install it"
            raise Malformed(
                f"{runtime.source}: runtime {runtime.name} has no monitor_path that leads to conmon", runtime.source
            )
