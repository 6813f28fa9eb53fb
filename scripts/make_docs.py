"""Write the pages of docs/ that come from the source: python scripts/make_docs.py"""

from collections.abc import Iterable
from pathlib import Path

from gpuvalidate import Code, Settings
from gpuvalidate.fleet.codes import CODES
from gpuvalidate.run.engine.catalog import BUILT_IN, Catalog

DOCS = Path(__file__).parents[1] / "docs"


def cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|").replace("<", "&lt;").replace("*", "\\*")


def code_table(codes: Iterable[Code]) -> list[str]:
    rows = [f"| `{code.name}` | {cell(code.meaning)} | {code.action} |" for code in codes]
    return ["", "| Code | Meaning | Usual action |", "|---|---|---|", *rows]


def findings_page() -> str:
    lines = [
        "# Checks and finding codes",
        "",
        "`gpuvalidate list` and `gpuvalidate explain CODE` print the same. `--only` and `--skip` take a check's id,",
        "and the `findings` option takes a code. `scripts/make_docs.py` writes this page from the source.",
    ]
    catalog = Catalog(Settings())
    for validator in (validator for validator in catalog.validators if validator.name in BUILT_IN):
        lines += ["", f"## {validator.name}", "", validator.description, "", "| Check | Passes when |", "|---|---|"]
        lines += [f"| `{check.id}` | {cell(check.description.splitlines()[0])} |" for check in validator.checks]
        codes = sorted(name for name in catalog.codes if name.startswith(f"{validator.name}."))
        lines += code_table(catalog.codes[name] for name in codes)
    lines += ["", "## cluster", "", "Why `gpuvalidate cluster` has no report of a node, or does not pass."]
    lines += code_table(CODES)
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    (DOCS / "findings.md").write_text(findings_page())
