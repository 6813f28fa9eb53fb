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
from gpuvalidate.history.past import recall, why_none_is_kept
from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.system.machine import host_name
from gpuvalidate.redaction import error_text
from gpuvalidate.run.engine import hooks
from gpuvalidate.run.engine.asserts import discreet_asserts
from gpuvalidate.run.engine.catalog import Catalog
from gpuvalidate.run.engine.isolation import SITE_PLUGINS, isolated_pytest
from gpuvalidate.run.engine.loading import Loaded
from gpuvalidate.run.engine.relay import Relay, Send
from gpuvalidate.run.engine.session import Checks
from gpuvalidate.run.outcome import undecided
from gpuvalidate.run.plan import START, Answered, Began, Ended, Plan, Ready, open_node
from gpuvalidate.run.selection import selected
from gpuvalidate.run.waiting import read_fingerprints

log = logging.getLogger(__name__)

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

    os.chdir("/")
    del sys.argv[1:]  # xdist would send them to its workers, and fail on one that is not UTF-8
    catalog = Catalog(plan.settings, plan.broken, announce, for_a_run=True)
    catalog.verify(plan.settings)
    plan = catalog.with_implied_skips(plan)
    settings = plan.settings
    repairs = _repair(plan, catalog, send)
    announce(START)

    node = open_node(settings, plan.replayed_facts, plan.deadline)
    name = host_name(node)  # even when another was given: a capture must know it to anonymize it
    checks = Checks(plan, catalog, node, announce)
    for_a_site = any(checks.is_wanted(check.id) for check in catalog.checks if not check.built_in)
    temporary_directory = _make_temporary_directory() if for_a_site else None
    send(
        Ready(
            node=settings.node_name or name,
            checks=[check.id for validator in catalog.enabled(settings) for check in validator.checks],
            broken=catalog.broken,
            repairs=repairs,
            fingerprints=_fingerprints(plan, catalog),
            demands=checks.demands,
            notices=catalog.notices(settings) + why_none_is_kept(node, settings),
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
    arguments, unused = _arguments(settings, for_a_site, in_workers, temporary_directory)
    if for_a_site:
        sys.dont_write_bytecode = True  # not beside a site's files, which may import more as they run
    if not in_workers:
        return _run_pytest(arguments, unused, checks, send)
    # Only the workers would collect, but the items, cases and markers must be known here too.
    ended = _run_pytest([*arguments, "--collect-only"], unused, checks, send)
    if ended.problem or ended.broken:
        return ended
    workers = ["-pgpuvalidate.pytest_plugin", f"-n{settings.workers}", "--dist=loadgroup"]
    return _run_pytest(arguments + workers, unused, checks, send)


def _repair(plan: Plan, catalog: Catalog, send: Send) -> list[str]:
    """Run the selected validators' repairs, and return a line for each change."""
    settings = plan.settings
    if settings.scope != "node":
        return []
    changes: list[str] = []
    for validator in catalog.enabled(settings):
        step = f"{validator.name}.repair"
        is_selected = any(selected(settings, check.id) for check in validator.checks)
        if validator.repairs_under(settings) and is_selected and step not in plan.done:
            send(Began(step))
            with contextlib.nullcontext() if validator.built_in else discreet_asserts():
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


def _arguments(
    settings: Settings, for_a_site: bool, in_workers: bool, temporary_directory: str | None
) -> tuple[list[str], set[str]]:
    """Return pytest's arguments, and those of its plugins that this run does not need."""
    selection = {"-m": settings.markers, "-k": settings.keywords}
    arguments = [f"{flag}={expression}" for flag, expression in selection.items() if expression]
    if for_a_site:
        arguments.append("--capture=no")
        unused = set()
    else:
        arguments.append("--assert=plain")
        unused = set(SITE_PLUGINS)
    if temporary_directory:
        arguments.append(f"--basetemp={temporary_directory}/pytest")
    else:
        unused.add("tmpdir")
    if in_workers:
        arguments.append("-pxdist.plugin")
        unused.discard("terminal")
    if "terminal" not in unused:
        arguments += ["--tb=no", "-qq", "--color=no"]
    return arguments, unused


def _run_pytest(arguments: list[str], unused: set[str], checks: Checks, send: Send) -> Ended:
    relay = Relay(checks, send)
    try:
        with contextlib.redirect_stderr(io.StringIO()) as complaint:
            status = isolated_pytest(arguments, [checks, relay], without=unused)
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
