"""What one report changes in a node's record."""

from gpuvalidate.gate.kubernetes.record import Record, changed_during_run, stored_record
from gpuvalidate.gate.policy import Policy
from gpuvalidate.gate.proof import flaws_after, tried_the_kernel
from gpuvalidate.inventory import KERNEL
from gpuvalidate.kube.api import Object
from gpuvalidate.kube.nodes import HOLD
from gpuvalidate.report.model import Report


def note_findings(record: Record, report: Report, before: Object, policy: Policy, now: float) -> None:
    """Drop the flaws that the report proves healed, and add its own. `before` is the Node as the run began."""
    flaws = flaws_after(record.flaws, report, now, known=stored_record(before).flaws)
    tainting = set(record.tainting)
    record.flaws = [flaw for flaw in flaws if flaw.code in tainting or policy.needs_proof(flaw)]
    record.tainting = sorted(tainting & {flaw.code for flaw in flaws})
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


def note_fresh_pass(record: Record, report: Report, holding: bool) -> None:
    """Let a pass count again. On a node that is held, or should be, only one that tried the kernel does."""
    if tried_the_kernel(report) or not (holding or HOLD in record.closed):
        record.stale = ""
