"""Facts from a file, in the form that a capture holds them."""

from collections.abc import Callable
from typing import Any

import msgspec

from gpuvalidate.node.access.facts import label


class Recording:
    """Stores what a `@fact` reader would have returned on the node. A fact that is never added is not checked."""

    def __init__(self) -> None:
        self.facts: dict[str, Any] = {}

    def add(self, reader: Callable[..., Any], *arguments: Any, value: Any) -> None:
        self.facts[label(reader, "", *arguments)] = {"value": msgspec.to_builtins(value, str_keys=True)}
