"""Validate many nodes, with a Job for each."""

import logging
import math
import os
import shlex
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from msgspec import Struct

from gpuvalidate import signals
from gpuvalidate.cluster.event_loop import WORKERS, EventLoop
from gpuvalidate.cluster.fleet_gate import FleetGate
from gpuvalidate.cluster.job import RUN_LABEL, JobSettings, node_job
from gpuvalidate.cluster.pod_report import report_of_pod
from gpuvalidate.cluster.schedule import Schedule
from gpuvalidate.gate.kubernetes.gating import Gate
from gpuvalidate.kube.api import EVENTS, JOBS, NODES, PODS, Api, ApiError, Object, Resource
from gpuvalidate.kube.nodes import HOSTNAME_LABEL, is_cordoned, labels_of, slim
from gpuvalidate.kube.pods import PodEnd, ending, ending_by_deletion, refusal_in, state_of
from gpuvalidate.kube.watching import WatchEvent, follow
from gpuvalidate.report.model import Report

log = logging.getLogger(__name__)
PARALLEL = 50
ONE_UNDER_LOAD_IN = 10  # nodes
LONGEST_NODE_WAIT = 120  # the part of --wait that one node's Job may spend on faults that heal
CLEAN_UP_RETRY_SECONDS = 3


class RunningJob(Struct):
    node: str
    name: str
    deadline: float | None = None  # set once the Job exists
    pod: str = ""
    state: str = "the Job has made no pod"
    warning: str = ""  # the last Warning event about the Job or its pod
    end: PodEnd | None = None
    collecting: bool = False  # a worker is fetching its report


