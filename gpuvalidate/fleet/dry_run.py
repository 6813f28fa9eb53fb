"""What a fleet's report says of a dry run."""

from msgspec import Struct

from gpuvalidate.text import counted


class DryRun(Struct, kw_only=True):
    """What `cluster --taint` would have done. A node is closed while it has either of our taints."""

    close: list[str] = []  # the open nodes that it would close
    reopen: list[str] = []  # the closed nodes that it would reopen
    stay_closed: list[str] = []  # the closed nodes that it would leave so
    spare: list[str] = []  # the nodes from which the cap or a missing toleration would withhold a taint

    @property
    def summary(self) -> str:
        """Such as `dry run: it would close 2 nodes, reopen 0, spare 1`."""
        parts = [f"close {counted(len(self.close), 'node')}", f"reopen {len(self.reopen)}"]
        if self.stay_closed:
            parts.append(f"leave {len(self.stay_closed)} closed")
        if self.spare:
            parts.append(f"spare {len(self.spare)}")
        return f"dry run: it would {', '.join(parts)}"
