"""gpuvalidate slurm: what Slurm's prolog, epilog and health check run."""

import contextlib
import logging
import os
import sys

from msgspec.structs import replace

from gpuvalidate.api.settings import Settings
from gpuvalidate.commands.shared.preparing import prepare
from gpuvalidate.errors import UsageError
from gpuvalidate.gate.slurm import hooks
from gpuvalidate.gate.slurm.draining import SlurmGate
from gpuvalidate.gate.slurm.program import SlurmError
from gpuvalidate.gate.slurm.store import Store
from gpuvalidate.history.past import BOOT_ID
from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.options import Parser, Sources, table
from gpuvalidate.options.slurm import SlurmSettings
from gpuvalidate.run.plan import fresh_root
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
    parser.add_options(table.of("slurm"))
    flags = parser.parse_args(arguments)
    sources = Sources(flags)
    settings = prepare(sources)
    gate = _gate(settings, sources.settings(SlurmSettings, "slurm"))
    try:
        result = HOOKS[flags.hook](gate, replace(settings, scope="node"))
    except SlurmError as error:
        log.error("%s", error)
        return 3
    write_stream(sys.stdout, "".join(f"{printable(line)}\n" for line in result.lines))
    return result.status


def _gate(settings: Settings, options: SlurmSettings) -> SlurmGate:
    if not (name := os.environ.get("SLURMD_NODENAME")):
        raise UsageError("SLURMD_NODENAME is not set. slurmd sets it; by hand, set it to this node's name in Slurm")
    if not settings.state_dir:
        raise UsageError("--state-dir is required: it keeps what drained the node")
    if settings.replay:
        raise UsageError("--replay: a replayed file must not drain or resume this node")
    return SlurmGate(name, Store(settings.state_dir), options, _boot_id(settings))


def _boot_id(settings: Settings) -> str:
    with contextlib.suppress(Unreadable):
        return fresh_root(settings).value(BOOT_ID) or ""
    return ""
