"""Tell the supervisor which path is being read, since a read on a dead mount never returns to say so.

One page of memory is shared with the forked run. When it stops changing, the supervisor kills that run and forks
another, for which that path is unreadable.
"""

import itertools
import mmap
import os

from gpuvalidate.node.access.facts import Unreadable

SIZE = 4200


class Stalls:
    """The read that is under way, and the paths that never answered."""

    def __init__(self) -> None:
        self.dead: dict[str, float] = {}  # a path of ours -> how long it was waited for
        self._page = mmap.mmap(-1, SIZE)
        self._count = itertools.count()

    def begin(self, path: str, shown: str) -> None:
        """Note that this path is being read. Raises Unreadable, which names it as `shown`, if it hung before."""
        if path in self.dead:
            raise Unreadable(f"cannot read {shown}: no answer in {self.dead[path]:g} s")
        mark = b"%d %b\0" % (next(self._count), os.fsencode(path)[:4096])
        self._page[: len(mark)] = mark

    def end(self) -> None:
        """Note that no read is under way."""
        self._page[0] = 0

    def under_way(self) -> str:
        """Return "NUMBER PATH", which differs for each read, or an empty text between reads."""
        return os.fsdecode(self._page[:].partition(b"\0")[0])


current = Stalls()


def use(stalls: Stalls) -> None:
    """Make this process note its reads there."""
    global current
    current = stalls


# A probe or program run has a deadline of its own, and must not write on its parent's page.
os.register_at_fork(after_in_child=lambda: use(Stalls()))
