"""The loaded module and the libraries come from one driver release."""

import shlex

from gpuvalidate import (
    LIBRARIES,
    MODULE,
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
from gpuvalidate.advice.packages import reinstall_driver
from gpuvalidate.arguments import IfRecorded, Lazy
from gpuvalidate.node.access.facts import NotRecorded
from gpuvalidate.node.driver.containers import DriverView, held_driver_files
from gpuvalidate.node.driver.layout import Driver
from gpuvalidate.node.driver.libraries import COMPUTE, CORE, driver_file
from gpuvalidate.node.kernel.loaded import LoadedModule
from gpuvalidate.node.probes.nvml import Nvml

from .diagnosis import AffectedLibraries, LibraryState, libraries_in_state
from .library_fixes import leave_out_of_the_image, relink
from .upgrades import mismatch_seen_by_nvml, pending_upgrade, why_they_differ

STALE_LINKS = Code(
    "driver.stale-links",
    "The right libraries are installed, but their links lead to files of another release that were left beside them.",
    action="reconfigure",
)
MIXED = Code(
    "driver.mixed-versions",
    "Some libraries are of the loaded module's release and others are not: an upgrade that stopped halfway. It only"
    " warns when CUDA and NVML are untouched.",
    action="reconfigure",
)
CONTAINER_MISMATCH = Code(
    "driver.container-mismatch",
    "A container holds driver libraries of another release than the node's module: baked into its image, or mounted"
    " before the driver was changed.",
    action="recreate-container",
)
STALE_PROCESS = Code(
    "driver.stale-process",
    "A running process still maps or mounts driver libraries that an upgrade has replaced. It fails when they no longer"
    " fit the loaded module, and warns until then.",
    action="recreate-container",
)


@check(needs=MODULE, reads=["library-path", "container-root", "pid"])
def version_mismatch(
    node: Root,
    module: LoadedModule | None,
    driver: Lazy[IfRecorded[Driver]],
    views: Lazy[list[DriverView]],
    nvml_answer: Lazy[Nvml],
) -> Findings:
    """The loaded kernel module and the libraries come from one driver release."""
    if not module:
        raise NotApplicable("this platform has no nvidia module to compare with")
    if not (installed := driver()):
        if fault := mismatch_seen_by_nvml(node, module, nvml_answer().failure):
            yield fault
            return
        raise NotRecorded("the file does not hold the driver's libraries")
    for affected in libraries_in_state(views(), LibraryState.OTHER_VERSION):
        yield _other_version(node, installed, module, affected)
    for view in views():
        if any(map(view.libraries.version_of, CORE)):
            yield Examined(view.subject)


def _other_version(node: Root, driver: Driver, module: LoadedModule, affected: AffectedLibraries) -> Fault:
    """Return the finding for libraries of another release. It only warns where CUDA and NVML are not among them."""
    first = affected.libraries[0]
    evidence = [module.source, *affected.found_evidence]
    warn = first.soname not in COMPUTE
    if affected.view.kind != "node":
        summary = (
            f"{first.soname} {affected.view.place} is of driver {first.version}, but the node runs {module.version}"
        )
        fix = "Recreate the container from an image that holds no driver libraries"
        return affected.finding(summary, evidence=evidence, fix=fix, code=CONTAINER_MISMATCH, warn=warn)
    if any(driver.version_of(soname) == module.version for soname in CORE):
        summary = f"{first.soname} is of driver {first.version}, while the rest is of {module.version}"
        return affected.finding(
            summary, evidence=evidence, fix=reinstall_driver(driver.root, module.version), code=MIXED, warn=warn
        )
    return why_they_differ(node, driver, module, affected)


@check(needs=MODULE)
def stale_links(node: Root, module: LoadedModule | None, driver: Driver, views: list[DriverView]) -> Findings:
    """No link leads to another release's file while the right one lies beside it."""
    for affected in libraries_in_state(views, LibraryState.STALE_LINK):
        yield pending_upgrade(node, driver, affected) or _stale_link(affected)
    for view in views:
        yield Examined(view.subject)


def _stale_link(affected: AffectedLibraries) -> Fault:
    """Return the fault of links that lead to another release's files, beside the right ones."""
    view, first = affected.view, affected.libraries[0]
    evidence = affected.found_evidence
    if first.right:
        evidence.append(f"{view.root.show(first.right.path)} is there too")
    stale_files = f"{shlex.quote(view.root.show(first.folder))}/lib*.so.{first.version}"
    fix = f"rm {stale_files} && {relink(view, affected.libraries)}"
    if view.kind != "node":
        fix = leave_out_of_the_image(view, first.folder, f"lib*.so.{first.version}")
    return affected.finding(
        f"{first.soname} {view.place} is a stale link to driver {first.version}, but {view.version} is loaded",
        evidence=evidence,
        fix=fix,
        code=STALE_LINKS,
    )


@check(needs=MODULE, reads=["pid"])
def stale_process(node: Root, settings: Settings, module: LoadedModule | None) -> Findings:
    """No process named by --pid holds libraries that an upgrade replaced."""
    if not settings.pid or not module:
        raise NotApplicable("no --pid was given")
    for pid in settings.pid:
        yield from _replaced_libraries(node, pid, module)


def _replaced_libraries(node: Root, pid: int, module: LoadedModule) -> Findings:
    """Judge one process. Its replaced libraries only warn for as long as they fit the loaded module."""
    subject = f"root /proc/{pid}/root"
    held = held_driver_files(node, pid)
    yield Examined(subject)
    replaced = [path.removesuffix(" (deleted)") for path in held.mapped if path.endswith(" (deleted)")]
    versions = {file.version for file in map(driver_file, replaced + held.mounted) if file}
    if not versions:
        return
    version = min(versions - {module.version}, default=module.version)
    kind = Fault
    if version == module.version:
        kind = Caution
    evidence = [f"/proc/{pid}/maps: {path} (deleted)" for path in replaced]
    evidence += [f"/proc/{pid}/mountinfo: the source of {path} was deleted" for path in held.mounted]
    yield kind(
        f"Process {pid} still holds replaced libraries of driver {version}",
        evidence=[*evidence, module.source],
        fix=f"Restart process {pid}, or recreate its container",
        code=STALE_PROCESS,
        subject=subject,
        breaks=LIBRARIES,
    )
