"""The driver's kernel modules come from one release."""

import posixpath
from collections.abc import Iterator

from gpuvalidate import (
    DEVICES,
    LIBRARIES,
    MODULE,
    Caution,
    Code,
    Examined,
    Fault,
    Findings,
    NotApplicable,
    Root,
    check,
)
from gpuvalidate.advice.module_reload import reload_uvm
from gpuvalidate.advice.packages import RESTART_DRIVER_POD, rebuild_initramfs
from gpuvalidate.arguments import IfRecorded
from gpuvalidate.node.access.facts import NotRecorded, Unreadable
from gpuvalidate.node.access.optional import if_recorded
from gpuvalidate.node.driver.layout import Driver
from gpuvalidate.node.kernel.attempts import since_last_load
from gpuvalidate.node.kernel.loaded import LoadedModule, module_states
from gpuvalidate.node.kernel.log import last_match, quoted, readable_log
from gpuvalidate.node.kernel.module_files import ModuleFile, known_module_on_disk, module_on_disk, module_path
from gpuvalidate.node.system.machine import kernel_release

from .module_fixes import rebuild_module

MIXED = Code(
    "driver.mixed-modules",
    "The driver's kernel modules come from different releases: an old file was left on disk or in the initramfs, or"
    " only some modules were reloaded. It fails when nvidia-uvm differs, since CUDA needs that, and otherwise warns.",
    action="reconfigure",
    rule="Only a loaded nvidia-uvm of another release fails. A file of another release on disk warns. To keep"
    " runs fast, a compressed module in the same directory as nvidia.ko is not opened.",
)
COMPANIONS = ("nvidia_uvm", "nvidia_modeset", "nvidia_drm", "nvidia_peermem")


@check(scope="node", needs=MODULE | LIBRARIES, breaks=DEVICES, required=False)
def module_versions(node: Root, module: LoadedModule | None, installed_driver: IfRecorded[Driver]) -> Findings:
    """nvidia-uvm, nvidia-modeset and the other modules are of the same release as the nvidia module."""
    if not module:
        raise NotApplicable("this platform has no nvidia module")
    states = module_states(node)
    loaded = _loaded_versions(node, states)
    others = {name: version for name, version in (loaded or {}).items() if version != module.version}
    evidence = [f"/sys/module/{name}/version: {version}" for name, version in others.items()]
    evidence += _refused_modeset(node, states)
    try:
        for file in _strays_on_disk(node, installed_driver):
            evidence.append(f"{file.path}: {file.version}")
    except Unreadable:
        if not evidence:
            raise
    if evidence:
        yield _mixed(node, module, installed_driver, evidence, uvm_differs="nvidia_uvm" in others)
    elif loaded is None:
        raise NotRecorded("the file does not hold the versions of the other loaded modules")
    elif not loaded:
        raise NotApplicable("no other loaded module tells its version")
    yield Examined()


@if_recorded(otherwise=None)
def _loaded_versions(node: Root, states: dict[str, str]) -> dict[str, str]:
    """Return the version of each loaded companion module that tells it."""
    versions = {name: node.value(f"/sys/module/{name}/version") for name in COMPANIONS if name in states}
    return {name: version for name, version in versions.items() if version}


def _refused_modeset(node: Root, states: dict[str, str]) -> list[str]:
    """Quote the kernel log for each module that refused to load over its version, and has not loaded since."""
    log = since_last_load(readable_log(node))
    patterns = {"nvidia_modeset": r"^nvidia-modeset.*Version mismatch", "nvidia_drm": r"nvidia-drm\] Version mismatch"}
    return quoted(*(last_match(log, pattern) for name, pattern in patterns.items() if name not in states))


def _strays_on_disk(node: Root, driver: Driver | None) -> Iterator[ModuleFile]:
    """Yield each companion that modprobe would pick and that differs in release from nvidia.ko, after nvidia.ko."""
    if driver and driver.root.is_nested:  # a driver container does not load the host's files
        return
    release = kernel_release(node)
    for name in ("nvidia-uvm", "nvidia-modeset"):
        yield from _stray(node, release, name)


@if_recorded(otherwise=[])
def _stray(node: Root, release: str, name: str) -> list[ModuleFile]:
    """Return nvidia.ko and this companion, if their releases differ."""
    main_path, path = module_path(node, release), module_path(node, release, name)
    if not main_path or not path or not _is_worth_opening(path, main_path):
        return []
    main, file = module_on_disk(node, release), module_on_disk(node, release, name)
    if file and not file.built_for:  # every module names its kernel
        raise Unreadable(f"{file.path} is damaged or cannot be unpacked")
    if main and file and main.version and file.version not in (None, main.version):
        return [main, file]
    return []


def _is_worth_opening(path: str, main_path: str) -> bool:
    """Tell whether to read this module's version.

    Unpacking a module is slow, so a compressed one beside nvidia.ko is taken to be of its build.
    """
    return path.endswith(".ko") or posixpath.dirname(path) != posixpath.dirname(main_path)


def _mixed(node: Root, module: LoadedModule, driver: Driver | None, evidence: list[str], uvm_differs: bool) -> Fault:
    """Return the finding: a fault if the loaded nvidia-uvm differs, and otherwise a warning."""
    wanted = (driver and driver.version) or None
    fix = (
        f"Remove the other release's modules. {rebuild_module(node, kernel_release(node), wanted)}."
        f" Then {rebuild_initramfs(node)}, drain the node and reboot it"
    )
    if driver and driver.root.is_nested:
        fix = RESTART_DRIVER_POD
    summary = f"The driver's kernel modules come from different releases: nvidia is {module.version}"
    evidence = [module.source, *dict.fromkeys(evidence)]
    if not uvm_differs:
        return Caution(summary, evidence=evidence, fix=fix, code=MIXED)
    on_disk = known_module_on_disk(node, kernel_release(node), "nvidia-uvm")
    if on_disk and on_disk.version == module.version:
        remedy = reload_uvm(node)
        fix = f"{remedy.fix}. If it comes back after a reboot: {rebuild_initramfs(node)}"
        evidence += remedy.evidence
    return Fault(f"{summary}, and nvidia-uvm is not", evidence=evidence, fix=fix, code=MIXED)
