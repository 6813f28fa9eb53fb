"""The PCI functions that are made for RDMA, whether or not a driver holds them."""

import posixpath

from msgspec import Struct

from gpuvalidate.node.access.facts import fact
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.kernel.pci import DEVICES, PASSTHROUGH_DRIVERS, pci_addresses, pci_number

MELLANOX, AMAZON = 0x15B3, 0x1D0F
EFA_DEVICE_IDS = range(0xEFA0, 0xEFB0)
ETHERNET_CLASS, INFINIBAND_CLASS = 0x0200, 0x0207
UNKNOWN_DRIVER = "?"  # where a bug report does not say whether one holds the card


class Card(Struct, frozen=True):
    """One physical function of a ConnectX, BlueField or EFA."""

    address: str
    vendor: int
    device_id: int
    pci_class: int  # class and subclass
    driver: str | None

    @property
    def subject(self) -> str:
        return f"adapter {self.address}"

    @property
    def passed_through(self) -> bool:
        return self.driver in PASSTHROUGH_DRIVERS

    @property
    def is_only_for_rdma(self) -> bool:
        """An Ethernet card may serve as no more than that."""
        return self.pci_class == INFINIBAND_CLASS or self.vendor == AMAZON


def is_rdma_card(vendor: int, device_id: int, pci_class: int) -> bool:
    if vendor == AMAZON:
        return device_id in EFA_DEVICE_IDS
    return vendor == MELLANOX and pci_class in (ETHERNET_CLASS, INFINIBAND_CLASS)


def slot_of(address: str) -> str:
    """Return the address without its function, which all functions of one card share."""
    return address.partition(".")[0]


def function_of(address: str) -> str:
    return address.partition(".")[2]


@fact
def rdma_cards(root: Root) -> list[Card]:
    """Return the cards in bus order, without virtual functions."""
    cards = []
    for address in pci_addresses(root):
        directory = f"{DEVICES}/{address}"
        vendor = pci_number(root, f"{directory}/vendor")
        if vendor not in (MELLANOX, AMAZON) or root.link(f"{directory}/physfn"):
            continue
        device_id = pci_number(root, f"{directory}/device")
        pci_class = pci_number(root, f"{directory}/class") >> 8
        if is_rdma_card(vendor, device_id, pci_class):
            driver = posixpath.basename(root.link(f"{directory}/driver") or "") or None
            cards.append(Card(address, vendor, device_id, pci_class, driver))
    return cards
