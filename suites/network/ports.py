"""The ports that should be up are up, and have a subnet manager."""

import shlex
from collections import Counter

from gpuvalidate import (
    Caution,
    Code,
    Examined,
    Fault,
    Findings,
    Missing,
    NotApplicable,
    Note,
    Root,
    Settings,
    check,
)
from gpuvalidate.history.accepted import ACCEPT, unless_accepted
from gpuvalidate.history.past import recall
from gpuvalidate.node.access.facts import NotRecorded
from gpuvalidate.node.network.adapters import ADAPTERS, INFINIBAND, Adapter, rdma_adapters
from gpuvalidate.node.network.cards import slot_of
from gpuvalidate.node.network.device_files import rdma_device_files
from gpuvalidate.node.network.roles import job_adapters, left_out

from .boot import unless_starting
from .firmware import dead_cards, logged_about
from .peers import CARDS_OF_A_PATTERN, AdapterPort, card_of, in_the_same_place, links_of, require_readable
from .port_history import was_up

DOWN = Code(
    "network.port-down",
    "A port is down that should be up.",
    action="inspect-hardware",
    rule="It warns if the history has seen the port up. An uncabled port looks like a failed one, so otherwise it"
    f" takes {CARDS_OF_A_PATTERN} or more like cards: a peer is up, or these are the node's main kind of card and none"
    " has any link. So a port that is uncabled on every card is silent, and so is an unused kind of card beside a"
    " more numerous one. A RoCE or EFA port is also down when its interface has no carrier. While N ports are active,"
    " --expect-ports N accepts the others that were never seen up, unless N is exactly the number of the port's"
    " peers. gpuvalidate accept takes the ports that are down for the design.",
)
NO_SUBNET_MANAGER = Code(
    "network.no-subnet-manager",
    "An InfiniBand port has a link, but no subnet manager has made it active.",
    action="restart-service",
)
TOO_FEW = Code(
    "network.port-count",
    "Fewer ports are active than --expect-ports asks for.",
    action="inspect-hardware",
    rule="It fails, and --wait waits for it. 0 suits a node without a fabric. It counts the adapters for GPU jobs or,"
    " if there are none, all. A container counts those whose uverbs files it has. Do not use it in the kernel's"
    " exclusive RDMA namespace mode, where the node does not see an adapter that a pod holds. ibstat in a bug report"
    " does not tell which adapters are for jobs, so there the run is undecided if enough ports are active and more"
    " are listed.",
)
CHECK_THE_CABLE = "Reseat or replace its cable and transceivers, and look at its port on the switch"
IF_UNCABLED = "If it is not meant to be cabled, say with --expect-ports how many ports are"


@check(scope="node", required=False)
def ports(node: Root, settings: Settings, rdma_for_jobs: list[Adapter]) -> Findings:
    """No port is down that should be up. An uncabled port looks like a failed one, so peers and history decide."""
    links, dead = links_of(rdma_for_jobs), dead_cards(node)
    past = recall(node, settings)
    never_seen_up: dict[str, Fault] = {}
    for link in links:
        if slot_of(link.adapter.address) in dead:
            continue
        yield Examined(link.subject)
        if not link.port.is_down:
            continue
        reasons = _why_it_should_be_up(settings, link, links)
        if history := was_up(past, link):
            yield unless_starting(node, _down(node, link, [*reasons, history], ACCEPT))
        elif reasons:
            never_seen_up[link.subject] = unless_starting(node, _down(node, link, reasons, IF_UNCABLED))
    yield from unless_accepted(past, DOWN.name, never_seen_up)
    active = sum(link.port.is_active for link in links)
    yield Note(f"{active} of {len(links)} ports active")
    require_readable(rdma_for_jobs)


def _why_it_should_be_up(settings: Settings, link: AdapterPort, links: list[AdapterPort]) -> list[str]:
    """Return the evidence from the node's layout that a port which is down is meant to be up."""
    peers = in_the_same_place(link, links)
    if len(peers) < CARDS_OF_A_PATTERN or _is_cabled_as_stated(settings, peers, links):
        return []
    if up := sum(not peer.port.is_down for peer in peers):
        return [f"{up} of {len(peers)} ports in this place on like boards are up"]
    if _are_the_main_ports(peers, links):
        return [f"none of the {len(peers)} like boards has a link"]
    return []


def _is_cabled_as_stated(settings: Settings, peers: list[AdapterPort], links: list[AdapterPort]) -> bool:
    """Whether --expect-ports is met, and so says that the other ports are spare.

    A number that is just that of these peers means all of them. Ports for storage must not stand in for one.
    """
    expected = settings.expect_ports
    if expected is None or expected == len(peers):
        return False
    return sum(link.port.is_active for link in links) >= expected


