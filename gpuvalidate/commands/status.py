"""gpuvalidate status: show what the Node objects say of each GPU node. It starts no pod, and changes nothing."""

import argparse
import math
import os
import sys

from gpuvalidate import signals
from gpuvalidate.api.settings import Settings
from gpuvalidate.commands.shared.known_codes import known_codes
from gpuvalidate.commands.shared.node_objects import find_nodes
from gpuvalidate.commands.shared.preparing import prepare_logging
from gpuvalidate.errors import UsageError
from gpuvalidate.fleet.status import FleetStatus, NodeStatus
from gpuvalidate.gate.kubernetes.status import is_marked, status_of
from gpuvalidate.gate.kubernetes.taints import Tolerations
from gpuvalidate.kube.api import Api, ApiError
from gpuvalidate.kube.credentials import NoCredentials
from gpuvalidate.kube.events import timestamp
from gpuvalidate.kube.nodes import HOLD, TAINT, is_gpu_node
from gpuvalidate.options import table
from gpuvalidate.options.fleet import FleetSettings
from gpuvalidate.options.marks import StatusSettings
from gpuvalidate.options.parser import Parser
from gpuvalidate.options.sources import Sources
from gpuvalidate.run.selection import without_case
from gpuvalidate.writers import status_json, status_terminal
from gpuvalidate.writers.files import can_write, holds_old_content, try_output, why_not_replaced, write_stream
from gpuvalidate.writers.style import Style

NEEDED_BY = {TAINT: "--taint", HOLD: "--hold"}


def main(arguments: list[str]) -> int:
    parser = Parser(
        "gpuvalidate status",
        "Show each GPU node's state, cause, action and age, and what it waits for. It starts no pod, and changes"
        " nothing. Exits 0 when every node has a fresh pass, 1 when one has a cause, and 3 otherwise.",
    )
    parser.add_options(table.of("status"))
    flags = parser.parse_args(arguments)
    json_path = _claim_json(flags)
    sources = Sources(flags)
    settings = sources.settings(Settings, "status")
    prepare_logging(settings, sources)
    choice = _choice(sources)
    wanted = sources.settings(StatusSettings, "status")
    try:
        with Api(settings.kubeconfig) as api:
            status = _look(api, choice, wanted.max_age)
    except NoCredentials as error:
        raise UsageError(str(error)) from None
    except ApiError as error:
        status = FleetStatus(time=timestamp(), problems=[str(error)])
    # No time limit, since a pager may be reading. A signal still ends it.
    with signals.bounded("writing the status", status.exit_status or 3, seconds=math.inf):
        written = _publish(status, json_path, wanted.all)
    if not written:
        return status.exit_status or 3
    return status.exit_status


def _claim_json(flags: argparse.Namespace) -> str | None:
    """Return the path of --json. An earlier status there now says undecided, so that it cannot outlive a failed run."""
    only_flags = Sources(flags, environ={}, with_config=False)
    path: str | None = only_flags.read({"json": table.of("status")["json"]}).get("json")
    if not path or path == "-":
        return path
    with signals.bounded("opening the file of --json"):
        if not can_write(path):
            raise UsageError(f"--json: cannot write {path}")
        if reason := why_not_replaced(path, status_json.SIGNATURE):
            raise UsageError(f"--json would overwrite {path}, but {reason}; name another file, or remove that one")
        if holds_old_content(path):
            _write_json(FleetStatus(time=timestamp(), problems=["The run has not finished"]), path)
    return path


def _choice(sources: Sources) -> FleetSettings:
    given = sources.read(table.of("status", FleetSettings))
    for name, value in given.items():
        if not value:  # an empty variable in a script must not mean the whole fleet
            raise UsageError(f"--{name} must not be empty")
    return FleetSettings(**given)


def _look(api: Api, choice: FleetSettings, max_age: float) -> FleetStatus:
    """Raises ApiError if the nodes cannot be listed."""
    found, problems = find_nodes(api, choice.nodes, choice.selector)
    chosen = list(found.values())
    if not choice.nodes and not choice.selector:
        chosen = [node for node in chosen if is_gpu_node(node) or is_marked(node)]
    if not chosen and not problems:
        problems.append(_why_no_node(choice.selector))
    nodes = [status_of(node, max_age) for node in chosen]
    _add_usual_actions(nodes)
    warnings = []
    try:
        warnings = _missing_tolerations(api)
    except ApiError as error:
        problems.append(f"could not look for missing tolerations: {error}")
    return FleetStatus(time=timestamp(), nodes=nodes, warnings=warnings, problems=problems)


def _why_no_node(selector: str) -> str:
    if selector:
        return f"no node has the labels {selector}"
    return "no node has a GPU resource, a GPU label or a GPU taint; choose some with --selector or --nodes"


def _add_usual_actions(nodes: list[NodeStatus]) -> None:
    """An earlier release recorded no action, and a condition names none."""
    lacking = [cause for node in nodes for cause in node.causes if not cause.action]
    if not lacking:
        return
    codes = known_codes()
    for cause in lacking:
        if code := codes.get(without_case(cause.code)):
            cause.action = code.action or ""


def _missing_tolerations(api: Api) -> list[str]:
    """These only warn, since a site may use neither taint. Raises ApiError."""
    tolerations = Tolerations(api)
    return [
        f"{flag} cannot work: {refusal}" for key, flag in NEEDED_BY.items() if (refusal := tolerations.refusal(key))
    ]


def _publish(status: FleetStatus, json_path: str | None, show_all: bool) -> bool:
    """Show the status, and write its JSON if that was asked for. Return False if the JSON did not arrive."""
    written = True
    stream = sys.stdout
    if json_path == "-":
        written = write_stream(sys.stdout, status_json.render(status))
        stream = sys.stderr
    elif json_path:
        written = _write_json(status, json_path)
    write_stream(stream, status_terminal.render(status, Style.of(stream, os.environ), show_all))
    return written


def _write_json(status: FleetStatus, path: str) -> bool:
    return try_output(path, status_json.SIGNATURE, lambda: [status_json.render(status)])
