"""What the prolog, the epilog and the health check each validate, and what they do with the result."""

import contextlib
import logging
import os
from typing import NamedTuple

from msgspec.structs import replace

from gpuvalidate import writers
from gpuvalidate.api.settings import Settings
from gpuvalidate.gate.flaws import Flaw
from gpuvalidate.gate.slurm.controller import NodeState
from gpuvalidate.gate.slurm.draining import Decision, SlurmGate, headline_of
from gpuvalidate.gate.slurm.program import SlurmError
from gpuvalidate.gate.slurm.store import Drain, unhealed
from gpuvalidate.gate.slurm.telling import lines_of
from gpuvalidate.node.access.child import Child, NoAnswer
from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.slurm.job import agreed, gpus_in_variables, readings
from gpuvalidate.node.slurm.numbers import slurm_numberings
from gpuvalidate.report.model import Finding, Report
from gpuvalidate.report.node_only import node_only
from gpuvalidate.run.plan import fresh_root
from gpuvalidate.run.selection import without_workloads
from gpuvalidate.run.supervisor import Supervisor

log = logging.getLogger(__name__)
SECONDS_TO_EXIT = 15.0
SECONDS_TO_LOOK = 5
HEALTH_CHECK_SECONDS = 60  # then slurmd kills it


class Result(NamedTuple):
    status: int
    lines: list[str]  # for the log; none while nothing changes


NOTHING_TO_DO = Result(0, [])


def prolog(gate: SlurmGate, settings: Settings) -> Result:
    """Test the GPUs of the job that is about to start."""
    if not (gpus := _job_gpus(settings)):
        return NOTHING_TO_DO
    with gate.store.lock("gpus", HEALTH_CHECK_SECONDS, shared=True):
        known = gate.store.memory().waiting
        report = _validate_for_job(replace(settings, gpus=gpus, expect_idle=False))
        return _result_for_job(gate, report, known, "prolog")


def epilog(gate: SlurmGate, settings: Settings) -> Result:
    """Look for what the job that has ended left on its GPUs. This runs no kernel."""
    if not (gpus := _job_gpus(settings)):
        return NOTHING_TO_DO
    markers = without_workloads(settings.markers)
    settings = replace(settings, gpus=gpus, markers=markers, expect_idle=True, require_workload=False)
    with gate.store.lock("gpus", HEALTH_CHECK_SECONDS, shared=True):
        known = gate.store.memory().waiting
        report = _validate_for_job(replace(settings, wait=0))
        if any(cause.kind == "left-by-job" for cause in report.causes):
            report = _validate_for_job(_for_a_second_look(gate, settings))
        return _result_for_job(gate, report, known, "epilog")


def health_check(gate: SlurmGate, settings: Settings) -> Result:
    """Test every GPU of an idle node. Drain it if it is broken, and resume it if we drained it and it has healed."""
    # A job that arrives meanwhile waits in its prolog, so our kernel never meets the job's.
    with gate.store.lock("gpus", seconds=0) as is_free:
        if not is_free:
            return NOTHING_TO_DO
        state = gate.controller.node_state(gate.name)
        drain = gate.our_drain(state)
        if not state.is_closed:
            gate.store.forget()  # of a drain that an administrator has ended
        if not drain and state.is_closed_by_us:
            return Result(0, ["There is no record of what drained the node, so resume it yourself once it is fixed"])
        if drain and gate.is_late_from_our_reboot(state):
            gate.controller.drain(gate.name, drain.reason)  # Slurm 22.05 dropped it
            return _check_health(gate, settings, state, drain, is_late=True)
        if not state.is_idle or (state.reason and not drain):
            return NOTHING_TO_DO
        return _check_health(gate, settings, state, drain, is_late=False)


def _check_health(gate: SlurmGate, settings: Settings, state: NodeState, drain: Drain | None, is_late: bool) -> Result:
    known = unhealed(gate.store.memory(), drain)
    if any(flaw.kind == "left-by-job" for flaw in known):
        settings = replace(settings, expect_idle=True)
    report = _validate(settings)
    if _is_cpu_node(state, report):
        return NOTHING_TO_DO
    warnings = gate.note(report, known)
    if report.causes:
        decision = gate.close(report, known)
        lines = _news(gate, report, "health-check", warnings, decision)
        if decision.news:
            lines.insert(0, _first_line(report, decision))
        if not decision.why_not:
            lines += gate.repair(report)
        return Result(_status(decision), lines)
    lines = _news(gate, report, "health-check", warnings)
    if drain and report.verdict == "pass":
        lines += gate.reopen(report, known, is_late)
    return _without_a_cause(report, lines)


