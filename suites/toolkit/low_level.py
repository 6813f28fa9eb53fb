"""The programs beneath every container, with or without a GPU: containerd's shim, and runc."""

import shlex
from collections.abc import Iterator

from gpuvalidate import Code, Fault, Root, Unreadable
from gpuvalidate.advice.packages import package_manager
from gpuvalidate.advice.toolkit_fixes import set_options
from gpuvalidate.node.access.optional import if_known, if_recorded
from gpuvalidate.node.engines.engine import RUNC_SHIM, Engine
from gpuvalidate.node.engines.injection import Injection
from gpuvalidate.node.engines.toolkit import RUNTIME_PROGRAM
from gpuvalidate.node.system.machine import version_key
from gpuvalidate.node.system.processes import process_variable

from .shared import crash, damage, may_find

PROGRAM_MISSING = Code(
    "toolkit.program-missing",
    "The engine's nvidia runtime or hook, or a program that it needs such as runc or containerd's shim, is absent,"
    " damaged or not executable, or crashes. Where it is the default runtime, no container starts at all.",
    action="reconfigure",
    rule="It fails. A broken nvidia runtime that is not the default only warns if GPU containers have another way,"
    " such as CDI.",
)
DOCKER_USES_RUNC_SHIM_SINCE = (20, 10)

_known_variable = if_known(otherwise=None)(process_variable)


def low_level_faults(node: Root, injection: Injection) -> Iterator[Fault]:
    """A fault for each shim or runc that an engine's GPU containers need, and that cannot run."""
    faults: dict[str, Fault] = {}
    for engine in injection.engines:
        if engine.disabled or engine.flavour == "snap":
            continue
        found = [*_shim_faults(node, injection, engine), _runc_fault(node, injection, engine)]
        faults |= {fault.summary: fault for fault in found if fault}  # engines share these programs
    yield from faults.values()


def restore(node: Root, engine: Engine | None, path: str) -> str:
    """A whole fix that brings back a program of the system, or of the distribution that bundles the engine."""
    if engine and engine.flavour and not path.startswith(("/usr/", "/bin/", "/sbin/")):
        return f"Drain the node and install {engine.flavour} again: it brings {shlex.quote(path)}"
    if not package_manager(node):
        return f"Drain the node, then restore {shlex.quote(path)} from the system's image, or replace the node"
    return f"Reinstall the package, or the release archive, that {shlex.quote(path)} came from"


def _shim_faults(node: Root, injection: Injection, engine: Engine) -> Iterator[Fault]:
    """Yield a fault if the containerd shim of this engine's GPU containers is missing, damaged or crashes."""
    containerd = _containerd_beneath(injection, engine)
    if not containerd or not containerd.program:  # we cannot see its files
        return
    shim = _shim_for_gpus(engine)
    if shim and (why := _flaw(node, containerd, shim, "-v")):
        yield Fault(
            f"containerd cannot start a container: its shim {why}",
            evidence=[f"{engine.config}: GPU containers of {engine.title} run under {shim}", why],
            fix=restore(node, containerd, containerd.locate(node, shim) or shim),
            code=PROGRAM_MISSING,
        )


def _containerd_beneath(injection: Injection, engine: Engine) -> Engine | None:
    """The containerd that starts the engine's containers, where we see one."""
    if engine.name == "containerd":
        return engine
    for other in injection.all_engines:
        if engine.name == "Docker" and other.name == "containerd" and other.pid and not other.flavour:
            return other
    return None


def _shim_for_gpus(engine: Engine) -> str:
    """The shim that the engine's GPU containers run under, or "" where it has none or we do not know it."""
    if engine.name == "Docker" and version_key(engine.version) >= DOCKER_USES_RUNC_SHIM_SINCE:
        return RUNC_SHIM
    if engine.nvidia_runtimes:
        return engine.nvidia_runtimes[0].shim
    if default := engine.runtimes.get(engine.default):
        return default.shim
    return ""


