"""The name of one of the node's processes."""

import contextlib

from gpuvalidate.node.access.facts import Unreadable, fact
from gpuvalidate.node.access.root import Root


@fact
def process_name(root: Root, pid: int) -> str | None:
    """Return the name that ps shows, cut to 15 bytes. None if the process has ended, or is hidden from us."""
    with contextlib.suppress(Unreadable):
        return root.value(f"/proc/{pid}/comm")
    return None
