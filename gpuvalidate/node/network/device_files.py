"""The device files through which programs reach an adapter."""

import re

from msgspec import Struct

from gpuvalidate.node.access.facts import Malformed, fact
from gpuvalidate.node.access.root import Root

DEVICE_DIRECTORY = "/dev/infiniband"
CLASSES = {"uverbs": "/sys/class/infiniband_verbs", "umad": "/sys/class/infiniband_mad"}


class DeviceFile(Struct, frozen=True):
    """A device that the kernel has registered. Its file may be missing."""

    kind: str  # a key of CLASSES
    name: str
    adapter: str
    numbers: tuple[int, int]

    @property
    def path(self) -> str:
        return f"{DEVICE_DIRECTORY}/{self.name}"


@fact
def rdma_device_files(root: Root) -> list[DeviceFile]:
    """Return the uverbs and umad devices. Only a subnet manager needs issm, so that is left out."""
    files = []
    for kind, directory in CLASSES.items():
        for name in root.names(directory, f"{kind}[0-9]*"):
            numbers = re.fullmatch("([0-9]{1,7}):([0-9]{1,7})", root.value(f"{directory}/{name}/dev") or "")
            if not numbers:
                raise Malformed(f"{directory}/{name}/dev:1: no device numbers")
            adapter = root.value(f"{directory}/{name}/ibdev") or ""
            files.append(DeviceFile(kind, name, adapter, (int(numbers[1]), int(numbers[2]))))
    return files


def flaw_of(root: Root, file: DeviceFile) -> str | None:
    """Return what is wrong with this root's file for the device, as a line of evidence."""
    entry = root.stat(file.path)
    if not entry:
        return f"{root.show(file.path)} is missing"
    if not entry.device:
        return f"{root.show(file.path)} is a {entry.kind}, not a character device"
    if entry.device != file.numbers:
        return "{} is device {}:{}, but the kernel has {}:{}".format(root.show(file.path), *entry.device, *file.numbers)
    return None
