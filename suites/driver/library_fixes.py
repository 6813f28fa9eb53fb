"""What to do about a library that the loader misses or takes wrongly, in each kind of root."""

import posixpath
import shlex

from gpuvalidate.advice.packages import reinstall_driver
from gpuvalidate.node.access.optional import if_known, if_recorded
from gpuvalidate.node.driver.containers import DriverView
from gpuvalidate.node.linking.ldcache import configured_folders, files_naming_folder
from gpuvalidate.node.linking.loader import Found
from gpuvalidate.node.system.machine import known_distribution

from .diagnosis import DEBIANS_FOLDER, LibraryDiagnosis, diagnose

# They have no shell, or build /etc and the libraries' directory from a declaration.
NOT_CHANGED_BY_HAND = ("bottlerocket", "talos", "nixos")
MOUNT_BY_HOST_PATH = (
    "Recreate the container with a GPU request (--gpus, or CDI). Do not pass one container's driver mounts on to"
    " another: the engine looks for their sources on the host"
)


def ldconfig(view: DriverView) -> str:
    """The command that remakes this root's links and ld.so.cache."""
    if view.root.is_nested:
        return f"ldconfig -r {shlex.quote(view.root.name)}"
    return "ldconfig"


def relink(view: DriverView, libraries: list[LibraryDiagnosis], into: str = "") -> str:
    """The command that makes the loader find these libraries' right files, once nothing else is in the way.

    ldconfig alone does that only in directories that it searches. The others' libraries need a link in `into`.
    """
    steps = []
    aside = [library for library in libraries if library.right and not _is_searched(view, library.folder)]
    for folder in dict.fromkeys(library.folder for library in aside):
        steps.append(shlex.join(["ldconfig", "-n", view.root.show(folder)]))
    if aside and into:
        targets = [f"{library.folder}/{library.soname}" for library in aside]
        steps.append(shlex.join(["ln", "-sf", *targets, view.root.show(into)]))
    return " && ".join([*steps, ldconfig(view)])


def link_folder(library: LibraryDiagnosis) -> str:
    """The directory in which the loader should find the library's link."""
    return library.folder.removesuffix(DEBIANS_FOLDER)


_configured_folders = if_known(otherwise=[])(configured_folders)


def _is_searched(view: DriverView, folder: str) -> bool:
    """Whether the loader or ldconfig looks in this directory."""
    folders = [*view.libraries.loader.folders(), *_configured_folders(view.root)]
    return folder in map(view.libraries.real_path, folders)


def restore_files(view: DriverView) -> str:
    """The fix for driver files that are damaged."""
    if view.kind == "node":
        return reinstall_driver(view.root, view.version)
    return MOUNT_BY_HOST_PATH


def by_hand(view: DriverView, command: str) -> str:
    """The command as a fix for this root: with how to make it last or, where it cannot be typed, another way."""
    if view.is_running:
        return f"Have the image's entry point run this, and recreate the container: {_from_inside(view, command)}"
    if view.kind != "node":
        return f"{command}. Do the same in the image, or each time the driver is mounted there"
    if not view.root.is_nested and known_distribution(view.root).id in NOT_CHANGED_BY_HAND:
        return reinstall_driver(view.root, view.version)
    return command


def _from_inside(view: DriverView, command: str) -> str:
    """Return a command for a process's root as that process would write it."""
    if not view.root.is_nested:
        return command
    return command.replace(f" -r {view.root.name}", "").replace(view.root.name, "")


def leave_out_of_the_image(view: DriverView, folder: str, names: str) -> str:
    """Return the fix for a container's wrong driver files. Any of them may be a mount, which rm cannot remove."""
    if not view.is_running:
        folder = view.root.show(folder)
    return (
        f"Take {shlex.quote(folder)}/{names} out of the image, and out of any volume that mounts it. Then recreate the"
        " container: the driver's files must come from the node alone"
    )


def put_on_the_path(view: DriverView, folder: str) -> str:
    """The fix that has the loader search this directory."""
    if _holds_a_libc(view, folder):
        return (
            "Mount or copy only NVIDIA's libraries into a directory that the loader searches, then run"
            f" {ldconfig(view)}. Do not add {shlex.quote(folder)} to the path: its libc would break every program"
        )
    config = shlex.quote(view.root.show("/etc/ld.so.conf.d/nvidia.conf"))
    return by_hand(view, f"echo {shlex.quote(folder)} >> {config} && {ldconfig(view)}")


@if_recorded(otherwise=False)
def _holds_a_libc(view: DriverView, folder: str) -> bool:
    return bool(view.root.stat(f"{folder}/libc.so.6"))


def take_off_the_path(view: DriverView, wrong: list[Found]) -> str:
    """The fix that stops the loader from finding these files, in all of their directories."""
    by_folder: dict[str, list[Found]] = {}
    for found in wrong:
        by_folder.setdefault(posixpath.dirname(found.path), []).append(found)
    return ". ".join(_hide_folder(view, folder, files) for folder, files in by_folder.items())


def _hide_folder(view: DriverView, folder: str, files: list[Found]) -> str:
    """Return the fix that stops the loader from finding these files of one directory."""
    real_path, quoted = view.libraries.real_path, shlex.quote(folder)
    if files[0].via == "LD_LIBRARY_PATH":
        return f"Remove {quoted} from LD_LIBRARY_PATH, in the profile, job script or image that sets it"
    is_searched_anyway = real_path(folder) in map(real_path, view.libraries.loader.folders())
    if is_searched_anyway and view.kind != "node":
        return leave_out_of_the_image(view, *posixpath.split(real_path(files[0].path)))
    if is_searched_anyway:
        hidden = [library for library in diagnose(view) if library.found in files]
        return by_hand(view, f"{_remove(view, real_path(folder), files)} && {relink(view, hidden, real_path(folder))}")
    if view.is_running:
        return f"Remove {quoted} from {_from_inside(view, _config_files(view, folder))} in the image, and rebuild it"
    return by_hand(view, f"Remove {quoted} from {_config_files(view, folder)}, then run {ldconfig(view)}")


def _remove(view: DriverView, folder: str, files: list[Found]) -> str:
    """The command that removes the links, and their files in this directory, which ldconfig would link again."""
    links = [posixpath.join(folder, posixpath.basename(found.path)) for found in files]
    targets = [view.libraries.real_path(found.path) for found in files]
    paths = links + [path for path in targets if posixpath.dirname(path) == folder]
    return shlex.join(["rm", *map(view.root.show, dict.fromkeys(paths))])


def _config_files(view: DriverView, folder: str) -> str:
    """The config files of ldconfig that name the directory, in words."""
    files = files_naming_folder(view.root, folder)
    named = " and ".join(shlex.quote(view.root.show(file)) for file in files)
    return named or f"the files in {shlex.quote(view.root.show('/etc/ld.so.conf.d'))}"
