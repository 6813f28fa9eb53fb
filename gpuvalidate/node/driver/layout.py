"""Find the driver's user space: on the host, where a special distribution keeps it, or in a driver container."""

from typing import NamedTuple

from gpuvalidate.node.access.facts import Unreadable, fact
from gpuvalidate.node.access.optional import if_recorded
from gpuvalidate.node.access.root import PROC_TABLE_LIMIT, Root
from gpuvalidate.node.driver.libraries import CORE, Libraries
from gpuvalidate.node.kubernetes.operator_paths import DRIVER_CONTAINER, DRIVER_CONTAINER_READY
from gpuvalidate.node.system.processes import processes

PROGRAM_FOLDERS = ("/usr/bin", "/usr/sbin", "/bin", "/sbin", "/usr/local/bin", "/opt/bin", "/usr/local/nvidia/bin")
DRIVER_CONTAINER_PROGRAMS = ("nvidia-driver", "nvidia-installer")


class Layout(NamedTuple):
    """A place that holds the driver by design, whether or not the loader searches it."""

    name: str
    libraries: str
    programs: str
    cached: bool = False  # whether the platform lists the libraries in ld.so.cache at boot


LAYOUTS = (
    Layout("WSL2", "/usr/lib/wsl/lib", "/usr/lib/wsl/lib", cached=True),
    Layout("Jetson", "/usr/lib/aarch64-linux-gnu/nvidia", "/usr/sbin", cached=True),
    Layout("Jetson", "/usr/lib/aarch64-linux-gnu/tegra", "/usr/sbin", cached=True),
    Layout("GKE", "/home/kubernetes/bin/nvidia/lib64", "/home/kubernetes/bin/nvidia/bin"),
    Layout("Container-Optimized OS", "/var/lib/nvidia/lib64", "/var/lib/nvidia/bin"),
    Layout("Bottlerocket", "/usr/lib/nvidia/tesla", "/usr/libexec/nvidia/tesla/bin", cached=True),
    Layout("Talos", "/usr/local/glibc/usr/lib", "/usr/local/bin"),
    Layout("Talos", "/usr/local/glibc/lib", "/usr/local/bin"),
    Layout("Talos", "/usr/local/lib", "/usr/local/bin"),
    Layout("Flatcar", "/opt/nvidia/current/usr/lib64", "/opt/bin", cached=True),
    Layout("NixOS", "/run/opengl-driver/lib", "/run/booted-system/sw/bin"),
)
# A --driver-root may be a bare install folder rather than a system.
BARE_LAYOUTS = tuple(Layout("install folder", folder, "/bin") for folder in ("/lib64", "/usr/lib64", "/lib", "/"))


class Driver(Libraries):
    """An installed driver. `root` is the node, a driver container or, in container scope, our own container."""

    layout: Layout | None = None
    by_soname = False  # whether our own process can dlopen the libraries by name, as a workload would

    @property
    def version(self) -> str | None:
        """The version of NVML or, without one, of libcuda."""
        return next(filter(None, map(self.version_of, CORE)), None)

    @property
    def findable(self) -> bool:
        """Whether the loader finds libcuda or NVML."""
        return any(map(self.find, CORE))

    @property
    def present(self) -> bool:
        """Whether a file of libcuda or NVML is there, even one that the loader does not find."""
        return self.findable or any(f"{file.stem}.so.1" in CORE for file in self.files)

    def path(self, soname: str) -> str | None:
        """The file that the loader gives for this name, as the node sees it. None if absent or damaged."""
        found = self.find(soname)
        if not found or found.elf.damage:
            return None
        return self.root.show(self.real_path(found.path))

    @property
    def program_folders(self) -> tuple[str, ...]:
        """The directories that may hold nvidia-smi and the driver's other programs."""
        if self.layout:
            return (self.layout.programs, *PROGRAM_FOLDERS)
        return PROGRAM_FOLDERS


def find_driver(node: Root, driver_root: str | None, module_version: str | None) -> Driver | None:
    """The driver in use. Of several, that is the one that fits the loaded module, then one that the loader finds."""
    if driver_root:
        drivers = _drivers_in(node.beneath(driver_root))
    else:
        drivers = _drivers_in(node)
        if node.names(DRIVER_CONTAINER) and not (drivers and _container_is_leftover(node)):
            drivers += _drivers_in(node.beneath(DRIVER_CONTAINER))

    def rank(driver: Driver) -> tuple[bool, bool]:
        return bool(module_version) and driver.version == module_version, driver.findable

    return max(drivers, key=rank, default=None)


def _container_is_leftover(node: Root) -> bool:
    """Whether no container runs behind the driver container's directory. A live one mounts its root there."""
    try:
        mounted = is_mount_point(node, DRIVER_CONTAINER)
        if mounted and not _mount_is_stale(node):
            return False
        return not node.stat(DRIVER_CONTAINER_READY)
    except Unreadable:
        return False


@if_recorded(otherwise=False)
def _mount_is_stale(node: Root) -> bool:
    """Whether a killed driver container left its mount behind. The host then has device files of its own."""
    return bool(node.stat("/dev/nvidiactl")) and not processes(node, *DRIVER_CONTAINER_PROGRAMS)


@if_recorded(otherwise=True)
@fact
def is_mount_point(node: Root, path: str) -> bool:
    """Whether the node's first process sees a mount at this path."""
    table = node.text("/proc/1/mountinfo", PROC_TABLE_LIMIT)
    if not table:
        raise Unreadable("/proc/1/mountinfo is missing or empty")
    return any(line.split()[4:5] == [path] for line in table.splitlines())


def _drivers_in(root: Root) -> list[Driver]:
    """The drivers in this root: the one on the loader's path, and one for each layout that holds its libraries."""
    plain = Driver(root)
    special = _layout_drivers(root, LAYOUTS)
    if not plain.loader.system:
        special += _layout_drivers(root, BARE_LAYOUTS)
    # A layout that the loader also leads to is still that layout.
    same = [driver for driver in special if all(driver.path(soname) == plain.path(soname) for soname in CORE)]
    return [driver for driver in same or [plain, *special] if driver.present]


def _layout_drivers(root: Root, layouts: tuple[Layout, ...]) -> list[Driver]:
    """Return a driver for each of these layouts whose directory holds libcuda or NVML."""
    drivers = []
    for layout in layouts:
        if any(root.stat(f"{layout.libraries.rstrip('/')}/{soname}") for soname in CORE):
            driver = Driver(root, layout.libraries)
            driver.layout = layout
            drivers.append(driver)
    return drivers
