"""Compare a fleet's nodes with each other, and with those of an earlier fleet."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

from msgspec import Struct

from gpuvalidate.fleet.outliers.readings import NodeValue, Series, Topic, listed, measured, measurement_counts
from gpuvalidate.fleet.outliers.rules import FEWEST_PEERS, count_nodes, less_measured, odd_ones, slow_ones
from gpuvalidate.report.model import Report

TOO_FEW_PEERS = f"Some measurements have fewer than {FEWEST_PEERS} like nodes to be compared with"
NOT_IN_BASELINE = f"The baseline has fewer than {FEWEST_PEERS} like nodes that show the same things"
NOT_MEASURED = "Measurements that like nodes have are missing"


class Outlier(Struct, kw_only=True):
    """A value that stands out from those of like nodes."""

    node: str  # its name
    subject: str  # the node, or its GPU, adapter or port
    name: str  # of the measurement, or of the part of the inventory
    value: int | float | str  # what it shows; text only for the inventory
    usual: int | float | str  # what its peers show
    unit: str = ""  # of both values
    peers: str = ""  # what they have in common
    measured: bool = True  # a measurement, and not a part of the inventory
    baseline: bool = False  # the peers are the baseline's nodes
    explained_by: str = ""  # the code of the node's own finding that tells this fault, if any


class Spread(Struct, kw_only=True):
    """One measurement over a group of like nodes."""

    name: str  # of the measurement
    unit: str  # such as GB/s
    peers: str  # what the nodes have in common
    nodes: int  # how many there are
    lowest: float  # of all their values
    median: float  # of all their values
    highest: float  # of all their values
    baseline: float | None = None  # the baseline's median


class Comparison:
    """The outliers among `nodes`, each measurement's spread, and the nodes that could not be compared."""

    def __init__(self, nodes: list[Report], baseline: Sequence[Report]) -> None:
        self.outliers: list[Outlier] = []
        self.spreads: list[Spread] = []
        self.not_compared: dict[str, set[str]] = defaultdict(set)  # by the reason
        self._met_baseline: set[str] = set()
        self._compare_inventories(listed(nodes), _with_enough_nodes(listed(baseline)))
        # For a node with measurements, it is those that must meet the baseline.
        self._met_baseline -= {report.node for report in nodes if report.measurements}
        self._compare_measurements(measured(nodes), _with_enough_nodes(measured(baseline)))
        if baseline and (unmet := {report.node for report in nodes} - self._met_baseline):
            self.not_compared[NOT_IN_BASELINE] = unmet
        self._note_missing_measurements(nodes, baseline)

    def _note_missing_measurements(self, nodes: list[Report], baseline: Sequence[Report]) -> None:
        """Note the nodes that have fewer measurements than their peers.

        A GPU that was not measured is no outlier, and must not look like one that was found sound.
        """
        earlier = measurement_counts(baseline)
        for group, counts in measurement_counts(nodes).items():
            for peers in (counts, earlier.get(group, {})):
                if missing := less_measured(counts, peers.values()):
                    self.not_compared[NOT_MEASURED].update(missing)

    def _compare_inventories(self, series: Series, baseline: Series) -> None:
        for topic, readings in series.items():
            self._compare(topic, readings, baseline.get(topic, []), is_measured=False)

    def _compare_measurements(self, series: Series, baseline: Series) -> None:
        for topic, readings in series.items():
            earlier = baseline.get(topic, [])
            self._compare(topic, readings, earlier, is_measured=True)
            self.spreads.append(_spread(topic, readings, earlier))
            if not earlier and count_nodes(readings) <= FEWEST_PEERS:
                self.not_compared[TOO_FEW_PEERS].update(reading.node for reading in readings)

    def _compare(self, topic: Topic, readings: list[NodeValue], earlier: list[NodeValue], is_measured: bool) -> None:
        """Add the outliers of one series. One that stands apart from both sets of peers is listed once."""
        found: list[Outlier] = []
        if count_nodes(readings) > FEWEST_PEERS:
            found += _outliers(topic, readings, readings, is_measured)
        if earlier:
            found += _outliers(topic, readings, earlier, is_measured)
            self._met_baseline.update(reading.node for reading in readings)
        self.outliers += {(outlier.node, outlier.subject): outlier for outlier in found}.values()


def _with_enough_nodes(series: Series) -> Series:
    return {topic: readings for topic, readings in series.items() if count_nodes(readings) >= FEWEST_PEERS}


def _outliers(topic: Topic, readings: list[NodeValue], peers: list[NodeValue], is_measured: bool) -> Iterator[Outlier]:
    """Yield the readings that stand out from `peers`: slow measurements, or odd values of the inventory."""
    if is_measured:
        odd = slow_ones(readings, peers, topic.unit)
    else:
        odd = odd_ones(readings, peers, topic.name)
    for reading, usual in odd:
        yield Outlier(
            node=reading.node,
            subject=reading.subject,
            name=topic.name,
            value=reading.value,
            usual=usual,
            unit=topic.unit,
            peers=topic.peers,
            measured=is_measured,
            baseline=peers is not readings,
        )


def _spread(topic: Topic, readings: list[NodeValue], earlier: list[NodeValue]) -> Spread:
    """Return the lowest, median and highest reading, and the median of the baseline's `earlier` ones."""
    values = [reading.value for reading in readings]
    spread = Spread(
        name=topic.name,
        unit=topic.unit,
        peers=topic.peers,
        nodes=count_nodes(readings),
        lowest=min(values),
        median=median(values),
        highest=max(values),
    )
    if earlier:
        spread.baseline = median(reading.value for reading in earlier)
    return spread
