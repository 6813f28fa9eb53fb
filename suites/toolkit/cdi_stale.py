"""CDI specs describe the node as it is now."""

import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from gpuvalidate import DEVICES, LIBRARIES, MODULE, RUNTIME, Code, Examined, Fault, Findings, NotApplicable, Root, check
from gpuvalidate.advice.packages import RESTART_DRIVER_POD
from gpuvalidate.node.access.programs import which
from gpuvalidate.node.driver.libraries import driver_file
from gpuvalidate.node.engines.cdi import GPU_KIND, KINDS, DeviceNode, Spec
from gpuvalidate.node.engines.injection import Injection
from gpuvalidate.node.kernel.loaded import LoadedModule, driver_gpus
from gpuvalidate.node.kubernetes.operator_paths import DRIVER_CONTAINER

from .cdi import MOST_SHOWN, conflicts, regenerate, require_specs_in_use
from .shared import fault_or_warning

STALE = Code(
    "toolkit.cdi-spec-stale",
    "A CDI spec is a snapshot, and the driver, its device numbers or the GPUs have changed since, or a daemon whose"
    " socket it mounts has stopped.",
    action="reconfigure",
    rule="A spec is stale when a file, hook, socket or device that it names is gone, or its driver version, device"
    " numbers or GPUs are not the node's. It fails if containers rely on it and no later directory overrides it, and"
    " warns otherwise. The check toolkit.cdi-specs says when they do.",
)
DAEMON_SOCKET = re.compile(r".*/run/(nvidia-persistenced|nvidia-fabricmanager)/socket")


class StaleSpec(NamedTuple):
    spec: Spec
    flaws: list[str]
    overridden: bool  # a spec in a later directory defines its devices


@check(needs=MODULE | LIBRARIES | DEVICES, breaks=RUNTIME)
def cdi_current(node: Root, injection: Injection, module: LoadedModule | None) -> Findings:
    """Each CDI spec names the files, device numbers and GPUs that the node has now."""
    specs = [spec for spec in injection.specs if spec.kind in KINDS]
    yield from (Examined(spec.path) for spec in specs)
    stale = list(_stale_specs(node, specs, module))
    in_use = [found for found in stale if not found.overridden and injection.relies_on(found.spec.kind)]
    if in_use:
        yield _finding(node, in_use, in_use=True)
    if unused := [found for found in stale if found not in in_use]:
        yield _finding(node, unused, in_use=False)
    require_specs_in_use(injection)
    if not specs:
        raise NotApplicable("there is no NVIDIA CDI spec to read")


def _stale_specs(node: Root, specs: list[Spec], module: LoadedModule | None) -> Iterator[StaleSpec]:
    """Yield each spec that no longer describes the node, with its flaws."""
    in_conflict = {path for paths in conflicts(specs) for path in paths}  # cdi_specs reports those
    for index, spec in enumerate(specs):
        if spec.path not in in_conflict and (flaws := list(_flaws(node, spec, module))):
            later = [other for other in specs[index + 1 :] if other.kind == spec.kind]
            yield StaleSpec(spec, flaws, overridden=any(spec.devices.keys() & other.devices for other in later))


def _finding(node: Root, stale: list[StaleSpec], in_use: bool) -> Fault:
    """Return one finding for these specs: a fault if they are in use, and otherwise a warning."""
    first = stale[0]
    summary = f"The CDI spec {first.spec.path} is stale"
    if not in_use:
        summary += ", though not in use now"
    evidence = first.flaws[:MOST_SHOWN]
    if len(first.flaws) > MOST_SHOWN:
        evidence.append(f"and {len(first.flaws) - MOST_SHOWN} more")
    evidence += [f"{other.spec.path} is stale too: {other.flaws[0]}" for other in stale[1:]]
    fault = Fault(
        summary,
        evidence=evidence,
        fix="; ".join(dict.fromkeys(_fix(node, found) for found in stale)),
        code=STALE,
        heals=not first.spec.path.startswith("/etc/"),  # what writes to /run does so again once the driver is up
        action="restart-service" if _only_lacks_daemons(node, first) else None,
    )
    return fault_or_warning(fault, fails=in_use)


