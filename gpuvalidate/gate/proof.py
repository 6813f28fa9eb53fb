"""Only proof reopens a node: the check that closed it must pass, on the same GPU or on its replacement."""

from collections.abc import Collection, Iterable
from itertools import zip_longest

from msgspec.structs import replace

from gpuvalidate.gate.expectations import is_withdrawn, was_never_met
from gpuvalidate.gate.flaws import Flaw, flaws_in, gpus_seen, is_gpu, listed_gpus
from gpuvalidate.inventory import KERNEL, ListedGpu
from gpuvalidate.report.model import CheckResult, Report
from gpuvalidate.run.selection import names_of, without_case


def flaws_after(
    flaws: Iterable[Flaw],
    report: Report,
    now: float,
    known: Iterable[Flaw] | None = None,
    met: Collection[str] | None = None,
) -> list[Flaw]:
    """Return the flaws that this report does not prove healed, and its own. The node may reopen when none is left.

    Where runs can overlap, pass as `known` the flaws as they were when this run began. It cannot prove the others.
    With `met`, the expectations that the node has ever met, a flaw from any other one ends when that is withdrawn.
    """
    flaws = list(flaws)
    provable = set(flaws)
    if known is not None:
        provable = set(known)
    remaining = {flaw.key: flaw for flaw in flaws}
    shown = {flaw.key: flaw for flaw in flaws_in(report, now)}
    for flaw in flaws:
        if again := shown.get(flaw.key):
            shown[flaw.key] = _seen_again(flaw, again, met or ())
        elif flaw in provable and _is_over(flaw, report, met):
            del remaining[flaw.key]
    return list((remaining | shown).values())


def _is_over(flaw: Flaw, report: Report, met: Collection[str] | None) -> bool:
    return is_healed(flaw, report) or (met is not None and is_withdrawn(flaw, report, met))


def is_healed(flaw: Flaw, report: Report) -> bool:
    """Whether this later report proves the flaw gone, or says that the site no longer cares about it."""
    if report.replayed:
        return False
    if not {flaw.code, without_case(flaw.code)}.isdisjoint(report.waivers):
        return True
    if flaw.checks and _checks_are_waived(flaw, report):
        return True
    if flaw.warning and any(warning.code == flaw.code for warning in report.warnings):
        return False  # it is still there, and this run is only less strict
    if flaw.history and not report.seen.history:
        return False  # only the history knows that a port which is down was once up
    if not flaw.checks:
        return report.verdict == "pass"
    return any(_proves(result, flaw, report) for result in report.checks if result.id in flaw.checks)


def is_waived(check_id: str, report: Report) -> bool:
    """Whether the check was skipped because the site's config says so."""
    ran = any(result.id == check_id and result.status != "skipped" for result in report.checks)
    return not ran and not names_of(check_id).isdisjoint(report.waivers)


def _checks_are_waived(flaw: Flaw, report: Report) -> bool:
    """Whether the config skips each check of the flaw, or the check that it repeats."""
    pairs = zip_longest(flaw.checks, flaw.repeats, fillvalue="")
    return all(is_waived(check, report) or is_waived(original or check, report) for check, original in pairs)


def tried_the_kernel(report: Report) -> bool:
    """Whether a kernel ran wherever one can. None can on a busy GPU, or on one that is for virtual machines."""
    if is_waived(KERNEL, report):
        return True
    return any(
        result.id == KERNEL and result.status not in ("blocked", "error") and not result.is_left_out
        for result in report.checks
    )


def met_busy_gpus(report: Report) -> bool:
    """Whether the kernel left out a device because it was in use."""
    runs = report.seen.workload
    return runs is not None and runs.busy > 0


