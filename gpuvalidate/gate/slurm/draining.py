"""Drain the node for a cause, and resume it only on proof. Somebody else's drain is never touched."""

import contextlib
import os
import time
from typing import NamedTuple

from msgspec.structs import replace

from gpuvalidate.gate.expectations import met_after, was_never_met
from gpuvalidate.gate.flaws import Flaw, faults_in, flaws_in
from gpuvalidate.gate.policy import Policy
from gpuvalidate.gate.proof import flaws_after
from gpuvalidate.gate.repairs import Target
from gpuvalidate.gate.slurm import rebooting, telling
from gpuvalidate.gate.slurm.cap import Cap, Count
from gpuvalidate.gate.slurm.controller import PREFIX, SECONDS, Controller, NodeState
from gpuvalidate.gate.slurm.memory import RebootRequest
from gpuvalidate.gate.slurm.program import SlurmError
from gpuvalidate.gate.slurm.store import Drain, Store, unhealed
from gpuvalidate.options.slurm import SlurmSettings
from gpuvalidate.report.model import Finding, Report
from gpuvalidate.writers import npd

LOCK_SECONDS = 2 * SECONDS
NEEDS_SERVICE = "needs service, a reboot did not help: "


class Decision(NamedTuple):
    """What became of a report's causes. The node is drained unless `why_not` says otherwise."""

    why_not: str = ""
    turns_jobs_away: bool = False  # during the grace
    failed: bool = False  # Slurm could not be asked
    news: str = ""  # a line for the log; empty if it has heard all this before


