"""Why containerd, or k0s before it, refuses a config that parses."""

import shlex
from collections.abc import Iterator
from typing import NamedTuple

from gpuvalidate.node.engines.bundles import K0S_DROP_INS
from gpuvalidate.node.engines.containerd_config import CRI_TABLES, CRI_V1, CRI_V2, CRI_V3, ConfigFile, ContainerdConfig
from gpuvalidate.node.engines.engine import table, texts


class Refusal(NamedTuple):
    file: str
    reason: str
    remedy: str


def refusals(config: ContainerdConfig, by_k0s: bool) -> list[Refusal]:
    """Every reason at once, so that one round of changes is enough."""
    found = [*_version_too_new(config), *_drop_in_too_new(config), *_short_plugin_names(config)]
    if by_k0s and config.release >= (2,):
        found += _old_k0s_drop_ins(config)
    return found


def _newest_version(config: ContainerdConfig) -> int | None:
    """The highest config version that the release takes. None where it takes any, or is newer than we know."""
    release = config.release
    if release < (1, 6, 32) or (1, 7) <= release < (1, 7, 17) or release >= (2, 4):
        return None
    if release < (2,):
        return 2
    if release < (2, 3):
        return 3
    return 4


def _version_too_new(config: ContainerdConfig) -> Iterator[Refusal]:
    """Yield a refusal for each file whose config version this containerd does not know."""
    newest = _newest_version(config)
    if not newest or config.version <= newest:
        return
    release = ".".join(map(str, config.release))
    for file in config.files:
        if file.version > newest:
            reason = f"{file.path}: version = {file.version}, but containerd {release} reads at most version {newest}"
            yield Refusal(file.path, reason, _rewrite(file, newest) + keep_runc(config))


def _drop_in_too_new(config: ContainerdConfig) -> Iterator[Refusal]:
    """Yield a refusal for each import of a newer config version than the main file, where that is refused."""
    stating = [file for file in config.files if file.version]
    if not (2, 3) <= config.release < (2, 3, 5) or not stating:
        return
    main = stating[0]
    for file in stating[1:]:
        if file.version > main.version:
            reason = (
                f"{file.path}: version = {file.version} is newer than version = {main.version} in {main.path},"
                " which containerd 2.3.0 to 2.3.4 refuse in a drop-in"
            )
            yield Refusal(file.path, reason, _rewrite(file, main.version))


def _rewrite(file: ConfigFile, version: int) -> str:
    """How to turn the file into one of an older config version."""
    remedy = f"Set version = {version} in {shlex.quote(file.path)}"
    new_tables = [f'plugins."{name}"' for name in file.plugins if name.startswith("io.containerd.cri.v1.")]
    if version < 3 and new_tables:
        return f'{remedy}, and move the settings of {" and ".join(new_tables)} to plugins."{CRI_V2}"'
    return remedy


def keep_runc(config: ContainerdConfig) -> str:
    """The end of a remedy that brings a runtime in. In containerd 1, that displaces the built-in runc."""
    defined = [table(file.cri(name), "containerd/runtimes") for file in config.files for name in CRI_TABLES]
    if config.release >= (2,) or any("runc" in runtimes for runtimes in defined):
        return ""
    return ". Define the runtime runc there too, unless it is: containerd 1 drops its built-in one beside any other"


def short_names(file: ConfigFile) -> list[str]:
    """The plugins that the file names as config version 1 does, such as cri."""
    return [name for name in [*file.plugins, *texts(file.content, "disabled_plugins")] if name.count(".") < 3]


def _short_plugin_names(config: ContainerdConfig) -> Iterator[Refusal]:
    """Yield a refusal for each file with a short plugin name.

    containerd 1 wants full names everywhere from version 2 on. containerd 2 only checks disabled_plugins.
    """
    for file in config.files:
        names = []
        if config.release < (2,) and config.version >= 2:
            names = short_names(file)
        elif config.release >= (2,) and file.version >= 2:
            names = [name for name in texts(file.content, "disabled_plugins") if "." not in name]
        if names:
            listed = ", ".join(f'"{name[:40]}"' for name in names[:20])
            yield Refusal(
                file.path,
                f"{file.path}: version = {config.version} needs full plugin names, not {listed}",
                f'Write each plugin\'s full name in {shlex.quote(file.path)}, such as "{CRI_V2}" for "{CRI_V1}"',
            )


def _old_k0s_drop_ins(config: ContainerdConfig) -> Iterator[Refusal]:
    """Yield a refusal for each drop-in in a form that k0s 1.36 no longer takes."""
    for file in config.files:
        if file.path.startswith(f"{K0S_DROP_INS}/") and (file.version not in (0, 3) or CRI_V2 in file.plugins):
            yield Refusal(
                file.path,
                f'{file.path}: k0s 1.36 and later take only drop-ins of version = 3, without plugins."{CRI_V2}"',
                f'Set version = 3 in {shlex.quote(file.path)}, and move its runtimes to plugins."{CRI_V3}"',
            )
