"""The differences between two pieces of plain data, worded for a person."""

import json
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

# The fields that can tell which item of one list is which of the other.
IDENTITIES = ("address", "text", "path", "name", "index", "number")
EMPTY_VALUES: tuple[object, ...] = (None, "", [], {}, [{}])


class Change(Struct, frozen=True):
    what: str
    before: str | None  # None where that side has no such thing
    after: str | None


def changes(what: str, before: Any, after: Any) -> Iterator[Change]:
    """Each value that differs, named by `what` and the keys that lead to it."""
    if before == after:
        return
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            yield from changes(f"{what} {key}".strip(), before.get(key), after.get(key))
    elif isinstance(before, list) and isinstance(after, list):
        yield from _list_changes(what, before, after)
    elif _is_path(before) and _is_path(after) and posixpath.dirname(before) == posixpath.dirname(after):
        yield Change(what, posixpath.basename(before), posixpath.basename(after))
    else:
        yield Change(what, shown(before), shown(after))


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"(/[\w.+-]+){2,}", value))


def _list_changes(what: str, before: list[Any], after: list[Any]) -> Iterator[Change]:
    """Yield the changes between two lists. Items are matched by a field such as `address`, where they have one."""
    for field in IDENTITIES:
        keyed_before, keyed_after = _keyed_by(field, before), _keyed_by(field, after)
        if keyed_before is not None and keyed_after is not None:
            yield from changes(what, keyed_before, keyed_after)
            return
    old, new = dict.fromkeys(map(shown, before)), dict.fromkeys(map(shown, after))
    if old.keys() == new.keys():  # only their order or number differs, as it may in a search path
        yield Change(what, shown(before), shown(after))
    if gone := [item for item in old if item not in new]:
        yield Change(what, shown(gone), None)
    if added := [item for item in new if item not in old]:
        yield Change(what, None, shown(added))


def _keyed_by(field: str, items: list[Any]) -> dict[str, Any] | None:
    """The items by their value of this field. None unless each has a value of its own, and other fields too."""
    keyed = {}
    for item in items:
        if not isinstance(item, dict) or field not in item or len(item) == 1 or str(item[field]) in keyed:
            return None
        keyed[str(item[field])] = {key: value for key, value in item.items() if key != field}
    return keyed


def shown(value: Any) -> str | None:
    """The value on one line. None stays None."""
    if isinstance(value, dict):
        return _shown_table(value)
    if isinstance(value, list):
        separator = ", "
        if any(isinstance(item, dict) for item in value):
            separator = "; "
        return separator.join(str(shown(item)) for item in value) or "(empty)"
    if value is None or (value and isinstance(value, str)):
        return value
    return json.dumps(value)


def _shown_table(table: dict[str, Any]) -> str:
    """Return a table on one line, without its empty values."""
    match list(table.values()):
        case [str(only)] if only:
            return only
    filled = [f"{key} {shown(value)}" for key, value in table.items() if value not in EMPTY_VALUES]
    return ", ".join(filled) or "(empty)"
