"""A fleet's status for a person: a table of the nodes, then each cause once, then what the conditions say."""

from collections.abc import Iterable
from typing import TypeVar

from gpuvalidate.durations import duration
from gpuvalidate.fleet.status import Cause, FleetStatus, NodeStatus, seconds_of
from gpuvalidate.text import counted, printable, some_of
from gpuvalidate.writers.style import BOLD, CYAN, DIM, INDENT, RED, YELLOW, Style
from gpuvalidate.writers.terminal import VERDICTS, aside_lines, paragraphs

MOST_ROWS = 24  # in a larger fleet, many like nodes share a row
MOST_ALIKE = 5  # this many keep a row each all the same
MOST_WORDINGS = 5  # that are shown of one cause, or of the messages of one state
TITLES = ("NODE", "STATE", "AGE", "UPDATED", "CAUSE", "ACTION", "WAITS FOR")
Wording = TypeVar("Wording")


def render(status: FleetStatus, style: Style, show_all: bool = False) -> str:
    """With `show_all`, each node has a row, and no wording is left out."""
    sets = status.like_nodes()
    nodes = [node for alike in sets for node in alike]
    rows = [[node] for node in nodes]
    most_wordings = None
    if not show_all:
        most_wordings = MOST_WORDINGS
        if len(nodes) > MOST_ROWS:
            rows = _shared_rows(sets)
    label, colour = VERDICTS[status.verdict]
    return paragraphs(
        *(style.block("warn  ", YELLOW, warning) for warning in status.warnings),
        _table(rows, seconds_of(status.time), style),
        *_causes(nodes, most_wordings, style),
        aside_lines(_messages(nodes, most_wordings), style),
        aside_lines(_notes(nodes) + [("undecided", problem) for problem in status.problems], style),
        style.block(f"{label}  ", colour, _closing(status, shortened=len(rows) < len(nodes))),
    )


def _shared_rows(sets: list[list[NodeStatus]]) -> list[list[NodeStatus]]:
    rows = []
    for alike in sets:
        if len(alike) > MOST_ALIKE:
            rows.append(alike)
        else:
            rows += [[node] for node in alike]
    return rows


def _table(rows: list[list[NodeStatus]], now: float, style: Style) -> list[str]:
    if not rows:
        return []
    cells = [_cells(row, now) for row in rows]
    widths = [max(map(len, column)) for column in zip(TITLES, *cells, strict=True)]
    lines = [style.paint("  ".join(map(str.ljust, TITLES, widths)).rstrip(), BOLD)]
    for row, texts in zip(rows, cells, strict=True):
        name, state, *others = map(str.ljust, texts, widths)
        _, colour = VERDICTS[row[0].verdict]
        lines.append("  ".join([name, style.paint(state, colour), *others]).rstrip())
    return lines


def _cells(nodes: list[NodeStatus], now: float) -> list[str]:
    cells = [
        some_of([node.node for node in nodes], 1),
        nodes[0].state,
        _oldest([node.since for node in nodes], now),
        _oldest([node.updated for node in nodes], now),
        _each_once(nodes[0].codes),
        _each_once(cause.action for node in nodes for cause in node.causes),
        _each_once(awaited for node in nodes for awaited in node.waits_for),
    ]
    return [printable(cell) or "-" for cell in cells]


def _oldest(timestamps: list[str | None], now: float) -> str:
    """Return the age of the oldest time, or an empty text if none is known."""
    known = [timestamp for timestamp in timestamps if timestamp]
    if not known:
        return ""
    return duration(now - seconds_of(min(known)))


def _each_once(texts: Iterable[str]) -> str:
    return some_of(list(dict.fromkeys(filter(None, texts))), 2)


def _causes(nodes: list[NodeStatus], most_wordings: int | None, style: Style) -> list[list[str]]:
    """Return a paragraph for each recorded code. A fix may name a GPU, so each stands with its own nodes."""
    by_code: dict[str, dict[tuple[str, str], list[str]]] = {}
    for node in nodes:
        for cause in node.causes:
            if cause.summary:
                by_code.setdefault(cause.code, {}).setdefault((_summary(cause), cause.fix), []).append(node.node)
    parts = []
    for code, wordings in by_code.items():
        affected = {name for names in wordings.values() for name in names}
        lines = style.block("cause ", RED, f"{code} on {counted(len(affected), 'node')}", BOLD)
        shown = _commonest_first(wordings)[:most_wordings]
        for summary, fix in shown:
            lines += style.block(f"{INDENT}| ", DIM, f"{some_of(wordings[summary, fix])}: {summary}")
            lines += style.block(f"{INDENT}fix: ", CYAN, fix)
        if len(shown) < len(wordings):
            lines += style.block(INDENT, "", f"and {len(wordings) - len(shown)} more with --all", DIM)
        parts.append(lines)
    return parts


def _summary(cause: Cause) -> str:
    if cause.serial:
        return f"{cause.summary} (serial {cause.serial})"
    return cause.summary


def _messages(nodes: list[NodeStatus], most_wordings: int | None) -> list[tuple[str, str]]:
    """Return what the conditions say, by state, where the recorded causes have not said it."""
    by_state: dict[str, dict[str, list[str]]] = {}
    for node in nodes:
        is_told = bool(node.causes) and all(cause.summary for cause in node.causes)
        if node.message and not is_told:
            by_state.setdefault(node.state, {}).setdefault(node.message, []).append(node.node)
    asides = []
    for state, wordings in by_state.items():
        shown = _commonest_first(wordings)[:most_wordings]
        asides += [(state, f"{message} [{some_of(wordings[message], MOST_ALIKE)}]") for message in shown]
        if len(shown) < len(wordings):
            asides.append((state, f"and {len(wordings) - len(shown)} more with --all"))
    return asides


def _commonest_first(wordings: dict[Wording, list[str]]) -> list[Wording]:
    return sorted(wordings, key=lambda wording: len(wordings[wording]), reverse=True)


def _notes(nodes: list[NodeStatus]) -> list[tuple[str, str]]:
    by_note: dict[str, list[str]] = {}
    for node in nodes:
        for note in node.notes:
            by_note.setdefault(note, []).append(node.node)
    return [("note", f"{note} [{some_of(names)}]") for note, names in by_note.items()]


def _closing(status: FleetStatus, shortened: bool) -> str:
    """Such as `500 nodes: 2 closed, 498 passed`."""
    if not status.nodes:
        return "No node was listed"
    counts = ", ".join(f"{count} {state}" for state, count in status.counts.items())
    parts = [f"{counted(len(status.nodes), 'node')}: {counts}"]
    if status.warnings:
        parts.append("a toleration is missing")
    if shortened:
        parts.append("--all gives each node a row")
    return "; ".join(parts)
