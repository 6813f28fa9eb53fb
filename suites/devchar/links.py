"""Each GPU device file has its /dev/char link."""

import posixpath
import re

from gpuvalidate import (
    DEVICES,
    MODULE,
    Caution,
    Code,
    Examined,
    Fault,
    Findings,
    NotApplicable,
    Note,
    Root,
    Unreadable,
    check,
)
from gpuvalidate.node.driver.layout import Driver
from gpuvalidate.node.engines.bundles import BUNDLES, PLAIN
from gpuvalidate.node.engines.discovery import find_engines
from gpuvalidate.node.engines.docker import SNAP_RUNC
from gpuvalidate.node.engines.engine import Engine
from gpuvalidate.node.kernel import dev_char
from gpuvalidate.node.kernel.devices import device_root
from gpuvalidate.node.kernel.loaded import LoadedModule
from gpuvalidate.node.system.machine import version_key
from gpuvalidate.text import counted

from ..toolkit.shared import recorded_which

FIRST_AFFECTED_RUNC = "1.1.3"
FIRST_FIXED_RUNC = "1.1.7"
FIRST_FIXED_SYSTEMD = 240
# No compute job opens these: display, profiling, and the rights to configure and to monitor MIG.
INESSENTIAL = re.compile(r".*/nvidia-(modeset|uvm-tools|cap[012])")
MOST_SHOWN = 4
FIX = (
    "gpuvalidate --only devchar --fix (no drain), then restart containers that have lost their GPUs."
    " The links are lost at each boot, so also run it from a boot service or an init container"
)

LINKS_MISSING = Code(
    "devchar.links-missing",
    "With the systemd cgroup driver, runc names a container's devices to systemd as /dev/char/MAJOR:MINOR. Without"
    " those links, the next `systemctl daemon-reload` takes the GPUs from running containers, which then report"
    " 'Failed to initialize NVML: Unknown Error'.",
    action="reconfigure",
    rule=f"It fails with runc from {FIRST_AFFECTED_RUNC} and before {FIRST_FIXED_RUNC}, or with a later runc under"
    f" systemd before {FIRST_FIXED_SYSTEMD}. Otherwise it warns. If those versions are not known, or an affected"
    " runc's engine config cannot be read, the run is also undecided. Under cgroupfs, or with no engine, the links"
    " are not needed.",
)


@check(needs=MODULE | DEVICES)
def links(node: Root, module: LoadedModule | None, driver: Driver) -> Findings:
    """Containers keep their GPUs when systemd reloads."""
    if dev_char.switched_off(node):
        raise NotApplicable(f"{dev_char.SWITCH} is set")
    if not module:
        raise NotApplicable("this platform has no nvidia device files")
    needed = _needed_devices(node, driver)
    if not needed:
        raise NotApplicable("there are no device files to link yet")
    unlinked = {numbers: path for numbers, path in needed.items() if not dev_char.is_linked(node, numbers)}
    if unlinked:
        yield from _judge_missing_links(node, unlinked)
    else:
        yield Note(counted(len(needed), "link"))
    yield Examined()


def _needed_devices(node: Root, driver: Driver) -> dict[dev_char.Numbers, str]:
    """Return the path of each device file that a compute job opens, by its numbers."""
    devices = dev_char.linkable_devices(node, device_root(node, driver))
    return {numbers: path for numbers, path in devices.items() if not INESSENTIAL.fullmatch(path)}


def _judge_missing_links(node: Root, unlinked: dict[dev_char.Numbers, str]) -> Findings:
    """A fault where an engine is known to need the links. Where one might, a warning and then Unreadable."""
    engines = _gpu_engines(node)
    exposed = [engine for engine in engines if engine.systemd_cgroup or not engine.understood]
    if not exposed:
        yield Note("links not needed under cgroupfs" if engines else "links not needed without a container engine")
        return
    evidence = _link_evidence(node, unlinked)
    evidence += [f"{engine.title} uses the systemd cgroup driver" for engine in exposed if engine.systemd_cgroup]
    reason, doubt = _exposure(node, exposed)
    if reason:
        yield Fault(_summary("will"), evidence=[*evidence, reason], fix=FIX, code=LINKS_MISSING)
        return
    yield Caution(_summary("may"), evidence=evidence, fix=FIX, code=LINKS_MISSING)
    if doubt:
        raise Unreadable(f"cannot tell whether the missing /dev/char links matter: {doubt}")


def _gpu_engines(node: Root) -> list[Engine]:
    """The engines that may start GPU containers. Docker can without any config."""
    return [engine for engine in find_engines(node) if engine.serves or engine.name == "Docker"]


def _exposure(node: Root, engines: list[Engine]) -> tuple[str | None, str | None]:
    """Why one of the engines is certain to drop a device that has no link, and what keeps us from knowing."""
    doubt = None
    for engine in engines:
        try:
            reason = _why_devices_are_dropped(node, engine)
        except Unreadable as error:
            doubt = str(error)
            continue
        if reason and engine.systemd_cgroup:
            return reason, None
        if reason:
            doubt = f"the cgroup driver of {engine.title} is not known"
    return None, doubt


def _summary(will_or_may: str) -> str:
    return (
        f"/dev/char links are missing or wrong: a systemd reload {will_or_may} take the GPUs from running containers"
        " (NVML: Unknown Error)"
    )


def _link_evidence(node: Root, unlinked: dict[dev_char.Numbers, str]) -> list[str]:
    """Return a line for each of the first few links that are missing or wrong."""
    evidence = []
    for numbers, device in list(unlinked.items())[:MOST_SHOWN]:
        path = dev_char.link_path(numbers)
        if target := node.link(path):
            evidence.append(f"{path} -> {target}, which is not {device}")
        else:
            evidence.append(f"{path} is missing, for {device}")
    if len(unlinked) > MOST_SHOWN:
        evidence.append(f"and {len(unlinked) - MOST_SHOWN} more")
    return evidence


def _why_devices_are_dropped(node: Root, engine: Engine) -> str | None:
    """The version of runc or systemd that drops a device without a link, if any. Raises Unreadable if not known."""
    program = _low_level_runtime(node, engine)
    if posixpath.basename(program) == "crun":
        return None
    runc = dev_char.runc_version(node, program)
    if not runc or version_key(runc) < version_key(FIRST_AFFECTED_RUNC):
        return None
    if version_key(runc) < version_key(FIRST_FIXED_RUNC):
        return f"{program}: runc {runc} drops a device that has no link; {FIRST_FIXED_RUNC} does not"
    systemd = dev_char.systemd_version(node)
    if systemd < FIRST_FIXED_SYSTEMD:
        return (
            f"systemd {systemd} drops a device that has no link, with runc {runc};"
            f" systemd {FIRST_FIXED_SYSTEMD} does not"
        )
    return None


def _low_level_runtime(node: Root, engine: Engine) -> str:
    """The path of the runc, or other runtime, that starts this engine's containers."""
    default = engine.runtimes.get(engine.default)
    if default and default.program and not default.is_nvidia:
        names = [default.program]
    elif engine.default == "crun":
        return "crun"
    else:
        names = ["runc", "crun"]  # as nvidia-container-runtime tries them
        bundled = BUNDLES.get(engine.flavour, PLAIN).runc
        if engine.flavour == "snap":
            bundled = SNAP_RUNC
        if bundled and recorded_which(node, bundled):
            return bundled
    for name in names:
        if program := engine.locate(node, name):
            return program
    raise Unreadable(f"the {names[0]} of {engine.title} was not found")
