"""Findings about device files that are missing or have the wrong numbers, and the commands that remake them."""

import shlex
from typing import NamedTuple

from gpuvalidate import Code, Fault, Root
from gpuvalidate.node.access.root import Entry
from gpuvalidate.node.kernel.dev_char import Numbers
from gpuvalidate.text import in_brief

MISSING = Code(
    "driver.device-missing",
    "A device file that NVML or CUDA opens is absent or is not a character device, and nothing will create it.",
    action="reconfigure",
    rule="On the node, a missing file is no fault if a setuid nvidia-modprobe will create it at first use. A"
    " launcher without privileges, such as enroot, cannot use that program, so there the file must exist. A"
    " container needs /dev/nvidiactl, the file of one GPU and, for CUDA, /dev/nvidia-uvm.",
)
WRONG_NUMBERS = Code(
    "driver.device-numbers",
    "A device file has other numbers than the kernel gave the driver. nvidia-uvm's major can change each time it"
    " loads, so a file made earlier leads nowhere.",
    action="reconfigure",
    rule="In a sandbox that hides /proc/devices the numbers are not compared, and the report says so. A"
    " container may know its GPU by another minor number than the node does.",
)


class DeviceFiles(NamedTuple):
    """The driver's device files in one root."""

    root: Root
    files: dict[str, Entry]  # what is there, by path
    numbers: dict[str, Numbers]  # the major and minor that each should have, where known
    absent: list[str]  # those that are needed and not there
    place: str = ""  # for a summary, such as " in this container"

    @property
    def not_devices(self) -> list[str]:
        """The paths that hold something other than a character device."""
        return [path for path, entry in self.files.items() if not entry.device]

    @property
    def misnumbered(self) -> dict[str, Numbers]:
        """The numbers that each wrong file has."""
        actual = {path: entry.device for path, entry in self.files.items() if entry.device}
        return {path: numbers for path, numbers in actual.items() if numbers != self.numbers.get(path, numbers)}


def missing_fault(devices: DeviceFiles, fix: str, why: list[str]) -> Fault:
    """The fault for files that are absent or no devices. `why` is more evidence."""
    show = devices.root.show
    evidence = [f"{show(path)} is a {devices.files[path].kind}, not a character device" for path in devices.not_devices]
    evidence += [f"{show(path)} is missing" for path in devices.absent]
    if not devices.not_devices:
        state = "missing"
    elif not devices.absent:
        state = "not a character device"
    else:
        state = "missing, or not a character device"
    return Fault(
        f"Device file {in_brief(devices.not_devices + devices.absent)}{devices.place}: {state}",
        evidence=evidence + why,
        fix=fix,
        code=MISSING,
    )


def numbers_fault(devices: DeviceFiles, fix: str) -> Fault:
    """The fault for files with the wrong major or minor number."""
    evidence = []
    for path, (major, minor) in devices.misnumbered.items():
        wanted = devices.numbers[path]
        evidence.append(
            f"{devices.root.show(path)} is {major}:{minor}, but /proc/devices makes it {wanted[0]}:{wanted[1]}"
        )
    paths = in_brief(list(devices.misnumbered))
    return Fault(
        f"Device file {paths}{devices.place}: stale, with the wrong major or minor number",
        evidence=evidence,
        fix=fix,
        code=WRONG_NUMBERS,
    )


def remake_command(devices: DeviceFiles, paths: list[str], parameters: dict[str, int]) -> str:
    """The command that makes these files again, with the mode and owner that the module's parameters ask for."""
    mode = parameters.get("DeviceFileMode", 0o666) & 0o777
    owner = f"{parameters.get('DeviceFileUID', 0)}:{parameters.get('DeviceFileGID', 0)}"
    steps = []
    for path in paths:
        if path not in devices.numbers:
            continue
        name = shlex.quote(devices.root.show(path))
        major, minor = devices.numbers[path]
        if path in devices.files:
            steps.append(f"rm -d {name}")
        steps.append(f"mknod -m {mode:o} {name} c {major} {minor}")
        if owner != "0:0":
            steps.append(f"chown {owner} {name}")
    return " && ".join(steps) or "nvidia-modprobe -u -c 0"
