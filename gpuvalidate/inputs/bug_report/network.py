"""The RDMA cards in a bug report's lspci listings, and their ports in its ibstat. Newer reports have that."""

import re

from gpuvalidate.inputs.bug_report.lspci import driver_in_use
from gpuvalidate.inputs.recording import Recording
from gpuvalidate.node.network.adapters import INFINIBAND, Adapter, Port, rdma_adapters
from gpuvalidate.node.network.cards import MELLANOX, UNKNOWN_DRIVER, Card, is_rdma_card, rdma_cards

IDS = re.compile(r" \[(?P<class>[0-9a-f]{4})\]: .{0,300}\[(?P<vendor>[0-9a-f]{4}):(?P<device>[0-9a-f]{4})\]")
# The device ids of ConnectX and BlueField virtual functions, from the mlx4 and mlx5 drivers.
VIRTUAL_FUNCTIONS = (0x1004, 0x1012, 0x1014, 0x1016, 0x1018, 0x101A, 0x101C, 0x101E, 0xA2D3)
ADAPTER = re.compile(r"^CA '([\w.-]{1,63})'\n((?:[ \t].*\n)*)", re.MULTILINE)
PORT = re.compile(r"^[ \t]+Port (\d{1,3}):\n", re.MULTILINE)
STATES = {"Down": "DOWN", "Initializing": "INIT", "Armed": "ARMED", "Active": "ACTIVE"}
# No machine has more. Ports are compared in pairs, so a made-up file would take minutes.
MOST_CARDS, MOST_PORTS, LONGEST_IBSTAT = 256, 256, 1 << 20


def record_cards(recording: Recording, entries: dict[str, str]) -> None:
    """`entries` has what lspci says of each address. Some listings hold only GPUs, so no card proves nothing."""
    cards = [card for address, entry in sorted(entries.items()) if (card := _card(address, entry))]
    physical = [card for card in cards if card.vendor != MELLANOX or card.device_id not in VIRTUAL_FUNCTIONS]
    cards = physical or cards  # a virtual machine's cards are virtual functions of its host's
    if 0 < len(cards) <= MOST_CARDS:
        recording.add(rdma_cards, value=cards)


def _card(address: str, entry: str) -> Card | None:
    if not (ids := IDS.search(entry)):
        return None
    vendor, device_id, pci_class = int(ids["vendor"], 16), int(ids["device"], 16), int(ids["class"], 16)
    if not is_rdma_card(vendor, device_id, pci_class):
        return None
    driver = driver_in_use(entry)
    if not driver and "\n\tControl:" not in entry:  # only a verbose listing names drivers
        driver = UNKNOWN_DRIVER
    return Card(address, vendor, device_id, pci_class, driver)


def record_adapters(recording: Recording, ibstat: str) -> None:
    """ibstat gives no address or board id. So like boards are those with one chip and as many functions."""
    if len(ibstat) > LONGEST_IBSTAT:
        return
    texts = dict(ADAPTER.findall(ibstat))
    physical = {name: text for name, text in texts.items() if not _is_virtual_function(text)} or texts
    cards: dict[str, list[str]] = {}
    for name in sorted(physical, key=lambda name: _field(texts[name], "Node GUID")):
        cards.setdefault(_field(texts[name], "System image GUID") or name, []).append(name)
    adapters = [
        _adapter(name, texts[name], f"{position} of {len(names)}")
        for names in cards.values()
        for position, name in enumerate(names, 1)
    ]
    if 0 < len(adapters) <= MOST_CARDS and sum(len(adapter.ports) for adapter in adapters) <= MOST_PORTS:
        recording.add(rdma_adapters, value=sorted(adapters, key=lambda adapter: adapter.name))


def _is_virtual_function(text: str) -> bool:
    """The type is MT and the PCI device id in decimal."""
    return _field(text, "CA type") in [f"MT{device_id}" for device_id in VIRTUAL_FUNCTIONS]


def _adapter(name: str, text: str, position: str) -> Adapter:
    pieces = PORT.split(text)[1:]
    ports = [port for number, lines in zip(pieces[::2], pieces[1::2], strict=True) if (port := _port(number, lines))]
    unreadable = ""
    if str(len(ports)) != _field(text, "Number of ports"):
        unreadable = f"ibstat does not give the state of each port of {name}"
    return Adapter(
        name=name,
        position=position,
        device_id=_field(text, "CA type"),
        firmware=_field(text, "Firmware version"),
        ports=ports,
        unreadable=unreadable,
    )


def _port(number: str, lines: str) -> Port | None:
    state, link_layer = STATES.get(_field(lines, "State")), _field(lines, "Link layer")
    if not state or not link_layer:
        return None
    if link_layer == "IB":  # as older versions write it
        link_layer = INFINIBAND
    return Port(
        number=int(number),
        state=state,
        physical=_field(lines, "Physical state"),
        rate=f"{_field(lines, 'Rate')} Gb/sec",
        link_layer=link_layer,
        subnet_manager=_field(lines, "SM lid"),
    )


def _field(text: str, name: str) -> str:
    if found := re.search(rf"^[ \t]{{1,20}}{name}: (\S{{1,100}})", text, re.MULTILINE):
        return found[1]
    return ""
