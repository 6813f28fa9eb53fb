"""The driver's device files exist, lead to the driver, and can be opened."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from gpuvalidate import (
    DEVICES,
    MODULE,
    Caution,
    Examined,
    Fault,
    Findings,
    NotApplicable,
    Note,
    Root,
    Settings,
    Unreadable,
    check,
)
from gpuvalidate.advice.packages import reinstall_driver
from gpuvalidate.node.access.root import Entry
from gpuvalidate.node.driver.containers import other_containers
from gpuvalidate.node.driver.layout import Driver
from gpuvalidate.node.driver.libraries import CUDA, Libraries
from gpuvalidate.node.kernel.dev_char import Numbers
from gpuvalidate.node.kernel.devices import device_files as files_in
from gpuvalidate.node.kernel.devices import device_majors, device_root, is_setuid, nvidia_modprobe
from gpuvalidate.node.kernel.loaded import LoadedModule, device_parameters, driver_gpus
from gpuvalidate.node.kernel.uvm import unprivileged_launcher
from gpuvalidate.node.system.machine import known_distribution, platform

from .device_faults import DeviceFiles, missing_fault, numbers_fault, remake_command
from .device_permissions import denied_to_us, permissions_finding

CONTROL, UVM, UVM_TOOLS = "/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"
GPU_FILE = re.compile(r"/dev/nvidia([0-9]{1,3})")
# The major's name in /proc/devices, and the minor.
FIXED = {CONTROL: ("nvidia", 255), UVM: ("nvidia-uvm", 0), UVM_TOOLS: ("nvidia-uvm", 1)}
WITHOUT_A_SHELL = ("bottlerocket", "talos")
RECREATE = "Recreate the container with its GPUs (docker run --gpus all), or pass in the node's /dev/nvidia* again"


@check(scope="node", needs=MODULE, breaks=DEVICES)
def device_files(node: Root, module: LoadedModule | None, installed_driver: Driver | None) -> Findings:
    """The node's device files are there or will be made at first use, with the right numbers and permissions."""
    if not module:
        raise NotApplicable("this platform has other device files")
    devices = _node_devices(node, device_root(node, installed_driver))
    parameters = device_parameters(node)
    yield Examined()
    why_absent = []
    if devices.absent and not devices.root.is_nested:
        why_absent = _why_not_made_at_first_use(node, parameters)
        if not why_absent:
            yield Note("device files are made at first use")
            devices = devices._replace(absent=[])
    if unusable := devices.not_devices + devices.absent:
        fault = missing_fault(devices, _node_fix(devices, unusable, parameters), why_absent)
        # A boot script or the driver container makes them just after the module loads.
        yield replace(fault, heals=not devices.not_devices)
    if devices.misnumbered:
        yield numbers_fault(devices, _node_fix(devices, list(devices.misnumbered), parameters))
    if closed := permissions_finding(node, devices.root, devices.files, parameters, devices.place):
        yield closed


def _node_devices(node: Root, root: Root) -> DeviceFiles:
    """The files in `root` for the loaded modules and each GPU that the driver has taken."""
    majors = device_majors(node)
    needed = [CONTROL]
    needed += [f"/dev/nvidia{gpu.minor}" for gpu in driver_gpus(node) if gpu.minor is not None and not gpu.excluded]
    if "nvidia-uvm" in majors:
        needed.append(UVM)
    numbers = _numbers([*needed, UVM_TOOLS], majors)
    files = {path: entry for path, entry in files_in(root).items() if path in numbers}
    return DeviceFiles(root, files, numbers, absent=[path for path in needed if path not in files])


def _why_not_made_at_first_use(node: Root, parameters: dict[str, int]) -> list[str]:
    """Evidence that a job would not have the driver's libraries make its device files. Empty where it would."""
    if not is_setuid(nvidia_modprobe(node)):
        return ["no setuid nvidia-modprobe will create it"]
    if not parameters.get("ModifyDeviceFiles", 1):
        return ["nvidia-modprobe will not create it: ModifyDeviceFiles is 0"]
    if launcher := unprivileged_launcher(node):
        return [f"{launcher}: such jobs cannot create it"]
    return []


def _node_fix(devices: DeviceFiles, paths: list[str], parameters: dict[str, int]) -> str:
    """Return the fix that makes these device files again on the node."""
    if devices.root.is_nested:
        return remake_command(devices, paths, parameters)
    if known_distribution(devices.root).id in WITHOUT_A_SHELL:
        return reinstall_driver(devices.root, None)
    return (
        f"{remake_command(devices, paths, parameters)}. They are lost at each boot, and nvidia-uvm's number can change:"
        " have a boot script make them with the numbers in /proc/devices, as nvidia-modprobe does"
    )


