"""The top of a fleet's HTML page: every node at a glance, each a link to its row."""

from collections.abc import Mapping

from gpuvalidate.fleet.summary import verdict_word
from gpuvalidate.report.model import Report
from gpuvalidate.text import in_brief
from gpuvalidate.writers.markup import Markup, tag

MOST_CARDS = 30  # in a larger fleet, a node is a square
MOST_LARGE_SQUARES = 600
MOST_NAMES = 12
STATES = {"fail": "failed", "undecided": "undecided", "warn": "passed with warnings", "pass": "passed cleanly"}


def overview(nodes: list[Report], anchors: Mapping[str, str]) -> list[Markup]:
    """The nodes stand in the order of their names, so that a bad rack shows as one stretch."""
    if not nodes:
        return []
    if len(nodes) <= MOST_CARDS:
        cards = [_card(report, anchors[report.node]) for report in nodes]
        return [tag("nav", tag("div", *cards, class_="cards"), id="overview", aria_label="Nodes")]
    size = "large"
    if len(nodes) > MOST_LARGE_SQUARES:
        size = "small"
    # The legend says the same in words, so a keyboard or a screen reader need not pass thousands of squares.
    squares = [_square(report, anchors[report.node]) for report in nodes]
    picture = tag("div", *squares, class_=f"squares {size}", aria_hidden="true")
    return [tag("nav", picture, *_legend(nodes, anchors), id="overview", aria_label="Nodes")]


def name_links(nodes: list[str], anchors: Mapping[str, str]) -> list[Markup]:
    """A link to each node's row."""
    return folded([tag("span", tag("a", name, href=f"#{anchors.get(name, '')}"), " ") for name in nodes])


def folded(items: list[Markup]) -> list[Markup]:
    """The first few items, and the others behind a click."""
    shown, others = items[:MOST_NAMES], items[MOST_NAMES:]
    if others:
        shown.append(tag("details", tag("summary", f"{len(others)} more"), *others))
    return shown


def _card(report: Report, anchor: str) -> Markup:
    state = verdict_word(report)
    words = tag("small", tag("b", state), " ", _codes(report))
    return tag("a", tag("strong", report.node), words, href=f"#{anchor}", class_=state)


def _square(report: Report, anchor: str) -> Markup:
    state = verdict_word(report)
    title = f"{report.node}: {state} {_codes(report)}".rstrip()
    return tag("a", href=f"#{anchor}", class_=state, title=title, tabindex="-1")


def _codes(report: Report) -> str:
    return in_brief(list(dict.fromkeys(finding.code for finding in report.causes or report.warnings)))


def _legend(nodes: list[Report], anchors: Mapping[str, str]) -> list[Markup]:
    """A line for each state, with the nodes that need attention."""
    lines = []
    for state, words in STATES.items():
        names = [report.node for report in nodes if verdict_word(report) == state]
        parts = [tag("b", f"{len(names)} {words}"), " "]
        if state != "pass":
            parts += name_links(names, anchors)
        if names:
            lines.append(tag("div", *parts, class_=f"legend {state}"))
    return lines
