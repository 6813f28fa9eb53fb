"""gpuvalidate explain: what a finding code means."""

import os
import re
import sys

from gpuvalidate import options
from gpuvalidate.api.findings import Code
from gpuvalidate.api.settings import Settings
from gpuvalidate.errors import unknown
from gpuvalidate.fleet.codes import CODES as FLEET_CODES
from gpuvalidate.options import table, values
from gpuvalidate.run.engine.catalog import Catalog
from gpuvalidate.writers.files import write_stream
from gpuvalidate.writers.terminal import BOLD, CYAN, Style


def main(arguments: list[str]) -> int:
    parser = options.Parser("gpuvalidate explain", "Say what a finding code means, or what a check looks at.")
    parser.add_argument("code", nargs="?", metavar="CODE", help="a finding code or check id (default: every code)")
    parser.add_options(table.EXPLAIN)
    parsed = parser.parse_args(arguments)
    catalog = Catalog(Settings(**options.Sources(parsed).read(table.EXPLAIN)))

    codes = catalog.codes | {code.name: code for code in FLEET_CODES}
    shown = list(codes.values())
    if parsed.code:
        checks = {check.id: Code(check.id, check.description) for check in catalog.checks}
        shown = [_look_up(parsed.code, checks | codes)]
    style = Style.of(sys.stdout, os.environ)
    write_stream(sys.stdout, "\n\n".join(_paragraph(code, style) for code in shown) + "\n")
    return 0


def _look_up(word: str, codes: dict[str, Code]) -> Code:
    """Also take a code as it is pasted from a report: `[driver.xid,` or `acme.mounted[/scratch]`."""
    name = re.split(r"[\[\],]", values.name(word).lstrip("["))[0]
    if name not in codes:
        raise unknown("finding code", name, codes)
    return codes[name]


def _paragraph(code: Code, style: Style) -> str:
    lines = [style.paint(code.name, BOLD), *style.block("  ", "", code.meaning)]
    if code.action:
        lines += style.block("  action: ", CYAN, code.action)
    return "\n".join(lines)
