"""The container toolkit's config.toml."""

from msgspec import Struct

from gpuvalidate.node.access.facts import Malformed, fact
from gpuvalidate.node.access.formats import parse_toml
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.engines.engine import mistyped, setting, table, texts

MODES = ("auto", "legacy", "cdi", "jit-cdi", "csv")
ACCEPT_VARIABLE = "accept-nvidia-visible-devices-envvar-when-unprivileged"
ACCEPT_MOUNTS = "accept-nvidia-visible-devices-as-volume-mounts"


class ToolkitConfig(Struct, frozen=True):
    path: str
    error: str = ""
    root: str = ""
    cli: str = ""
    hook: str = ""
    ldconfig: str = ""
    ldconfig_from_container: bool = False
    no_cgroups: bool = False
    mode: str = "auto"
    runtimes: list[str] = []
    cdi_kind: str = "nvidia.com/gpu"
    cdi_folders: list[str] = []
    accepts_variable: bool = True
    accepts_mounts: bool = False
    hook_checks_mode: bool | None = None  # it then works only in legacy mode. None where a capture does not say


@fact
def toolkit_config(root: Root, path: str) -> ToolkitConfig:
    """The settings that bear on injection. An absent file gives the defaults, as it does for the toolkit."""
    try:
        content = parse_toml(root.text(path) or "", path)
    except Malformed as error:
        return ToolkitConfig(path, str(error))
    cli, runtime = table(content, "nvidia-container-cli"), table(content, "nvidia-container-runtime")
    if wrong := mistyped(cli, {"no-cgroups": bool, "load-kmods": bool}):
        return ToolkitConfig(path, f"{path}: {' and '.join(wrong)} must be true or false, without quotes")
    return ToolkitConfig(
        path,
        root=setting(cli, "root", ""),
        cli=setting(cli, "path", ""),
        hook=setting(content, "nvidia-container-runtime-hook/path", ""),
        ldconfig=setting(cli, "ldconfig", ""),
        ldconfig_from_container=setting(content, "features/allow-ldconfig-from-container", False),
        no_cgroups=setting(cli, "no-cgroups", False),
        mode=setting(runtime, "mode", "auto"),
        runtimes=texts(runtime, "runtimes") or ["docker-runc", "runc", "crun"],
        cdi_kind=setting(runtime, "modes/cdi/default-kind", "nvidia.com/gpu"),
        cdi_folders=texts(runtime, "modes/cdi/spec-dirs"),
        accepts_variable=setting(content, ACCEPT_VARIABLE, True),
        accepts_mounts=setting(content, ACCEPT_MOUNTS, False),
        hook_checks_mode=not setting(content, "nvidia-container-runtime-hook/skip-mode-detection", False),
    )
