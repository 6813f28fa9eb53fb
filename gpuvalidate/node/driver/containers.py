"""The containers whose view of the driver is judged."""

from typing import Literal, NamedTuple

from msgspec import Struct

from gpuvalidate.api.settings import Settings
from gpuvalidate.node.access.facts import Unreadable, fact
from gpuvalidate.node.access.root import PROC_TABLE_LIMIT, Root
from gpuvalidate.node.driver.layout import PROGRAM_FOLDERS, Driver
from gpuvalidate.node.driver.libraries import Libraries, driver_file
from gpuvalidate.node.system.machine import SET_ASIDE, variable
from gpuvalidate.node.system.processes import process_variable


def own_container(node: Root, settings: Settings) -> Driver:
    """The driver as it was injected into the container that we run in."""
    path = loader_variable(node, "LD_LIBRARY_PATH")
    if settings.library_path is not None and not settings.container_root:
        path = settings.library_path
    driver = Driver(node, path, loader_variable(node, "LD_PRELOAD"))
    driver.by_soname = settings.host_root == "/" and path == (variable(node, "LD_LIBRARY_PATH") or "")
    return driver


def loader_variable(node: Root, name: str) -> str:
    """Return the value of an LD_* variable as it was before the image's entry point set it aside."""
    return variable(node, SET_ASIDE + name) or variable(node, name) or ""


def other_containers(node: Root, settings: Settings) -> list[Libraries]:
    """The libraries of each --container-root and --pid. Nothing in them is ever run or loaded."""
    containers = []
    for folder in settings.container_root:
        root = Root(folder, node.facts, name=folder.rstrip("/") or "/.", trusted=False)
        containers.append(Libraries(root, settings.library_path or ""))
    return containers + [_of_process(node, pid) for pid in settings.pid]


def _of_process(node: Root, pid: int) -> Libraries:
    """Return the libraries as this running process finds them."""
    if not node.stat(f"/proc/{pid}"):
        raise Unreadable(f"process {pid} is gone")
    folder = ""
    if not node.facts.replaying:
        # The kernel must follow this link, not we: its text reads "/" for a process in another mount namespace.
        folder = node.local(f"/proc/{pid}") + "/root"
    root = Root(folder, node.facts, name=f"/proc/{pid}/root", trusted=False)
    library_path = process_variable(node, pid, "LD_LIBRARY_PATH") or ""
    preload = process_variable(node, pid, "LD_PRELOAD") or ""
    libraries = Libraries(root, library_path, preload)
    libraries.pid = pid
    return libraries


class DriverView(NamedTuple):
    """The driver as the programs of one root see it. That root is the node or a container."""

    libraries: Libraries
    version: str | None  # what they should be: the loaded module's or, without one, the driver's own
    kind: Literal["node", "own container", "other container"]

    @property
    def root(self) -> Root:
        return self.libraries.root

    @property
    def subject(self) -> str:
        """The subject of findings about this root."""
        if self.kind == "other container":
            return f"root {self.root.name}"
        return "node"

    @property
    def pid(self) -> int | None:
        """The --pid whose root this is."""
        return self.libraries.pid

    @property
    def is_running(self) -> bool:
        """Whether it is a container that runs. What is changed in there is lost, and its driver's files are mounts."""
        return self.kind == "own container" or bool(self.pid)

    @property
    def place(self) -> str:
        """The last words of a summary such as "libcuda.so.1 is missing in /srv/jail"."""
        if self.root.is_nested:
            return f"in {self.root.name}"
        if self.kind == "node":
            return "on the node"
        return "in this container"

    @property
    def program_folders(self) -> tuple[str, ...]:
        """The directories that may hold nvidia-smi and the driver's other programs."""
        if isinstance(self.libraries, Driver):
            return self.libraries.program_folders
        return PROGRAM_FOLDERS


class Leftovers(Struct, frozen=True):
    """Driver files that a process still holds."""

    mapped: list[str]  # paths, with " (deleted)" after those that were replaced
    mounted: list[str]  # mount points whose source was deleted


@fact
def held_driver_files(root: Root, pid: int) -> Leftovers:
    """The driver files that this process maps, and those of its mounts whose source is gone."""
    maps = root.text(f"/proc/{pid}/maps", PROC_TABLE_LIMIT)
    mounts = root.text(f"/proc/{pid}/mountinfo", PROC_TABLE_LIMIT)
    if maps is None or mounts is None:
        raise Unreadable(f"process {pid} is gone")
    return Leftovers(mapped=_mapped_driver_files(maps), mounted=_deleted_driver_mounts(mounts))


def _mapped_driver_files(maps: str) -> list[str]:
    paths = {line[line.index("/") :] for line in maps.splitlines() if "/" in line}
    return sorted(path for path in paths if driver_file(path.removesuffix(" (deleted)")))


def _deleted_driver_mounts(mountinfo: str) -> list[str]:
    rows = [line.split() for line in mountinfo.splitlines() if "//deleted " in line]
    return sorted({row[4] for row in rows if len(row) > 4 and driver_file(row[4])})
