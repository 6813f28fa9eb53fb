"""No second copy of the driver's libraries lies where some programs would load it."""

import posixpath
import shlex

from gpuvalidate import LIBRARIES, Caution, Code, Examined, Fault, Findings, NotApplicable, Root, check
from gpuvalidate.advice.library_action import library_action
from gpuvalidate.advice.packages import remove_driver
from gpuvalidate.node.driver.containers import DriverView
from gpuvalidate.node.driver.layout import LAYOUTS, Driver
from gpuvalidate.node.driver.libraries import CORE, DriverFile, Libraries, driver_file
from gpuvalidate.node.kernel.pci import known_pci_gpus
from gpuvalidate.node.linking.elf import Elf
from gpuvalidate.node.linking.loader import Found
from gpuvalidate.node.system.machine import platform, version_key

from .diagnosis import diagnose, is_compat, is_stub
from .library_fixes import by_hand, ldconfig, take_off_the_path

SECOND_DRIVER = Code(
    "driver.second-driver",
    "The platform (WSL2, Jetson, GKE and others) brings its own driver, but a Linux driver package was installed too,"
    " often as another package's dependency. Programs that load its libraries find no GPU. It fails on WSL2 and Jetson"
    " when libcuda.so.1 or libnvidia-ml.so.1 leads to them, and warns otherwise.",
    action="reconfigure",
    rule="On WSL2 and Jetson it warns if such a driver is installed but the platform's is found first. On GKE"
    " and similar platforms it warns if the host's programs get another version than containers do. A"
    " Jetson with a GPU card may have an ordinary driver.",
)
UNVERSIONED_NAME = Code(
    "driver.unversioned-library",
    "libcuda.so or libnvidia-ml.so leads nowhere, or to a stub, a damaged file or another driver, though the name that"
    " ends in .so.1 is right. Most programs work. Those that ask for the short name first, such as Numba, fail.",
    action="reconfigure",
    rule="It only warns.",
)

JETSON_FOLDERS = tuple(layout.libraries for layout in LAYOUTS if layout.name == "Jetson")
OWN_FOLDERS = ("/usr/lib/wsl/", "/opt/nvidia/l4t-", *JETSON_FOLDERS)
# Any distribution searches it, so a driver there is no sign of a platform.
ORDINARY_FOLDER = "/usr/local/lib"


@check(required=False, skip_heals=True)
def second_driver(node: Root, driver: Driver, views: list[DriverView]) -> Findings:
    """A platform that brings its own driver has no other driver's libraries."""
    if name := _platform_without_linux_driver(node):
        for view in views:
            yield Examined(view.subject)
            if files := _linux_driver_files(view):
                yield _linux_driver_finding(view, name, files)
    elif driver.layout and driver.layout in LAYOUTS and driver.layout.libraries != ORDINARY_FOLDER:
        yield Examined()
        yield from _host_libraries(views[0], driver.layout.name)
    else:
        raise NotApplicable("this platform brings no driver of its own")


def _platform_without_linux_driver(node: Root) -> str | None:
    """WSL2 or Jetson, if an ordinary Linux driver cannot work here. On a Jetson with a GPU card it can."""
    if platform(node) == "wsl":
        return "WSL2"
    if platform(node) != "tegra" or known_pci_gpus(node):
        return None
    return "Jetson"


def _linux_driver_files(view: DriverView) -> list[DriverFile]:
    """The libcuda and NVML files of an ordinary Linux driver. Those of WSL2 and Jetson have no version in the name."""
    core = [file for file in view.libraries.files if f"{file.stem}.so.1" in CORE]
    foreign = [file for file in core if not file.path.startswith(OWN_FOLDERS) and not is_compat(view, file.path)]
    return [file for file in foreign if (entry := view.root.stat(file.path)) and entry.size]


def _linux_driver_finding(view: DriverView, platform_name: str, files: list[DriverFile]) -> Fault:
    """Return a fault if programs get libcuda.so.1 or NVML from these files, and otherwise a warning."""
    # An ordinary program does not have the platform's directory on its LD_LIBRARY_PATH.
    ordinary = Libraries(view.root) if view.kind == "node" else view.libraries
    paths = {file.path for file in files}
    wrong = {}
    for name in (*CORE, *map(_short_name, CORE)):
        found = ordinary.find(name)
        if found and ordinary.real_path(found.path) in paths:
            wrong[name] = found
    evidence = [ordinary.how_found(found) for found in wrong.values()]
    kind = Fault if wrong.keys() & set(CORE) else Caution
    return kind(
        f"Linux driver {files[0].version} is installed {view.place}, but {platform_name} brings its own",
        evidence=evidence or [view.root.show(file.path) for file in files],
        fix=_remove_second_driver(view, files[0].path),
        code=SECOND_DRIVER,
        subject=view.subject,
        breaks=LIBRARIES,
        action=library_action(view),
    )


