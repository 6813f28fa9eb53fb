"""What passes between the supervisor and the pytest run that it forks."""

from typing import Any

from msgspec import Struct

from gpuvalidate.api.settings import Settings
from gpuvalidate.history.past import Past
from gpuvalidate.node.access.facts import Facts
from gpuvalidate.node.access.root import Root
from gpuvalidate.run.demands import Demands
from gpuvalidate.run.outcome import Outcome

START = "gpuvalidate.start"  # the step that is under way when no validator's code is


class Plan(Struct, frozen=True):
    """What one pytest run is to do."""

    settings: Settings
    supervised: bool = False  # False in a team's own pytest
    record: bool = False
    deadline: float | None = None  # the monotonic time at which the supervisor ends the run
    # A run that hung or crashed is forked again, without what already has an answer.
    done: tuple[str, ...] = ()
    broken: dict[str, str] = {}  # a validator that must not be loaded -> why
    replayed_facts: dict[str, Any] | None = None
    settled: tuple[str, ...] = ()  # options that the replayed file need not answer anew
    lists_only_some_gpus: bool = False  # the replayed file does, as after nvidia-smi -i or a cut
    expectations: bool = True  # whether options such as --expect-gpus bring their checks along
    runs_again: bool = False  # a later run may wait for the watched paths to change
    slurm_hook: bool = False  # leave out what is not for Slurm


class Began(Struct, tag=True):
    """A check, or VALIDATOR.load or VALIDATOR.repair, is under way."""

    step: str
    workload: bool = False
    probes_in_worker: bool = False  # it calls the driver in an xdist worker, whose heartbeat we cannot see


class Ready(Struct, tag=True, kw_only=True):
    """The validators are loaded."""

    node: str
    checks: list[str]
    broken: dict[str, str]
    repairs: list[str]
    fingerprints: dict[str, str]
    demands: Demands
    notices: list[str]
    temporary_directory: str | None  # for the supervisor to remove, since the run may be killed
    past: Past | None = None


class Collected(Struct, tag=True):
    """pytest has found the ids of each parametrized check's cases."""

    cases: dict[str, list[str]]


class Answered(Struct, tag=True):
    """A check is over."""

    outcome: Outcome
    facts: dict[str, Any] = {}  # those read since the last answer, when recording


class Ended(Struct, tag=True):
    """The pytest run is over."""

    usage_error: str = ""
    problem: str = ""
    facts: dict[str, Any] = {}
    broken: dict[str, str] = {}  # a validator whose hook stopped the run -> why


Event = Began | Ready | Collected | Answered | Ended


def fresh_root(settings: Settings) -> Root:
    """Return a view of the node for a short look outside a run."""
    return Root(settings.host_root, Facts(), mounts=settings.mounts)


def open_node(settings: Settings, replayed_facts: dict[str, Any] | None = None, deadline: float | None = None) -> Root:
    """Return a fresh view of the node, or of the replayed facts that stand for it."""
    facts = Facts(replayed_facts)
    return Root(settings.host_root, facts, mounts=settings.mounts, time_limit=settings.probe_timeout, deadline=deadline)
