"""What it comes down to, to correct the libraries of a node or of a container."""

from gpuvalidate.api.findings import Action
from gpuvalidate.node.driver.containers import DriverView


def library_action(view: DriverView) -> Action:
    """Return the action of a library finding.

    A node is changed in place. A container gets its libraries when it is created.
    """
    if view.kind == "node":
        return "reconfigure"
    return "recreate-container"