def require_programs_found(node: Root, injection: Injection, engine: Engine) -> None:
    """Raise Unreadable for a program that is not in the usual directories, while the engine's PATH is not known."""
    if engine.search_path is not None or engine.flavour:  # a distribution brings its own
        return
    for names in _programs_needed(injection, engine):
        if not any(may_find(node, engine, name) for name in names):
            wanted = " or ".join(names)
            raise Unreadable(f"{wanted} is not in the usual directories, and we cannot read {engine.title}'s PATH")


def _programs_needed(injection: Injection, engine: Engine) -> list[list[str]]:
    """Return the programs that a GPU container needs. Each is a list of names, of which any one will do."""
    choices = [[runtime.program] for runtime in engine.nvidia_runtimes[:1]]
    if engine.nvidia_runtimes and injection.config:
        choices.append(injection.config.runtimes or ["runc"])
    elif engine.name in ("containerd", "Docker"):
        choices.append(["runc", "crun"])
    if engine.name == "containerd":
        choices.append([_shim_for_gpus(engine) or RUNC_SHIM])
    return choices


def _flaw(node: Root, engine: Engine, program: str, version_flag: str) -> str | None:
    """Return why the engine cannot run the program, such as "/usr/bin/runc is empty (0 bytes)". None if unknown."""
    path = engine.locate(node, program)
    if path and (why := damage(node, path)):
        return f"{path} is {why}"
    if engine.lacks(node, program):
        return f"{program} is missing or not executable"
    if not path:
        return None
    library_path = engine.pid and _known_variable(node, engine.pid, "LD_LIBRARY_PATH")
    return crash(node, path, version_flag, library_path or "")


@if_recorded(otherwise=None)
def _runc_fault(node: Root, injection: Injection, engine: Engine) -> Fault | None:
    """Return a fault if the runc beneath this engine's GPU containers is missing, damaged or crashes."""
    config = injection.config
    if not engine.nvidia_runtimes:
        return _own_runtime_fault(node, engine)
    if not config or config.error or not injection.mode(engine):
        return None
    if all(engine.lacks(node, name) for name in config.runtimes):
        elsewhere = set_options(config.path, "nvidia-container-runtime.runtimes=PATH-OF-RUNC")
        return Fault(
            f"{RUNTIME_PROGRAM} finds no low-level runtime to hand over to",
            evidence=[
                f"{config.path}: runtimes = {config.runtimes}",
                f"none is on {engine.name}'s PATH, {engine.search_path}",
            ],
            fix=f"Install runc. If it is installed elsewhere, put its path into this command: {elsewhere}",
            code=PROGRAM_MISSING,
        )
    first_found = next((name for name in config.runtimes if engine.locate(node, name)), config.runtimes[0])
    return _unusable_runtime(node, engine, first_found)


def _own_runtime_fault(node: Root, engine: Engine) -> Fault | None:
    """Return a fault if the engine's default runtime cannot run. With CDI or a hook, GPU containers use that."""
    default = engine.runtimes.get(engine.default)
    if not default:
        return None
    program = default.program
    if not program and default.shim.startswith("containerd-shim-runc"):
        program = "runc"
    has_own_search = engine.name in ("CRI-O", "Podman")  # they also look outside PATH
    if not program or (has_own_search and not engine.locate(node, program)):
        return None
    return _unusable_runtime(node, engine, program)


def _unusable_runtime(node: Root, engine: Engine, program: str) -> Fault | None:
    """Return a fault if this low-level runtime is missing, damaged or crashes."""
    why = _flaw(node, engine, program, "--version")
    if not why:
        return None
    return Fault(
        f"No container can start: {why}",
        evidence=[why, f"{engine.title} needs {program} to start each container"],
        fix=restore(node, engine, engine.locate(node, program) or program),
        code=PROGRAM_MISSING,
    )
