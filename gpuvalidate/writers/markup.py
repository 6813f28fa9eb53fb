"""Build HTML in which text from a node stays text."""

import base64
import hashlib
import html
import pkgutil
from collections.abc import Iterable

from gpuvalidate.text import printable

# How `page` starts, as a Signature writes it.
_HEAD = (
    '<!DOCTYPE html> <html lang="en"><head><meta charset="utf-8"> <meta http-equiv="Content-Security-Policy"'
    " content=\"default-src 'none'; style-src 'sha256-%'; script-src 'sha256-%'\">"
    ' <meta name="viewport" content="width=device-width, initial-scale=1"> <title>'
)
PAGE_STARTS = tuple(_HEAD + verdict for verdict in ("PASS", "FAIL", "UNDECIDED"))


class Markup(str):
    """What `tag` has made. Any other string is text, and is escaped."""


def tag(name: str, /, *children: str, **attributes: str) -> Markup:
    """An element. Among the attributes, `class_` gives class, and `data_words` data-words."""
    written = "".join(f' {key.rstrip("_").replace("_", "-")}="{escaped(value)}"' for key, value in attributes.items())
    return Markup(f"<{name}{written}>{''.join(map(escaped, children))}</{name}>")


def escaped(text: str) -> str:
    """The text as HTML. Markup stays as it is."""
    if isinstance(text, Markup):
        return text
    return html.escape(printable(text))


def page(verdict: str, name: str, remarks: list[str], version: str, *body: Markup, script: str = "") -> str:
    """The whole document. Its policy lets a browser run our style and `script`, and load nothing."""
    style = (pkgutil.get_data(__package__ or "", "page.css") or b"").decode()
    policy = f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(script)}'"
    parts = [
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        tag("title", f"{verdict.upper()} {name}"),
        tag("style", Markup(style)),
        "</head><body>",
        tag("h1", tag("b", verdict.upper(), class_=verdict), " ", name),
        tag("p", tag("small", " · ".join(filter(None, [f"gpuvalidate {version}", *remarks])))),
        *body,
        "</body></html>\n",
    ]
    # In ASCII, the page reads the same whatever encoding a terminal or a web server claims for it.
    return "\n".join(parts).encode("ascii", "xmlcharrefreplace").decode()


def _digest(text: str) -> str:
    """Return the hash by which a Content-Security-Policy allows this style or script."""
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def section(title: str, items: Iterable[Markup]) -> list[Markup]:
    """The items under a heading, or nothing if there are none."""
    content = list(items)
    if not content:
        return []
    return [tag("h2", title), *content]


def pairs(rows: list[Markup]) -> list[Markup]:
    """A table of names and values, or nothing if there are no rows."""
    if not rows:
        return []
    return [tag("table", *rows, class_="pairs")]
