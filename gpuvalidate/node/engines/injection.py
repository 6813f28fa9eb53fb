"""The ways by which a GPU gets into a container on this node."""

import contextlib
import posixpath
from functools import cached_property

from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.access.optional import if_known, if_recorded
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.engines.cdi import GPU_KIND, MANAGEMENT_KIND, PLUGIN_KIND, Spec, find_specs
from gpuvalidate.node.engines.discovery import find_engines
from gpuvalidate.node.engines.engine import CDI_FOLDERS, Engine
from gpuvalidate.node.engines.gpu_operator import dra_driver_runs, operator_runs
from gpuvalidate.node.engines.toolkit import (
    CDI_HOOK,
    HOOK,
    OLD_HOOK,
    RUNTIME_PROGRAM,
    Toolkit,
    find_toolkit,
    toolkit_version,
)
from gpuvalidate.node.engines.toolkit_config import ToolkitConfig, toolkit_config
from gpuvalidate.node.kubernetes.kubelet_config import plugin_options
from gpuvalidate.node.system.machine import platform, version_key

JIT_CDI_SINCE = (1, 18)
DOCKER_GPUS_BY_CDI_SINCE = (29, 2)
NRI_SOCKET = "/var/run/nri/nri.sock"

_recorded_program = if_recorded(otherwise=None)(Engine.locate)


@if_recorded(otherwise=True)
def may_have_specs(node: Root) -> bool:
    """Whether the usual directories hold an NVIDIA CDI spec."""
    return bool(find_specs(node, CDI_FOLDERS))


