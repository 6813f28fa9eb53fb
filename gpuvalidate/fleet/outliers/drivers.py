"""Find the nodes that have another driver than those with the same GPU model. Few peers are enough for that."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from gpuvalidate.fleet.outliers.comparison import Outlier
from gpuvalidate.fleet.outliers.readings import DRIVER, NODE, UNKNOWN_MODEL
from gpuvalidate.report.model import Report

USUAL_TO_ODD = 2  # the usual driver is on at least this many nodes for each that has the odd one


def odd_drivers(nodes: list[Report], baseline: Iterable[Report], among_peers: bool) -> Iterator[Outlier]:
    """Hold each node to the baseline's like nodes. If that has none, and with `among_peers`, to the others."""
    earlier = _by_model(baseline)
    for model, drivers in _by_model(nodes).items():
        if model not in earlier and not among_peers:
            continue
        counts = Counter(earlier.get(model, drivers).values())
        [(usual, most)] = counts.most_common(1)
        for node, driver in drivers.items():
            if counts[driver] * USUAL_TO_ODD <= most:
                yield Outlier(
                    node=node,
                    subject=NODE,
                    name=DRIVER,
                    value=driver,
                    usual=usual,
                    peers=model,
                    measured=False,
                    baseline=model in earlier,
                )


def _by_model(nodes: Iterable[Report]) -> dict[str, dict[str, str]]:
    """Return each node's driver, under the model of most of its GPUs."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for report in nodes:
        seen = report.seen
        if seen.driver:
            models = Counter(gpu.name for gpu in seen.gpus or () if gpu.name)
            found[max(models, key=models.__getitem__, default=UNKNOWN_MODEL)][report.node] = seen.driver
    return found
