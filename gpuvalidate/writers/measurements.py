"""A node's measurements as tables of text, for the terminal and the HTML page."""

from collections.abc import Iterable

from gpuvalidate.report.model import Report
from gpuvalidate.report.wording import figure
from gpuvalidate.text import printable

Table = list[list[str]]  # a row of names, a row of units, and then a row for each subject
Column = tuple[str, str]  # a measurement's name and unit


def tables(report: Report) -> list[Table]:
    """A table for the GPUs, and one for each other kind of subject, such as the node."""
    by_kind: dict[str, dict[str, dict[Column, float]]] = {}
    for each in report.measurements:
        kind = each.subject.partition(" ")[0]
        by_kind.setdefault(kind, {}).setdefault(each.subject, {})[each.name, each.unit] = each.value
    return [_table(by_subject) for by_subject in by_kind.values()]


def _table(by_subject: dict[str, dict[Column, float]]) -> Table:
    columns = list(dict.fromkeys(column for values in by_subject.values() for column in values))
    rows = [["", *(name for name, _ in columns)], ["", *(unit for _, unit in columns)]]
    for subject, values in by_subject.items():
        cells = dict.fromkeys(columns, "-") | {column: figure(value) for column, value in values.items()}
        rows.append([subject, *cells.values()])
    return rows


def aligned(table: Table, most_width: int) -> list[list[str]]:
    """The table as blocks of lines. Columns that do not fit go into the next block, beside the subjects again."""
    first, *others = ([printable(cell) for cell in column] for column in zip(*table, strict=True))
    longest = max(map(len, first))
    margin = [cell.ljust(longest) for cell in first]
    blocks = [margin]
    for column in others:
        width = max(map(len, column)) + 2
        if blocks[-1] is not margin and len(blocks[-1][0]) + width > most_width:
            blocks.append(margin)
        blocks[-1] = [line + cell.rjust(width) for line, cell in zip(blocks[-1], column, strict=True)]
    return blocks


def caveats(reports: Iterable[Report]) -> list[str]:
    """What a reader should know of these reports' measurements, each thing once."""
    found = (measuring_caveat(report) for report in reports if report.measurements)
    return list(dict.fromkeys(filter(None, found)))


def measuring_caveat(report: Report) -> str:
    """What a reader should know of the report's measurements. Empty if there is nothing."""
    account = report.seen.load_test
    if account and not account.calibrated:
        return "The load test is not yet calibrated on a real GPU"
    return ""