class Injection:
    """The node's engines and toolkit, and how each engine gets GPUs from that toolkit or from CDI specs."""

    def __init__(self, node: Root, engines: list[Engine], toolkit: Toolkit | None) -> None:
        self.node = node
        self.toolkit = toolkit
        self.all_engines = engines
        self.serving = [engine for engine in engines if engine.serves]
        self.engines = [engine for engine in self.serving if engine.understood]

    @cached_property
    def version(self) -> str | None:
        """The toolkit's version."""
        if not self.toolkit:
            return None
        return toolkit_version(self.node, self.toolkit)

    @cached_property
    def config(self) -> ToolkitConfig | None:
        """The toolkit's config."""
        if not self.toolkit:
            return None
        return toolkit_config(self.node, self.toolkit.config)

    @property
    def from_operator(self) -> bool:
        return bool(self.toolkit and self.toolkit.from_operator)

    @property
    def hook_refuses(self) -> bool:
        """Whether the toolkit's mode makes the hook fail when an engine calls it without the nvidia runtime."""
        config = self.config
        if not config or config.hook_checks_mode is False:
            return False
        return config.mode not in ("auto", "legacy")

    def docker_hook(self, engine: Engine) -> str | None:
        """The hook that serves `docker run --gpus`. That needs no runtime entry, only this on the daemon's PATH."""
        if engine.name != "Docker" or engine.flavour == "snap" or self.hook_refuses or self._gpus_flag_by_cdi(engine):
            return None
        return engine.locate(self.node, HOOK) or engine.locate(self.node, OLD_HOOK)

    def _gpus_flag_by_cdi(self, engine: Engine) -> bool:
        """Whether `docker run --gpus` takes a CDI spec, and so never comes to the hook."""
        if engine.name != "Docker" or not engine.cdi or version_key(engine.version) < DOCKER_GPUS_BY_CDI_SINCE:
            return False
        has_spec = any(spec.kind == GPU_KIND for spec in self.specs_for(engine))
        return has_spec and bool(_recorded_program(engine, self.node, CDI_HOOK))

    def mode(self, engine: Engine) -> str | None:
        """How the toolkit injects for this engine. None where the engine does not call the installed toolkit."""
        if not self.config or engine.flavour == "snap":
            return None
        configured = self.config.mode
        if configured == "auto" and platform(self.node) == "tegra":
            configured = "csv"
        runtime = self._runtime_program(engine)
        by_hook = bool(engine.hooks or self.docker_hook(engine)) and not self.hook_refuses
        if by_hook and configured != "csv" and not (runtime and engine.nvidia_default):
            return "legacy"
        if runtime:
            return self._runtime_mode(runtime, configured)
        return None

    def _runtime_program(self, engine: Engine) -> str | None:
        """The nvidia runtime that the engine calls."""
        for runtime in engine.nvidia_runtimes:
            if not engine.lacks(self.node, runtime.program):
                return runtime.program
        # A daemon whose config no longer parses still runs on the old one. A typo must not hide the toolkit's faults.
        if not engine.rejected or engine.runtimes or not self.toolkit or not self.toolkit.program(RUNTIME_PROGRAM):
            return None
        if may_have_specs(self.node):  # then it may have used those
            return None
        return RUNTIME_PROGRAM

    def _runtime_mode(self, program: str, configured: str) -> str:
        """Return the mode that this runtime program works in. A name such as NAME.cdi overrides the config."""
        suffix = posixpath.splitext(program)[1]
        if suffix in (".cdi", ".legacy"):
            return suffix[1:]
        if configured != "auto":
            return configured
        if self.version and version_key(self.version) < JIT_CDI_SINCE:
            return "legacy"
        return "jit-cdi"

    def using(self, *modes: str) -> list[Engine]:
        """The engines that call the toolkit in one of these modes, or in any."""
        found = []
        for engine in self.serving:
            if engine.unreadable or (engine.rejected and not engine.pid):
                continue
            mode = self.mode(engine)
            if mode and (not modes or mode in modes):
                found.append(engine)
        return found

    def specs_for(self, engine: Engine) -> list[Spec]:
        """The CDI specs in the engine's own directories."""
        return find_specs(self.node, engine.cdi_folders)

    def by_nri(self) -> bool:
        """Whether the GPU Operator's NRI plugin can hand the engine CDI devices."""
        return self.from_operator and self.node.known_to_exist(NRI_SOCKET) and operator_runs(self.node)

    def has_cdi(self, engine: Engine) -> bool:
        """Whether the engine can take GPUs from CDI specs. A DRA driver writes one for each claim."""
        if not engine.cdi and not self.by_nri():
            return False
        return bool(self.specs_for(engine)) or dra_driver_runs(self.node)

    def has_own_way(self, engine: Engine) -> bool:
        """Whether the engine has an nvidia runtime or hook, and so works without CDI support of its own."""
        return bool(engine.nvidia_runtimes or (engine.hooks and not self.hook_refuses) or self.docker_hook(engine))

    @cached_property
    def cdi_readers(self) -> list[Engine]:
        """The engines that would follow a CDI spec, if a container asked for it."""
        native = [engine for engine in self.all_engines if engine.cdi and (engine.serves or engine.name == "Podman")]
        return self.using("cdi") + native

    def relies_on(self, kind: str) -> bool:
        """Whether GPU containers on this node get their devices from a spec of this kind."""
        if kind == PLUGIN_KIND:
            return bool(self.cdi_readers) and self._plugin_uses_cdi() is not False
        if self.config and self.using("cdi") and kind == self.config.cdi_kind:
            return True
        if kind == MANAGEMENT_KIND:
            return self.from_operator and not all(map(self.has_own_way, self._engines_with_cdi()))
        return any(map(self._relies_on_cdi, self._engines_with_cdi()))

    def _engines_with_cdi(self) -> list[Engine]:
        """The engines in use that take CDI devices themselves. Podman often comes unasked beside another."""
        return [engine for engine in self.cdi_readers if engine.cdi and (engine.serves or not self.serving)]

    def _relies_on_cdi(self, engine: Engine) -> bool:
        """Whether this engine's GPU containers get their devices through its own CDI support."""
        if not self.has_own_way(engine) or self._gpus_flag_by_cdi(engine):
            return True
        if engine.name == "containerd":
            # From 2.0 on enable_cdi = true is the default, and generated configs spell it out.
            opted_in = engine.cdi_asked and version_key(engine.version) < (2,)
            return opted_in and self._plugin_uses_cdi() is not False
        return engine.cdi_asked

    @if_known(otherwise=None)
    def _plugin_uses_cdi(self) -> bool | None:
        """Whether the device plugin hands out CDI devices. None where we cannot tell."""
        plugin = plugin_options(self.node)
        if plugin and plugin.strategies:
            return any("cdi" in strategy for strategy in plugin.strategies)
        return None

    @cached_property
    def cdi_folders(self) -> list[str]:
        """The directories whose specs count on this node."""
        if self.config and self.using("cdi"):
            return self.config.cdi_folders or list(CDI_FOLDERS)
        if self.cdi_readers:
            return self.cdi_readers[0].cdi_folders
        return list(CDI_FOLDERS)

    @cached_property
    def specs(self) -> list[Spec]:
        """The NVIDIA specs in those directories."""
        return find_specs(self.node, self.cdi_folders)


def toolkit_in_use(node: Root) -> Toolkit | None:
    """The installed toolkit. Of several, the one that a serving engine calls."""
    programs = []
    with contextlib.suppress(Unreadable):
        for engine in find_engines(node):
            if engine.serves and engine.flavour != "snap":
                programs += [engine.locate(node, entry.program) for entry in engine.nvidia_runtimes + engine.hooks]
    return find_toolkit(node, [program for program in programs if program])


def find_injection(node: Root) -> Injection:
    """How this node's engines give a container its GPUs."""
    return Injection(node, find_engines(node), toolkit_in_use(node))
