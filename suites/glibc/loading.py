"""Programs and libraries load with the libc that they will meet."""

import posixpath
from collections.abc import Sequence

from gpuvalidate import (
    LIBRARIES,
    RUNTIME,
    Caution,
    Code,
    Examined,
    Fault,
    Findings,
    NotApplicable,
    Root,
    Unreadable,
    check,
)
from gpuvalidate.advice.library_action import library_action
from gpuvalidate.advice.packages import reinstall_driver
from gpuvalidate.advice.toolkit_fixes import install_toolkit
from gpuvalidate.node.access.optional import if_recorded
from gpuvalidate.node.driver.containers import DriverView
from gpuvalidate.node.driver.libraries import COMPUTE
from gpuvalidate.node.engines.toolkit import Toolkit
from gpuvalidate.node.linking.elf import elf
from gpuvalidate.node.linking.glibc import glibc_release
from gpuvalidate.node.linking.loader import Loader, LoadFailure
from gpuvalidate.node.system.machine import version_key

TOOLKIT_TOO_NEW = Code(
    "glibc.toolkit-too-new",
    "A toolkit program or library was built for a newer glibc than the host has, as with the GPU Operator's default"
    " toolkit image on CentOS 7. No GPU container starts.",
    action="reconfigure",
)
TOOLKIT_UNLOADABLE = Code(
    "glibc.toolkit-unloadable",
    "A toolkit program cannot start, because it, its loader or a library that it needs is missing or damaged.",
    action="reconfigure",
)
DRIVER_UNLOADABLE = Code(
    "glibc.driver-unloadable",
    "A driver library or nvidia-smi needs a newer glibc, or a library that this root lacks.",
    action="reconfigure",
    rule="It fails for nvidia-smi and the libraries that CUDA and NVML use. For the others it warns, and only of too"
    " old a glibc, since graphics libraries rightly lack X11 on a server.",
)
NO_GLIBC = Code(
    "glibc.absent",
    "The container has no glibc, as with Alpine's musl, or glibc's loader is missing or damaged. NVIDIA's libraries"
    " need it.",
    action="recreate-container",
)

USUAL_LIBC = ("/usr/lib/*64*-linux-gnu/libc.so.6", "/lib/*64*-linux-gnu/libc.so.6", "/usr/lib64/libc.so.6")
OLDER_OPERATOR_TOOLKIT = (
    "Use a toolkit built for this distribution: set toolkit.version in the GPU Operator to a -centos7 or -ubi8 tag,"
    " or install the host's nvidia-container-toolkit package and set toolkit.enabled=false"
)
OLDER_PACKAGED_TOOLKIT = "Install the nvidia-container-toolkit packages that were built for this distribution"

_recorded_glob = if_recorded(otherwise=[])(Root.glob)


@check(scope="node", breaks=RUNTIME, skip_heals=True, for_slurm=False)
def toolkit_programs(node: Root, toolkit: Toolkit) -> Findings:
    """The host's loader can start each toolkit program."""
    failures = []
    for program in toolkit.programs:
        load = Loader(node, program.library_path).load(program.path)
        failures += load.failures
        if load.modelled:
            yield Examined(program.path)
    too_new = _too_new(failures)
    if too_new:
        worst = too_new[0]
        yield Fault(
            f"{posixpath.basename(worst.needer)} needs {worst.detail}, but the host has glibc {_release(Loader(node))}",
            evidence=_messages(node, too_new),
            fix=OLDER_OPERATOR_TOOLKIT if toolkit.from_operator else OLDER_PACKAGED_TOOLKIT,
            code=TOOLKIT_TOO_NEW,
        )
    if broken := [failure for failure in failures if failure not in too_new]:
        yield Fault(
            f"The container toolkit cannot start: {broken[0].message}",
            evidence=_messages(node, broken),
            fix=install_toolkit(node, toolkit.from_operator),
            code=TOOLKIT_UNLOADABLE,
        )


@check(needs=LIBRARIES, breaks=LIBRARIES)
def driver_libraries(views: list[DriverView]) -> Findings:
    """Each root's loader can load the driver's libraries and nvidia-smi."""
    for view in views:
        if not view.libraries.loader.system:
            continue
        vital = _whole_files(view, [found.path for name in COMPUTE if (found := view.libraries.find(name))])
        if vital:
            yield Examined(view.subject)
        if failures := _load_failures(view, vital) + _smi_failures(view):
            yield _unloadable(Fault, view, failures)
            continue
        # Graphics libraries rightly lack X11 on a server, so for the others only glibc's version counts.
        others = [file.path for file in view.libraries.files if file.version == view.version]
        if too_new := _too_new(_load_failures(view, others)):
            yield _unloadable(Caution, view, too_new)