class FleetRun:
    """One run of `gpuvalidate cluster`. It watches the nodes, its own pods and their events."""

    def __init__(self, api: Api, schedule: Schedule, settings: JobSettings, parallel: int | None, gate: Gate) -> None:
        self.api = api
        self.schedule = schedule
        self.settings = settings
        self.parallel = parallel
        self.running: dict[str, RunningJob] = {}  # by the Job's name
        self.problems: list[str] = []
        self._run_id = os.urandom(4).hex()
        self._jobs = JOBS.within(settings.namespace)
        self._jobs_started = 0
        self._loop = EventLoop(on_error=self._fail)
        self.gate = FleetGate(gate, schedule, self._loop, on_problem=self._add_problem)
        self._not_yet_listed: set[Resource] = set()
        self._stopped = False

    def run(self, on_progress: Callable[["FleetRun"], None], on_report: Callable[[Report], None]) -> list[Report]:
        """Return a report for every node, also when the run is cut short. `on_report` gets each as it arrives."""
        namespace = self.settings.namespace
        self._watch(NODES, self._on_node, labels=self.schedule.selection.selector)
        self._watch(PODS.within(namespace), self._on_pod, labels=f"{RUN_LABEL}={self._run_id}")
        self._watch(EVENTS.within(namespace), self._on_warning, fields="type=Warning")
        try:
            while not self._stopped and not self._finished():
                self._loop.run_callbacks(seconds=0.1)
                if signals.received():
                    self._stop(f"The run was ended by {signals.received()}")
                elif not self._stopped and not self._not_yet_listed:
                    self._advance(on_report)
                    on_progress(self)
        finally:
            self._loop.stop()
            self._delete_jobs()
        if not self._stopped:
            self.gate.retry_withheld()
        if self.schedule.too_many_failed and not self.schedule.finished:
            self._add_problem(f"The run stopped early at --max-failed {self.schedule.selection.max_failed}")
        return self.schedule.all_reports()

    def _finished(self) -> bool:
        if self._not_yet_listed or self._loop.unfinished:
            return False
        return self.schedule.finished or self.schedule.too_many_failed

    def _advance(self, on_report: Callable[[Report], None]) -> None:
        """Collect the Jobs that ended, start those that are due, and pass on the new reports."""
        self.schedule.review()
        if not self.schedule.too_many_failed:
            for job in self.running.values():
                self._collect_if_ended(job)
            while self.schedule.due and len(self.running) < self._most_at_once():
                self._start_job(self.schedule.take())
        reports = self.schedule.take_new_reports()
        for report in reports:
            on_report(report)
        self.gate.apply(reports)

    def _most_at_once(self) -> int:
        """A load test keeps new pods off its node, so by default it leaves most of a live cluster open."""
        if self.parallel:
            return self.parallel
        next_node = self.schedule.nodes[next(iter(self.schedule.due))]
        if self.settings.has_load_test and not is_cordoned(next_node):
            return min(PARALLEL, math.ceil(self.schedule.size / ONE_UNDER_LOAD_IN))
        return PARALLEL

    def _start_job(self, node: str) -> None:
        """Create this node's Job in the background. Its time limit starts when the Job exists."""
        self._jobs_started += 1
        job = RunningJob(node, f"gpuvalidate-{self._run_id}-{self._jobs_started}")
        self.running[job.name] = job
        self.gate.note_job(node)
        if self.settings.has_load_test and HOSTNAME_LABEL not in labels_of(self.schedule.nodes[node]):
            log.warning("%s lacks the label %s, so new pods are not kept off its load test", node, HOSTNAME_LABEL)
        manifest = node_job(self.settings, self._run_id, job.name, node, self._node_options())

        def start_clock(_: None) -> None:
            job.deadline = time.monotonic() + self.settings.seconds

        self._loop.submit(partial(self.api.create, self._jobs, manifest), then=start_clock)

    def _node_options(self) -> list[str]:
        """Return the flags that pass the expected driver and the remaining --wait on to a node's run."""
        options = []
        if driver := self.schedule.selection.expect_driver:
            options.append(f"--expect-driver={driver}")
        wait = min(self.schedule.deadline - time.monotonic(), LONGEST_NODE_WAIT)
        if wait >= 1:
            options.append(f"--wait={wait:.0f}")
        return options

    def _collect_if_ended(self, job: RunningJob) -> None:
        """Start to fetch the Job's report if its pod has ended, is out of time, or can no longer run."""
        if not job.deadline or job.collecting:
            return
        if not job.end and time.monotonic() > job.deadline:
            job.end = PodEnd("timeout", job.state, job.warning)
        outcome = job.end or self.schedule.why_no_pod_can_run(job.node)
        if outcome:
            job.collecting = True
            self._loop.submit(partial(self._collect, job, outcome), then=partial(self._record, job))

    def _collect(self, job: RunningJob, outcome: PodEnd | Report) -> Report:
        """Return the node's report, and delete its Job. It runs in a worker."""
        if isinstance(outcome, PodEnd):
            outcome = report_of_pod(self.api, self.settings, job.node, job.pod, outcome)
        self.api.delete(self._jobs, job.name)
        return outcome

    def _record(self, job: RunningJob, report: Report) -> None:
        del self.running[job.name]
        self.schedule.record(job.node, report)

    def _watch(
        self, resource: Resource, on_change: Callable[[WatchEvent], None], labels: str = "", fields: str = ""
    ) -> None:
        """Call `on_change` for each object that the selectors match, now and whenever it changes."""

        def handle(change: WatchEvent) -> None:
            if change.kind == "listed":
                self._not_yet_listed.discard(resource)
            else:
                on_change(change)

        changes = follow(self.api, resource, labels, fields)
        if resource == NODES:
            changes = _slimmed(changes)
        self._not_yet_listed.add(resource)
        self._loop.follow(changes, handle)

    def _on_node(self, change: WatchEvent) -> None:
        if change.kind == "seen":
            self.schedule.update_node(change.name, change.object)
            self.gate.review(change.name)
        else:
            self.schedule.remove_node(change.name)

    def _on_pod(self, change: WatchEvent) -> None:
        """Note a pod's new state in its Job, and how it ended if it did."""
        job = self._job_of_pod(change.name)
        if not job or job.end:
            return
        job.pod = change.name
        job.state = state_of(change.object)
        if change.kind == "gone" or "deletionTimestamp" in change.object["metadata"]:
            job.end = ending_by_deletion(change.object)
        else:
            job.end = ending(change.object)

    def _on_warning(self, change: WatchEvent) -> None:
        event: Object = change.object
        name = event.get("involvedObject", {}).get("name", "")
        job = self.running.get(name) or self._job_of_pod(name)
        if job and not job.end:
            job.warning = event.get("message", "")
            job.end = refusal_in(event)

    def _job_of_pod(self, pod: str) -> RunningJob | None:
        """A Job's pod is named JOB-SUFFIX."""
        return self.running.get(pod.rpartition("-")[0])

    def _fail(self, error: Exception) -> None:
        """Stop the run because of this error, unless a signal is stopping it already."""
        log.debug("the run failed", exc_info=error)
        if signals.received():
            return
        if isinstance(error, ApiError):
            self._stop(str(error))
        else:
            self._stop(f"gpuvalidate itself failed: {error!r}")

    def _stop(self, problem: str) -> None:
        self._stopped = True
        self._add_problem(problem)

    def _add_problem(self, problem: str) -> None:
        if problem not in self.problems:
            self.problems.append(problem)

    def _delete_jobs(self) -> None:
        self.api.retry_seconds = min(self.api.retry_seconds, CLEAN_UP_RETRY_SECONDS)
        with ThreadPoolExecutor(WORKERS) as workers:
            deletions = {name: workers.submit(self.api.delete, self._jobs, name) for name in self.running}
        if any(job.deadline and deletions[job.name].exception() for job in self.running.values()):
            command = f"kubectl delete jobs -n {shlex.quote(self.settings.namespace)} -l {RUN_LABEL}={self._run_id}"
            self._add_problem(f"Some Jobs are left, and will expire. To remove them now: {command}")


def _slimmed(changes: Iterator[WatchEvent]) -> Iterator[WatchEvent]:
    """Cut each Node down before it is queued, which bounds the memory that a large fleet takes."""
    for change in changes:
        if change.object:
            yield change._replace(object=slim(change.object))
        else:
            yield change
