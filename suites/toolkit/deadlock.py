"""The driver's own container can start while there is no driver."""

import shlex

from gpuvalidate import (
    LIBRARIES,
    MODULE,
    RUNTIME,
    Caution,
    Code,
    Examined,
    Fault,
    Findings,
    NotApplicable,
    Root,
    Settings,
    check,
)
from gpuvalidate.advice.engine_fixes import edit_and_restart
from gpuvalidate.node.driver.layout import DRIVER_CONTAINER_PROGRAMS
from gpuvalidate.node.engines.engine import Engine, Runtime
from gpuvalidate.node.engines.injection import Injection
from gpuvalidate.node.engines.toolkit import wrapper_script
from gpuvalidate.node.kernel.loaded import VERSION_FILE, loaded_module
from gpuvalidate.node.kernel.modprobe import installed_driver_on
from gpuvalidate.node.kubernetes.operator_paths import DRIVER_CONTAINER
from gpuvalidate.node.system.processes import processes

from .shared import require_readable

DEADLOCK = Code(
    "toolkit.reboot-deadlock",
    "The driver comes from a container, nvidia is the default runtime, and that runtime has no fallback to runc while"
    " the module is not loaded. After a reboot no container that asks for a GPU starts, the driver's own included.",
    action="reconfigure",
    rule="It warns while the module is still loaded or the driver's container has started, and fails after that.",
)
UPGRADE = "the GPU Operator's toolkit 1.6.0 or later, which falls back to runc"


@check()
def reboot_deadlock(node: Root, settings: Settings, injection: Injection) -> Findings:
    """A node whose driver runs in a container can start that container after a reboot."""
    judged = [engine for engine in injection.engines if engine.nvidia_default]
    for engine in judged:
        yield Examined(engine.title)
        if fault := _deadlock(node, settings, injection, engine):
            yield fault
            return
    require_readable(injection.serving)
    if not judged:
        raise NotApplicable("nvidia is no engine's default runtime")


def _deadlock(node: Root, settings: Settings, injection: Injection, engine: Engine) -> Fault | None:
    """Return a finding if this engine's default runtime needs a driver that only a container can load."""
    runtime = engine.nvidia_default
    if not runtime or not injection.config:
        return None
    program = engine.locate(node, runtime.program)
    if not program or _falls_back(node, program):
        return None
    driver = installed_driver_on(node, settings)
    root = injection.config.root
    if driver:
        root = driver.root.name
    if not root.startswith("/run/"):  # any other driver is still there after a reboot
        return None
    evidence = [
        f"{runtime.source}: the default runtime of {engine.title} is {runtime.name}",
        f"{program} (toolkit {injection.version or 'of unknown version'}) has no fallback to runc",
        f"the driver comes from a container, at {root}",
    ]
    if loaded_module(node) or driver or _driver_container_started(node):
        return _deadlock_at_next_reboot(_make_runc_the_default(node, engine, runtime), evidence)
    return _deadlock_now(_make_runc_the_default(node, engine, runtime), evidence)


def _falls_back(node: Root, program: str) -> bool:
    """Whether the runtime is a script that runs runc while the module is not loaded."""
    wrapper = wrapper_script(node, program)
    return bool(wrapper and wrapper.falls_back)


def _driver_container_started(node: Root) -> bool:
    return bool(node.names(DRIVER_CONTAINER) or processes(node, *DRIVER_CONTAINER_PROGRAMS))


def _make_runc_the_default(node: Root, engine: Engine, runtime: Runtime) -> str:
    change = f"Make runc the default runtime in {shlex.quote(runtime.source)}"
    if "runc" not in engine.runtimes:
        change = f"Define a runtime runc in {shlex.quote(runtime.source)}, and make it the default"
    return edit_and_restart(node, engine, change, runtime.source)


def _deadlock_at_next_reboot(change: str, evidence: list[str]) -> Caution:
    return Caution(
        "The next reboot can deadlock: the default runtime needs the driver that a container must load",
        evidence=evidence,
        fix=f"Before any reboot, move to {UPGRADE}. Or: {change}",
        code=DEADLOCK,
    )


def _deadlock_now(change: str, evidence: list[str]) -> Fault:
    return Fault(
        "Reboot deadlock: the default runtime needs the nvidia module, so the driver's container cannot start",
        evidence=[*evidence, f"{VERSION_FILE} is missing: the module is not loaded"],
        fix=f"{change}. Once the driver is up, move to {UPGRADE}",
        code=DEADLOCK,
        breaks=MODULE | LIBRARIES | RUNTIME,
    )