def _seen_again(flaw: Flaw, again: Flaw, met: Collection[str]) -> Flaw:
    """Return the newer flaw, with what the older one knew: since when, how often, and on which GPUs."""
    selected: tuple[str, ...] = ()
    if flaw.selected and again.selected:
        selected = tuple(sorted({*flaw.selected, *again.selected}))
    if flaw.expected and not was_never_met(flaw, met):  # a later mistake in the config does not excuse it
        again = replace(again, expected=flaw.expected)
    if again.action == "wait" and flaw.action:  # a port that was dead before the boot is not merely starting
        again = replace(again, action=flaw.action)
    return replace(
        again,
        uuid=again.uuid or flaw.uuid,
        serial=again.serial or flaw.serial,
        config=flaw.config,
        gpus=max(flaw.gpus, again.gpus),
        selected=selected,
        since=flaw.since,
        times=flaw.times + 1,
    )


def _proves(result: CheckResult, flaw: Flaw, report: Report) -> bool:
    """Whether this check's result shows that the flaw's subject is now sound."""
    if result.status == "skipped":
        return _skip_proves(result, flaw)
    if result.status not in ("passed", "warned"):
        return False
    if is_gpu(flaw.subject):
        subjects = _gpu_or_replacement(flaw, report)
        return bool(subjects) and _covers_gpus(result, subjects, report)
    if flaw.subject == report.scope:
        return _covers_node(result, flaw, report)
    return flaw.subject in result.subjects or not result.subjects


def _skip_proves(skipped: CheckResult, flaw: Flaw) -> bool:
    """Most skips prove nothing: the GPU may be busy, or the run may lack an option."""
    if skipped.codes:  # it found something first, which the config ignores
        return False
    if skipped.skip_kind == "passed-through":  # such a node needs no driver, but a faulty GPU stays faulty
        return not is_gpu(flaw.subject)
    return skipped.skip_kind in ("gone", "replaced")


def _gpu_or_replacement(flaw: Flaw, report: Report) -> list[str]:
    """Return the GPUs on which the check must pass. There are none if the GPU is gone, and no other took its place."""
    gpus = listed_gpus(report)
    if not gpus:
        return [flaw.subject]
    for subject, gpu in gpus.items():
        if flaw.uuid and gpu.uuid == flaw.uuid:  # a virtual machine may give it another address at each boot
            return [subject]
    if len(gpus) < flaw.gpus:
        return []
    if flaw.subject in gpus:
        return [flaw.subject]
    if flaw.gpus:  # any of them may be the replacement
        return list(gpus)
    return []


def _covers_node(result: CheckResult, flaw: Flaw, report: Report) -> bool:
    """Such a flaw may lie in any GPU, or between two of them."""
    if flaw.kind != "gpu-count" and 0 < gpus_seen(report) < flaw.gpus:
        return False  # the GPU that is gone may be the faulty one
    if result.gpu_use and _selects_fewer_gpus(report, flaw):
        return False
    if result.gpu_use == "load":
        return _load_left_no_gpu(report)
    if result.id == KERNEL and met_busy_gpus(report):
        return False
    if "node" in result.subjects:
        return True
    return _covers_gpus(result, list(listed_gpus(report)), report)


def _selects_fewer_gpus(report: Report, flaw: Flaw) -> bool:
    """Whether --gpus left out a GPU that the run which showed the flaw had."""
    selected = set(report.seen.selected_gpus)
    if not selected:
        return False
    return not flaw.selected or not selected.issuperset(flaw.selected)


def _load_left_no_gpu(report: Report) -> bool:
    account = report.seen.load_test
    return account is not None and not account.left


def _covers_gpus(result: CheckResult, subjects: list[str], report: Report) -> bool:
    examined = set(filter(is_gpu, result.subjects))
    if result.id != KERNEL:  # a check that names no GPU judges them all at once
        return not examined or examined.issuperset(subjects)
    return bool(examined) and examined.issuperset(subjects) and _kernel_ran_on_each_instance(subjects, report)


def _kernel_ran_on_each_instance(subjects: list[str], report: Report) -> bool:
    """Under MIG the faulty instance may be the busy one."""
    tested = set(report.seen.workload_uuids or ())
    gpus = listed_gpus(report)
    if not gpus:
        return not met_busy_gpus(report) or not any(uuid.startswith("MIG-") for uuid in tested)
    return all(tested.issuperset(gpus.get(subject, ListedGpu()).mig_instances) for subject in subjects)
