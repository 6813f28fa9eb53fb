"""gpuvalidate ungate: remove our taints, label, annotation and condition from nodes."""

import argparse
import logging
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from gpuvalidate import logs, signals
from gpuvalidate.api.settings import Settings
from gpuvalidate.commands.shared.node_objects import find_nodes
from gpuvalidate.errors import UsageError
from gpuvalidate.gate.kubernetes.marks import Marks
from gpuvalidate.gate.kubernetes.taints import despite_conflicts
from gpuvalidate.kube.api import Api, ApiError, Object
from gpuvalidate.kube.credentials import NoCredentials
from gpuvalidate.options import table
from gpuvalidate.options.marks import UngateSettings
from gpuvalidate.options.parser import Parser
from gpuvalidate.options.sources import Sources
from gpuvalidate.text import counted
from gpuvalidate.writers.files import write_stream

log = logging.getLogger(__name__)
WORKERS = 8

Removal = Callable[[Marks], bool]  # it returns whether there was anything to remove


def main(arguments: list[str]) -> int:
    parser = Parser(
        "gpuvalidate ungate",
        "Remove gpuvalidate's taints, label, annotation and condition from nodes, without any proof.",
        usage="%(prog)s (--all | --nodes A,.. | --selector LABELS) [OPTIONS]",
    )
    parser.add_options(table.of("ungate"))
    flags = parser.parse_args(arguments)
    names, selector = _chosen(flags)
    sources = Sources(flags)
    settings = sources.settings(Settings, "ungate")
    logs.configure(settings.log_level, settings.log_format)
    removal: Removal = Marks.remove_all
    if sources.settings(UngateSettings, "ungate").only_passes:
        removal = Marks.withdraw_pass
    try:
        with Api(settings.kubeconfig) as api:
            return _ungate(api, names, selector, removal)
    except NoCredentials as error:
        raise UsageError(str(error)) from None
    except ApiError as error:
        log.error("%s", error)
        return 3


def _chosen(flags: argparse.Namespace) -> tuple[tuple[str, ...], str]:
    """Return the names and the selector. Only flags count: a config or a variable may be meant for another command."""
    choices = {name: table.of("ungate")[name] for name in ("all", "nodes", "selector")}
    given = Sources(flags, environ={}, with_config=False).read(choices)
    if len(given) != 1 or not all(given.values()):
        raise UsageError("choose the nodes with one of --all, --nodes and --selector")
    return given.get("nodes", ()), given.get("selector", "")


def _ungate(api: Api, names: tuple[str, ...], selector: str, removal: Removal) -> int:
    """Clear the nodes, and return the exit status. An error with one node does not stop the others."""
    nodes, problems = find_nodes(api, names, selector)
    cleared = 0
    for name, outcome in _clear_each(api, nodes, removal):
        if isinstance(outcome, ApiError):
            problems.append(f"{name}: {outcome}")
        elif outcome:
            cleared += 1
            write_stream(sys.stdout, f"cleared {name}\n")
    write_stream(sys.stdout, f"Cleared {cleared} of {counted(len(nodes), 'node')}\n")
    for problem in problems:
        log.error("%s", problem)
    if problems:
        return 3
    return 0


def _clear_each(api: Api, nodes: dict[str, Object], removal: Removal) -> Iterator[tuple[str, bool | ApiError]]:
    """Yield each node's name, and whether it had any mark or why it could not be cleared."""

    def clear(node: Object) -> bool | ApiError:
        if signals.received():
            return ApiError(f"the run was ended by {signals.received()}")
        try:
            return despite_conflicts(api, node, lambda current: removal(Marks(api, current, now=0)))
        except ApiError as error:
            if error.status == 404:  # it has left the cluster
                return False
            return error

    with ThreadPoolExecutor(WORKERS) as workers:
        yield from zip(nodes, workers.map(clear, nodes.values()), strict=True)