def _are_the_main_ports(peers: list[AdapterPort], links: list[AdapterPort]) -> bool:
    """Whether these are the first ports of the node's main kind of card, and those cards have no link at all.

    A port that is unused on every card is a sound layout, and so is an unused kind of card beside a more numerous one.
    """
    cards = {card_of(peer.adapter) for peer in peers}
    on_these_cards = [link for link in links if card_of(link.adapter) in cards]
    if not all(link.port.is_down for link in on_these_cards):
        return False
    is_first = peers[0].place == min(link.place for link in on_these_cards)
    return is_first and len(peers) == max(Counter(link.place for link in links).values())


def _down(node: Root, link: AdapterPort, reasons: list[str], how_to_accept: str) -> Caution:
    """Return the warning for a port that is down, although `reasons` say that it should be up."""
    fix = CHECK_THE_CABLE
    if link.adapter.is_efa:
        fix = "Set its interface up with ip link. If it has no carrier then, drain the node and replace the instance"
    elif link.adapter.interfaces:
        fix = f"ip link set {shlex.quote(link.adapter.interfaces[0])} up. If it stays down: {fix}"
    elif link.port.physical == "Disabled":
        fix = f"Find out who switched it off, and enable it with ibportstate. If it stays down: {fix}"
    return Caution(
        f"{link.label} is down",
        evidence=[link.state_line, *reasons, *logged_about(node, link.adapter.address, "Cable|TX timeout")],
        fix=f"{fix}. {how_to_accept}",
        code=DOWN,
        subject=link.subject,
    )


@check(scope="node", required=False)
def subnet_manager(node: Root, rdma_for_jobs: list[Adapter]) -> Findings:
    """A subnet manager has made each InfiniBand port that has a link active."""
    links = [link for link in links_of(rdma_for_jobs) if link.port.link_layer == INFINIBAND and not link.port.is_down]
    if not links:
        raise NotApplicable("no InfiniBand port has a link")
    yield Examined()
    if waiting := [link for link in links if not link.port.is_active]:
        warning = Caution(
            f"No subnet manager has set up {', '.join(link.adapter.name for link in waiting)}",
            evidence=[link.state_line for link in waiting],
            fix="Start the fabric's subnet manager (on a switch, in UFM, or opensm on one host), or read its log",
            code=NO_SUBNET_MANAGER,
        )
        yield unless_starting(node, warning)
    require_readable(rdma_for_jobs)


@check(expectations=["expect-ports"])
def port_count(node: Root, settings: Settings) -> Findings:
    """At least as many ports are active as --expect-ports asks for."""
    expected = settings.expect_ports
    if expected is None:
        raise NotApplicable("no --expect-ports")
    adapters = _countable(node, settings)
    links = links_of(adapters)
    active = sum(link.port.is_active for link in links)
    if active < expected:
        require_readable(adapter for adapter in adapters if slot_of(adapter.address) not in dead_cards(node))
        if settings.scope == "node" and (dead := dead_cards(node)):
            raise Missing(next(iter(dead.values())))
        yield _too_few(node, settings, links, expected)
    elif len(links) > expected and any(adapter.position for adapter in adapters):
        raise NotRecorded("ibstat lists more ports than expected, and does not tell which are for GPU jobs")
    yield Examined()


def _countable(node: Root, settings: Settings) -> list[Adapter]:
    """Return the adapters for jobs or, where there is none, all. A container counts those that it was given."""
    if settings.scope == "node":
        return job_adapters(node) or rdma_adapters(node)
    given = {file.adapter for file in rdma_device_files(node) if file.kind == "uverbs" and node.stat(file.path)}
    return [adapter for adapter in rdma_adapters(node) if adapter.name in given]


def _too_few(node: Root, settings: Settings, links: list[AdapterPort], expected: int) -> Fault:
    """Return the finding for fewer active ports than --expect-ports asks for."""
    inactive = [link for link in links if not link.port.is_active]
    evidence = [f"--expect-ports {expected}", f"{ADAPTERS}: {len(links)} to count, in any state"]
    evidence += [link.state_line for link in inactive]
    summary = f"Only {len(links) - len(inactive)} of {expected} expected RDMA ports are active"
    if settings.scope == "container" and len(links) < expected:
        fix = "Recreate the container with all its adapters: the RDMA resource of its pod, or --device /dev/infiniband"
        return Fault(summary, evidence=evidence, fix=fix, code=TOO_FEW, action="recreate-container")
    counted_names = {link.adapter.name for link in links}
    others = [f"{name} {reason}" for name, reason in left_out(node).items() if name not in counted_names]
    if others:
        evidence.append(f"not counted: {', '.join(others[:8])}")
    fault = Fault(
        summary,
        evidence=evidence,
        fix="Check the cable and switch port of each port that is DOWN, and the subnet manager for INIT. Look for a"
        " missing adapter with: lspci | grep -E 'Mellanox|EFA'",
        code=TOO_FEW,
        heals=True,
    )
    return unless_starting(node, fault)
