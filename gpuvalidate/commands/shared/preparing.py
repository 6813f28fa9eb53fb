"""What every command that validates a node does first: turn the options into Settings, and check them."""

import logging
import math
import os
from typing import Any

from gpuvalidate import logs, signals
from gpuvalidate.api.settings import Settings
from gpuvalidate.commands.shared.output_guard import OutputGuard
from gpuvalidate.node.system.surroundings import inside_a_container
from gpuvalidate.options import table
from gpuvalidate.options.machine import verify_inputs
from gpuvalidate.options.sources import Sources, misspelt_variables

log = logging.getLogger(__name__)
OPENING_FILES = "opening the files that the options name"


def run_settings(sources: Sources) -> Settings:
    """Return a run's Settings. Precedence: flag, variable, config file, what a replayed capture was made with."""
    given = sources.read(table.RUN)
    given["flags"] = sources.on_command_line(table.RUN)
    if sources.config.path:
        given["configured"] = sources.from_config(table.RUN)
        given["config_file"] = os.path.abspath(sources.config.path)
    if "replay" in given:
        return Settings(**_with_replayed_options(given))
    if given.get("scope", "auto") == "auto":
        given["scope"] = "node"
        if "host_root" not in given and inside_a_container(sources.environ):
            given["scope"] = "container"
    return Settings(**given)


def _with_replayed_options(given: dict[str, Any]) -> dict[str, Any]:
    """Read the file of --replay, and return the options with those that a capture was made with."""
    from gpuvalidate.commands.shared.replaying import replay_options

    seconds = math.inf  # the program at the other end of a pipe may take minutes
    with signals.bounded(OPENING_FILES):
        if given["replay"] != "-" and os.path.isfile(given["replay"]):
            seconds = signals.BLOCK_LIMIT
    with signals.bounded("reading the file to replay", seconds=seconds):
        return replay_options(given)


def prepare(sources: Sources) -> Settings:
    """Return Settings that a run can start from, and set up logging. Raises UsageError."""
    with signals.bounded(OPENING_FILES):
        OutputGuard(sources).verify()
    return prepare_after_outputs(sources)


def prepare_after_outputs(sources: Sources) -> Settings:
    """As `prepare`, for a caller that has verified the output files itself."""
    settings = run_settings(sources)
    prepare_logging(settings, sources)
    verify_inputs(settings)
    return settings


def prepare_logging(settings: Settings, sources: Sources) -> None:
    """Set up logging, and warn of misspelt variables."""
    logs.configure(settings.log_level, settings.log_format)
    for variable, meant in misspelt_variables(sources.environ).items():
        log.warning("%s is ignored; did you mean %s?", variable, meant)
