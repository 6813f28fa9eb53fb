"""The RDMA devices in /sys/class/infiniband, which also lists RoCE and EFA adapters."""

import posixpath
import re

from msgspec import Struct

from gpuvalidate.node.access.facts import Malformed, Unreadable, fact
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.kernel.log_filter import PCI_ADDRESS

ADAPTERS = "/sys/class/infiniband"
INFINIBAND = "InfiniBand"


class Port(Struct, frozen=True, kw_only=True):
    number: int
    state: str  # DOWN, INIT, ARMED or ACTIVE
    physical: str  # such as Polling, Disabled or LinkUp
    rate: str  # such as "400 Gb/sec (4X NDR)"
    link_layer: str
    has_carrier: bool = True  # False where the network interface of a RoCE or EFA port is down
    subnet_manager: str = ""  # its LID, which tells one InfiniBand fabric from another

    @property
    def is_down(self) -> bool:
        return self.state == "DOWN" or not self.has_carrier

    @property
    def is_active(self) -> bool:
        return self.state.startswith("ACTIVE") and self.has_carrier

    @property
    def gigabits(self) -> float:
        """The rate in Gb/s, or 0 where it is not known."""
        if found := re.match(r"\d{1,6}(\.\d)?", self.rate):
            return float(found[0])
        return 0

    @property
    def lanes(self) -> int:
        """Of an InfiniBand port, or 0 where they are not known. For Ethernet the kernel only guesses them."""
        found = re.search(r"\((\d\d?)X", self.rate)
        if found and self.link_layer == INFINIBAND:
            return int(found[1])
        return 0


class Adapter(Struct, frozen=True, kw_only=True):
    """One RDMA device. A ConnectX card shows one for each of its ports."""

    name: str
    address: str = ""  # empty for a software device, and in a bug report
    position: str = ""  # in a bug report: which of its card's functions it is, such as "1 of 2"
    driver: str = ""
    board: str = ""
    device_id: str = ""
    firmware: str = ""
    virtual: bool = False  # an SR-IOV virtual function of a card in this machine
    interfaces: list[str] = []  # its network interfaces; for InfiniBand they are not read
    bond: str = ""  # the bonded interface that one of those is a member of
    ports: list[Port] = []
    unreadable: str = ""  # why a port is missing from `ports`

    @property
    def directory(self) -> str:
        return f"{ADAPTERS}/{self.name}"

    @property
    def label(self) -> str:
        if self.address:
            return f"{self.name} ({self.address})"
        return self.name

    @property
    def subject(self) -> str:
        return f"adapter {self.address or self.name}"

    @property
    def model(self) -> str:
        """Equal for like boards, and empty where nothing tells."""
        return self.board or self.device_id

    @property
    def chip(self) -> int:
        """Its PCI device id, or 0. sysfs writes 0x1021, and ibstat writes the same as MT4129."""
        if re.fullmatch("0x[0-9a-f]{4}|MT[1-9][0-9]{3,4}", self.device_id):
            return int(self.device_id.removeprefix("MT"), 0)
        return 0

    @property
    def is_software(self) -> bool:
        return not self.address and not self.position

    @property
    def is_bond(self) -> bool:
        return bool(self.bond) or "bond" in self.name

    @property
    def is_efa(self) -> bool:
        return self.driver == "efa"

    @property
    def is_infiniband(self) -> bool:
        return any(port.link_layer == INFINIBAND for port in self.ports)

    @property
    def has_link(self) -> bool:
        return any(not port.is_down for port in self.ports)


@fact
def rdma_adapters(root: Root) -> list[Adapter]:
    """Return every RDMA device, in the order of their names."""
    return [_adapter(root, name) for name in root.names(ADAPTERS)]


def _adapter(root: Root, name: str) -> Adapter:
    """Read one RDMA device and its ports from sysfs."""
    directory = f"{ADAPTERS}/{name}"
    ports, unreadable = [], ""
    try:
        for number in root.names(f"{directory}/ports", "[0-9]*"):
            ports.append(_port(root, name, number))
    except Unreadable as error:  # as when the firmware no longer answers
        unreadable = str(error)
    interfaces = {}
    if not any(port.link_layer == INFINIBAND for port in ports):
        interfaces = interfaces_of(root, name)
    return Adapter(
        name=name,
        address=_address(root, directory),
        driver=posixpath.basename(root.link(f"{directory}/device/driver") or ""),
        board=_optional(root, f"{directory}/board_id"),
        device_id=_optional(root, f"{directory}/device/device"),
        firmware=_optional(root, f"{directory}/fw_ver"),
        virtual=bool(root.link(f"{directory}/device/physfn")),
        interfaces=list(interfaces),
        bond=_bond_of(root, interfaces),
        ports=ports,
        unreadable=unreadable,
    )


def interfaces_of(root: Root, name: str) -> dict[str, str]:
    """Return the directory of each of the device's network interfaces, by name. Soft-RoCE names its own in a file."""
    directory = f"{ADAPTERS}/{name}/device/net"
    if names := root.names(directory):
        return {interface: f"{directory}/{interface}" for interface in names}
    if parent := _optional(root, f"{ADAPTERS}/{name}/parent"):
        return {parent: f"/sys/class/net/{parent}"}
    return {}


def _bond_of(root: Root, interfaces: dict[str, str]) -> str:
    """Return the bond that one of the interfaces belongs to, or "".

    An interface's master can also be a bridge or a VRF.
    """
    for directory in interfaces.values():
        master = posixpath.basename(root.link(f"{directory}/master") or "")
        if "bond" in master or (master and root.stat(f"{directory}/bonding_slave")):
            return master
    return ""


def _address(root: Root, directory: str) -> str:
    device = root.stat(f"{directory}/device")
    if device and re.fullmatch(PCI_ADDRESS, posixpath.basename(device.path)):
        return posixpath.basename(device.path)
    return ""


def _port(root: Root, name: str, number: str) -> Port:
    """Read one port from sysfs. Raises Unreadable."""
    directory = f"{ADAPTERS}/{name}/ports/{number}"
    state = re.fullmatch(r"\d: ([A-Z_]{1,20})", root.value(f"{directory}/state") or "")
    if not state or not re.fullmatch("[0-9]{1,5}", number):
        raise Malformed(f"{directory}/state:1: not the state of a port")
    link_layer = _optional(root, f"{directory}/link_layer")
    return Port(
        number=int(number),
        state=state[1],
        physical=_optional(root, f"{directory}/phys_state").rpartition(": ")[2],
        rate=_optional(root, f"{directory}/rate"),
        link_layer=link_layer,
        has_carrier=link_layer == INFINIBAND or _has_carrier(root, name),
        subnet_manager=_optional(root, f"{directory}/sm_lid"),
    )


def _has_carrier(root: Root, name: str) -> bool:
    """EFA's driver always says ACTIVE, so only an interface can tell. A bond outlives the interface of its card."""
    interfaces = interfaces_of(root, name)
    if not interfaces or "bond" in name or _bond_of(root, interfaces):
        return True
    return not all(_is_down(root, directory) for directory in interfaces.values())


def _is_down(root: Root, interface: str) -> bool:
    if _optional(root, f"{interface}/carrier") == "0":
        return True
    return _optional(root, f"{interface}/operstate") in ("down", "lowerlayerdown")


def _optional(root: Root, path: str) -> str:
    """Drivers refuse to read some files, such as the rate of a port that is down."""
    return (root.known_value(path) or "")[:100]