@if_recorded(otherwise=[])
def _smi_failures(view: DriverView) -> list[LoadFailure]:
    """Why the first nvidia-smi of this root cannot start. Empty where it can, or there is none."""
    for folder in view.program_folders:
        path = f"{folder}/nvidia-smi"
        if view.root.stat(path):
            return _load_failures(view, _whole_files(view, [path]))
    return []


def _whole_files(view: DriverView, paths: list[str]) -> list[str]:
    """Those that are undamaged ELF files. The others are left to the driver validator."""
    return [path for path in paths if (summary := elf(view.root, path)) and not summary.damage]


def _load_failures(view: DriverView, paths: list[str]) -> list[LoadFailure]:
    return [failure for path in paths for failure in view.libraries.loader.load(path).failures]


def _unloadable(kind: type[Fault], view: DriverView, failures: list[LoadFailure]) -> Fault:
    """Return a finding of this kind for driver files that do not load, worded for the worst failure."""
    if too_new := _too_new(failures):
        first = too_new[0]
        trouble = f"needs {first.detail}, but glibc is {_release(view.libraries.loader)}"
    else:
        first = failures[0]
        trouble = "cannot be loaded"
    if view.kind != "node":
        fix = "Use an image with a newer, complete glibc"
    elif too_new:
        fix = "Install a driver that was built for this distribution, then drain the node and reboot it"
    else:
        fix = reinstall_driver(view.root, view.version)
    return kind(
        f"{posixpath.basename(first.needer)} {trouble} {view.place}",
        evidence=_messages(view.root, failures),
        fix=fix,
        code=DRIVER_UNLOADABLE,
        subject=view.subject,
        action=library_action(view),
    )


@check(breaks=LIBRARIES)
def present(views: list[DriverView]) -> Findings:
    """Each container that was given the driver has glibc."""
    for view in views:
        if view.libraries.loader.system:
            yield Examined(view.subject)
        elif view.kind != "node":
            yield from _without_glibc(view)
    if views[0].kind == "node" and not views[0].libraries.loader.system:
        if libc := _usual_libc(views[0].root):
            raise Unreadable(f"{libc} is there, but glibc's loader is missing or damaged")
        if len(views) == 1:
            raise NotApplicable("this system has no loader of glibc in the usual place")


def _without_glibc(view: DriverView) -> Findings:
    """The fault of a container that has no loader of glibc. An image such as NixOS's keeps its own elsewhere."""
    if musl := view.root.glob("/lib/ld-musl-*"):
        summary = f"There is musl but no glibc {view.place}"
        evidence = f"{view.root.show(musl[0])} is the only dynamic loader"
    elif libc := _usual_libc(view.root):
        summary = f"glibc's dynamic loader is missing or damaged {view.place}"
        evidence = f"{libc} is there, but no ld-linux in /lib64 or /lib can load it"
    else:
        return
    yield Examined(view.subject)
    yield Fault(
        summary,
        evidence=[evidence],
        fix="Use an image with a complete glibc, such as Debian, Ubuntu or UBI",
        code=NO_GLIBC,
        subject=view.subject,
    )


def _usual_libc(root: Root) -> str | None:
    """The path of a libc of glibc in one of the usual places, as the node sees it."""
    for pattern in USUAL_LIBC:
        if paths := _recorded_glob(root, pattern):
            return root.show(paths[0])
    return None


def _too_new(failures: Sequence[LoadFailure]) -> list[LoadFailure]:
    """The failures for lack of a glibc version, the newest version first."""
    versions = [failure for failure in failures if failure.kind == "version" and failure.detail.startswith("GLIBC_2")]
    return sorted(versions, key=lambda failure: version_key(failure.detail), reverse=True)


def _release(loader: Loader) -> str:
    """The release of the glibc that this loader gives, in words that follow "glibc"."""
    libc = loader.find("libc.so.6")
    return (libc and glibc_release(loader.root, libc.path)) or "of an unknown release"


def _messages(root: Root, failures: Sequence[LoadFailure]) -> list[str]:
    """Each distinct failure as a line of evidence."""
    messages = list(dict.fromkeys(failure.message for failure in failures))
    if root.is_nested:
        return [f"in {root.name}: {message}" for message in messages]
    return messages
