"""nvidia runtimes that were written for containerd where it does not read them."""

import contextlib
import posixpath
import shlex
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.engines.bundles import BUNDLES, MICROK8S_STOCK_RUNTIME, PLAIN
from gpuvalidate.node.engines.containerd_config import (
    CRI_TABLES,
    CRI_V2,
    CRI_V3,
    ConfigFile,
    ContainerdConfig,
    load_file,
)
from gpuvalidate.node.engines.containerd_refusals import keep_runc, short_names
from gpuvalidate.node.engines.engine import Engine, Unused, known_matches, setting, table


def unused_runtimes(root: Root, engine: Engine, config: ContainerdConfig) -> list[Unused]:
    """For an engine that has no nvidia runtime: each place that defines one in vain."""
    overruled = [_overruled(config, file, name) for file in config.files for name in _tables_with_nvidia(file)]
    found = [*overruled, *_never_read(root, engine, config)]
    return [replace(unused, remedy=unused.remedy + keep_runc(config)) for unused in found]


def runtime_program(entry: Any) -> str:
    """The program that a runtime's table names, under the key of any shim. Empty where it names none."""
    for key in ("options/BinaryName", "options/Runtime", "runtime_engine"):
        if program := setting(entry, key, ""):
            return program
    return ""


def _tables_with_nvidia(file: ConfigFile) -> list[str]:
    """Return the names of this file's CRI tables that define an nvidia runtime."""
    found = []
    for name in CRI_TABLES:
        entries = table(file.cri(name), "containerd/runtimes")
        programs = [runtime_program(entry) for key, entry in entries.items() if not _is_stock(file, key)]
        if any("nvidia" in program for program in programs):
            found.append(name)
    return found


def _is_stock(file: ConfigFile, runtime: str) -> bool:
    """Whether this is the runtime that MicroK8s always defines."""
    return runtime == MICROK8S_STOCK_RUNTIME and "/microk8s/" in file.path


def _overruled(config: ContainerdConfig, file: ConfigFile, name: str) -> Unused:
    """Why a runtime in this table, of a file that containerd does read, has no effect."""
    read, path = config.tables_read(file), shlex.quote(file.path)
    if name not in read:
        why = f'it is under plugins."{name}", but with {_deciding_version(config, file)} containerd reads "{read[-1]}"'
        return Unused(file.path, why, _remedy_for_table(config, file, name))
    if config.release < (2,):
        last = [other.path for other in config.files if name in other.plugins][-1]
        if last != file.path:
            why = f'the import {last} replaces the whole plugins."{name}" table, as containerd 1 merges no keys'
            remedy = f'Move the settings under plugins."{name}" from {shlex.quote(last)} into {path}'
            return Unused(file.path, why, remedy)
    elif name != CRI_V3 and any(table(other.cri(CRI_V3), "containerd/runtimes") for other in config.files):
        why = f'the runtimes under plugins."{CRI_V3}" replace all of those under plugins."{name}"'
        return Unused(file.path, why, _move(file, name, CRI_V3))
    why = "a later file sets another program for it, or a key is in a case that containerd does not read"
    return Unused(file.path, why, f"Keep one definition of the runtime, in {path}, with the key BinaryName")


def _deciding_version(config: ContainerdConfig, file: ConfigFile) -> str:
    """Such as "version = 3 in FILE": the line that chooses which table is read."""
    if config.release >= (2, 3):
        return f"version = {file.version}"
    stating = [other for other in config.files if other.version == config.version]
    if stating:
        return f"version = {config.version} in {stating[-1].path}"
    if file.version:
        return f"version = {file.version}"
    return "no version line"


def _remedy_for_table(config: ContainerdConfig, file: ConfigFile, name: str) -> str:
    """Return the change that makes containerd read the runtime in this table."""
    no_versions = not any(other.version for other in config.files)
    if name == CRI_V2 and no_versions and not any(short_names(other) for other in config.files):
        return f"Add version = 2 as the first line of {shlex.quote(config.files[0].path)}"
    return _move(file, name, config.tables_read(file)[-1])


def _move(file: ConfigFile, source: str, target: str) -> str:
    """Return the change that moves a file's runtimes from one plugin's table to another's."""
    return f'In {shlex.quote(file.path)}, move plugins."{source}".containerd to plugins."{target}".containerd'


def _never_read(root: Root, engine: Engine, config: ContainerdConfig) -> Iterator[Unused]:
    """Yield the nvidia runtimes in config files that this containerd does not read."""
    folders = [posixpath.dirname(engine.config), posixpath.dirname(PLAIN.config)]
    drop_ins = [path for folder in folders for path in known_matches(root, f"{folder}/*.d/*")]
    main_files = [layout.config for layout in (PLAIN, *BUNDLES.values())]
    for path in dict.fromkeys([*drop_ins, *main_files]):
        file = _unread_file(root, path, config)
        if not file or not _tables_with_nvidia(file):
            continue
        main = shlex.quote(engine.config)
        remedy = f'Copy its nvidia runtime into {main}, under plugins."{_table_of_main_file(config)}".containerd'
        if path in main_files:
            yield Unused(path, f"the running containerd reads {engine.config} instead", remedy)
            continue
        if _safe_to_import(config, file):
            remedy = f'Add "{path}" to imports in {main}'
        yield Unused(path, f"{engine.config} never imports it", remedy)


def _unread_file(root: Root, path: str, config: ContainerdConfig) -> ConfigFile | None:
    """The config at this path, unless containerd reads it already or it does not parse."""
    with contextlib.suppress(Unreadable):
        entry = root.stat(path)
        read = [root.stat(file.path) for file in config.files]
        if entry and entry.kind == "file" and entry not in read and path.endswith((".toml", ".conf")):
            return load_file(root, path, (1,))
    return None


def _table_of_main_file(config: ContainerdConfig) -> str:
    """Return the name of the CRI table that containerd reads in its main file."""
    if config.files:
        return config.tables_read(config.files[0])[-1]
    return config.tables_read(ConfigFile("", 0, {}))[-1]


def _safe_to_import(config: ContainerdConfig, file: ConfigFile) -> bool:
    """Whether importing the file brings its runtime in, and hides none of the node's other settings."""
    if not config.files or file.version != config.version:
        return False
    name = _table_of_main_file(config)
    replaces_a_table = config.release < (2,) and any(other.cri(name) for other in config.files)
    return name in _tables_with_nvidia(file) and not replaces_a_table