def _stopped_daemons(node: Root, spec: Spec) -> dict[str, str]:
    """The daemons whose socket the spec mounts in vain, by that socket's path."""
    sockets = [DAEMON_SOCKET.fullmatch(path) for path in spec.mounts]
    return {socket[0]: socket[1] for socket in sockets if socket and not node.stat(socket[0])}


def _only_lacks_daemons(node: Root, stale: StaleSpec) -> bool:
    """Whether the spec's only flaws are the sockets of stopped daemons."""
    return not stale.overridden and len(_stopped_daemons(node, stale.spec)) == len(stale.flaws)


def _fix(node: Root, stale: StaleSpec) -> str:
    """Return the fix for one stale spec.

    A spec that is written while the daemon is down loses the socket, so the daemon comes first.
    """
    if stale.overridden:
        return f"rm {shlex.quote(stale.spec.path)}"
    stopped, write_again = _stopped_daemons(node, stale.spec), regenerate(node, stale.spec)
    if not stopped:
        return write_again
    start = f"systemctl enable --now {' '.join(dict.fromkeys(stopped.values()))}"
    if any(path.startswith(f"{DRIVER_CONTAINER}/") for path in stopped):
        start = RESTART_DRIVER_POD
    if _only_lacks_daemons(node, stale):
        return f"{start}. Or, if the daemon is meant to stay off: {write_again}"
    return f"{start}; then run: {write_again}"


def _flaws(node: Root, spec: Spec, module: LoadedModule | None) -> Iterator[str]:
    """Yield a line of evidence for each way in which the node differs from the spec."""
    versions = {file.version for path in spec.mounts if (file := driver_file(path))}
    if module and versions and module.version not in versions:
        yield f"it was generated for driver {max(versions)}, but {module.version} is loaded"
    yield from _missing_files(node, spec)
    for device in spec.nodes:
        yield from _changed_device(node, device)
    if module:
        yield from _replaced_gpus(node, spec)
        yield from _added_gpus(node, spec)


def _missing_files(node: Root, spec: Spec) -> Iterator[str]:
    """Yield a line for each mount or hook of the spec that does not exist."""
    stopped = _stopped_daemons(node, spec)
    for path, daemon in stopped.items():
        yield f"it mounts {path}, which does not exist while {daemon} is stopped"
    for path in spec.mounts:
        if path not in stopped and not node.stat(path):
            yield f"it mounts {path}, which does not exist"
    for path in spec.hooks:
        if not which(node, path):
            yield f"its hook {path} does not exist"


def _changed_device(node: Root, device: DeviceNode) -> Iterator[str]:
    """Yield a line if the device file is gone, or has other numbers than the spec pins."""
    entry = node.stat(device.path)
    if not entry and not device.complete:
        yield f"its device {device.path} does not exist"
    elif entry and entry.device and device.numbers and device.numbers != entry.device:
        major, minor = device.numbers
        now = ":".join(map(str, entry.device))
        yield f"it pins {device.path} to major {major}, minor {minor}, but that device is now {now}"


def _replaced_gpus(node: Root, spec: Spec) -> Iterator[str]:
    """Yield a line for each GPU that the spec names by UUID, and that is gone or has another device file."""
    minors = {gpu.uuid: gpu.minor for gpu in driver_gpus(node) if not gpu.excluded}
    if None in minors:  # the driver shows no UUID until the GPU has been started
        return
    for name, paths in spec.devices.items():
        if not re.fullmatch("GPU-[0-9a-f-]{36}", name):
            continue
        if name not in minors:
            yield f"it names {name}, which is not in this node"
        elif paths and minors[name] is not None and f"/dev/nvidia{minors[name]}" not in paths:
            yield f"it gives {paths[0]} for {name}, which is now /dev/nvidia{minors[name]}"


def _added_gpus(node: Root, spec: Spec) -> Iterator[str]:
    """Yield a line for each GPU of the node that the spec's device `all` lacks."""
    listed = spec.devices.get("all")
    under_mig = any("nvidia-cap" in device.path for device in spec.nodes)  # a GPU without instances is left out then
    if spec.kind != GPU_KIND or under_mig or not listed:
        return
    for gpu in driver_gpus(node):
        if not gpu.excluded and gpu.minor is not None and f"/dev/nvidia{gpu.minor}" not in listed:
            yield f"it lacks GPU {gpu.address}, /dev/nvidia{gpu.minor}"
