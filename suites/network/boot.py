"""Adapters and ports take some minutes to come up after a boot."""

from msgspec.structs import replace

from gpuvalidate import Fault, Root
from gpuvalidate.node.kernel.xids import known_uptime, uptime

STARTUP_SECONDS = 600


def is_starting(node: Root) -> bool:
    seconds = known_uptime(node)
    return seconds is not None and seconds < STARTUP_SECONDS


def unless_starting(node: Root, warning: Fault) -> Fault:
    """Return the warning as it is or, soon after a boot, as one that --wait waits for."""
    if not is_starting(node):
        return warning
    return replace(
        warning,
        evidence=[*warning.evidence, f"the node booted {uptime(node):.0f} s ago"],
        fix=f"Give it time with --wait 5m. If it stays so: {warning.fix}",
        heals=True,
        action="wait",
    )