class SlurmGate:
    """One Slurm node. `boot` is the id of its present boot, or empty.

    Runs can overlap. So a report proves only the `known` flaws: those that were there when its run began.
    """

    def __init__(self, name: str, store: Store, options: SlurmSettings, boot: str) -> None:
        self.name = name
        self.store = store
        self.controller = Controller()
        self._options = options
        self._boot = boot
        self._cap = Cap(self.controller, name, options.max_drained)

    def our_drain(self, state: NodeState) -> Drain | None:
        """Return our record if Slurm still shows that drain. An administrator may have resumed or taken the node."""
        drain = self.store.last_drain()
        if drain and state.is_closed and state.reason == drain.reason:
            return drain
        return None

    def is_late_from_our_reboot(self, state: NodeState) -> bool:
        """Whether Slurm marked the node DOWN, because the reboot that we asked for outlasted ResumeTimeout."""
        request = self.store.memory().request
        if not request or not rebooting.has_booted_since(request, self._boot):
            return False
        return state.is_down and self.our_drain(state) is not None

    def note(self, report: Report, known: list[Flaw]) -> list[Finding]:
        """Remember what any report shows, and return its warnings that are new. Call it before `close` or `reopen`."""
        with self.store.lock("drain", LOCK_SECONDS):
            old = self.store.memory()
            flaws = unhealed(old, self.store.last_drain())
            new = rebooting.with_reboots_noted(old, self._boot, flaws, flaws_in(report), time.time())
            new = replace(new, met=met_after(old.met, report), warnings=telling.told_after(old.warnings, report))
            if old.waiting and not report.causes:
                # These closed nothing. So any expectation can be withdrawn, or it would keep some later drain for ever.
                new = replace(new, waiting=_flaws_after(old.waiting, report, known, met=[]))
            if not new.waiting:
                new = replace(new, why_waiting="")
            if new != old:
                self.store.remember(new)
            return telling.new_warnings(old.warnings, report)

    def close(self, report: Report, known: list[Flaw]) -> Decision:
        """Drain the node for this report's causes, as far as the grace and the cap allow."""
        with self.store.lock("drain", LOCK_SECONDS):
            try:
                decision = self._close(report, known)
            except SlurmError as error:  # without a count, a drain could be one too many
                decision = Decision(why_not=str(error), failed=True)
            if decision.why_not:
                return self._keep_waiting(report, known, decision)
            return decision

    def reopen(self, report: Report, known: list[Flaw], is_late: bool) -> list[str]:
        """Resume the node if this passing report proves that every flaw has healed. Return lines for the log."""
        with self.store.lock("drain", LOCK_SECONDS):
            # Ask again: an administrator may have taken the node during the run.
            drain = self.our_drain(self.controller.node_state(self.name))
            if not drain:
                return []
            memory = self.store.memory()
            if flaws := _flaws_after(unhealed(memory, drain), report, known, memory.met):
                self._record(Drain(reason=drain.reason, flaws=flaws))
                return [f"The node stays drained for {flaw.code}: it needs {flaw.needs}" for flaw in flaws]
            if is_late:
                self.controller.resume(self.name)
            else:
                self.controller.undrain(self.name)
            self.store.forget()
            return [f"The node is resumed. It was drained for {drain.reason.removeprefix(PREFIX)}"]

    def repair(self, report: Report) -> list[str]:
        """With --reboot, ask for a reboot if one should fix this report's causes. Return lines for the log."""
        if not self._options.reboot:
            return []
        with self.store.lock("drain", LOCK_SECONDS):
            if not (drain := self.store.last_drain()):
                return []
            due = self._due_codes(report, drain.flaws)
            flaws = [flaw for flaw in _shown_by(report, drain.flaws) if flaw.code in due]
            if not (targets := rebooting.targets_of_a_reboot(flaws, self.store.memory())):
                return []
            try:
                return self._reboot(targets)
            except SlurmError as error:
                return [f"The node is not rebooted: {error}"]

    def _reboot(self, targets: tuple[Target, ...]) -> list[str]:
        if not (count := self._cap.count()).has_room:
            return [f"The node is not rebooted: {count.refusal}"]
        state = self.controller.node_state(self.name)
        if not (drain := self.our_drain(state)) or not state.is_idle:
            return []
        # Slurm 22.05 replaces a reason that already tells of a reboot. Ours must stay, so it is set afresh.
        self.controller.drain(self.name, drain.reason)
        request = RebootRequest(boot=self._boot, targets=targets)
        return [rebooting.request_reboot(self.name, request, self.controller, self.store)]

    def _close(self, report: Report, known: list[Flaw]) -> Decision:
        state = self.controller.node_state(self.name)
        before = self.our_drain(state)
        if state.is_closed and not before:
            return Decision(news=f"The node keeps the reason that it already has: {state.reason}")
        drain = self._drain_for(report, known, before)
        if not before:
            return self._drain_anew(report, drain)
        if _is_same(before, drain):
            self._record(drain)
            return Decision()
        self._record(Drain(reason=before.reason, flaws=drain.flaws))
        try:
            self.controller.drain(self.name, drain.reason)
        except SlurmError as error:
            return Decision(news=f"The node stays drained, with its old reason: {error}")
        self._record(drain)
        return Decision(news="The node is drained")

    def _drain_for(self, report: Report, known: list[Flaw], before: Drain | None) -> Drain:
        memory = self.store.memory()
        flaws = _flaws_after(unhealed(memory, before), report, known, memory.met)
        if rebooting.outlasted_a_reboot(_shown_by(report, flaws), memory):
            return Drain(reason=PREFIX + NEEDS_SERVICE + headline_of(report), flaws=flaws)
        return Drain(reason=PREFIX + headline_of(report), flaws=flaws)

    def _drain_anew(self, report: Report, drain: Drain) -> Decision:
        count = self._cap.count()
        if not count.has_room:
            return Decision(why_not=count.refusal)
        if not self._due_codes(report, drain.flaws):
            can_store = self.store.remember(self.store.memory())
            if can_store:  # a grace whose start cannot be stored would never end
                return self._grace_for(_shown_by(report, drain.flaws))
        self.store.record(drain)
        self.controller.drain(self.name, drain.reason)
        if not self._stays_within_the_cap(count):
            return Decision(why_not=count.refusal)
        self._record(drain)
        return Decision(news="The node is drained")

    def _grace_for(self, flaws: list[Flaw]) -> Decision:
        """An expectation that may simply be wrong turns no job away, since every node of the cluster would do so."""
        met = self.store.memory().met
        return Decision(
            why_not=f"the cause may heal, and has not yet lasted {self._options.drain_grace:g} s (--drain-grace)",
            turns_jobs_away=not all(was_never_met(flaw, met) for flaw in flaws),
        )

    def _stays_within_the_cap(self, before: Count) -> bool:
        """Take our new drain back, unless a count shows that it has a place."""
        try:
            if self._cap.keeps_its_place(before):
                return True
        except SlurmError:
            with contextlib.suppress(SlurmError):
                self._step_back()
            raise
        self._step_back()
        return False

    def _step_back(self) -> None:
        if self.our_drain(self.controller.node_state(self.name)):
            self.controller.undrain(self.name)
        self.store.forget()

    def _due_codes(self, report: Report, flaws: list[Flaw]) -> list[str]:
        """Return the codes that have no grace left. What a job left behind had its time in the epilog."""
        faults = faults_in(report)
        policy = Policy(patterns=tuple(fault.code for fault in faults), grace=self._options.drain_grace)
        left_by_job = [fault.code for fault in faults if fault.kind == "left-by-job"]
        return policy.due_codes(report, flaws, time.time()) + left_by_job

    def _record(self, drain: Drain) -> None:
        """Store the drain, whose flaws include those that were waiting."""
        self.store.record(drain)
        if (memory := self.store.memory()).waiting:
            self.store.remember(replace(memory, waiting=[], why_waiting=""))

    def _keep_waiting(self, report: Report, known: list[Flaw], decision: Decision) -> Decision:
        """Remember the flaws of a node that is not drained. It is news if they, or the reason for that, are new."""
        memory = self.store.memory()
        flaws = _flaws_after(memory.waiting, report, known, memory.met)
        self.store.remember(replace(memory, waiting=flaws, why_waiting=decision.why_not))
        if decision.why_not == memory.why_waiting and _keys(flaws) <= _keys(memory.waiting):
            return decision
        return decision._replace(news="The node stays in service")


def headline_of(report: Report) -> str:
    """Return the causes in one line, as Slurm will show it again. scontrol drops a quote at a reason's end."""
    return npd.render(report).replace('"', "'").strip()


def _flaws_after(flaws: list[Flaw], report: Report, known: list[Flaw], met: list[str]) -> list[Flaw]:
    """As `flaws_after`. The scripts run without a config once it is deleted, and that withdraws all that it asked."""
    deleted = [flaw.config for flaw in flaws if flaw.config and not os.path.lexists(flaw.config)]
    if deleted and not report.config:
        report = replace(report, config=deleted[0])
    return flaws_after(flaws, report, time.time(), known, met)


def _shown_by(report: Report, flaws: list[Flaw]) -> list[Flaw]:
    shown = _keys(flaws_in(report))
    return [flaw for flaw in flaws if flaw.key in shown]


def _keys(flaws: list[Flaw]) -> set[tuple[str, str, tuple[str, ...]]]:
    return {flaw.key for flaw in flaws}


def _is_same(one: Drain, other: Drain) -> bool:
    return one.reason == other.reason and _keys(one.flaws) == _keys(other.flaws)
