"""Podman's config for root: containers.conf and its drop-ins."""

from typing import Any

from gpuvalidate.node.access.facts import Malformed, fact
from gpuvalidate.node.access.formats import parse_toml
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.engines.engine import (
    Engine,
    Runtime,
    describe_process,
    mistyped,
    reading_config,
    setting,
    table,
    texts,
)
from gpuvalidate.node.engines.oci_hooks import add_hooks

VENDOR_CONFIG, CONFIG = "/usr/share/containers/containers.conf", "/etc/containers/containers.conf"
TYPES: dict[str, type] = {"runtime": str, "cgroup_manager": str, "hooks_dir": list}


@fact
def podman_engine(root: Root) -> Engine:
    """The installed Podman, which has no daemon."""
    engine = Engine("Podman", CONFIG, "", cdi=True, systemd_cgroup=bool(root.stat("/run/systemd/system")))
    describe_process(root, engine, None, "podman", "podman")
    if engine.locate(root, "crun"):
        engine.default = "crun"
    hooks_dir: list[str] = []
    with reading_config(engine):
        for path in [VENDOR_CONFIG, CONFIG, *root.glob(f"{CONFIG}.d/*.conf")]:
            settings = table(parse_toml(root.text(path) or "", path), "engine")
            _apply(root, engine, settings, path)
            hooks_dir = _next_list(hooks_dir, settings, "hooks_dir")
        engine.runtimes.setdefault(engine.default, Runtime(engine.default, engine.default, engine.config))
        add_hooks(root, engine, hooks_dir)
    return engine


def _apply(root: Root, engine: Engine, settings: dict[str, Any], path: str) -> None:
    """Change the engine as one more config file says. Raises Malformed."""
    if wrong := mistyped(settings, TYPES):
        raise Malformed(f"{path}: the value of {' and '.join(wrong)} has the wrong type", path)
    runtimes = table(settings, "runtimes")
    for name in runtimes:
        if programs := texts(runtimes, name):
            program = next((program for program in programs if engine.locate(root, program)), programs[0])
            engine.runtimes[name] = Runtime(name, program, path)
    if default := setting(settings, "runtime", ""):
        engine.default, engine.config = default, path
    if manager := setting(settings, "cgroup_manager", ""):
        engine.systemd_cgroup = manager == "systemd"
    engine.cdi_folders = _next_list(engine.cdi_folders, settings, "cdi_spec_dirs")


def _next_list(so_far: list[str], settings: dict[str, Any], key: str) -> list[str]:
    """A list after one more file. That replaces it, unless it holds the item {append = true}."""
    items: list[Any] = setting(settings, key, [])
    if {"append": True} in items:
        return so_far + texts(settings, key)
    return texts(settings, key) or so_far
