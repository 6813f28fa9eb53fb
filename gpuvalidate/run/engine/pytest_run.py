"""One pytest run, inside the process that the supervisor forked for it."""

import contextlib
import io
import logging
import os
import sys
import tempfile
from collections.abc import Iterator

import pytest

from gpuvalidate.api.settings import Settings
from gpuvalidate.errors import UsageError
from gpuvalidate.history.past import recall
from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.system.machine import host_name
from gpuvalidate.redaction import error_text
from gpuvalidate.run.engine import hooks
from gpuvalidate.run.engine.catalog import Catalog
from gpuvalidate.run.engine.loading import Loaded
from gpuvalidate.run.engine.relay import Relay, Send
from gpuvalidate.run.engine.session import Checks
from gpuvalidate.run.outcome import undecided
from gpuvalidate.run.plan import START, Answered, Began, Ended, Plan, Ready, open_node
from gpuvalidate.run.selection import selected, validator_selected
from gpuvalidate.run.waiting import read_fingerprints

log = logging.getLogger(__name__)

# pytest's own plugins that cost time, write files or read the surroundings.
UNUSED_PLUGINS = [
    "cacheprovider",
    "doctest",
    "faulthandler",
    "junitxml",
    "legacypath",
    "pastebin",
    "setuponly",
    "setupplan",
    "stepwise",
    "subtests",
    "terminalprogress",
    "threadexception",
    "unittest",
    "unraisableexception",
]
# These give fixtures and marks such as monkeypatch and filterwarnings, which only a site's checks use.
SITE_PLUGINS = ["capture", "logging", "monkeypatch", "recwarn", "warnings"]
FINISHED = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)


def run(plan: Plan, send: Send) -> None:
    """Load the validators, repair and run the checks. The last event that it sends is Ended."""
    try:
        send(_run(plan, send))
    except UsageError as error:
        send(Ended(usage_error=str(error)))
    except Exception as error:
        send(_own_failure(error))


def _run(plan: Plan, send: Send) -> Ended:
    def announce(step: str) -> None:
        send(Began(step))

    _leave_the_surroundings()
    catalog = Catalog(plan.settings, plan.broken, announce)
    catalog.verify(plan.settings)
    plan = catalog.with_implied_skips(plan)
    settings = plan.settings
    repairs = _repair(plan, catalog, send)
    announce(START)

    node = open_node(settings, plan.replayed_facts, plan.deadline)
    name = host_name(node)  # even when another was given: a capture must know it to anonymize it
    checks = Checks(plan, catalog, node, announce)
    for_a_site = any(validator_selected(settings, validator.name) for validator in catalog.site_validators)
    temporary_directory = _make_temporary_directory() if for_a_site else None
    send(
        Ready(
            node=settings.node_name or name,
            checks=[check.id for validator in catalog.enabled(settings) for check in validator.checks],
            broken=catalog.broken,
            repairs=repairs,
            fingerprints=_fingerprints(plan, catalog),
            demands=checks.demands,
            notices=catalog.notices(settings),
            temporary_directory=temporary_directory,
            past=recall(node, settings),
        )
    )
    return _run_checks(checks, send, for_a_site, temporary_directory)


def _run_checks(checks: Checks, send: Send, for_a_site: bool, temporary_directory: str | None) -> Ended:
    """Run pytest in this process, or in xdist workers under -n."""
    plan, settings = checks.plan, checks.plan.settings
    # Workers could not hand over the facts that they read, and a replay has no probe to wait for.
    in_workers = bool(settings.workers) and not plan.record and plan.replayed_facts is None
    arguments = _arguments(plan) + _plugin_arguments(for_a_site, in_workers, temporary_directory)
    if not in_workers:
        return _run_pytest(arguments, checks, send)
    if checks.catalog.site_validators:
        # Only the workers would collect, but a site's cases and markers must be known here too.
        ended = _run_pytest([*arguments, "--collect-only"], checks, send)
        if ended.problem or ended.broken:
            return ended
    workers = ["-pgpuvalidate.pytest_plugin", f"-n{settings.workers}", "--dist=loadgroup"]
    return _run_pytest(arguments + workers, checks, send)


def _leave_the_surroundings() -> None:
    """Let no directory, variable or stray plugin of the caller's change the run."""
    os.chdir("/")
    del sys.argv[1:]  # xdist would send them to its workers, and fail on one that is not UTF-8
    for name in [name for name in os.environ if name.startswith("PYTEST_")]:
        del os.environ[name]
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"


