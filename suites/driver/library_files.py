"""The driver's files are there, and whole."""

import posixpath
import shlex

from msgspec.structs import replace

from gpuvalidate import Caution, Code, Examined, Fault, Findings, Note, Root, Settings, Unreadable, check
from gpuvalidate.advice.library_action import library_action
from gpuvalidate.advice.packages import reinstall_driver
from gpuvalidate.inventory import Inventory
from gpuvalidate.node.access.root import Entry
from gpuvalidate.node.driver.containers import DriverView
from gpuvalidate.node.driver.layout import Driver
from gpuvalidate.node.driver.libraries import COMPUTE, CORE, CUDA, NVML, DriverFile
from gpuvalidate.node.engines.toolkit import wrapper_script
from gpuvalidate.node.kernel.devices import device_files
from gpuvalidate.node.system.machine import platform
from gpuvalidate.node.system.processes import launchers

from ..app.no_gpu import without_a_gpu
from .diagnosis import AffectedLibraries, LibraryState, damage, diagnose, examined_roots, libraries_in_state
from .library_fixes import ldconfig, leave_out_of_the_image, restore_files

MISSING = Code(
    "driver.library-missing",
    "A library that CUDA or NVML needs is absent: a partial install or, in a container, too few"
    " NVIDIA_DRIVER_CAPABILITIES. A container that lacks only NVML draws a warning, since CUDA works there.",
    action="reconfigure",
)
NO_DRIVER_IN_ROOT = Code(
    "driver.root-without-driver",
    "A --container-root holds neither driver libraries nor device files. That is normal for an unpacked image, which"
    " gets them as it starts, so it only warns. For a --pid, it is the cause app.no-gpu.",
    action="none",
)
DAMAGED = Code(
    "driver.library-damaged",
    "A driver library is empty, truncated, a directory or not an ELF file. In a container that is a mount point"
    " whose file was not mounted.",
    action="reconfigure",
)
PROGRAM_DAMAGED = Code(
    "driver.program-damaged",
    "A driver program is a directory, empty or damaged. An engine makes a directory when the source of a file mount is"
    " missing, as when a container passes its own driver mounts on to a nested one.",
    action="reconfigure",
)
NO_SMI = Code(
    "driver.smi-missing",
    "nvidia-smi is not installed. CUDA works without it, but many health checks do not.",
    action="reconfigure",
    rule="It only warns, and only on the node itself. WSL2 and Jetson need none.",
)
EMPTY_WINS = Code(
    "driver.empty-library-wins",
    "Nodes with different drivers share one root. Each mounts its own version over an empty file, and the last to run"
    " ldconfig points the links at its version, which is empty on the others. nvidia-smi exits 12 there.",
    action="reconfigure",
)
SHARED_JAIL = Code(
    "driver.shared-jail",
    "This root holds another driver version's empty mount points. It works on this node only until a node with that"
    " version runs ldconfig in it.",
    action="reconfigure",
    rule="It only warns.",
)

PROGRAMS = (
    "nvidia-smi",
    "nvidia-persistenced",
    "nvidia-debugdump",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
)
ONE_DRIVER_PER_JAIL = (
    "Run one driver version on all nodes that share this root, or give each node its own library directory"
)


@check(owns=["driver.not-installed", "driver.not-injected"])
def libraries(node: Root, settings: Settings, driver: Driver, views: list[DriverView]) -> Findings:
    """The driver is installed, or injected, with all that CUDA and NVML need."""
    yield Note(_location(driver))
    yield Inventory(driver_root=driver.root.name or "/", driver_libraries=driver.version)
    for affected in libraries_in_state(views, LibraryState.MISSING):
        if not _absent_by_design(node, affected):
            yield _missing_libraries(node, settings, affected)
    for view in views:
        yield Examined(view.subject)


def _location(driver: Driver) -> str:
    """A few words on where the driver is. Empty for the usual place."""
    if driver.root.is_nested:
        return f"in {driver.root.name}"
    if driver.layout:
        return f"{driver.layout.name} layout"
    return ""


def _absent_by_design(node: Root, affected: AffectedLibraries) -> bool:
    """Whether these libraries are rightly missing.

    Older Jetsons have no NVML, and the driver of a vGPU host has no CUDA.
    """
    names = [library.soname for library in affected.libraries]
    if names == [NVML]:
        return platform(node) == "tegra"
    return names == [CUDA] and any(file.stem == "libnvidia-vgpu" for file in affected.view.libraries.files)


def _missing_libraries(node: Root, settings: Settings, affected: AffectedLibraries) -> Fault:
    """Return the finding for missing libraries. It only warns where a container can do without them."""
    view = affected.view
    names = [library.soname for library in affected.libraries]
    searched = ":".join(view.libraries.loader.folders())
    evidence = [f"{name} is not in ld.so.cache, nor in {searched}" for name in names]
    summary = f"The driver lacks {affected.names} {view.place}"
    if view.kind == "node":
        return affected.finding(summary, evidence=evidence, fix=reinstall_driver(view.root, view.version), code=MISSING)
    if view.kind == "other container" and set(CORE) <= set(names) and not device_files(view.root):
        if not view.root.names("/usr") and not view.root.names("/lib"):
            raise Unreadable(f"{view.root.name} has nothing in /usr or /lib: is that root mounted?")
        if view.pid:
            return without_a_gpu(node, settings, view.pid)
        fix = "Nothing, if this is an image. Otherwise mount the node's driver and devices into it"
        return affected.finding(
            f"No driver libraries {view.place}", evidence=evidence, fix=fix, code=NO_DRIVER_IN_ROOT, warn=True
        )
    fix = "Recreate the container with NVIDIA_DRIVER_CAPABILITIES=compute,utility"
    if view.pid and "Apptainer" in launchers(node, view.pid):
        fix = "Start the container with apptainer --nv"
    return affected.finding(summary, evidence=evidence, fix=fix, code=MISSING, warn=names == [NVML])


