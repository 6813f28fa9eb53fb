"""NVIDIA's devices on the PCI bus."""

import posixpath
import re

from msgspec import Struct

from gpuvalidate.node.access.facts import Malformed, Unreadable, fact
from gpuvalidate.node.access.optional import if_known, if_recorded
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.kernel.generations import generation_of
from gpuvalidate.node.kernel.loaded import known_driver_gpus

DEVICES = "/sys/bus/pci/devices"
NVIDIA = 0x10DE
VGA_CLASS = 0x0300
GPU_CLASSES = (VGA_CLASS, 0x0302)
NVSWITCH_CLASS = 0x0680
MEMORY_REGION = 0x200  # the flag IORESOURCE_MEM in a device's `resource` file
PASSTHROUGH_DRIVERS = ("vfio-pci", "nvgrace_gpu_vfio_pci", "pci-stub", "pciback")


class PciDevice(Struct, frozen=True):
    address: str
    device_id: int
    pci_class: int  # class and subclass
    driver: str | None
    virtual: bool  # an SR-IOV virtual function

    @property
    def passed_through(self) -> bool:
        return self.driver in PASSTHROUGH_DRIVERS

    @property
    def folder(self) -> str:
        return f"{DEVICES}/{self.address}"


def pci_addresses(root: Root) -> list[str]:
    """Return the address of every PCI function, in bus order."""
    if not root.stat("/sys/bus"):
        raise Unreadable("/sys/bus is missing: is the node's /sys mounted there?")
    return root.names(DEVICES)


@fact
def nvidia_pci_devices(root: Root) -> list[PciDevice]:
    """Return every PCI function whose vendor is NVIDIA, in bus order."""
    addresses = [name for name in pci_addresses(root) if pci_number(root, f"{DEVICES}/{name}/vendor") == NVIDIA]
    return [_device(root, address) for address in addresses]


def pci_gpus(root: Root) -> list[PciDevice]:
    """Return the physical GPUs, whichever driver holds them."""
    return [device for device in nvidia_pci_devices(root) if device.pci_class in GPU_CLASSES and not device.virtual]


known_pci_gpus = if_known(otherwise=[])(pci_gpus)


def gpus_for_driver(node: Root) -> list[PciDevice]:
    """Return the GPUs that are not passed through, excluded, or only there for the console."""
    excluded = [gpu.address for gpu in known_driver_gpus(node) if gpu.excluded]
    kept = [gpu for gpu in pci_gpus(node) if not gpu.passed_through and gpu.address not in excluded]
    return [gpu for gpu in kept if not _is_display_card(node, gpu)]


def _is_display_card(root: Root, gpu: PciDevice) -> bool:
    """Tell whether this is a VGA card that nvidia does not drive, there for the console of a node with better GPUs."""
    if gpu.pci_class != VGA_CLASS or gpu.driver == "nvidia":
        return False
    others = [other for other in pci_gpus(root) if other.device_id != gpu.device_id and not other.passed_through]
    return any(_is_for_work(root, other, beside=gpu) for other in others)


def _is_for_work(root: Root, gpu: PciDevice, beside: PciDevice) -> bool:
    """Tell whether `gpu` is plainly the one for work, which leaves the VGA card `beside` it to the console."""
    if gpu.pci_class != VGA_CLASS or (beside.driver and gpu.driver == "nvidia"):
        return True
    if gpu.device_id < beside.device_id:  # an older GPU
        return False
    generation = generation_of(beside.device_id)
    if not generation or generation.last_branch:  # current drivers do not serve it
        return True
    return root.known_value(f"{beside.folder}/boot_vga") == "1"


@if_recorded(otherwise=None)
@fact
def memory_regions(root: Root, address: str) -> list[str] | None:
    """Return the names of the BARs that have an address. A GPU needs two at least: its registers and its memory."""
    path = f"{DEVICES}/{address}/resource"
    text = root.text(path)
    if not text:
        return None
    try:
        rows = [[int(word, 16) for word in line.split()] for line in text.splitlines()[:6]]
        return [f"BAR{number}" for number, (start, _, flags) in enumerate(rows) if start and flags & MEMORY_REGION]
    except ValueError:
        raise Malformed(f"{path}:1: not a table of PCI resources") from None


def _device(root: Root, address: str) -> PciDevice:
    """Read one device from sysfs."""
    directory = f"{DEVICES}/{address}"
    return PciDevice(
        address=address,
        device_id=pci_number(root, f"{directory}/device"),
        pci_class=pci_number(root, f"{directory}/class") >> 8,  # the last byte is the programming interface
        driver=posixpath.basename(root.link(f"{directory}/driver") or "") or None,
        virtual=bool(root.link(f"{directory}/physfn")),
    )


def pci_number(root: Root, path: str) -> int:
    """Return the number in a file such as `vendor`."""
    text = root.value(path) or ""
    if not re.fullmatch(r"0x[0-9a-fA-F]{1,8}", text):
        raise Malformed(f"{path}:1: not a hexadecimal number")
    return int(text, 16)
