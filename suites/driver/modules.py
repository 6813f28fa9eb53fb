"""Why the nvidia module is not loaded, or has not taken every GPU."""

from collections.abc import Iterator

from msgspec.structs import replace

from gpuvalidate import (
    DEVICES,
    GPU,
    MODULE,
    Code,
    Examined,
    Fault,
    Findings,
    NotApplicable,
    Root,
    Settings,
    check,
    gpu_subject,
)
from gpuvalidate.node.driver import Driver
from gpuvalidate.node.facts import NotRecorded, recorded_or
from gpuvalidate.node.kernel.loaded import LoadedModule, loaded_module, module_states
from gpuvalidate.node.kernel.log import last_match, quoted, readable_log, since_last_load
from gpuvalidate.node.kernel.module_files import ModuleFile, module_on_disk
from gpuvalidate.node.kernel.module_rules import signatures_demanded, strongest_rule
from gpuvalidate.node.kernel.pci import PciDevice
from gpuvalidate.node.system import kernel_release, platform

from .boot_rules import blacklist_evidence, lift_blacklist
from .driver_container import driver_container
from .module_builds import no_fitting_module
from .module_fixes import sign_module
from .refusals import HELD, REFUSED, per_cause, refusals
from .support import Candidate

UNSIGNED = Code(
    "driver.secure-boot",
    "The kernel takes only modules signed with a key that it trusts, usually because of Secure Boot, and the nvidia"
    " module is not. modprobe says 'Key was rejected by service'.",
    action="reconfigure",
)
BLACKLISTED = Code(
    "driver.module-blacklisted",
    "A modprobe.d file or a kernel argument keeps the nvidia module from loading.",
    action="reconfigure",
)
NOT_LOADED = "/proc/modules: the nvidia module is not loaded"
# Kernel messages that say why a load failed, and the fix for each.
FAILED_LOADS = {
    "^nvidia: .* for parameter": "Fix that option in /etc/modprobe.d or the kernel arguments, then: modprobe nvidia",
    "Missing ENDBR": "Install a newer driver or add ibt=off to the kernel arguments, then drain the node and reboot it",
}


@check(scope="node", breaks=MODULE | DEVICES | GPU, required=False)
def module_loadable(
    node: Root, settings: Settings, gpus_if_known: list[PciDevice] | None, driver_if_known: Driver | None
) -> Findings:
    """Where the nvidia module is not loaded, nothing keeps it from loading."""
    if recorded_or("linux", platform, node) != "linux" or loaded_module(node):
        raise NotApplicable("no module is waiting to be loaded")
    if "nvidia" in module_states(node):
        yield from _failed_load(node)  # a load that crashed stays in the list
        raise NotApplicable("the module is being loaded or unloaded")
    driver = driver_if_known
    in_container = bool(recorded_or(None, driver_container, node, settings, driver))
    try:
        file, disk_is_known = _file_to_load(node, driver), True
    except NotRecorded:
        file, disk_is_known = None, False
    obstacle = _obstacle(node, file, driver, in_container)
    if obstacle:
        yield replace(obstacle, evidence=[*obstacle.evidence, NOT_LOADED])

    gpus = gpus_if_known or []
    for fault in per_cause(refusals(node, gpus, _candidate(file, driver, in_container)), gpus, loaded=False):
        # nouveau is what a system falls back on when nvidia cannot load, so it is then only a symptom.
        if not (obstacle and fault.code == HELD):
            yield fault
    if not disk_is_known:
        raise NotRecorded("the file does not list the modules on disk")
    yield Examined()


@check(scope="node", needs=MODULE)
def gpus_taken(
    node: Root, settings: Settings, gpus: list[PciDevice], module: LoadedModule | None, driver_if_known: Driver | None
) -> Findings:
    """The loaded module has taken every GPU that is meant for it, and is of a branch and flavour that can drive it."""
    if not module or not gpus:
        raise NotApplicable("no GPU is on the PCI bus")
    yield Examined()
    for gpu in gpus:
        yield Examined(gpu_subject(gpu.address))
    in_container = bool(recorded_or(None, driver_container, node, settings, driver_if_known))
    loaded = Candidate(version=module.version, open=module.open, loaded=True, in_container=in_container)
    yield from per_cause(refusals(node, gpus, loaded), gpus)


def _file_to_load(node: Root, driver: Driver | None) -> ModuleFile | None:
    """Return the nvidia module on disk for the running kernel, if there is one."""
    if driver:
        return module_on_disk(driver.root, kernel_release(node))
    return module_on_disk(node, kernel_release(node))


def _candidate(file: ModuleFile | None, driver: Driver | None, in_container: bool) -> Candidate:
    """Describe the module that would load, by its file or else by the libraries beside it."""
    candidate = Candidate(version=None, open=None, loaded=False, in_container=in_container)
    if driver:
        candidate = candidate._replace(version=driver.version)
    if file:
        candidate = candidate._replace(version=file.version or candidate.version, open=file.open)
    return candidate


def _obstacle(node: Root, file: ModuleFile | None, driver: Driver | None, in_container: bool) -> Fault | None:
    """Return the first thing that stops modprobe before the module sees a GPU."""
    if not in_container and (fault := no_fitting_module(node, file, driver)):
        return fault
    return _rejected_signature(node, file) or _blacklisted(node, in_container) or next(_failed_load(node), None)


def _rejected_signature(node: Root, file: ModuleFile | None) -> Fault | None:
    """Return a fault if the kernel takes only signed modules, and rejects or will reject this one."""
    evidence = _signature_demands(node)
    who = "The kernel's signature check"
    if last_match(evidence, "secure boot"):
        who = "Secure Boot"
    logged = _signature_complaint(node, file)
    if file and file.signed is False and (evidence or logged):
        evidence.append(f"{file.path} has no signature")
    elif not logged:
        return None
    why = "it is unsigned"
    if last_match(logged, "unavailable key"):
        why = "its signature's key is not enrolled"
    summary = f"{who} rejects the nvidia module: {why}"
    return Fault(summary, evidence=evidence + logged, fix=sign_module(node), code=UNSIGNED)


def _signature_demands(node: Root) -> list[str]:
    """Return the evidence that only signed modules load. A bug report has only the kernel log for that."""
    demanded = recorded_or(None, signatures_demanded, node)
    if demanded is None:
        return quoted(last_match(readable_log(node), "secure boot"))
    return list(demanded)


def _signature_complaint(node: Root, file: ModuleFile | None) -> list[str]:
    """Quote the kernel's rejection of a module. It does not say of which, so the words must fit our file."""
    words = "module with unavailable key is rejected"
    if not (file and file.signed):
        words += "|unsigned modules? (loading )?is (rejected|restricted)"
    return quoted(last_match(since_last_load(readable_log(node)), words))


def _blacklisted(node: Root, in_container: bool) -> Fault | None:
    """Return a fault if a rule keeps the module from loading."""
    rule = recorded_or(None, strongest_rule, node, "nvidia", not in_container)
    if not rule:
        return None
    return Fault(
        "The nvidia module is blacklisted, so it is not loaded",
        evidence=blacklist_evidence(node, rule),
        fix=lift_blacklist(node, rule, then="modprobe nvidia"),
        code=BLACKLISTED,
        heals=not rule.absolute,
    )


def _failed_load(node: Root) -> Iterator[Fault]:
    """Yield a fault if the kernel log says why the last load failed."""
    log = since_last_load(readable_log(node))
    for pattern, fix in FAILED_LOADS.items():
        if logged := last_match(log, pattern):
            yield Fault("The kernel refused the nvidia module", evidence=quoted(logged), fix=fix, code=REFUSED)
            return
