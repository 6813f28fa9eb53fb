"""The fleet's report for a person: one table, then each cause once, with its nodes."""

from gpuvalidate.fleet.skew import SKEW_KEYS, Skew
from gpuvalidate.fleet.summary import Fleet, Group, verdict_word
from gpuvalidate.fleet.wear import by_meaning
from gpuvalidate.inventory import Inventory
from gpuvalidate.report.model import Report
from gpuvalidate.report.wording import figure
from gpuvalidate.text import counted, printable, some_of
from gpuvalidate.writers import measurements, terminal
from gpuvalidate.writers.fleet_suspects import suspect_lines
from gpuvalidate.writers.style import BOLD, DIM, GREEN, INDENT, RED, YELLOW, Style
from gpuvalidate.writers.terminal import PLAIN, VERDICTS

MOST_ROWS = 24  # beyond this, like nodes share a row
COLOURS = {"pass": GREEN, "warn": YELLOW, "fail": RED, "undecided": YELLOW}
Row = dict[str, str]  # a cell under each column's title


def render(fleet: Fleet, style: Style = PLAIN) -> str:
    label, code = VERDICTS[fleet.verdict]
    closing = fleet.headline
    if fleet.seconds:
        closing += f" in {fleet.seconds:.0f} s"
    return terminal.paragraphs(
        _table(_rows(fleet.nodes), style),
        _spreads(fleet, style),
        *(_group("cause", RED, group, style) for group in fleet.causes),
        *(_group("warn", YELLOW, group, style) for group in fleet.warnings),
        *(_skew(skew, style) for skew in fleet.skew_to_show),
        suspect_lines(fleet, style),
        terminal.aside_lines(_asides(fleet), style),
        style.block(f"{label}  ", code, "; ".join([closing, *fleet.reservations])),
    )


def _rows(nodes: list[Report]) -> list[Row]:
    """A row for each node or, in a large fleet, for each set of like nodes."""
    with_coverage = any(report.excerpt or report.not_checked for report in nodes)
    rows = [(report.node, _cells(report, with_coverage)) for report in nodes]
    if len(rows) <= MOST_ROWS:
        return [{"NODE": name, **cells} for name, cells in rows]
    alike: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for name, cells in rows:
        alike.setdefault(tuple(cells.items()), []).append(name)
    return [{"NODE": some_of(names, 1), **dict(cells)} for cells, names in alike.items()]


def _cells(report: Report, with_coverage: bool) -> Row:
    seen = report.seen
    cells = {"VERDICT": verdict_word(report), "GPUS": _gpu_count(seen), "TESTED": _kernels(report)}
    cells |= {key.upper(): str(getattr(seen, key) or "-") for key in SKEW_KEYS}
    if with_coverage:
        cells["CHECKS"] = report.coverage
        if report.excerpt:
            cells["CHECKS"] += f", from {report.source}"
    cells["CAUSES"] = ", ".join(dict.fromkeys(cause.code for cause in report.causes))
    return cells


def _gpu_count(seen: Inventory) -> str:
    if seen.gpu_count is not None:
        return str(seen.gpu_count)
    if seen.gpus is not None:  # nvidia-smi's output does not show the PCI bus
        return str(len(seen.gpus))
    return "-"


def _kernels(report: Report) -> str:
    ran, gpus = report.kernels
    if not gpus:
        return "-"
    return f"{ran} of {gpus}"


def _spreads(fleet: Fleet, style: Style) -> list[str]:
    """A row for each measurement in each group of like nodes."""
    rows = []
    has_baseline = any(spread.baseline is not None for spread in fleet.spreads)
    for spread in fleet.spreads[:MOST_ROWS]:
        row = {"MEASUREMENT": spread.name, "UNIT": spread.unit, "LOWEST": figure(spread.lowest)}
        row |= {"MEDIAN": figure(spread.median), "HIGHEST": figure(spread.highest)}
        if spread.baseline is not None:
            row["BASELINE"] = figure(spread.baseline)
        elif has_baseline:
            row["BASELINE"] = "-"
        rows.append(row | {"ON": f"{counted(spread.nodes, 'node')}: {spread.peers}"})
    remarks = measurements.caveats(fleet.nodes)
    if len(fleet.spreads) > MOST_ROWS:
        remarks.insert(0, f"and {len(fleet.spreads) - MOST_ROWS} more in --json")
    return _table(rows, style) + [style.paint(remark, DIM) for remark in remarks]


def _table(rows: list[Row], style: Style) -> list[str]:
    if not rows:
        return []
    titles = {title: title for title in rows[0]}
    rows = [{title: printable(cell) for title, cell in row.items()} for row in (titles, *rows)]
    widths = {title: max(len(row[title]) for row in rows) for title in titles}
    lines = []
    for row in rows:
        padded = {title: cell.ljust(widths[title]) for title, cell in row.items()}
        if code := COLOURS.get(row.get("VERDICT", "")):
            padded["VERDICT"] = style.paint(padded["VERDICT"], code)
        lines.append("  ".join(padded.values()).rstrip())
    return lines


def _group(label: str, code: str, group: Group, style: Style) -> list[str]:
    lines = terminal.finding_lines(label, code, group.as_finding(), style)
    remarks = [group.code]
    if group.action:
        remarks.append(f"action: {group.action}")
    lines.pop()  # a group has its own last line
    if group.nodes:
        lines += style.block(f"{INDENT}on {counted(len(group.nodes), 'node')}: ", code, some_of(group.nodes))
    return lines + style.block(INDENT, "", f"[{', '.join(remarks)}]", DIM)


def _skew(skew: Skew, style: Style) -> list[str]:
    summary = f"The {skew.key} differs"
    if len(skew.odd) == 1:
        summary += f"; the odd one out: {skew.odd[0]}"
    elif skew.odd:
        summary += f"; the odd ones out: {some_of(skew.odd)}"
    lines = style.block("skew  ", YELLOW, summary, BOLD)
    for version, nodes in skew.versions.items():
        lines += style.block(f"{INDENT}| ", DIM, f"{version} on {counted(len(nodes), 'node')}: {some_of(nodes)}")
    return lines


def with_nodes(text: str, nodes: list[str]) -> str:
    if not nodes:
        return text
    return f"{text} [{some_of(nodes)}]"


def _asides(fleet: Fleet) -> list[tuple[str, str]]:
    asides = [("undecided", problem) for problem in fleet.problems]
    for label, nodes_by_text in (
        ("undecided", fleet.undecided),
        ("note", fleet.notices),
        ("not compared", fleet.not_compared),
        ("left out", fleet.left_out),
        ("left out", fleet.files_left_out),
        ("gating", fleet.gating),
    ):
        asides += [(label, with_nodes(text, nodes)) for text, nodes in nodes_by_text.items()]
    for meaning, wear in by_meaning(fleet.wear).items():
        counts = [f"{each.count} on {each.node} {each.subject}" for each in wear]
        asides.append(("wear", f"{meaning}: {some_of(counts, most=4)}"))
    if fleet.nodes:
        asides.append(("kernels", fleet.kernels.summary))
    return asides
