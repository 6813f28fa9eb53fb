"""When a value stands apart from its peers. The rules use medians and majorities, which a few bad nodes cannot move."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from statistics import NormalDist, median, median_low
from typing import Any

from gpuvalidate.results.outliers.readings import NodeValue

FEWEST_PEERS = 4  # other nodes
LEAST_SHORTFALL = 0.10
FALSE_ALARM_CHANCE = 0.001  # for a whole series whose noise is normal
MAD_TO_SIGMA = 1 / NormalDist().inv_cdf(0.75)
USUAL_TO_ODD = 3  # the usual value is on at least this many nodes for each that has the odd one
TIME_UNITS = ("s", "ms", "us", "µs", "ns", "seconds")

Odd = tuple[NodeValue, Any]  # a reading, and the usual value


def count_nodes(readings: list[NodeValue]) -> int:
    return len({reading.node for reading in readings})


def slow_ones(readings: list[NodeValue], peers: list[NodeValue], unit: str) -> Iterator[Odd]:
    """The measurements that are much worse than their peers'. More is better, except of a time."""
    overall = median(peer.value for peer in peers)
    by_subject = _medians_by_subject(peers)
    if min([overall, *by_subject.values()]) <= 0:  # a share of it would mean nothing
        return
    noise = MAD_TO_SIGMA * median(abs(peer.value / by_subject.get(peer.subject, overall) - 1) for peer in peers)
    # The more values there are, the further chance alone takes one of them.
    sigmas = NormalDist().inv_cdf(1 - FALSE_ALARM_CHANCE / max(len(readings), len(peers)))
    allowed = max(LEAST_SHORTFALL, sigmas * noise)
    for reading in readings:
        usual = by_subject.get(reading.subject, overall)
        shortfall = 1 - reading.value / usual
        if unit in TIME_UNITS:
            shortfall = -shortfall
        if shortfall > allowed:
            yield reading, usual


def _medians_by_subject(peers: list[NodeValue]) -> dict[str, float]:
    """The median of each subject that enough nodes have. One slot may be slower on every node by design."""
    groups: dict[str, list[NodeValue]] = defaultdict(list)
    for peer in peers:
        groups[peer.subject].append(peer)
    return {
        subject: median(peer.value for peer in group)
        for subject, group in groups.items()
        if count_nodes(group) > FEWEST_PEERS
    }


def rare_ones(readings: list[NodeValue], peers: list[NodeValue]) -> Iterator[Odd]:
    """The inventory values that few peers have. It counts nodes, so a part that each node has one of is not rare."""
    nodes_with: dict[Any, set[str]] = defaultdict(set)
    for peer in peers:
        nodes_with[peer.value].add(peer.node)
    usual = max(nodes_with, key=lambda value: len(nodes_with[value]))
    if len(nodes_with[usual]) < FEWEST_PEERS:
        return
    for reading in readings:
        if len(nodes_with.get(reading.value, ())) * USUAL_TO_ODD <= len(nodes_with[usual]):
            yield reading, usual


def less_measured(counts: dict[str, Counter[str]], peers: Collection[Counter[str]]) -> list[str]:
    """The nodes that have fewer measurements of some name than most of their peers."""
    having = Counter(name for peer in peers for name in peer)
    common = [name for name, nodes in having.items() if 2 * nodes > len(peers)]
    usual = Counter({name: median_low(peer[name] for peer in peers) for name in common})
    return [node for node, own in counts.items() if usual - own]