def _host_libraries(view: DriverView, platform_name: str) -> Findings:
    """A warning where the host's own programs get another version than the platform gives to containers."""
    ordinary = Libraries(view.root)
    for soname in CORE:
        found, version = ordinary.find(soname), ordinary.version_of(soname)
        if found and view.version and version not in (None, view.version) and not is_compat(view, found.path):
            yield Caution(
                f"Programs {view.place} get driver {version}, but {platform_name} brings its own, {view.version}",
                evidence=[ordinary.how_found(found)],
                fix=_remove_second_driver(view, ordinary.real_path(found.path)),
                code=SECOND_DRIVER,
            )
            return


def _remove_second_driver(view: DriverView, file: str) -> str:
    """Return the fix that removes the driver which this file belongs to."""
    if view.kind != "node":
        return f"Recreate the container from an image without the driver package that brings {shlex.quote(file)}"
    return remove_driver(view.root, file)


@check(required=False)
def unversioned_names(node: Root, views: list[DriverView]) -> Findings:
    """libcuda.so and libnvidia-ml.so, where they exist, lead to libraries that work."""
    for view in views:
        yield Examined(view.subject)
        if _platform_without_linux_driver(node) and _linux_driver_files(view):
            continue  # driver.second-driver reports it
        faulty = {library.soname for library in diagnose(view)}
        for soname in CORE:
            if soname not in faulty:
                yield from _judge_short_name(view, soname)


def _judge_short_name(view: DriverView, soname: str) -> Findings:
    """Warn if a name such as libcuda.so leads to something other than a working library."""
    name = _short_name(soname)
    right = view.libraries.find(soname)
    if not right:
        return
    found = view.libraries.find(name) or _broken_link_beside(view, right, name)
    if found and (flaw := _flaw(view, soname, found, right)):
        yield Caution(
            f"{name} {view.place} is {flaw}, though {soname} is right",
            evidence=[
                view.libraries.how_found(found),
                f"{view.libraries.with_link_target(right.path)} is the driver's",
            ],
            fix=_point_at(view, found, right),
            code=UNVERSIONED_NAME,
            subject=view.subject,
            action=library_action(view),
        )


def _broken_link_beside(view: DriverView, right: Found, name: str) -> Found | None:
    """A link of this name, beside the right library, that leads nowhere. Linking with -lcuda fails on it."""
    path = posixpath.join(posixpath.dirname(right.path), name)
    if view.root.link(path) and not view.root.stat(path):
        return Found(path, Elf(damage="a link that leads nowhere"), via=right.via)
    return None


def _flaw(view: DriverView, soname: str, found: Found, right: Found) -> str | None:
    """Why this file cannot stand in for the right library, such as "a link-time stub". None if it can."""
    if found.elf.damage:
        return found.elf.damage
    file, right_file = view.root.stat(found.path), view.root.stat(right.path)
    if not file or not right_file or file.path == right_file.path:
        return None
    if is_stub(view, soname, file.path):
        return "a link-time stub"
    if named := driver_file(file.path):
        return _version_flaw(view, named)
    if file.size != right_file.size:  # WSL2 has copies in place of links
        return "a copy of another library"
    return None


def _version_flaw(view: DriverView, file: DriverFile) -> str | None:
    """None for the driver's own version, and for a newer cuda-compat library."""
    if not view.version or file.version == view.version:
        return None
    if is_compat(view, file.path) and version_key(file.version) > version_key(view.version):
        return None
    return f"of driver {file.version}, not {view.version}"


def _point_at(view: DriverView, wrong: Found, right: Found) -> str:
    """Return the fix for a wrong short name.

    In a system directory the short name becomes a link to the right file. Other directories leave the path.
    """
    real_path = view.libraries.real_path
    system = view.libraries.loader.system
    system_folders = [posixpath.dirname(right.path), *(system.folders if system else ())]
    if real_path(posixpath.dirname(wrong.path)) not in map(real_path, system_folders):
        return take_off_the_path(view, [wrong])
    link = posixpath.join(real_path(posixpath.dirname(wrong.path)), posixpath.basename(wrong.path))
    command = shlex.join(["ln", "-sfn", right.path, view.root.show(link)])
    return by_hand(view, f"{command} && {ldconfig(view)}")


def _short_name(soname: str) -> str:
    """Return libcuda.so for libcuda.so.1."""
    return soname.removesuffix(".1")
