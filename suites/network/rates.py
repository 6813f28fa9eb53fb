"""Each active port runs as fast as its best peers, as it did before, and as its adapter is made to."""

from gpuvalidate import Caution, Code, Examined, Fault, Findings, Root, Settings, check
from gpuvalidate.history.accepted import IF_BUILT_SO, unless_accepted
from gpuvalidate.history.past import recall
from gpuvalidate.node.network.adapters import INFINIBAND, Adapter

from .firmware import logged_about
from .peers import CARDS_OF_A_PATTERN, AdapterPort, in_the_same_place, links_of, require_readable
from .port_history import best_rate
from .ports import CHECK_THE_CABLE

# The Gb/s of the slowest InfiniBand card with each chip, by PCI device id: ConnectX-6, -7 and -8.
SLOWEST_CARD = {0x101B: 100, 0x1021: 200, 0x1023: 400}

SLOW = Code(
    "network.port-slow",
    "An active port runs slower than it should.",
    action="inspect-hardware",
    rule="It warns if the port was faster before, has one lane, or has a faster peer. Ethernet needs"
    f" {CARDS_OF_A_PATTERN} or more like cards for that. A port on another fabric may be slower: its faster peers"
    f" share a subnet manager, and it has another. It also warns if {CARDS_OF_A_PATTERN} or more InfiniBand peers are"
    f" all below the slowest card with their chip: {', '.join(map(str, SLOWEST_CARD.values()))} Gb/s for ConnectX-6,"
    " -7 and -8. If the node is built so, run gpuvalidate accept.",
)


@check(scope="node", required=False)
def rates(node: Root, settings: Settings, rdma_for_jobs: list[Adapter]) -> Findings:
    """Each active port runs as fast as its best peers, and as it did before."""
    past = recall(node, settings)
    links = [link for link in links_of(rdma_for_jobs) if link.port.is_active and link.port.gigabits]
    never_seen_faster: dict[str, Fault] = {}
    for link in links:
        peers = in_the_same_place(link, links)
        earlier = best_rate(past, link)
        reasons = _beside_its_peers(link, peers) or _beside_its_design(link, peers)
        if link.port.gigabits < earlier:
            yield _slow(node, link, [*reasons, f"history: it ran at {earlier:g} Gb/s before"])
        elif reasons:
            never_seen_faster[f"{link.subject} {link.port.gigabits}"] = _slow(node, link, reasons)
        if link.port.lanes or earlier or len(peers) > 1:
            yield Examined(link.subject)
    yield from unless_accepted(past, SLOW.name, never_seen_faster)
    require_readable(rdma_for_jobs)


def _beside_its_peers(link: AdapterPort, peers: list[AdapterPort]) -> list[str]:
    """Return the evidence that its peers are faster, unless that is by design."""
    faster = [peer for peer in peers if peer.port.gigabits > link.port.gigabits]
    if not faster or _is_on_another_fabric(link, faster, peers):
        return []
    if link.port.link_layer != INFINIBAND and len(peers) < CARDS_OF_A_PATTERN:  # two cards may serve two networks
        return []
    return [f"{len(faster)} of {len(peers)} are faster, like {faster[0].adapter.name}: {faster[0].port.rate}"]


def _is_on_another_fabric(link: AdapterPort, faster: list[AdapterPort], peers: list[AdapterPort]) -> bool:
    """Whether the `faster` ports share a subnet manager and this one has another, as a port for storage may."""
    if len({peer.port.subnet_manager for peer in peers}) == len(peers) >= CARDS_OF_A_PATTERN:
        return False  # each rail has its own
    managers = {peer.port.subnet_manager for peer in faster}
    return len(managers) == 1 and link.port.subnet_manager not in managers


def _beside_its_design(link: AdapterPort, peers: list[AdapterPort]) -> list[str]:
    """Return the evidence that a port is slow where no peer shows it, as when all of them are."""
    if link.port.lanes == 1:
        return ["no fabric is built of single lanes"]
    least = SLOWEST_CARD.get(link.adapter.chip, 0)
    is_a_fabric = link.port.link_layer == INFINIBAND and len(peers) >= CARDS_OF_A_PATTERN
    if is_a_fabric and all(peer.port.gigabits < least for peer in peers):
        return [f"cards with this chip are made for {least} Gb/s or more, and none of these {len(peers)} reaches that"]
    return []


def _slow(node: Root, link: AdapterPort, reasons: list[str]) -> Caution:
    return Caution(
        f"{link.label} is slow: it runs at {link.port.gigabits:g} Gb/s",
        evidence=[
            f"{link.directory}/rate: {link.port.rate}",
            *reasons,
            *logged_about(node, link.adapter.address, "Cable error"),
        ],
        fix=f"{CHECK_THE_CABLE}. {IF_BUILT_SO}",
        code=SLOW,
        subject=link.subject,
    )
