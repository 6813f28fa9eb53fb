"""A fix together with what it comes down to."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuvalidate.api.findings import Action


class Remedy(NamedTuple):
    fix: str
    action: Action
    evidence: Sequence[str] = ()  # for whatever the fix names
