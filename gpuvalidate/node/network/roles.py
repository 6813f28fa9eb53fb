"""Which adapters are there for GPU jobs, and which serve storage, management or virtual machines."""

import re

from gpuvalidate.node.access.facts import fact
from gpuvalidate.node.access.optional import if_known
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.kernel.pci import known_pci_gpus
from gpuvalidate.node.network.adapters import ADAPTERS, Adapter, rdma_adapters
from gpuvalidate.node.network.cards import slot_of

DEFAULT_ROUTE = re.compile(r"^(\S+)\s+0{8}(?:\s+\S+){5}\s+0{8}\s", re.MULTILINE)  # destination and mask

_known_text = if_known(otherwise=None)(Root.text)


def left_out(node: Root) -> dict[str, str]:
    """Return for each adapter that is not there for GPU jobs, by name, the reason."""
    adapters = rdma_adapters(node)
    reasons = {adapter.name: reason for adapter in adapters if (reason := _own_reason(node, adapter))}
    reasons |= _side_bonds([adapter for adapter in adapters if adapter.name not in reasons])
    reasons |= _side_cards(node, [adapter for adapter in adapters if adapter.name not in reasons])
    return reasons


def _side_bonds(adapters: list[Adapter]) -> dict[str, str]:
    """Return the bonds with their reason, unless they are most. Then that is how the node's fabric is built."""
    members = [adapter for adapter in adapters if adapter.is_bond]
    bonds = {adapter.bond or adapter.name for adapter in members}
    if len(bonds) > len(adapters) - len(members):
        return {}
    return {adapter.name: "is a bond" for adapter in members}


def _side_cards(node: Root, adapters: list[Adapter]) -> dict[str, str]:
    """Return the cards that are far from the GPUs with their reason, if most are near."""
    far = _far_from_the_gpus(node, adapters)
    if 2 * len(far) >= len(adapters):
        return {}
    return {adapter.name: "is on no GPU's NUMA node" for adapter in far}


def job_adapters(node: Root) -> list[Adapter]:
    """Return the adapters that are there for GPU jobs, whatever the state of their ports."""
    reasons = left_out(node)
    return [adapter for adapter in rdma_adapters(node) if adapter.name not in reasons]


def adapters_in_use(node: Root) -> list[Adapter]:
    """Return the job adapters that have a link.

    Many plain Ethernet cards could do RDMA and never do, so RoCE counts only where several cards have a link.
    The members of one bond count as one.
    """
    linked = [adapter for adapter in job_adapters(node) if adapter.has_link and not adapter.is_software]
    ethernet = [adapter for adapter in linked if not adapter.is_infiniband and not adapter.is_efa]
    if len({adapter.bond or slot_of(adapter.address) for adapter in ethernet}) > 1:
        return linked
    return [adapter for adapter in linked if adapter not in ethernet]


def _own_reason(node: Root, adapter: Adapter) -> str | None:
    if adapter.virtual:
        return "is a virtual function"
    if adapter.interfaces and not adapter.is_efa and set(adapter.interfaces) & set(default_route_interfaces(node)):
        return "has the default route"
    if _is_a_switch_manager(node, adapter):
        return "manages the NVSwitches"
    return None


def has_switch_manager(node: Root) -> bool:
    """Tell whether an adapter manages the NVSwitches of an HGX B200 or B300 board."""
    return any(_is_a_switch_manager(node, adapter) for adapter in rdma_adapters(node))


def _is_a_switch_manager(node: Root, adapter: Adapter) -> bool:
    """Reading a card's product data is slow, so only a card with several functions is asked, as this kind has."""
    if adapter.virtual or not adapter.is_infiniband:
        return False
    slot = slot_of(adapter.address)
    functions = [each for each in rdma_adapters(node) if not each.virtual and slot_of(each.address) == slot]
    return len(functions) > 1 and manages_nvswitches(node, adapter.name)


@if_known(otherwise=False)
@fact
def manages_nvswitches(root: Root, adapter: str) -> bool:
    """Tell whether this is the ConnectX on an HGX B200 or B300 board, whose ports lead to the NVSwitches."""
    return b"SW_MNG" in (root.read(f"{ADAPTERS}/{adapter}/device/vpd") or b"")


@fact
def default_route_interfaces(root: Root) -> list[str]:
    """Return the interfaces of the IPv4 default route, with those beneath it if it is a bond, bridge or VLAN."""
    # /proc/net is that of our own network namespace, which in a pod is not the node's.
    routes = _known_text(root, "/proc/1/net/route") or _known_text(root, "/proc/net/route") or ""
    interfaces = DEFAULT_ROUTE.findall(routes)[:1]  # the kernel lists the preferred one first
    for interface in interfaces:
        links = root.known_names(f"/sys/class/net/{interface}", "lower_*")
        lower = [link.removeprefix("lower_") for link in links]
        interfaces.extend(name for name in lower if name not in interfaces)
    return interfaces


def _far_from_the_gpus(node: Root, adapters: list[Adapter]) -> list[Adapter]:
    if not adapters:
        return []
    near = {_numa_node(node, gpu.folder) for gpu in known_pci_gpus(node)}
    if None in near:
        return []
    return [adapter for adapter in adapters if _numa_node(node, f"{adapter.directory}/device") not in {None, *near}]


def _numa_node(node: Root, device: str) -> str | None:
    number = node.known_value(f"{device}/numa_node")
    if number == "-1":
        return None
    return number
