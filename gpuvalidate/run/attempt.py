"""Get an answer for every check from forked pytest runs, whatever hangs or crashes in them."""

import math
import os
import shutil
import time
from typing import Any

from msgspec.structs import replace

from gpuvalidate import signals
from gpuvalidate.errors import UsageError
from gpuvalidate.history.past import Past
from gpuvalidate.node.access import heartbeat, stalls
from gpuvalidate.run.demands import Demands
from gpuvalidate.run.forked import ForkedRun
from gpuvalidate.run.outcome import Outcome, not_run, undecided
from gpuvalidate.run.plan import START, Answered, Began, Collected, Ended, Event, Plan, Ready
from gpuvalidate.run.selection import NOT_SELECTED, selected, validator_selected

PROBES_IN_A_STEP = 3  # one check may be the first to need several probes, each with its own limit
STEP_SECONDS = 2  # for all else that a step does


class Attempt:
    """One pass over the checks. When a step hangs or crashes, the run is forked again without that step."""

    def __init__(self, plan: Plan, deadline: float) -> None:
        self.plan, self.settings, self.deadline = plan, plan.settings, deadline
        self.node = self.settings.node_name or os.uname().nodename
        self.problem = ""  # why the attempt ended early
        self.repairs: list[str] = []
        self.notices: list[str] = []
        self.begun: set[str] = set()  # every step that began
        self.fingerprints: dict[str, str] = {}
        self.facts: dict[str, Any] = {}
        self.demands = Demands()
        self.past: Past | None = None

        self._checks: list[str] = []
        self._answers: dict[str, Outcome] = {}
        self._broken: dict[str, str] = {}  # a validator -> why it cannot run
        self._running: dict[str, float] = {}  # a step -> when it counts as hung
        self._ended: Ended | None = None  # the last event of the current run
        self._in_workload = False
        self._temporary_directory: str | None = None
        self._stalls = stalls.Stalls()
        self._reading, self._reading_since = "", 0.0
        self._step_limit = PROBES_IN_A_STEP * self.settings.probe_timeout + STEP_SECONDS

    def run(self) -> list[Outcome]:
        """Return an outcome for every check, also for those that did not run."""
        while not self.problem and (not self._ended or self._ended.broken):
            self._fork()
        for name, reason in self._broken.items():
            if validator_selected(self.settings, name):
                self._answers[f"{name}.load"] = undecided(f"{name}.load", reason)
        steps = dict.fromkeys([*self._checks, *self._answers])
        return [self._answers.get(step) or self._left_out(step) for step in steps]

    def _left_out(self, check_id: str) -> Outcome:
        """Return the outcome of a check that did not run."""
        if self.problem and selected(self.settings, check_id):
            return not_run(check_id, "the run ended first", "cut-short")
        return not_run(check_id, NOT_SELECTED, "not-selected")

    def _fork(self) -> None:
        """Fork one pytest run for the checks that have no answer yet, and follow it to its end."""
        self._ended = None
        self._running = {START: time.monotonic() + self._step_limit}
        plan = replace(self.plan, done=tuple(self._answers), broken=self._broken, deadline=self.deadline)
        run = ForkedRun(plan, self._stalls)
        try:
            self._follow(run)
            if self.problem and self._in_workload and self._running:
                run.ask_to_end()
        finally:
            how_it_ended = run.kill()
            self._stalls.end()
            if self._temporary_directory:
                shutil.rmtree(self._temporary_directory, ignore_errors=True)
                self._temporary_directory = None
        if run.died:
            self._give_up_on(next(iter(self._running), ""), f"ended the run's process ({how_it_ended})")

    def _follow(self, run: ForkedRun) -> None:
        """Take the run's events until it is over, dies or must be ended."""
        while True:
            for event in run.poll():
                self._take(event)
            if self._ended:
                run.flush_log()
                return
            if run.died or self._end_if_told() or self._end_if_a_read_hangs() or self._end_if_a_step_hangs():
                return

    def _end_if_told(self) -> bool:
        """Return whether a signal or the timeout ends the attempt. If so, set `problem`."""
        if signals.received():
            self.problem = f"The run was ended by {signals.received()}"
        elif time.monotonic() >= self.deadline:
            self.problem = f"The run was ended at the {self.settings.run_limit:g} s timeout"
        else:
            return False
        if self._running:
            self.problem += f", in {next(iter(self._running))}"
        return True

    def _end_if_a_read_hangs(self) -> bool:
        """Return whether the run hangs in a read.

        A path that gives no answer, as on a dead mount, is unreadable for the next run.
        """
        reading = self._stalls.under_way()
        if reading != self._reading:
            self._reading, self._reading_since = reading, time.monotonic()
        path, limit = reading.partition(" ")[2], max(self.settings.probe_timeout, 1)
        if not path or path in self._stalls.dead or time.monotonic() - self._reading_since <= limit:
            return False
        self._stalls.dead[path] = limit
        return True

    def _end_if_a_step_hangs(self) -> bool:
        """Return whether a step is past its limit. If so, the next run leaves it out."""
        overdue = [step for step, limit in self._running.items() if time.monotonic() > limit]
        if not overdue or heartbeat.seconds_since_beat() <= self._step_limit:  # a slow driver is no hung check
            return False
        self._give_up_on(overdue[0], f"gave no answer in {self._step_limit:g} s")
        return True

    def _take(self, event: Event) -> None:
        """Record one event of the run."""
        if isinstance(event, Began):
            self._begin(event)
        elif isinstance(event, Ready):
            self._take_ready(event)
        elif isinstance(event, Collected):
            self._checks = [case for check in self._checks for case in event.cases.get(check, [check])]
        elif isinstance(event, Answered):
            self._answers[event.outcome.result.id] = event.outcome
            self._running.pop(event.outcome.result.id, None)
            self.facts |= event.facts
        else:
            self._take_end(event)

    def _begin(self, event: Began) -> None:
        """Note that a step is under way, and when it will count as hung."""
        self.begun.add(event.step)
        self._in_workload |= event.workload
        # Only checks overlap, under xdist. Any other step is over when the next begins.
        self._running = {step: limit for step, limit in self._running.items() if step in self._checks}
        if event.workload or event.probes_in_worker:
            self._running[event.step] = math.inf  # each probe has its own limit
        else:
            self._running[event.step] = time.monotonic() + self._step_limit

    def _take_ready(self, event: Ready) -> None:
        self.node = event.node
        self.fingerprints = event.fingerprints
        self.demands = event.demands
        self.past = event.past
        self.notices = event.notices
        self.repairs += event.repairs
        self._checks = event.checks
        self._broken = event.broken
        self._temporary_directory = event.temporary_directory

    def _take_end(self, event: Ended) -> None:
        if event.usage_error:
            raise UsageError(event.usage_error)
        self._ended, self._running = event, {}
        self.problem = event.problem
        self.facts |= event.facts
        self._broken |= event.broken

    def _give_up_on(self, step: str, what: str) -> None:
        """Blame a hang or a crash on this step: a check, a validator's import or repair, or gpuvalidate itself."""
        validator, _, part = step.partition(".")
        if step in self._checks or part == "repair":
            self._answers[step] = undecided(step, f"it {what}")
        elif part == "load":
            self._broken[validator] = f"loading the validator {what}"
        else:
            self.problem = f"gpuvalidate itself {what}"
