"""The options that a replay runs with, and replays for the commands that need a file's report."""

import functools
import logging
from typing import Any

from gpuvalidate import logs, signals
from gpuvalidate.api.settings import Settings
from gpuvalidate.capture.file import Capture
from gpuvalidate.errors import UsageError
from gpuvalidate.inputs.kind import Replay
from gpuvalidate.inputs.replay import open_replay
from gpuvalidate.options import table
from gpuvalidate.report.model import Report
from gpuvalidate.run.selection import validator_of

log = logging.getLogger(__name__)


def replay_options(given: dict[str, Any]) -> dict[str, Any]:
    """Read the file of --replay, and return the Settings fields to judge it with. Raises UsageError."""
    for option in table.RUN.values():
        if option.changes_node and given.get(option.field):
            raise UsageError(f"{option.flag} changes a node, so it cannot go with --replay")
    open_replay.cache_clear()  # an earlier command in this process may have read an older file of that name
    return _options_for(open_replay(given["replay"]), given)


def judge(replay: Replay, name: str, **given: Any) -> Report:
    """Run the checks on a file that is already read. `given` are fields of Settings."""
    from gpuvalidate.run.supervisor import Supervisor

    settings = Settings(**_options_for(replay, {"replay": name, **given}))
    return Supervisor(settings, replay=replay).validate()


def report_of(content: Replay | Report, name: str, **given: Any) -> Report:
    """Return the report that a file holds, or else judge its facts. Raises UsageError once a signal has arrived."""
    if isinstance(content, Report):
        return content
    if content.capture:
        return content.capture.report
    load_built_in_validators()
    report = judge(content, name, **given)
    if signals.received():
        raise UsageError(f"ended by {signals.received()}")
    return report


@functools.cache
def load_built_in_validators() -> None:
    """Import them in this process, so that each forked run need not."""
    from gpuvalidate.run.engine.catalog import BUILT_IN, Catalog, sources_of

    Catalog(Settings(), broken={name: "left out" for name in sources_of(Settings()) if name not in BUILT_IN})


def _options_for(replay: Replay, given: dict[str, Any]) -> dict[str, Any]:
    """What was given, over what a capture was made with. The scope is never that of the machine we run on."""
    options = _without_auto_scope(given)
    if not replay.capture:
        return options
    absent = _absent_validators(replay.capture, given.get("check_dirs", ()))
    options = _without_auto_scope(_kept_options(replay.capture, given["replay"], absent)) | options
    if "flags" in given:  # only a command's own replay sets up logging
        logs.configure(options.get("log_level", "warning"), options.get("log_format", "text"))
    _warn_of_what_is_lacking(replay.capture, absent, options)
    return options


def _without_auto_scope(options: dict[str, Any]) -> dict[str, Any]:
    return {field: value for field, value in options.items() if (field, value) != ("scope", "auto")}


def _kept_options(capture: Capture, path: str, absent: set[str]) -> dict[str, Any]:
    """The capture's options, without the names of validators that are not installed here."""
    kept = {
        option.field: option.value_of(capture.options[name], f"{path} is a damaged capture: {name}")
        for name, option in table.RUN.items()
        if option.kept and name in capture.options
    }
    kept["skip"] = tuple(name for name in kept.get("skip", ()) if validator_of(name) not in absent)
    kept["findings"] = {
        code: weight for code, weight in kept.get("findings", {}).items() if validator_of(code) not in absent
    }
    return kept


def _absent_validators(capture: Capture, check_dirs: tuple[str, ...]) -> set[str]:
    from gpuvalidate.run.engine.catalog import sources_of

    return set(capture.report.by_validator()) - set(sources_of(Settings(check_dirs=check_dirs)))


def _warn_of_what_is_lacking(capture: Capture, absent: set[str], options: dict[str, Any]) -> None:
    ran = {result.validator for result in capture.report.checks if result.status != "skipped"}
    if lost := sorted(absent & ran):
        log.warning("not replayed: %s; install the validator, or give its folder with --check-dirs", ", ".join(lost))
    if unset := [key for key in capture.site_keys if key not in options.get("site", {})]:
        log.warning("a capture keeps no site settings; for the same findings give them again: %s", ", ".join(unset))
