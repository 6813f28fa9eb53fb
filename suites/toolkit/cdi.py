"""CDI specs parse, and agree with each other."""

import posixpath
import shlex
from collections import defaultdict

from gpuvalidate import RUNTIME, Code, Examined, Fault, Findings, NotApplicable, Note, Root, Unreadable, check
from gpuvalidate.advice.pods import recreate_pod
from gpuvalidate.node.engines.cdi import GPU_KIND, KINDS, Spec
from gpuvalidate.node.engines.injection import Injection

from .shared import fault_or_warning

INVALID = Code(
    "toolkit.cdi-spec-invalid",
    "A CDI spec does not parse or is incomplete, so engines pass over it.",
    action="reconfigure",
    rule="It fails if containers rely on specs and no valid one is left, and warns otherwise. The check"
    " toolkit.cdi-specs says when they do.",
)
CONFLICT = Code(
    "toolkit.cdi-conflict",
    "Two CDI specs in one directory define the same device. Engines then drop it: 'unresolvable CDI devices'.",
    action="reconfigure",
    rule="It fails if containers rely on those specs, and warns otherwise. The check toolkit.cdi-specs says when they"
    " do.",
)
MOST_SHOWN = 4


@check(required=False)
def cdi_found(injection: Injection) -> Findings:
    """Whether CDI is in use."""
    if not injection.specs:
        raise NotApplicable("there is no NVIDIA CDI spec")
    readable = [spec for spec in injection.specs if not spec.unreadable]
    yield from (Examined(spec.path) for spec in readable)
    if readable and injection.cdi_readers:
        yield Note("CDI")
    for spec in injection.specs:
        if spec.unreadable:
            raise Unreadable(spec.unreadable)


@check(breaks=RUNTIME)
def cdi_specs(node: Root, injection: Injection) -> Findings:
    """Each CDI spec parses, and no two define one device.

    Specs are the *.json and *.yaml files in the engine's spec directories, and the later directory wins. A spec's
    cdiVersion is not compared with what the engine supports.

    Containers rely on a spec if CDI is the engine's only way to a GPU, or the toolkit is in cdi mode. They also do if
    the config of Docker or containerd 1.7 switches CDI on, or Docker is 29.2 or later. They rely on the device plugin's
    spec unless the plugin is seen to use another strategy. Any container can ask for a CDI device by name, but we
    cannot see that, so it does not count.
    """
    specs = [spec for spec in injection.specs if not spec.unreadable]
    for spec in specs:
        yield Examined(spec.path)
        if spec.error:
            yield _invalid(node, injection, spec)
    for paths, devices in conflicts(specs).items():
        yield _conflict(node, injection, paths, devices)
    require_specs_in_use(injection)
    if not specs:
        raise NotApplicable("there is no NVIDIA CDI spec to read")


def require_specs_in_use(injection: Injection) -> None:
    """Raise Unreadable for a spec that we cannot read, on a node whose containers rely on CDI specs."""
    for spec in injection.specs:
        if spec.unreadable and _relies_on_specs(injection):
            raise Unreadable(spec.unreadable)


def _relies_on_specs(injection: Injection) -> bool:
    """Whether the node's GPU containers get their devices from a CDI spec."""
    return injection.relies_on(GPU_KIND) or bool(injection.using("cdi"))


def _invalid(node: Root, injection: Injection, spec: Spec) -> Fault:
    """Return the finding for an invalid spec. It fails only if containers rely on specs, and no valid one is left."""
    has_successor = any(other.kind in KINDS for other in injection.specs)
    fault = Fault(
        f"The CDI spec {spec.path} is invalid",
        evidence=[spec.error],
        fix=f"rm {shlex.quote(spec.path)}" if has_successor else regenerate(node, spec),
        code=INVALID,
    )
    return fault_or_warning(fault, fails=not has_successor and _relies_on_specs(injection))


def conflicts(specs: list[Spec]) -> dict[tuple[str, ...], list[str]]:
    """For each group of files in one directory, the devices that all of them define."""
    files_by_device = defaultdict(list)
    for spec in specs:
        for name in spec.devices:
            files_by_device[posixpath.dirname(spec.path), f"{spec.kind}={name}"].append(spec.path)
    devices_by_files = defaultdict(list)
    for (_, device), paths in files_by_device.items():
        if len(paths) > 1:
            devices_by_files[tuple(paths)].append(device)
    return devices_by_files


def _conflict(node: Root, injection: Injection, paths: tuple[str, ...], devices: list[str]) -> Fault:
    """Return the finding for specs that define the same devices. It fails only if containers rely on them."""
    older = sorted(paths, key=lambda path: _modified(node, path))[:-1]
    fault = Fault(
        f"CDI specs conflict: {' and '.join(paths)} define the same devices",
        evidence=[f"defined twice, so unresolvable: {name}" for name in sorted(devices, key=len)[:MOST_SHOWN]],
        fix=f"Keep only the newest: rm {shlex.join(older)} (no drain)",
        code=CONFLICT,
    )
    return fault_or_warning(fault, fails=injection.relies_on(devices[0].partition("=")[0]))


def _modified(node: Root, path: str) -> int:
    """Return the file's modification time, or 0 if it is gone."""
    if entry := node.stat(path):
        return entry.mtime
    return 0


def regenerate(node: Root, spec: Spec) -> str:
    """The fix that writes this spec again, by whatever wrote it."""
    if pod := KINDS.get(spec.kind):
        return recreate_pod(f"app={pod}")
    return f"nvidia-ctk cdi generate --output={shlex.quote(spec.path)} (no drain)"
