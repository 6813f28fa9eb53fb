"""What one report changes in a node's record."""

from gpuvalidate.fleet.codes import HELD_TOO_LONG
from gpuvalidate.gate.expectations import met_after
from gpuvalidate.gate.flaws import Flaw
from gpuvalidate.gate.kubernetes.record import Record, changed_during_run, stored_record
from gpuvalidate.gate.policy import Policy
from gpuvalidate.gate.proof import flaws_after, tried_the_kernel
from gpuvalidate.inventory import KERNEL
from gpuvalidate.kube.api import Object
from gpuvalidate.kube.nodes import HOLD, TAINT
from gpuvalidate.report.model import Report


def note_findings(record: Record, report: Report, before: Object, policy: Policy, now: float) -> None:
    """Drop the flaws that the report proves healed, and add its own. `before` is the Node as the run began."""
    record.met = met_after(record.met, report)
    flaws = flaws_after(record.flaws, report, now, known=stored_record(before).flaws, met=record.met)
    if policy.accepts(report):  # what would have ended the hold in time still does
        flaws = [flaw for flaw in flaws if flaw.code != HELD_TOO_LONG.name]
    record.keep_only([flaw for flaw in flaws if flaw.code in record.tainting or policy.needs_proof(flaw)])
    if driver := report.seen.driver:
        if record.driver and driver != record.driver:
            record.stale = f"the driver changed to {driver}"
        record.driver = driver


def counts_as_a_pass(record: Record, report: Report, before: Object, node: Object, policy: Policy) -> bool:
    """Whether the report can end a hold. Call `note_findings` first.

    A flaw for which no run asked for the taint may need an option that the hold's runs lack, such as --strict. So of
    those, only a failed kernel keeps the hold.
    """
    if record.tainting or any(flaw.checks == (KERNEL,) and policy.chooses(flaw) for flaw in record.flaws):
        return False
    return policy.accepts(report) and not changed_during_run(before, node)


def awaits_proof(record: Record, policy: Policy) -> bool:
    """Whether a flaw is left that keeps the taint on a node which has it."""
    return any(policy.chooses(flaw) for flaw in record.flaws)


def note_overdue_hold(record: Record, policy: Policy, now: float) -> bool:
    """Ask for the taint of a failure if a new node has been held for too long, and return whether that is news."""
    if not record.joining or not record.stale or record.tainting or TAINT in record.closed:
        return False
    if not policy.hold_timeout or now - record.closed[HOLD] < policy.hold_timeout:
        return False
    flaw = Flaw(
        code=HELD_TOO_LONG.name,
        subject="node",
        kind="",
        summary=f"The node has not passed in the {policy.hold_timeout / 60:g} minutes since it joined",
        fix="Read the log of its watcher, or delete the node",
        action=HELD_TOO_LONG.action or "",
        since=now,
    )
    record.flaws = [*record.flaws, flaw]
    record.tainting = [flaw.code]
    return True


def note_fresh_pass(record: Record, report: Report, holding: bool) -> None:
    """Let a pass count again. On a node that is held, or should be, only one that tried the kernel does."""
    if tried_the_kernel(report) or not (holding or HOLD in record.closed):
        record.stale = ""
