"""One self-contained HTML page for a fleet: an overview, like causes grouped, and a grid of nodes to filter."""

from gpuvalidate.fleet.summary import Fleet, Group, verdict_word
from gpuvalidate.fleet.wear import by_meaning
from gpuvalidate.report.model import Report, overall
from gpuvalidate.text import counted
from gpuvalidate.writers.fleet_overview import folded, name_links, overview
from gpuvalidate.writers.fleet_suspects import suspect_parts
from gpuvalidate.writers.html import finding_card, status_cell
from gpuvalidate.writers.markup import PAGE_STARTS, Markup, page, pairs, section, tag
from gpuvalidate.writers.plots import plots
from gpuvalidate.writers.signature import Signature

SIGNATURE = Signature("a fleet's HTML report", PAGE_STARTS, foreign=rb"\n<title>[A-Z]+ (?!\d+ nodes?[:;<])[^<]*<")
# The page is whole without it. A link to a node clears the filter, which may hide that node.
FILTER = """
const box = document.getElementById("filter"), count = document.getElementById("count");
const rows = [...document.querySelectorAll("#grid > tbody > tr")];
const texts = rows.map(row => (row.dataset.words + " " + row.lastChild.textContent).toLowerCase());
function narrow() {
  const words = box.value.toLowerCase().split(/\\s+/);
  rows.forEach((row, index) => row.hidden = !words.every(word => texts[index].includes(word)));
  count.textContent = rows.filter(row => !row.hidden).length + " of " + rows.length;
}
box.hidden = false;
box.oninput = narrow;
onclick = event => { if (event.target.closest("a")) { box.value = ""; narrow(); } };
"""
Anchors = dict[str, str]  # the id of each node's row


def render(fleet: Fleet) -> str:
    anchors = {report.node: f"node-{index}" for index, report in enumerate(fleet.nodes)}
    remarks = [fleet.started]
    if fleet.seconds:
        remarks.append(f"{fleet.seconds:.1f} s")
    if fleet.nodes:
        remarks.append(fleet.kernels.summary)
    undecided: dict[str, list[str]] = {problem: [] for problem in fleet.problems}
    return page(
        fleet.verdict,
        "; ".join([fleet.headline, *fleet.reservations]),
        remarks,
        fleet.version,
        *overview(fleet.nodes, anchors),
        *section("Causes", _group_cards(fleet.causes, "failed", anchors)),
        *section("Gating", _text_cards(fleet.gating, anchors)),
        *section("Suspects", [*suspect_parts(fleet, anchors), *_text_cards(fleet.event_gaps, anchors, class_="error")]),
        *section("Undecided", _text_cards(undecided | fleet.undecided, anchors, class_="error")),
        *section("Warnings", _group_cards(fleet.warnings, "warned", anchors)),
        *section("Measurements", plots(fleet, anchors)),
        *section("Not compared", _text_cards(fleet.not_compared, anchors)),
        *section("Version skew", pairs(_version_rows(fleet, anchors))),
        *section("Wear", _wear_cards(fleet, anchors)),
        *section("Notes", _text_cards(fleet.notices, anchors)),
        *section("Left out", _name_cards(fleet.left_out)),
        *section("Files left out", _name_cards(fleet.files_left_out)),
        *section("Nodes", _grid(fleet.nodes)),
        script=FILTER,
    )


def _group_cards(groups: list[Group], tone: str, anchors: Anchors) -> list[Markup]:
    return [finding_card(group.as_finding(), tone, _links(group.nodes, anchors)) for group in groups]


def _text_cards(nodes_by_text: dict[str, list[str]], anchors: Anchors, **attributes: str) -> list[Markup]:
    return [tag("article", text, _links(nodes, anchors), **attributes) for text, nodes in nodes_by_text.items()]


def _name_cards(names_by_reason: dict[str, list[str]]) -> list[Markup]:
    return [tag("article", f"{why}: {', '.join(names)}") for why, names in names_by_reason.items()]


def _wear_cards(fleet: Fleet, anchors: Anchors) -> list[Markup]:
    cards = []
    for meaning, wear in by_meaning(fleet.wear).items():
        lines = [
            tag("div", f"{each.count} on ", tag("a", each.node, href=f"#{anchors[each.node]}"), f" {each.subject}")
            for each in wear
        ]
        cards.append(tag("article", tag("h3", meaning), *folded(lines)))
    return cards


def _version_rows(fleet: Fleet, anchors: Anchors) -> list[Markup]:
    return [
        tag("tr", tag("th", f"{skew.key} {version}"), tag("td", _links(nodes, anchors)))
        for skew in fleet.skew_to_show
        for version, nodes in skew.versions.items()
    ]


def _links(nodes: list[str], anchors: Anchors) -> Markup:
    if not nodes:
        return tag("div")
    return tag("div", tag("b", f"{counted(len(nodes), 'node')}: "), *name_links(nodes, anchors))


def _grid(nodes: list[Report]) -> list[Markup]:
    """A row for each node and a column for each validator. The nodes that need attention come first."""
    if not nodes:
        return []
    validators = list(dict.fromkeys(result.validator for report in nodes for result in report.checks))
    order = {"fail": 0, "undecided": 1, "pass": 2}
    ranked = sorted(enumerate(nodes), key=lambda pair: (order[pair[1].verdict], not pair[1].warnings))
    heads = [tag("th", title, scope="col") for title in ("node", "verdict", "GPUs tested", *validators, "findings")]
    rows = [_row(report, f"node-{index}", validators) for index, report in ranked]
    hint = "Filter by name, verdict, finding or version"
    return [
        Markup(f'<input id="filter" type="search" placeholder="{hint}" aria-label="{hint}" hidden>'),
        tag("small", id="count"),
        tag("div", tag("table", tag("thead", tag("tr", *heads)), tag("tbody", *rows), id="grid"), class_="scroll"),
        tag("script", Markup(FILTER)),
    ]


def _row(report: Report, anchor: str, validators: list[str]) -> Markup:
    cells = dict.fromkeys(validators, tag("td"))
    cells |= {name: status_cell(overall(results)) for name, results in report.by_validator().items()}
    versions = [value for value in report.inventory.values() if isinstance(value, str)]
    return tag(
        "tr",
        tag("th", report.node, scope="row"),
        tag("td", verdict_word(report), class_=verdict_word(report)),
        _kernels_cell(report),
        *cells.values(),
        tag("td", *_findings(report), *_coverage(report)),
        id=anchor,
        data_words=" ".join([report.node, report.verdict, verdict_word(report), *versions]),
    )


def _kernels_cell(report: Report) -> Markup:
    ran, gpus = report.kernels
    if not gpus:
        return tag("td")
    if ran < gpus:
        return tag("td", f"{ran} of {gpus}", class_="warned")
    return tag("td", f"{ran} of {gpus}", class_="passed")


def _findings(report: Report) -> list[Markup]:
    """A node's findings and problems, folded under their codes."""
    cards = [finding_card(cause, "failed") for cause in report.causes]
    cards += [tag("article", problem, class_="error") for problem in report.problems]
    cards += [finding_card(warning, "warned") for warning in report.warnings]
    if not cards:
        return []
    codes = ", ".join(dict.fromkeys(finding.code for finding in report.causes + report.warnings))
    return [tag("details", tag("summary", codes or "why"), *cards)]


def _coverage(report: Report) -> list[Markup]:
    """How many checks ran, if some could not look."""
    if report.excerpt:
        return [tag("small", f"{report.coverage} checks, from {report.source}")]
    if report.not_checked:
        return [tag("small", f"{report.coverage} checks")]
    return []
