"""Each measurement's spread over a fleet, as a histogram in SVG with the outliers marked."""

import math
from collections import Counter

from gpuvalidate.fleet.outliers.comparison import Outlier, Spread
from gpuvalidate.fleet.outliers.findings import described
from gpuvalidate.fleet.outliers.readings import Topic, measured
from gpuvalidate.fleet.summary import Fleet
from gpuvalidate.report.wording import amount, figure
from gpuvalidate.text import counted
from gpuvalidate.writers import measurements
from gpuvalidate.writers.markup import Markup, tag

MOST_PLOTS = 120
MOST_MARKS = 200  # in one plot
# In the units of the SVG.
WIDTH, HEIGHT = 340, 112
MARGIN = 20
TOP, AXIS = 16, 92
BAR = 4
MARK_HEIGHT = AXIS - 18
LONGEST_LABEL = 18


def plots(fleet: Fleet, anchors: dict[str, str]) -> list[Markup]:
    """A figure for each measurement in each group of like nodes, those with outliers first."""
    if not fleet.spreads:
        return []
    series = measured(fleet.nodes)
    outliers: dict[Topic, list[Outlier]] = {}
    for outlier in fleet.outliers:
        if outlier.measured:
            outliers.setdefault(_topic(outlier), []).append(outlier)
    spreads = sorted(fleet.spreads, key=lambda spread: _topic(spread) not in outliers)
    figures = []
    for spread in spreads[:MOST_PLOTS]:
        values = [reading.value for reading in series[_topic(spread)]]
        figures.append(_figure(spread, values, outliers.get(_topic(spread), []), anchors))
    remarks = ["Bars count values on a square-root scale, the line is their median, and a red dot is an outlier"]
    remarks += measurements.caveats(fleet.nodes)
    if len(spreads) > MOST_PLOTS:
        remarks.append(f"{len(spreads) - MOST_PLOTS} more are in the JSON report")
    return [tag("p", tag("small", ". ".join(remarks) + ".")), tag("div", *figures, class_="plots")]


def _topic(each: Spread | Outlier) -> Topic:
    return Topic(each.name, each.unit, each.peers)


class _Scale:
    """Where a value lies on the axis. That spans at least 20 % below the median to 5 % above, so noise looks small."""

    def __init__(self, spread: Spread) -> None:
        size = abs(spread.median) or 1
        ends = [spread.lowest, spread.highest, spread.median - 0.2 * size, spread.median + 0.05 * size]
        if spread.baseline is not None:
            ends.append(spread.baseline)
        self.low = min(ends)
        self.high = max(ends)

    def x(self, value: float) -> float:
        span = self.high - self.low or 1
        return MARGIN + (value - self.low) / span * (WIDTH - 2 * MARGIN)


def _figure(spread: Spread, values: list[float], outliers: list[Outlier], anchors: dict[str, str]) -> Markup:
    scale = _Scale(spread)
    shapes = [*_bars(values, scale), *_axis(scale), _upright(scale.x(spread.median), "median")]
    shapes.append(_text(figure(spread.median), scale.x(spread.median), TOP - 4))
    facts = [counted(spread.nodes, "node"), f"median {amount(spread.median, spread.unit)}"]
    facts.append(counted(len(outliers), "outlier"))
    if spread.baseline is not None:
        shapes.append(_upright(scale.x(spread.baseline), "baseline"))
        facts.append(f"baseline {amount(spread.baseline, spread.unit)} (dashed)")
    shapes += _marks(outliers, scale, anchors)
    summary = ", ".join(facts)
    return tag(
        "figure",
        tag(
            "figcaption",
            tag("strong", spread.name),
            tag("small", spread.peers),
            tag("small", summary),
        ),
        tag("svg", *shapes, viewBox=f"0 0 {WIDTH} {HEIGHT}", role="group", aria_label=f"{spread.name}: {summary}"),
    )


def _bars(values: list[float], scale: _Scale) -> list[Markup]:
    """Heights go by the square root, and have a least size, so that one value still shows beside thousands."""
    counts = Counter(int(scale.x(value) // BAR) for value in values)
    most = max(counts.values())
    bars = []
    for place, count in sorted(counts.items()):
        height = max(2, round((AXIS - TOP) * math.sqrt(count / most)))
        bars.append(tag("rect", x=str(place * BAR), y=str(AXIS - height), width=str(BAR - 1), height=str(height)))
    return bars


def _axis(scale: _Scale) -> list[Markup]:
    line = tag("line", x1="0", x2=str(WIDTH), y1=str(AXIS), y2=str(AXIS))
    ticks = (scale.low, (scale.low + scale.high) / 2, scale.high)
    return [line, *(_text(figure(value), scale.x(value), AXIS + 14) for value in ticks)]


def _marks(outliers: list[Outlier], scale: _Scale, anchors: dict[str, str]) -> list[Markup]:
    """A dot for each outlier, which leads to its node's row. The one furthest out also has its node's name."""
    if not outliers:
        return []
    worst_first = sorted(outliers, key=lambda outlier: -abs(float(outlier.value) - float(outlier.usual)))
    marks = []
    for outlier in worst_first[:MOST_MARKS]:
        x = f"{scale.x(float(outlier.value)):.1f}"
        dot = tag("circle", tag("title", described(outlier)), cx=x, cy=str(MARK_HEIGHT), r="5")
        marks.append(tag("a", dot, href=f"#{anchors.get(outlier.node, '')}"))
    worst = worst_first[0]
    label = worst.node.partition(".")[0][:LONGEST_LABEL]
    x_of_label = min(max(scale.x(float(worst.value)), 3 * len(label)), WIDTH - 3 * len(label))  # within the picture
    return [*marks, _text(label, x_of_label, MARK_HEIGHT - 10, class_="name")]


def _upright(x: float, kind: str) -> Markup:
    return tag("line", x1=f"{x:.1f}", x2=f"{x:.1f}", y1=str(TOP), y2=str(AXIS), class_=kind)


def _text(text: str, x: float, y: int, **attributes: str) -> Markup:
    return tag("text", text, x=f"{x:.1f}", y=str(y), text_anchor="middle", **attributes)
