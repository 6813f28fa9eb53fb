"""How a part of the load test hands over each result as soon as it is known. This runs only in a probe's child."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from msgspec.structs import replace

from gpuvalidate.load.results import Part
from gpuvalidate.node.access.child import tell_parent
from gpuvalidate.node.probes.answers import CallFailed
from gpuvalidate.node.probes.probe import Probe

P = TypeVar("P", bound=Part)


class Found(Generic[P]):
    """What a part has found so far. The parent keeps it, even if the child then hangs, dies or is stopped."""

    def __init__(self, nothing: P) -> None:
        self.so_far = nothing

    def add(self, **fields: Any) -> None:
        self.so_far = replace(self.so_far, **fields)
        tell_parent(self.so_far)


def run_part(probe: Probe, kind: type[P], work: Callable[[Probe, Found[P]], None]) -> P:
    """Return all that `work` found, also if a call fails on the way."""
    found = Found(kind())
    try:
        work(probe, found)
    except CallFailed as failed:
        return replace(found.so_far, failure=failed.failure)
    return found.so_far
