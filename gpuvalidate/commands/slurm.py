"""gpuvalidate slurm: what Slurm's prolog, epilog and health check run."""

import logging
import os
import sys

from msgspec.structs import replace

from gpuvalidate.api.settings import Settings
from gpuvalidate.commands.shared.preparing import prepare
from gpuvalidate.errors import UsageError
from gpuvalidate.gate.slurm import hooks
from gpuvalidate.gate.slurm.controller import SlurmError
from gpuvalidate.gate.slurm.draining import SlurmGate
from gpuvalidate.gate.slurm.store import Store
from gpuvalidate.options import Parser, Sources, table
from gpuvalidate.text import printable
from gpuvalidate.writers.files import write_stream

log = logging.getLogger(__name__)
HOOKS = {"prolog": hooks.prolog, "epilog": hooks.epilog, "health-check": hooks.health_check}


def main(arguments: list[str]) -> int:
    parser = Parser(
        "gpuvalidate slurm",
        "Drain this Slurm node if it is broken, and resume it once it is proven. The scripts that slurmd runs call it.",
        usage="%(prog)s prolog|epilog|health-check --state-dir DIR [OPTIONS]",
    )
    parser.add_argument("hook", choices=HOOKS, help="what slurmd is running")
    parser.add_options(table.RUN)
    flags = parser.parse_args(arguments)
    settings = prepare(Sources(flags))
    gate = _gate(settings)
    try:
        result = HOOKS[flags.hook](gate, replace(settings, scope="node"))
    except SlurmError as error:
        log.error("%s", error)
        return 3
    write_stream(sys.stdout, "".join(f"{printable(line)}\n" for line in result.lines))
    return result.status


def _gate(settings: Settings) -> SlurmGate:
    if not (name := os.environ.get("SLURMD_NODENAME")):
        raise UsageError("SLURMD_NODENAME is not set. slurmd sets it; by hand, set it to this node's name in Slurm")
    if not settings.state_dir:
        raise UsageError("--state-dir is required: it keeps what drained the node")
    if settings.replay:
        raise UsageError("--replay: a replayed file must not drain or resume this node")
    return SlurmGate(name, Store(settings.state_dir))
