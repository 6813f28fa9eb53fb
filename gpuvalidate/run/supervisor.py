"""Validate: fork pytest runs, wait for what can heal, and conclude."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from gpuvalidate import signals
from gpuvalidate.api.settings import Settings
from gpuvalidate.history import store
from gpuvalidate.history.past import Past, Remember
from gpuvalidate.history.recurrence import mark_returning_faults
from gpuvalidate.inventory import Inventory
from gpuvalidate.report.model import Report
from gpuvalidate.run.attempt import Attempt
from gpuvalidate.run.demands import Demands
from gpuvalidate.run.folding import conclude, withdraw_causes
from gpuvalidate.run.forked import preload
from gpuvalidate.run.outcome import Outcome
from gpuvalidate.run.plan import Plan
from gpuvalidate.run.selection import waivers_of
from gpuvalidate.run.waiting import await_change
from gpuvalidate.version import __version__

if TYPE_CHECKING:
    from gpuvalidate.inputs.kind import Replay

# Seconds between runs under --wait. A fault can also heal without a change to a path that we watch.
# After a change more is likely to follow, so look sooner then.
SOONEST_RECHECK, LATEST_RECHECK = 2.0, 30.0


class Supervisor:
    """Use it within `signals.deferred()`. A wrong name in the settings raises UsageError."""

    def __init__(
        self,
        settings: Settings,
        record: bool = False,
        replay: "Replay | None" = None,
        expectations: bool = True,
        only_once: bool = False,
        slurm_hook: bool = False,
    ) -> None:
        """`replay` stands in for the file of --replay.

        Without `expectations`, an option such as --expect-gpus adds no check to the selected ones. That is for a
        caller that validates a node in several steps.

        `only_once` says that the caller will not validate again, which saves preparing for that.

        `slurm_hook` leaves out what is not for Slurm.
        """
        runs_again = bool(settings.wait) or not only_once
        if runs_again:
            preload()
        if replay is None and settings.replay:
            from gpuvalidate.inputs.replay import open_replay  # a live run need not import it

            replay = open_replay(settings.replay)
        self.settings, self.replay = settings, replay
        self.facts: dict[str, Any] = {}  # what the last run read, when recording
        self.fingerprints: dict[str, str] = {}  # how the watched paths looked as the last run began
        self._plan = Plan(
            settings,
            supervised=True,
            record=record,
            expectations=expectations,
            runs_again=runs_again,
            slurm_hook=slurm_hook,
        )
        if replay:
            from gpuvalidate.run.replayed import replaying

            self._plan = replaying(self._plan, replay)
        self._repairs: list[str] = []
        self._begun: set[str] = set()  # the last run's steps
        self._report: Report | None = None  # the best so far
        self._past: Past | None = None  # the history as that report's run found it
        self._to_remember: list[Remember] = []
        self._started, self._clock = time.gmtime(), time.monotonic()
        self._recheck = LATEST_RECHECK

    def validate(self, on_wait: Callable[[Report], None] = lambda _: None) -> Report:
        """Return the node's report, and add it to the history."""
        report = self._run_and_wait(on_wait)
        if self.settings.since or self._plan.record:
            self._add_events(report)
        if report.causes and self.settings.node_name and not self.replay:
            from gpuvalidate.run.holders import add_holders  # a passing run need not import it

            add_holders(report, self.settings)
        if self.settings.state_dir and not self.replay:
            self._save_history(self.settings.state_dir, report)
        return report

    def _add_events(self, report: Report) -> None:
        from gpuvalidate.run.events import gathering  # a plain run need not import it

        if self.replay:
            facts = gathering.add_replayed_events(report, self.settings, self.replay)
        else:
            facts = gathering.add_events(report, self.settings, self.settings.run_limit - self._elapsed())
        if self._plan.record and self.facts:  # a run that read nothing gives no capture
            self.facts = facts | self.facts

    def _save_history(self, directory: str, report: Report) -> None:
        if not self._past:
            return
        with signals.bounded("saving the history", report.exit_status or 3):
            report.notices += store.save(directory, self._past, self._to_remember)

    def _run_and_wait(self, on_wait: Callable[[Report], None]) -> Report:
        """Run the checks, and again while waiting may help and --wait has time left."""
        self._report = None
        if not self.settings.wait or self.replay:
            return self._attempt()
        import tenacity

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_result(_can_heal),
            stop=lambda _: self._must_stop() or self._wait_left() <= 0,
            sleep=lambda _: self._pause(on_wait),
            retry_error_callback=lambda _: self._report,
        )
        report = retrying(self._attempt)
        # A driver comes up in steps. What appeared between the last run's repair and its checks is not repaired yet.
        if retrying.statistics["attempt_number"] > 1 and self._can_repair(report) and self._wait_left():
            report = self._attempt()
        report.seconds = round(self._elapsed(), 3)
        return report

    def _pause(self, on_wait: Callable[[Report], None]) -> None:
        """Wait until a watched path changes, or until it is time to look anyway."""
        assert self._report
        on_wait(self._report)
        if await_change(self.settings, self.fingerprints, min(self._recheck, self._wait_left())):
            self._recheck = SOONEST_RECHECK
        else:
            self._recheck = min(self._recheck * 3, LATEST_RECHECK)

    def _can_repair(self, report: Report) -> bool:
        return any(f"{finding.validator}.repair" in self._begun for finding in report.causes + report.warnings)

    def _elapsed(self) -> float:
        return time.monotonic() - self._clock

    def _wait_left(self) -> float:
        return max(0.0, min(self.settings.wait, self.settings.run_limit) - self._elapsed())

    def _must_stop(self) -> bool:
        return bool(signals.received()) or self._elapsed() >= self.settings.run_limit

    def _attempt(self) -> Report:
        """Run the checks once. If that run is cut short, return the report before it, which knows more."""
        if self._report and self._must_stop():
            return self._report
        attempt = Attempt(self._plan, deadline=self._clock + self.settings.run_limit)
        outcomes = attempt.run()
        self.facts, self.fingerprints, self._begun = attempt.facts, attempt.fingerprints, attempt.begun
        self._repairs = list(dict.fromkeys(self._repairs + attempt.repairs))
        if not (self._report and attempt.problem):
            self._report = self._new_report(attempt)
            conclude(self._report, outcomes, self.settings.findings, self._demands(attempt), self.settings.strict)
            self._apply_history(self._report, attempt.past, outcomes)
            if self.replay and self.replay.is_cut_short:
                withdraw_causes(self._report)
        return self._report

    def _apply_history(self, report: Report, past: Past | None, outcomes: list[Outcome]) -> None:
        self._past = past
        if past:
            report.add_to_inventory(Inventory(history=True))
            self._to_remember = [each for outcome in outcomes for each in outcome.remembered]
            self._to_remember += mark_returning_faults(report, past, all_gpus=not self.settings.gpus)

    def _new_report(self, attempt: Attempt) -> Report:
        report = Report(
            node=attempt.node,
            verdict="undecided",
            repairs=self._repairs,
            waivers=waivers_of(self.settings),
            expectations=attempt.demands.of_the_node(self.settings),
            config=self.settings.config_file,
            configured=list(self.settings.configured),
            scope=self.settings.scope,
            replayed=bool(self.replay),
            started=time.strftime("%Y-%m-%dT%H:%M:%SZ", self._started),
            seconds=round(self._elapsed(), 3),
            version=__version__,
        )
        report.add_to_inventory(Inventory(selected_gpus=list(self.settings.gpus)))
        if attempt.problem:
            report.problems.append(attempt.problem)
        if self.replay:
            report.source, report.excerpt = self.replay.source, self.replay.excerpt
            report.leads = self.replay.leads
            report.notices += self.replay.notices
            report.problems += self.replay.problems
        report.notices += attempt.notices
        return report

    def _demands(self, attempt: Attempt) -> Demands:
        if attempt.problem:  # undecided already, and for a better reason
            return Demands()
        if not self.replay:
            return attempt.demands
        names = self.settings.only
        if self.replay.capture and tuple(self.replay.capture.options.get("only", ())) == names:
            # A capture's own --only was asked of the release that made it, whose validators had fewer checks.
            names = tuple(name for name in names if "." in name)
        return replace(attempt.demands, names=names)


def _can_heal(report: Report) -> bool:
    """Whether waiting may improve this report."""
    if report.causes:
        return all(cause.heals for cause in report.causes)
    return any(warning.heals and warning.action == "wait" and not warning.tuned for warning in report.warnings)
