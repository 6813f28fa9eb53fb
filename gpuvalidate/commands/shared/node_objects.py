"""The Nodes that --nodes and --selector choose, for `status` and `ungate`."""

from gpuvalidate import signals
from gpuvalidate.errors import unknown
from gpuvalidate.kube.api import NODES, Api, ApiError, Object
from gpuvalidate.kube.nodes import slim

MOST_SUGGESTIONS = 5  # each compares a name with every other


def find_nodes(api: Api, names: tuple[str, ...], selector: str) -> tuple[dict[str, Object], list[str]]:
    """Return the chosen Nodes by name, and a problem for each name that no Node has. Raises ApiError."""
    nodes = {}
    for node in api.list(NODES, selector):
        if signals.received():
            raise ApiError(f"the run was ended by {signals.received()}")
        nodes[node["metadata"]["name"]] = slim(node)
    if not names:
        return nodes, []
    missing = [name for name in names if name not in nodes]
    problems = [str(unknown("node", name, nodes)) for name in missing[:MOST_SUGGESTIONS]]
    if others := missing[MOST_SUGGESTIONS:]:
        problems.append(f"also unknown: {', '.join(others)}")
    return {name: nodes[name] for name in names if name in nodes}, problems
