"""Run one check and put what it said into plain data, which can cross a process boundary."""

import logging
import math
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from gpuvalidate.api.findings import (
    Capability,
    Caution,
    Examined,
    Fault,
    Findings,
    Measurement,
    Missing,
    NotApplicable,
    Note,
    NotTried,
    PassedThrough,
)
from gpuvalidate.history.past import Remember
from gpuvalidate.inventory import Inventory
from gpuvalidate.node.access.facts import NotChecked, NotRecorded, Unreadable
from gpuvalidate.redaction import data_without_secrets, error_text, is_withholding, without_secrets
from gpuvalidate.report.model import CheckResult, Finding, SkipKind
from gpuvalidate.run.engine.discovery import Check
from gpuvalidate.run.selection import validator_of

log = logging.getLogger(__name__)


class Raised(Struct):
    """A finding before folding."""

    finding: Finding
    fails: bool
    needs: Capability
    breaks: Capability
    blocking: bool = False  # a fixture raised it, so the check did not run


class Outcome(Struct):
    """All that one check said."""

    result: CheckResult
    raised: list[Raised] = []
    inventory: dict[str, Any] = {}
    measurements: list[Measurement] = []
    remembered: list[Remember] = []  # for the history
    brought_along: bool = False  # it ran only because it enforces a stated expectation
    gives_way_to: str = ""

    @property
    def unrecorded(self) -> bool:
        return self.result.skip_kind == "not-recorded"


def undecided(check_id: str, reason: str) -> Outcome:
    """Return the outcome of a check that could not decide."""
    return Outcome(CheckResult(check_id, validator_of(check_id), "error", reason=reason))


def not_run(check_id: str, reason: str, kind: SkipKind = "not-applicable") -> Outcome:
    """Return the outcome of a check that was skipped or left out."""
    result = CheckResult(check_id, validator_of(check_id), "skipped")
    result.skip(kind, reason)
    return Outcome(result)


def observe(check: Check, run: Callable[[], Findings]) -> Outcome:
    """Call `run` and return the check's outcome. Whatever it yielded before it stopped still counts."""
    options = check.options
    result = CheckResult(check.id, check.validator, "passed", repeats=options.repeats, gpu_use=options.gpu_use)
    outcome = Outcome(result, gives_way_to=options.gives_way_to)
    try:
        for yielded in run():
            _record(outcome, check, yielded)
        _require_a_subject(outcome, check)
    except Missing as missing:
        outcome.raised.append(_raised_by_fixture(check, missing.fault))
    except NotApplicable as reason:
        result.skip(_kind_of_skip(check, reason), str(reason))
    except NotChecked as reason:
        result.skip("not-checked", str(reason))
    except NotRecorded as reason:
        result.skip("not-recorded", str(reason))
    except Unreadable as reason:
        if options.required:
            result.status, result.reason = "error", str(reason)
        else:
            result.skip("not-checked", str(reason))
    except Exception as error:
        log.debug("%s raised", check.id, exc_info=True)
        result.status, result.reason = "error", f"the check itself failed: {error_text(error)}"
    if result.reason and not check.built_in:  # it often quotes an exception
        result.reason = without_secrets(result.reason)
    return outcome


def _kind_of_skip(check: Check, reason: NotApplicable) -> SkipKind:
    if isinstance(reason, PassedThrough):
        return "passed-through"
    if check.options.skip_heals and not isinstance(reason, NotTried):
        return "gone"
    return "not-applicable"


def _require_a_subject(outcome: Outcome, check: Check) -> None:
    """Raise NotApplicable for a built-in check that examined nothing. A site's need not name its subjects."""
    if check.built_in and not (outcome.result.subjects or outcome.raised):
        raise NotApplicable("it found nothing to examine")


def _record(outcome: Outcome, check: Check, yielded: object) -> None:
    """Add one thing that the check yielded to its outcome."""
    result = outcome.result
    if isinstance(yielded, Remember):
        outcome.remembered.append(yielded)
    elif isinstance(yielded, Note):
        if yielded.text:
            result.notes.append(str(yielded.text))
        inventory = msgspec.to_builtins(yielded.inventory, str_keys=True)
        if is_withholding() and not check.built_in:  # the report no longer tells whose a key is
            inventory = data_without_secrets(inventory)
        outcome.inventory |= inventory
    elif isinstance(yielded, Inventory):
        outcome.inventory |= msgspec.to_builtins(yielded, str_keys=True)
    elif isinstance(yielded, Examined):
        if str(yielded.subject) not in result.subjects:
            result.subjects.append(str(yielded.subject))
    elif isinstance(yielded, Measurement):
        if math.isfinite(yielded.value):
            outcome.measurements.append(
                Measurement(str(yielded.name), float(yielded.value), str(yielded.unit), str(yielded.subject))
            )
    elif isinstance(yielded, Fault):
        outcome.raised.append(_raised(check, yielded, check.options.needs, check.options.breaks))
    else:
        raise TypeError(f"a check yields Fault, Caution, Note, Examined or Measurement, not {type(yielded).__name__}")


def _raised_by_fixture(check: Check, fault: Fault) -> Raised:
    """Return the fault of a Missing. It only blocks the check, unless the check owns its code."""
    # The fault is the same whichever check asked for the fixture, so it takes nothing from the check.
    raised = _raised(check, fault, Capability.NOTHING, Capability.NOTHING)
    raised.blocking = raised.finding.code not in check.options.owns
    return raised


def _raised(check: Check, fault: Fault, needs: Capability, breaks: Capability) -> Raised:
    """Return the fault as plain data. `needs` and `breaks` hold unless the fault has its own."""
    if fault.needs is not None:
        needs = fault.needs
    if fault.breaks is not None:
        breaks = fault.breaks
    return Raised(_finding(check, fault), fails=not isinstance(fault, Caution), needs=needs, breaks=breaks)


def _finding(check: Check, fault: Fault) -> Finding:
    """Return the fault as the report shows it. Without a code, that is the check's id."""
    code, action, kind = check.id, fault.action, ""
    if fault.code:
        code, kind = fault.code.name, fault.code.kind
        action = action or fault.code.action
    evidence = fault.evidence
    if isinstance(evidence, str):
        evidence = [evidence]
    return Finding(
        code=code,
        validator=validator_of(code),
        subject=str(fault.subject),
        summary=str(fault.summary),
        evidence=[str(line) for line in evidence],
        fix=str(fault.fix),
        heals=fault.heals,
        action=action,
        kind=str(kind),
    )
