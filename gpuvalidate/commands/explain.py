"""gpuvalidate explain: what a finding code means."""

import os
import re
import sys

from gpuvalidate import options
from gpuvalidate.api import values
from gpuvalidate.api.findings import Code
from gpuvalidate.api.settings import Settings
from gpuvalidate.errors import unknown
from gpuvalidate.fleet.codes import CODES as FLEET_CODES
from gpuvalidate.options import table
from gpuvalidate.run.engine.catalog import Catalog
from gpuvalidate.writers.files import write_stream
from gpuvalidate.writers.terminal import BOLD, CYAN, Style, paragraphs


def main(arguments: list[str]) -> int:
    parser = options.Parser("gpuvalidate explain", "Say what a finding code means, or what a check looks at.")
    parser.add_argument("code", nargs="?", metavar="CODE", help="a finding code or check id (default: every code)")
    parser.add_options(table.of("explain"))
    parsed = parser.parse_args(arguments)
    catalog = Catalog(options.Sources(parsed).settings(Settings, "explain"))

    codes = catalog.codes | {code.name: code for code in FLEET_CODES}
    checks = {check.id: check.description for check in catalog.checks}
    names = list(codes)
    if parsed.code:
        names = [_look_up(parsed.code, codes.keys() | checks.keys())]
    style = Style.of(sys.stdout, os.environ)
    write_stream(sys.stdout, paragraphs(*(_lines(name, codes.get(name), checks.get(name), style) for name in names)))
    return 0


def _look_up(word: str, names: set[str]) -> str:
    """Also take a code as it is pasted from a report: `[driver.xid,` or `acme.mounted[/scratch]`."""
    name = re.split(r"[\[\],]", values.name(word).lstrip("["))[0]
    if name not in names:
        raise unknown("finding code", name, names)
    return name


def _lines(name: str, code: Code | None, docstring: str | None, style: Style) -> list[str]:
    """Explain a name, which may be a code's, a check's or both. What both say is shown once."""
    texts = [docstring or ""]
    if code:
        texts = [code.meaning, *texts, code.rule]
    lines = [style.paint(name, BOLD)]
    for paragraph in dict.fromkeys(paragraph for text in texts for paragraph in paragraphs_of(text)):
        if paragraph.startswith("- "):
            lines += style.block("  - ", "", paragraph.removeprefix("- "))
            continue
        if len(lines) > 1:
            lines.append("")
        lines += style.block("  ", "", paragraph)
    if code and code.action:
        lines += style.block("  action: ", CYAN, code.action)
    return lines


def paragraphs_of(text: str) -> list[str]:
    """Return each paragraph of a docstring or a rule on one line. An item of a list is one, and starts with "- "."""
    found = (" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n|\n(?= *- )", text))
    return list(filter(None, found))
