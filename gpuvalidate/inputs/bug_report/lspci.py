"""NVIDIA's PCI devices, from a bug report's short and verbose lspci listings together."""

import re
from collections.abc import Iterable

from gpuvalidate.inputs.recording import Recording
from gpuvalidate.node.kernel.pci import PciDevice, memory_regions, nvidia_pci_devices
from gpuvalidate.node.kernel.xids import silent_on_the_bus
from gpuvalidate.node.probes.nvml import sysfs_address

ADDRESS = r"(?:[0-9a-f]{4,8}:)?[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"
FIRST_LINE = re.compile(rf"^(?={ADDRESS} )", re.MULTILINE)
# As `lspci -nn` writes them, and as the script does where there is no lspci.
IDS = (
    re.compile(r" \[(?P<class>[0-9a-f]{4})\]: .{0,300}\[10de:(?P<device>[0-9a-f]{4})\]"),
    re.compile(r" (?P<class>[0-9a-f]{4})[0-9a-f]{2}: Vendor 10de Device (?P<device>[0-9a-f]{4})"),
)
ANY_IDS = re.compile(r"\[[0-9a-f]{4}:[0-9a-f]{4}\]|: Vendor [0-9a-f]{4} Device")
MEMORY = re.compile(r"^\t(?:Region (\d): )?(?:\[virtual\] )?Memory at (\S+) \((\d\d)", re.MULTILINE)
ALL_ONES = re.compile(r"\(rev ff\)|^00:( ff){16}", re.MULTILINE)


def record_pci(recording: Recording, entries: dict[str, str], taken: set[str]) -> None:
    """Add the PCI facts, if there is a listing. `taken` has the addresses that the nvidia module lists in /proc."""
    if not any(ANY_IDS.search(entry) for entry in entries.values()):  # older verbose listings give only names
        return
    devices = []
    for address, entry in sorted(entries.items()):
        if device := _device(address, entry, entries, taken):
            devices.append(device)
            recording.add(memory_regions, address, value=_regions(entry))
            recording.add(silent_on_the_bus, address, value=bool(ALL_ONES.search(entry)))
    recording.add(nvidia_pci_devices, value=devices)


def entries_of(listings: Iterable[str]) -> dict[str, str]:
    """All that the listings say of each device, by its address."""
    entries: dict[str, list[str]] = {}
    for listing in listings:
        for entry in FIRST_LINE.split(listing)[1:]:
            entries.setdefault(sysfs_address(entry.partition(" ")[0]), []).append(entry)
    return {address: "".join(texts) for address, texts in entries.items()}


def driver_in_use(entry: str) -> str | None:
    if in_use := re.search(r"Kernel driver in use: (\S+)", entry):
        return in_use[1]
    return None


def _device(address: str, entry: str, entries: dict[str, str], taken: set[str]) -> PciDevice | None:
    """None for another vendor's device."""
    ids = IDS[0].search(entry) or IDS[1].search(entry)
    if not ids:
        return None
    driver = driver_in_use(entry)
    if not driver and address in taken:
        driver = "nvidia"
    # lspci does not mark a virtual function. It follows its GPU, which is the first device on their bus.
    first = f"{address.rpartition(':')[0]}:00.0"
    virtual = address != first and f"[10de:{ids['device']}]" in entries.get(first, "")
    return PciDevice(
        address=address,
        device_id=int(ids["device"], 16),
        pci_class=int(ids["class"], 16),
        driver=driver,
        virtual=virtual,
    )


def _regions(entry: str) -> list[str] | None:
    """The memory BARs that have an address. None if the listing shows no BARs."""
    lines = MEMORY.findall(entry)
    if not lines:
        return None
    assigned, next_number = [], 0
    for printed_number, start, bits in lines:
        number = int(printed_number or next_number)  # only `lspci -vv` numbers them
        next_number = number + int(bits) // 32
        if re.fullmatch("0*[1-9a-f][0-9a-f]*", start):
            assigned.append(f"BAR{number}")
    return assigned