@check(needs=MODULE | DEVICES, breaks=DEVICES, reads=["container-root", "pid"])
def container_devices(node: Root, settings: Settings, module: LoadedModule | None, driver: Driver) -> Findings:
    """A container that was given GPUs has the device files to reach them."""
    if platform(node) != "linux":
        raise NotApplicable("this platform has other device files")
    others = [libraries for libraries in other_containers(node, settings) if _was_given_devices(libraries.root)]
    if settings.scope == "container":
        yield from _judge_own_container(node, driver)
    elif not others:
        raise NotApplicable("no container with device files was given")
    for libraries in others:
        yield from _judge_other_container(node, libraries)


def _was_given_devices(root: Root) -> bool:
    """Whether the root has real device files.

    An unpacked image has no device files, and a jail seen from outside has only their empty mount points.
    """
    return any(entry.kind != "file" or entry.size for entry in _compute_files(root).values())


def _judge_own_container(node: Root, driver: Driver) -> Findings:
    """Judge the device files of the container that we run in."""
    try:
        majors = device_majors(node)
    except Unreadable:  # a sandbox hides the list, and has numbers of its own
        majors = {}
        yield Note("device numbers not compared")
    devices = _container_devices(driver, majors, needs_uvm=True, place=" in this container")
    yield Examined()
    for fault in _container_faults(devices, majors):
        yield replace(fault, needs=MODULE)
    if denied := denied_to_us(node, devices.files):
        yield replace(denied, needs=MODULE)


def _judge_other_container(node: Root, libraries: Libraries) -> Findings:
    """Judge the device files of a --container-root or a --pid."""
    root, majors = libraries.root, device_majors(node)
    devices = _container_devices(libraries, majors, needs_uvm="nvidia-uvm" in majors, place=f" in {root.name}")
    subject = f"root {root.name}"
    yield Examined(subject)
    for fault in _container_faults(devices, majors):
        yield replace(fault, subject=subject)
    closed = permissions_finding(node, root, devices.files, {}, devices.place)
    if closed and not isinstance(closed, Caution):  # we do not know the groups of its users
        yield replace(closed, subject=subject)


def _container_devices(libraries: Libraries, majors: dict[str, int], needs_uvm: bool, place: str) -> DeviceFiles:
    """Return a container's device files.

    A container needs the control file, the file of at least one GPU and, for CUDA, nvidia-uvm.
    """
    files = _compute_files(libraries.root)
    needed = [CONTROL]
    if needs_uvm and libraries.find(CUDA):
        needed.append(UVM)
    if not any(map(GPU_FILE.fullmatch, files)):
        needed.append("/dev/nvidia0 (or any other GPU's)")
    numbers = _numbers(list(files), majors)
    for path, (major, _) in numbers.items():
        # A container may know its GPU by another number than the node does.
        if GPU_FILE.fullmatch(path) and (actual := files[path].device):
            numbers[path] = (major, actual[1])
    return DeviceFiles(libraries.root, files, numbers, [path for path in needed if path not in files], place)


def _container_faults(devices: DeviceFiles, majors: dict[str, int]) -> Iterator[Fault]:
    """Yield the faults for a container's device files that are missing or have the wrong numbers."""
    if UVM in devices.absent and majors and "nvidia-uvm" not in majors:
        fix = f"On the node, now and at each boot: nvidia-modprobe -u -c 0. {RECREATE}"
        yield missing_fault(devices, fix, ["/proc/devices: the node has not loaded nvidia-uvm"])
    elif devices.absent or devices.not_devices:
        yield replace(missing_fault(devices, RECREATE, []), action="recreate-container")
    if devices.misnumbered:
        yield replace(numbers_fault(devices, RECREATE), action="recreate-container")


def _compute_files(root: Root) -> dict[str, Entry]:
    """What stands under the names of the device files that CUDA and NVML open."""
    return {path: entry for path, entry in files_in(root).items() if path in FIXED or GPU_FILE.fullmatch(path)}


def _numbers(paths: list[str], majors: dict[str, int]) -> dict[str, Numbers]:
    """The major and minor that each file should have. A file whose module is not loaded is left out."""
    numbers = {}
    for path in paths:
        if gpu := GPU_FILE.fullmatch(path):
            name, minor = "nvidia", int(gpu[1])
        else:
            name, minor = FIXED[path]
        if name in majors:
            numbers[path] = (majors[name], minor)
    return numbers
