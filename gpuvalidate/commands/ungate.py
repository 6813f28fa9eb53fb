"""gpuvalidate ungate: remove our taints, label, annotation and conditions from nodes, or only some causes."""

import argparse
import logging
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from gpuvalidate import logs, signals
from gpuvalidate.api.settings import Settings
from gpuvalidate.commands.shared.known_codes import known_codes
from gpuvalidate.commands.shared.node_objects import find_nodes
from gpuvalidate.errors import UsageError, unknown
from gpuvalidate.gate.kubernetes.forgetting import Forgetting
from gpuvalidate.gate.kubernetes.marks import Marks
from gpuvalidate.gate.kubernetes.record import stored_record
from gpuvalidate.gate.kubernetes.taints import despite_conflicts, has_taint
from gpuvalidate.gate.policy import matches
from gpuvalidate.kube.api import Api, ApiError, Object
from gpuvalidate.kube.credentials import NoCredentials
from gpuvalidate.kube.nodes import TAINT
from gpuvalidate.options import table
from gpuvalidate.options.marks import UngateSettings
from gpuvalidate.options.parser import Parser
from gpuvalidate.options.sources import Sources
from gpuvalidate.run.selection import validator_of, without_case
from gpuvalidate.text import counted, printable, some_of
from gpuvalidate.writers.files import write_stream

log = logging.getLogger(__name__)
WORKERS = 8

Removal = Callable[[Marks], bool | str]  # it returns whether there was anything to remove, or words on what it did


class Choice(NamedTuple):
    nodes: tuple[str, ...] = ()
    selector: str = ""
    codes: tuple[str, ...] = ()


def main(arguments: list[str]) -> int:
    parser = Parser(
        "gpuvalidate ungate",
        "Remove gpuvalidate's taints, label, annotation and conditions from nodes, without any proof.",
        usage="%(prog)s (--all | --nodes A,.. | --selector LABELS) [OPTIONS]\n"
        "       %(prog)s --codes CODE,.. [--nodes A,.. | --selector LABELS] [OPTIONS]",
    )
    parser.add_options(table.of("ungate"))
    flags = parser.parse_args(arguments)
    choice = _chosen(flags)
    sources = Sources(flags)
    settings = sources.settings(Settings, "ungate")
    logs.configure(settings.log_level, settings.log_format)
    wanted = sources.settings(UngateSettings, "ungate")
    if wanted.codes and not choice.codes:  # to ignore it would remove more than was meant
        raise UsageError("give --codes as a flag, and not as a variable or in a config")
    if choice.codes and wanted.only_passes:
        raise UsageError("--codes cannot go with --only-passes")
    try:
        with Api(settings.kubeconfig) as api:
            return _ungate(api, choice, wanted)
    except NoCredentials as error:
        raise UsageError(str(error)) from None
    except ApiError as error:
        log.error("%s", error)
        return 3


def _chosen(flags: argparse.Namespace) -> Choice:
    """Only flags count: a config or a variable may be meant for another command."""
    choices = {name: table.of("ungate")[name] for name in ("all", "nodes", "selector", "codes")}
    given = Sources(flags, environ={}, with_config=False).read(choices)
    codes = given.pop("codes", None)
    if codes == ():
        raise UsageError("--codes must not be empty")
    if not (given or codes) or len(given) > 1 or not all(given.values()):
        raise UsageError("choose the nodes with one of --all, --nodes and --selector, or by their causes with --codes")
    return Choice(given.get("nodes", ()), given.get("selector", ""), codes or ())


def _ungate(api: Api, choice: Choice, wanted: UngateSettings) -> int:
    """Clear the nodes, and return the exit status. An error with one node does not stop the others."""
    nodes, problems = find_nodes(api, choice.nodes, choice.selector)
    if choice.codes:
        _verify_codes(choice.codes, nodes)
    cleared = 0
    passed_over = []  # closed nodes that have none of the codes
    for name, outcome in _clear_each(api, nodes, wanted):
        if isinstance(outcome, ApiError):
            problems.append(f"{name}: {outcome}")
        elif outcome:
            cleared += 1
            _say(_line_for(name, outcome))
        elif choice.codes and has_taint(nodes[name], TAINT):
            passed_over.append(name)
    if passed_over:
        _say(f"Still closed, without such a cause: {some_of(passed_over)}")
    share = f"{cleared} of {counted(len(nodes), 'node')}"
    if choice.codes:
        _say(f"Forgot causes on {share}")
    else:
        _say(f"Cleared {share}")
    for problem in problems:
        log.error("%s", problem)
    if problems:
        return 3
    return 0


def _verify_codes(patterns: tuple[str, ...], nodes: dict[str, Object]) -> None:
    """Warn of a pattern that no node has recorded. Raise UsageError if it names no known code either."""
    recorded = {flaw.code for node in nodes.values() for flaw in stored_record(node).flaws}
    unused = [pattern for pattern in patterns if not any(matches(code, pattern) for code in recorded)]
    if not unused:
        return
    codes = recorded | known_codes().keys()
    for pattern in unused:
        if not any(matches(code, without_case(pattern)) for code in codes):
            raise unknown("finding code in --codes", pattern, codes | set(map(validator_of, codes)))
    log.warning("none of the chosen nodes has recorded %s", ", ".join(unused))


def _clear_each(
    api: Api, nodes: dict[str, Object], wanted: UngateSettings
) -> Iterator[tuple[str, bool | str | ApiError]]:
    """Yield each node's name, and what its Removal returned or why it could not be cleared."""

    def clear(node: Object) -> bool | str | ApiError:
        if signals.received():
            return ApiError(f"the run was ended by {signals.received()}")
        removal = _new_removal(wanted)
        try:
            return despite_conflicts(api, node, lambda current: removal(Marks(api, current, time.time())))
        except ApiError as error:
            if error.status == 404:  # it has left the cluster
                return False
            return error

    with ThreadPoolExecutor(WORKERS) as workers:
        yield from zip(nodes, workers.map(clear, nodes.values()), strict=True)


def _new_removal(wanted: UngateSettings) -> Removal:
    if wanted.codes:
        return Forgetting(wanted.codes)
    if wanted.only_passes:
        return Marks.withdraw_pass
    return Marks.remove_all


def _line_for(name: str, outcome: bool | str) -> str:
    if isinstance(outcome, str):
        return f"{name}: {outcome}"
    return f"cleared {name}"


def _say(line: str) -> None:
    write_stream(sys.stdout, f"{printable(line)}\n")
