"""What the gate remembers of a node. It is an annotation, so every run and watcher shares it, also after a restart."""

import logging

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuvalidate.gate.expectations import was_never_met
from gpuvalidate.gate.flaws import Flaw, upgraded
from gpuvalidate.gate.kubernetes.taints import has_taint
from gpuvalidate.gate.repairs import Reboot, Repair, repair_of, targets_of
from gpuvalidate.kube.api import Object
from gpuvalidate.kube.maintenance import upgrade_labels, work_in_progress
from gpuvalidate.kube.nodes import HOLD, RECORD, TAINT, annotations_of, boot_id_of
from gpuvalidate.report.model import Finding
from gpuvalidate.text import some_of

log = logging.getLogger(__name__)
SERVICE = "Drain the node, run nvidia-bug-report.sh on it, and have it serviced"


class Record(Struct, kw_only=True, omit_defaults=True):
    """Times are seconds since 1970."""

    flaws: list[Flaw] = []  # those that wait for proof
    tainting: list[str] = []  # the codes among them for which a run has asked for the taint
    closed: dict[str, float] = {}  # each of our taints that the node has, and since when
    withheld: dict[str, str] = {}  # each taint that it should have, and why it does not: cap or toleration
    reminded: float = 0  # when an event last said that it is still closed
    published: tuple[str, ...] = ()  # the codes that the condition names
    met: list[str] = []  # the expectations that the node has ever met
    repair: Repair = ""  # what a repair engine is asked for
    rebooted: bool = False  # whether the node has rebooted since it was asked to
    reboots: list[Reboot] = []  # the recent ones that should have fixed a flaw
    beyond_reboot: list[str] = []  # the codes among the flaws that a reboot did not fix
    joining: bool = False  # it came with the hold, and has not passed yet
    stale: str = ""  # why the last pass no longer counts
    # How the node was when we last looked.
    boot: str = ""
    driver: str = ""  # by its last report
    driver_label: str = ""

    def flaws_for(self, repair: Repair) -> list[Flaw]:
        """Return the flaws that close the node, and whose own action asks for this repair."""
        return [flaw for flaw in self.flaws if flaw.code in self.tainting and repair_of(flaw, self.met) == repair]

    def advised(self, flaw: Flaw) -> Flaw:
        """Return the flaw with the fix that fits what is known of it by now, which one run cannot know."""
        if flaw.code in self.beyond_reboot:
            return replace(flaw, action="inspect-hardware", fix=SERVICE)
        if was_never_met(flaw, self.met):
            return replace(
                flaw, fix=f"Correct {flaw.expected}, which the node has never met. If it is right: {flaw.fix}"
            )
        return flaw

    def keep_only(self, flaws: list[Flaw]) -> None:
        """Replace the flaws, and forget what was noted of those that are gone."""
        codes = {flaw.code for flaw in flaws}
        self.flaws = flaws
        self.tainting = [code for code in self.tainting if code in codes]
        self.beyond_reboot = [code for code in self.beyond_reboot if code in codes]

    def encoded(self) -> str | None:
        """Return the annotation's value, or None if there is nothing to remember."""
        if self == Record():
            return None
        return msgspec.json.encode(self).decode()


def awaited_proof(record: Record) -> str:
    return some_of(list(dict.fromkeys(flaw.needs for flaw in record.flaws)), most=3)


def described(findings: list[Finding] | list[Flaw]) -> str:
    return "; ".join(dict.fromkeys(f"{each.summary} [{each.code}]. Fix: {each.fix}" for each in findings))


def unproven(record: Record) -> str:
    """Return the condition's message for a node whose flaws wait for proof."""
    return f"Waiting for {awaited_proof(record)}. {described(record.flaws)}"


def stored_record(node: Object) -> Record:
    """Return the record as it was last written. It is empty if the Node has none."""
    try:
        record = msgspec.json.decode(annotations_of(node).get(RECORD, "{}"), type=Record)
    except msgspec.DecodeError as error:
        log.warning("ignoring the damaged annotation %s of %s: %s", RECORD, node["metadata"]["name"], error)
        return Record()
    record.flaws = list(map(upgraded, record.flaws))
    return record


def current_record(node: Object, now: float) -> Record:
    """Return the record, with what has happened to the node since it was written."""
    record = stored_record(node)
    _follow_taints(record, node, now)
    _follow_reboot(record, node, now)
    record.stale = _change(record, node) or record.stale
    record.boot = boot_id_of(node)
    record.driver_label = upgrade_labels(node).driver or record.driver_label
    return record


def changed_during_run(before: Object, after: Object) -> bool:
    """Whether a reboot or an upgrade has made a run out of date before its report arrived."""
    if work_in_progress(after) or boot_id_of(before) != boot_id_of(after):
        return True
    return bool(current_record(after, 0).stale) and not current_record(before, 0).stale


def _follow_taints(record: Record, node: Object, now: float) -> None:
    """Take note of the taints that others added, and respect that an operator removed one by hand."""
    if TAINT in record.closed and not has_taint(node, TAINT):
        record.keep_only([])
    if HOLD in record.closed and not has_taint(node, HOLD):
        record.stale = ""
    if HOLD not in record.closed and has_taint(node, HOLD):
        record.stale = "the node was given the pending taint"
        record.joining = True
    record.closed = {key: record.closed.get(key, now) for key in (TAINT, HOLD) if has_taint(node, key)}
    if HOLD not in record.closed:
        record.joining = False


def _follow_reboot(record: Record, node: Object, now: float) -> None:
    """Take note of a reboot that should fix a flaw, whoever made it."""
    if not record.boot or record.boot == boot_id_of(node):
        return
    record.rebooted = record.repair == "reboot"
    if targets := targets_of(record.flaws_for("reboot")):
        others = [each for each in record.reboots if each.targets != targets]
        record.reboots = [*others, Reboot(time=now, targets=targets)]


def _change(record: Record, node: Object) -> str:
    """Return what makes the last pass stale, or an empty text."""
    labels = upgrade_labels(node)
    if labels.work_in_progress:
        return "the GPU Operator began to change the node"
    if record.boot and record.boot != boot_id_of(node):
        return "the node has rebooted"
    # The label lags, so it may only be catching up with a driver that has passed already.
    if record.driver_label and labels.driver not in ("", record.driver_label, record.driver):
        return f"the driver changed to {labels.driver}"
    return ""
