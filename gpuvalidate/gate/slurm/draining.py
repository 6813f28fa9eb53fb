"""Drain the node for a cause, and resume it only on proof. Somebody else's drain is never touched."""

import logging
import time

from gpuvalidate.gate.flaws import Flaw
from gpuvalidate.gate.proof import flaws_after
from gpuvalidate.gate.slurm import controller
from gpuvalidate.gate.slurm.controller import NodeState, SlurmError
from gpuvalidate.gate.slurm.store import Drain, Store
from gpuvalidate.report.model import Report
from gpuvalidate.writers import npd

log = logging.getLogger(__name__)
PREFIX = "gpuvalidate: "
LOCK_SECONDS = 2 * controller.SECONDS


class SlurmGate:
    """One Slurm node. Its methods return lines for the log."""

    def __init__(self, name: str, store: Store) -> None:
        self.name = name
        self.store = store

    def our_drain(self, state: NodeState) -> Drain | None:
        """Return our record if Slurm still shows that drain. An administrator may have resumed or taken the node."""
        drain = self.store.last_drain()
        if drain and state.is_drained and state.reason == drain.reason:
            return drain
        return None

    def close(self, report: Report, label: str, known: list[Flaw]) -> list[str]:
        """Drain the node for this report's causes. Of the earlier flaws, it can prove only the `known` ones."""
        with self.store.lock("drain", LOCK_SECONDS):
            state = self._state_if_known()
            before = state and self.our_drain(state)
            old_flaws = []
            if before:
                old_flaws = before.flaws
            drain = Drain(reason=reason_for(report), flaws=flaws_after(old_flaws, report, time.time(), known))
            if before and _is_same(before, drain):
                self.store.record(drain)
                return []
            evidence = self._evidence(report, label)
            if state and state.reason and not before:
                return [*evidence, f"The node keeps the reason that it already has: {state.reason}"]
            return [*evidence, self._drain(drain, is_ours=state is not None)]

    def reopen(self, report: Report, known: list[Flaw]) -> list[str]:
        """Resume the node if this passing report proves that every flaw has healed."""
        with self.store.lock("drain", LOCK_SECONDS):
            # Ask again: an administrator may have taken the node during the run.
            drain = self.our_drain(controller.node_state(self.name))
            if not drain:
                return []
            if flaws := flaws_after(drain.flaws, report, time.time(), known):
                self.store.record(Drain(reason=drain.reason, flaws=flaws))
                return [f"The node stays drained for {flaw.code}: it needs {flaw.needs}" for flaw in flaws]
            controller.undrain(self.name)
            self.store.forget()
            return [f"The node is resumed. It was drained for {drain.reason.removeprefix(PREFIX)}"]

    def _state_if_known(self) -> NodeState | None:
        try:
            return controller.node_state(self.name)
        except SlurmError as error:
            log.warning("%s", error)
            return None

    def _drain(self, drain: Drain, is_ours: bool) -> str:
        """Where the node's state is unknown, the drain may replace somebody else's. So it is never taken back."""
        if is_ours:
            self.store.record(drain)
        else:
            self.store.forget()
        try:
            controller.drain(self.name, drain.reason)
        except SlurmError as error:
            return f"The node could not be drained: {error}"
        return "The node is drained"

    def _evidence(self, report: Report, label: str) -> list[str]:
        """Keep the report on disk, and return log lines with each cause's evidence and fix."""
        lines = []
        for cause in report.causes:
            lines.append(f"{cause.code}: {cause.summary}")
            lines += [f"  evidence: {line}" for line in cause.evidence]
            lines.append(f"  fix: {cause.fix}")
        if path := self.store.keep_report(report, label):
            lines.append(f"The whole report is in {path}")
        return lines


def reason_for(report: Report) -> str:
    """Return the drain's reason as Slurm will show it again. scontrol drops a quote at its end."""
    return PREFIX + npd.render(report).replace('"', "'").strip()


def _is_same(one: Drain, other: Drain) -> bool:
    return one.reason == other.reason and {flaw.key for flaw in one.flaws} == {flaw.key for flaw in other.flaws}
