"""Mistakes in how gpuvalidate was called."""

import difflib
from collections.abc import Iterable

from gpuvalidate.text import shortened


class UsageError(Exception):
    """Wrong usage or config: exit status 2."""


def unknown(kind: str, name: str, valid: Iterable[str]) -> UsageError:
    """Return an error that says the name is unknown, and suggests the nearest valid one."""
    name = shortened(name)
    nearest = difflib.get_close_matches(name, sorted(valid), n=1, cutoff=0)
    if not nearest:
        return UsageError(f"unknown {kind} {name!r}")
    return UsageError(f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?")
