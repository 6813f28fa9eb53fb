"""When a value stands apart from its peers. It is held to the best of them, so that many bad nodes hide nothing."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from statistics import NormalDist, median_high, median_low
from typing import Any, NamedTuple

from gpuvalidate.fleet.outliers.readings import ACTIVE_PORTS, GPU_COUNT, NVLINKS, PORT_RATE, POWER_LIMIT, NodeValue
from gpuvalidate.report.wording import is_number

FEWEST_PEERS = 4  # other nodes
LEAST_SHORTFALL = 0.10
FALSE_ALARM_CHANCE = 0.001  # for a whole series whose noise is normal
MAD_TO_SIGMA = 1 / NormalDist().inv_cdf(0.75)
USUAL_TO_ODD = 3  # the usual value is on at least this many nodes for each that has the odd one
# The best peers are at least so many nodes, and this share of them. Fewer may only be unusually good.
FEWEST_BEST, SHARE_OF_THE_BEST = 2, 0.05
MORE_IS_BETTER = (GPU_COUNT, NVLINKS, ACTIVE_PORTS, PORT_RATE, POWER_LIMIT)
SIZES_OF_A_NODE = (1, 2, 4, 8, 16)  # nodes with one GPU model are sold in several of these
TIME_UNITS = ("s", "ms", "us", "µs", "ns", "seconds")

Odd = tuple[NodeValue, Any]  # a reading, and the usual value


class Level(NamedTuple):
    """What the sound ones among some values show."""

    usual: float
    allowed: float  # how much worse a value may be, as a share of `usual`


def count_nodes(readings: list[NodeValue]) -> int:
    return len({reading.node for reading in readings})


def _reached_by_the_best(of_each_node: Collection[Any]) -> Any:
    """The highest value that enough nodes reach."""
    enough = max(FEWEST_BEST, math.ceil(SHARE_OF_THE_BEST * len(of_each_node)))
    return sorted(of_each_node, reverse=True)[:enough][-1]


def _by_node(readings: list[NodeValue]) -> list[list[Any]]:
    values = defaultdict(list)
    for reading in readings:
        values[reading.node].append(reading.value)
    return list(values.values())


def slow_ones(readings: list[NodeValue], peers: list[NodeValue], unit: str) -> Iterator[Odd]:
    """The measurements that are much worse than their best peers'. More is better, except of a time."""
    sign = 1
    if unit in TIME_UNITS:
        sign = -1
    # The more values there are, the further chance alone takes one of them.
    sigmas = NormalDist().inv_cdf(1 - FALSE_ALARM_CHANCE / max(len(readings), len(peers)))
    overall = _level(peers, sign, sigmas).usual
    by_subject = {subject: _level(group, sign, sigmas).usual for subject, group in _common_subjects(peers).items()}
    if min([overall, *by_subject.values()]) <= 0:  # a share of it would mean nothing
        return
    shares = [NodeValue(peer.node, peer.subject, peer.value / by_subject.get(peer.subject, overall)) for peer in peers]
    allowed = _level(shares, sign, sigmas).allowed
    for reading in readings:
        usual = by_subject.get(reading.subject, overall)
        if sign * (1 - reading.value / usual) > allowed:
            yield reading, usual


def _level(peers: list[NodeValue], sign: int, sigmas: float) -> Level:
    """Find the sound values: begin with the best nodes', and take in all that their noise explains, until none is left.

    Noise alone leads to all values. A slower group stays out, however large it is.
    """
    values = sorted(sign * peer.value for peer in peers)  # the best last
    start = _reached_by_the_best([median_low(sign * value for value in own) for own in _by_node(peers)])
    first_sound = bisect_left(values, start - LEAST_SHORTFALL * abs(start))
    while True:
        sound = values[first_sound:]
        usual = median_low(sound)
        noise = MAD_TO_SIGMA * median_high(abs(value - usual) for value in sound) / (abs(usual) or 1)
        allowed = max(LEAST_SHORTFALL, sigmas * noise)
        first_explained = bisect_left(values, usual - allowed * abs(usual))
        if first_explained >= first_sound:
            return Level(sign * usual, allowed)
        first_sound = first_explained


def _common_subjects(peers: list[NodeValue]) -> dict[str, list[NodeValue]]:
    """The readings of each subject that enough nodes have. One slot may be slower on every node by design."""
    groups: dict[str, list[NodeValue]] = defaultdict(list)
    for peer in peers:
        groups[peer.subject].append(peer)
    return {subject: group for subject, group in groups.items() if count_nodes(group) > FEWEST_PEERS}


def odd_ones(readings: list[NodeValue], peers: list[NodeValue], name: str) -> Iterator[Odd]:
    """The inventory values that few peers have and, where more is better, those below the best peers'."""
    rare = dict(_rare_ones(readings, peers))
    numbers = [peer for peer in peers if is_number(peer.value)]
    if name not in MORE_IS_BETTER or not numbers:
        yield from rare.items()
        return
    # Each node counts with its worst part, so a slower part that every node has is no outlier.
    best = _reached_by_the_best([min(own) for own in _by_node(numbers)])
    for reading in readings:
        is_another_size = name == GPU_COUNT and reading.value in SIZES_OF_A_NODE
        if is_number(reading.value) and reading.value < best and not is_another_size:
            yield reading, best
        elif reading in rare and reading.value != best:
            yield reading, rare[reading]


def _rare_ones(readings: list[NodeValue], peers: list[NodeValue]) -> Iterator[Odd]:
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
    """The nodes that have fewer measurements of some name than their best peers."""
    names = {name for peer in peers for name in peer}
    usual = Counter({name: _reached_by_the_best([peer[name] for peer in peers]) for name in names})
    return [node for node, own in counts.items() if usual - own]