@check()
def libraries_whole(views: list[DriverView]) -> Findings:
    """No driver library is empty, truncated or a directory."""
    yield from examined_roots(views)
    for affected in libraries_in_state(views, LibraryState.DAMAGED):
        view = affected.view
        paths = [file.path for library in affected.libraries if (file := library.found or library.right)]
        evidence = [f"{view.libraries.with_link_target(path)}: {damage(view, path)}" for path in paths]
        summary = f"{affected.libraries[0].soname} {view.place} is {damage(view, paths[0])}"
        yield affected.finding(
            summary, evidence=evidence, fix=restore_files(view), code=DAMAGED, warn=_are_old_mount_points(affected)
        )


def _are_old_mount_points(affected: AffectedLibraries) -> bool:
    """Whether these empty files are harmless.

    An image that was committed from a GPU container keeps the mount points of libraries it is no longer given.
    """
    if affected.view.kind == "node":
        return False
    return all(
        library.soname not in COMPUTE and library.version not in (None, affected.view.version)
        for library in affected.libraries
    )


@check()
def programs(node: Root, views: list[DriverView]) -> Findings:
    """nvidia-smi is there, and no driver program is a directory or empty."""
    for view in views:
        found = _programs_in(view)
        must_have_smi = view.kind == "node" and platform(node) == "linux"
        if found or must_have_smi:
            yield Examined(view.subject)
        if damaged := _cannot_run_among(view, found):
            yield _damaged_programs(view, damaged)
        elif must_have_smi and not any(path.endswith("/nvidia-smi") for path in found):
            yield Caution(
                "nvidia-smi is not installed",
                evidence=[f"not in {':'.join(map(view.root.show, view.program_folders))}"],
                fix=restore_files(view),
                code=NO_SMI,
            )


def _programs_in(view: DriverView) -> dict[str, Entry]:
    """The driver's programs by path. A link that leads nowhere is none."""
    paths = [path for folder in view.program_folders for path in view.root.glob(f"{folder}/nvidia-*")]
    return {path: entry for path in paths if path.endswith(PROGRAMS) and (entry := view.root.stat(path))}


def _cannot_run_among(view: DriverView, found: dict[str, Entry]) -> list[str]:
    """The distinct real paths of the programs that cannot run."""
    return list(dict.fromkeys(entry.path for entry in found.values() if _cannot_run(view, entry)))


def _cannot_run(view: DriverView, entry: Entry) -> bool:
    """Whether the program is a directory, empty or, for nvidia-smi, neither a whole ELF file nor a script."""
    if entry.kind != "file" or not entry.size:
        return True
    if not entry.path.endswith("/nvidia-smi"):
        return False
    return bool(damage(view, entry.path)) and not wrapper_script(view.root, entry.path)


def _damaged_programs(view: DriverView, paths: list[str]) -> Fault:
    return Fault(
        f"{posixpath.basename(paths[0])} {view.place} is {damage(view, paths[0])}",
        evidence=[f"{view.root.show(path)}: {damage(view, path)}" for path in paths],
        fix=restore_files(view),
        code=PROGRAM_DAMAGED,
        subject=view.subject,
        action=library_action(view),
    )


@check()
def shared_jail(views: list[DriverView]) -> Findings:
    """No root holds the empty mount points of another node's driver."""
    yield from examined_roots(views)
    for affected in libraries_in_state(views, LibraryState.EMPTY_WINS):
        yield _empty_library_wins(affected)
    for view in views:
        already_broken = any(
            library.state in (LibraryState.EMPTY_WINS, LibraryState.DAMAGED) for library in diagnose(view)
        )
        if view.kind == "node" or already_broken:
            continue
        if empty := _empty_files_of_other_versions(view):
            yield Caution(
                f"Empty files of driver {empty[0].version} lie beside {view.version} {view.place}",
                evidence=[f"{view.root.show(file.path)}: empty (0 bytes)" for file in empty],
                fix=ONE_DRIVER_PER_JAIL,
                code=SHARED_JAIL,
                subject=view.subject,
            )


def _empty_files_of_other_versions(view: DriverView) -> list[DriverFile]:
    others = [file for file in view.libraries.files if file.version != view.version]
    return [file for file in others if (entry := view.root.stat(file.path)) and not entry.size]


def _empty_library_wins(affected: AffectedLibraries) -> Fault:
    """Return the fault of a shared root whose links lead to another node's empty files."""
    view, first = affected.view, affected.libraries[0]
    summary = f"{first.soname} {view.place} leads to an empty file of driver {first.version}, not to {view.version}"
    evidence = [f"{view.libraries.with_link_target(found.path)}: {found.elf.damage}" for found in affected.found]
    evidence.append(f"this node runs {view.version}: {affected.right_paths[0]} is whole")
    folder = posixpath.dirname(view.libraries.real_path(affected.found[0].path))
    stale = f"{shlex.quote(view.root.show(folder))}/lib*.so.{first.version}"
    fix = f"{ONE_DRIVER_PER_JAIL}. Once no node runs {first.version}: rm {stale} && {ldconfig(view)}"
    if view.is_running:  # on the other nodes those files are mounts, and here the root may be gone with the process
        fix = f"{ONE_DRIVER_PER_JAIL}. {leave_out_of_the_image(view, folder, f'lib*.so.{first.version}')}"
    return replace(affected.finding(summary, evidence=evidence, fix=fix, code=EMPTY_WINS), action="reconfigure")
