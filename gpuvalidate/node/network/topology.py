"""What lies between two PCI devices: the bridges with their ACS settings, and the IOMMU."""

import os
import re
import struct
from typing import BinaryIO

from gpuvalidate.node.access.facts import Unreadable, fact
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.kernel.log_filter import PCI_ADDRESS
from gpuvalidate.node.kernel.pci import DEVICES

# From linux/pci_regs.h.
EXTENDED_START = 0x100
MOST_CAPABILITIES = 480
ACS_ID = 0x0D
REQUEST_REDIRECT, COMPLETION_REDIRECT = 0x04, 0x08
CAPABILITY = struct.Struct("<IHH")  # the header and, for ACS, what it can do and what is switched on


@fact
def bridges_above(root: Root, address: str) -> list[str]:
    """Return the addresses of the bridges from the root port down to this device."""
    parts = (root.link(f"{DEVICES}/{address}") or "").split("/")[:-1]
    return [part for part in parts if re.fullmatch(PCI_ADDRESS, part)]


def bridges_between(root: Root, first: str, second: str) -> list[str]:
    """Return the switch ports on the way between two devices. Empty if that way leads through the CPU in any case."""
    above_first, above_second = bridges_above(root, first), bridges_above(root, second)
    if not set(above_first) & set(above_second):
        return []
    return sorted(set(above_first) ^ set(above_second))


@fact
def acs_control(root: Root, bridge: str) -> int | None:
    """Return the bridge's ACS control word, or None if it has no ACS."""
    path = f"{DEVICES}/{bridge}/config"
    with root.open(path) as config:
        if config and len(os.pread(config.fileno(), 4, EXTENDED_START - 4)) == 4:
            return _find_acs(config)
    raise Unreadable(f"cannot read all of {path} (needs root)")


def _find_acs(config: BinaryIO) -> int | None:
    """Follow the list of extended capabilities. Each word costs a bus access, so the rest is not read."""
    offset = EXTENDED_START
    for _ in range(MOST_CAPABILITIES):
        data = os.pread(config.fileno(), CAPABILITY.size, offset)
        if offset < EXTENDED_START or len(data) < CAPABILITY.size:
            break
        header, _, control = CAPABILITY.unpack(data)
        if header & 0xFFFF == ACS_ID:
            return int(control)
        offset = (header >> 20) & 0xFFC
    return None


@fact
def iommu_mode(root: Root, address: str) -> str | None:
    """Return `identity`, `DMA` or `DMA-FQ`, or None where no IOMMU stands before the device."""
    group = f"{DEVICES}/{address}/iommu_group"
    if not root.stat(group):
        return None
    if mode := root.value(f"{group}/type"):
        return mode
    raise Unreadable(f"{group}/type is missing, so this kernel does not tell whether the IOMMU translates")


@fact
def has_arm_cpu(root: Root) -> bool:
    with root.open("/proc/cpuinfo") as file:
        return bool(file and b"CPU implementer" in (file.read(1 << 14) or b""))
    return False