def _repair(plan: Plan, catalog: Catalog, send: Send) -> list[str]:
    """Run the selected validators' repairs, and return a line for each change."""
    settings = plan.settings
    if not (settings.fix or settings.load_modules) or settings.scope != "node":
        return []
    changes: list[str] = []
    for validator in catalog.enabled(settings):
        step = f"{validator.name}.repair"
        is_selected = any(selected(settings, check.id) for check in validator.checks)
        if validator.spec.repair and is_selected and step not in plan.done:
            send(Began(step))
            changes += _changes_by(validator, settings, send)
    return changes


def _changes_by(validator: Loaded, settings: Settings, send: Send) -> Iterator[str]:
    """Run one validator's repair, and yield a line for each change. If it has a bug, that step is undecided."""
    assert validator.spec.repair
    try:
        for change in validator.spec.repair(open_node(settings), settings):
            log.info("%s", change)
            yield change
    except (Unreadable, OSError) as error:
        # The checks that follow say whether it matters.
        log.warning("%s.repair: %s", validator.name, error)
        yield f"Could not repair {validator.name}: {error}"
    except Exception as error:
        log.debug("%s.repair raised", validator.name, exc_info=True)
        send(Answered(undecided(f"{validator.name}.repair", f"the repair failed: {error_text(error)}")))


def _fingerprints(plan: Plan, catalog: Catalog) -> dict[str, str]:
    if plan.replayed_facts is not None or not plan.runs_again:
        return {}
    watched = [path for validator in catalog.validators for path in validator.spec.watches]
    return read_fingerprints(plan.settings, watched)


def _make_temporary_directory() -> str | None:
    """Return a new directory for pytest's tmp_path, or None if there is nowhere to write."""
    try:
        return tempfile.mkdtemp(prefix="gpuvalidate-")
    except OSError as error:
        log.info("the tmp_path fixture is not available: %s", error)
        return None


def _arguments(plan: Plan) -> list[str]:
    # pytest wants a directory to collect from. This one holds no Python, and the checks come from our plugin.
    empty = os.path.join(os.path.dirname(os.path.dirname(os.path.dirname(__file__))), "demo")
    arguments = [empty, f"--rootdir={empty}", f"--confcutdir={empty}", "-c", os.devnull, "--noconftest"]
    if plan.settings.markers:
        arguments.append(f"-m={plan.settings.markers}")
    if plan.settings.keywords:
        arguments.append(f"-k={plan.settings.keywords}")
    return arguments


def _plugin_arguments(for_a_site: bool, in_workers: bool, temporary_directory: str | None) -> list[str]:
    """Return the arguments that load only those of pytest's plugins that this run needs."""
    arguments, unused = [], list(UNUSED_PLUGINS)
    if for_a_site:
        arguments.append("--capture=no")
    else:
        arguments.append("--assert=plain")
        unused += SITE_PLUGINS
    if temporary_directory:
        arguments.append(f"--basetemp={temporary_directory}/pytest")
    else:
        unused.append("tmpdir")
    if in_workers:
        arguments.append("-pxdist.plugin")
    if in_workers or for_a_site:  # xdist needs the terminal plugin, and so do the explanations of asserts
        arguments += ["--tb=no", "-qq", "--color=no", "-overbosity_assertions=0"]
    else:
        unused.append("terminal")
    return arguments + [f"-pno:{name}" for name in unused]


def _run_pytest(arguments: list[str], checks: Checks, send: Send) -> Ended:
    relay = Relay(checks, send)
    try:
        with contextlib.redirect_stderr(io.StringIO()) as complaint:
            status = pytest.main(arguments, plugins=[checks, relay])
    except Exception as error:  # from a hook at the end of the session
        return _stopped_by(error, checks.catalog)
    if status == pytest.ExitCode.USAGE_ERROR:
        raise UsageError(complaint.getvalue().split("ERROR: ", 1)[-1].strip())
    if relay.error:
        return _stopped_by(relay.error, checks.catalog)
    if relay.problem or status not in FINISHED:
        return Ended(problem=relay.problem or f"pytest stopped with status {status}")
    if checks.plan.record:
        return Ended(facts=checks.node.facts.recorded())
    return Ended()


def _stopped_by(error: BaseException, catalog: Catalog) -> Ended:
    broken = hooks.blame(catalog.site_validators, error)
    if not broken:
        return _own_failure(error)
    log.debug("a hook failed", exc_info=error)
    return Ended(broken=broken)


def _own_failure(error: BaseException) -> Ended:
    log.debug("the run failed", exc_info=error)
    return Ended(problem=f"gpuvalidate itself failed: {error_text(error)}")
