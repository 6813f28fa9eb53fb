"""Each adapter's PCIe link is as fast as the adapter and its slot allow."""

import re
from typing import NamedTuple

from gpuvalidate import Caution, Code, Examined, Fault, Findings, Root, Settings, check
from gpuvalidate.history.accepted import IF_BUILT_SO, unless_accepted
from gpuvalidate.history.past import recall
from gpuvalidate.node.access.optional import if_known
from gpuvalidate.node.kernel.pci import DEVICES
from gpuvalidate.node.network.adapters import Adapter
from gpuvalidate.node.network.topology import bridges_above
from gpuvalidate.node.system.machine import is_virtual_machine

from .peers import CARDS_OF_A_PATTERN, is_a_pattern

PCIE_LINK = Code(
    "network.pcie-link",
    "An adapter's PCIe link is narrower or slower than it and its slot allow.",
    action="inspect-hardware",
    rule=f"Where the slot is hidden, as in a virtual machine, the link is held to the best of {CARDS_OF_A_PATTERN} or"
    " more like cards. If the node is built so, run gpuvalidate accept.",
)

_may_be_virtual = if_known(otherwise=True)(is_virtual_machine)


class Link(NamedTuple):
    lanes: int
    speed: float  # GT/s

    def __str__(self) -> str:
        return f"x{self.lanes} at {self.speed:g} GT/s"

    @property
    def capacity(self) -> float:
        return self.lanes * self.speed


class Possible(NamedTuple):
    link: Link
    source: str  # the words before it in the evidence


@check(scope="node", required=False)
def pcie_links(node: Root, settings: Settings, rdma_in_use: list[Adapter]) -> Findings:
    """Each connected adapter has as fast a PCIe link as its slot allows, or as the best of the like boards."""
    slow: dict[str, Fault] = {}
    for adapter in rdma_in_use:
        link = _link(node, f"{adapter.directory}/device", "current")
        if not link or not (possible := _possible(node, adapter, rdma_in_use)):
            continue
        yield Examined(adapter.subject)
        if link.capacity < possible.link.capacity:
            slow[f"{adapter.subject} {link.capacity}"] = Caution(
                f"The PCIe link of adapter {adapter.label} is slow",
                evidence=[f"{link}, where {possible.source} {possible.link}"],
                fix=f"Drain the node, power it off, and reseat the adapter. {IF_BUILT_SO}",
                code=PCIE_LINK,
                subject=adapter.subject,
            )
    yield from unless_accepted(recall(node, settings), PCIE_LINK.name, slow)


def _possible(node: Root, adapter: Adapter, adapters: list[Adapter]) -> Possible | None:
    """Return the link that the adapter should have, if anything tells."""
    own = _link(node, f"{adapter.directory}/device", "max")
    on_bare_metal = not _may_be_virtual(node)  # a hypervisor makes up the slots
    if own and on_bare_metal and (slot := _slot(node, adapter)):
        return Possible(Link(min(own.lanes, slot.lanes), min(own.speed, slot.speed)), "it and its slot allow")
    peers = [peer for peer in adapters if peer.model == adapter.model]
    links = [link for peer in peers if (link := _link(node, f"{peer.directory}/device", "current"))]
    if not is_a_pattern(peers):
        return None
    best = Possible(max(links, key=lambda link: link.capacity), "its best peers have")
    if own and on_bare_metal and own.lanes > best.link.lanes:
        return Possible(Link(own.lanes, best.link.speed), "it is made for")
    return best


@if_known(otherwise=None)
def _slot(node: Root, adapter: Adapter) -> Link | None:
    """Return the best link of the port that the adapter is plugged into."""
    if adapter.address and (bridges := bridges_above(node, adapter.address)):
        return _link(node, f"{DEVICES}/{bridges[-1]}", "max")
    return None


def _link(node: Root, device: str, which: str) -> Link | None:
    """Return the `current` or the `max` link of a PCI device, where the machine tells."""
    width = node.known_value(f"{device}/{which}_link_width")
    speed = node.known_value(f"{device}/{which}_link_speed")
    if found := re.match(r"([1-9][0-9]?) ([0-9]{1,3}(?:\.[0-9])?) GT/s", f"{width} {speed}"):
        return Link(int(found[1]), float(found[2]))
    return None