def _is_cpu_node(state: NodeState, report: Report) -> bool:
    """Slurm runs the health check on every node, also on those that are meant to have no GPU."""
    return not state.offers_gpus and any(cause.kind == "no-gpu" for cause in report.causes)


def _job_gpus(settings: Settings) -> tuple[str, ...]:
    """Return the GPUs that may be the job's, as --gpus names them, as far as Slurm's config tells."""
    if not (given := gpus_in_variables()):
        return ()
    node = fresh_root(settings)
    # In a child, because a driver that hangs can block a read of its files.
    with contextlib.suppress(NoAnswer, Unreadable):
        look = Child(lambda: agreed(readings(given, slurm_numberings(node))).possible, SECONDS_TO_LOOK)
        if gpus := look.result(list[str]):
            return tuple(gpus)
    # These select no GPU. The run still finds what is wrong with the node as a whole.
    return tuple(f"Slurm's GPU {name}" for name in given)


def _validate_for_job(settings: Settings) -> Report:
    """Validate the job's GPUs. A run also sees MIG and the job's cgroup, so it may correct our choice of them."""
    report = _validate(settings)
    gpus = tuple(report.seen.slurm_job_gpus or settings.gpus)
    if set(gpus) == set(settings.gpus):
        return report
    return _validate(replace(settings, gpus=gpus))


def _for_a_second_look(gate: SlurmGate, settings: Settings) -> Settings:
    """Return the settings for another run, after the first found a GPU in use.

    On a shared GPU a process is normal. On any other, it gets time to exit.
    """
    try:
        is_shared = gate.controller.shares_its_gpus(os.environ.get("SLURM_JOB_ID", ""))
    except SlurmError as error:
        log.warning("leaked processes are not checked, since the job may have shared its GPUs: %s", error)
        is_shared = True
    if is_shared:
        return replace(settings, expect_idle=False, wait=0)
    return replace(settings, wait=settings.wait or SECONDS_TO_EXIT)


def _validate(settings: Settings) -> Report:
    settings = replace(settings, load_test=0, python=None)
    report = Supervisor(settings, slurm_hook=True).validate()
    writers.write_files(report, settings)
    return node_only(report)


def _result_for_job(gate: SlurmGate, report: Report, known: list[Flaw], hook: str) -> Result:
    """Each job that meets a cause gets a line, so that the log tells which jobs did."""
    job = "".join(filter(str.isdecimal, os.environ.get("SLURM_JOB_ID", "")))
    label = f"{hook}-job-{job}"
    warnings = gate.note(report, known)
    if not report.causes:
        return _without_a_cause(report, _news(gate, report, label, warnings))
    decision = gate.close(report, known)
    lines = [_first_line(report, decision), *_news(gate, report, label, warnings, decision)]
    if hook == "prolog" and job and decision.turns_jobs_away:
        lines.append(_requeue(gate, job))
    return Result(_status(decision), lines)


def _requeue(gate: SlurmGate, job: str) -> str:
    """Keep the job off the node without a drain, which a prolog that fails would bring."""
    try:
        gate.controller.requeue(job)
    except SlurmError as error:
        return f"The job is not requeued: {error}"
    return "The job is requeued"


def _status(decision: Decision) -> int:
    """Return 1 only for a closed node. The scripts pass it on, and Slurm drains for it whatever the cap says."""
    if decision.failed:
        return 3
    if decision.why_not:
        return 0
    return 1


def _first_line(report: Report, decision: Decision) -> str:
    if decision.why_not:
        return f"NOT DRAINED for {headline_of(report)}; {decision.why_not}"
    return f"FAIL {headline_of(report)}"


def _news(
    gate: SlurmGate, report: Report, label: str, warnings: list[Finding], decision: Decision | None = None
) -> list[str]:
    """Return the evidence and the fix of what is new. If anything is, keep the report on disk."""
    lines = [line for warning in warnings for line in lines_of(warning, "WARNING ")]
    if decision and decision.news:
        lines += [line for cause in report.causes for line in lines_of(cause)]
        lines.append(decision.news)
    if lines and (path := gate.store.keep_report(report, label)):
        lines.append(f"The whole report is in {path}")
    return lines


def _without_a_cause(report: Report, lines: list[str]) -> Result:
    if report.verdict == "pass":
        return Result(0, lines)
    return Result(report.exit_status, [f"UNDECIDED, so the node stays as it is: {report.headline}", *lines])
