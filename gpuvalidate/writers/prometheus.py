"""Prometheus metrics: for the textfile collector, and for `gpuvalidate watch` to serve."""

import calendar
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, get_args

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector

from gpuvalidate.api.findings import gpu_subject
from gpuvalidate.inventory import Inventory
from gpuvalidate.report.model import Report, Status, Verdict
from gpuvalidate.report.node_only import node_only
from gpuvalidate.report.wording import is_number
from gpuvalidate.text import printable
from gpuvalidate.version import __version__
from gpuvalidate.writers.signature import Signature

Sample = tuple[dict[str, str], float]
SIGNATURE = Signature(
    "a node's metrics",
    starts=("# HELP gpuvalidate_verdict 1 for the verdict",),
    foreign=rb"(?m)^(?!(# HELP |# TYPE )?gpuvalidate_)\S.*\n",
    lasting=True,  # an early, undecided one would reset alerts
)


class Page(Collector):
    """Metrics of one node. Each run makes a new page, so a finding that is gone leaves no series behind."""

    def __init__(self, node: str) -> None:
        self._node, self._metrics = node, list[Metric]()

    def add(self, name: str, meaning: str, samples: float | Iterable[Sample]) -> None:
        """Add a gauge: one number, or a number for each set of labels."""
        self._add(Metric(name, meaning, "gauge"), name, samples)

    def add_counter(self, name: str, meaning: str, value: float) -> None:
        self._add(Metric(name, meaning, "counter"), f"{name}_total", value)

    def _add(self, metric: Metric, name: str, samples: float | Iterable[Sample]) -> None:
        if isinstance(samples, (int, float)):
            samples = [({}, samples)]
        for labels, value in samples:
            safe_labels = {key: printable(text) for key, text in {"node": self._node, **labels}.items()}
            metric.add_sample(name, safe_labels, value)
        self._metrics.append(metric)

    def collect(self) -> Iterator[Metric]:
        return iter(self._metrics)

    def text(self) -> str:
        return generate_latest(self).decode()


def render(report: Report) -> str:
    report = node_only(report)  # the alerts say that the node is broken
    page = Page(report.node)
    add_verdict(page, report)
    add_run(page, report)
    return page.text()


def add_verdict(page: Page, report: Report) -> None:
    """Add what is wrong with the node. A textfile must begin with this."""
    page.add(
        "gpuvalidate_verdict",
        "1 for the verdict, 0 for the others.",
        [({"verdict": verdict}, verdict == report.verdict) for verdict in get_args(Verdict)],
    )
    _add_findings(page, report)


def add_run(page: Page, report: Report) -> None:
    """Add when the run was, and what it saw."""
    statuses = Counter(result.status for result in report.checks)
    page.add(
        "gpuvalidate_checks",
        "Checks of the last run, by status.",
        [({"status": status}, statuses[status]) for status in get_args(Status)],
    )
    page.add("gpuvalidate_not_checked", "Checks that were skipped because they could not look.", report.not_checked)
    page.add("gpuvalidate_last_run_timestamp_seconds", "When the last run ended.", _ended(report))
    page.add("gpuvalidate_last_run_duration_seconds", "How long the last run took.", report.seconds)
    seen = report.seen
    versions = {"driver": seen.driver, "kernel": seen.kernel, "toolkit": seen.toolkit}
    page.add("gpuvalidate_info", "Versions that the last run saw.", [({"version": __version__, **versions}, 1)])
    _add_gpus(page, report)
    _add_measurements(page, report)
    _add_counters(page, report)


def _add_gpus(page: Page, report: Report) -> None:
    """The value is a time, so that a query can tell which of the boards that a slot has had was the last."""
    seen = {(gpu.subject, gpu.serial or "", gpu.uuid or ""): _ended(report) for gpu in report.seen.gpus or ()}
    if seen:
        page.add(
            "gpuvalidate_gpu_seen_timestamp_seconds",
            "When the last run saw this GPU. The serial is empty if the GPU does not tell it.",
            _samples(("subject", "serial", "uuid"), seen),
        )


def _add_measurements(page: Page, report: Report) -> None:
    values = {(each.name, each.subject, each.unit): each.value for each in report.measurements}
    if values:
        page.add(
            "gpuvalidate_measurement",
            "What the last run measured, such as a bandwidth in the load test.",
            _samples(("name", "subject", "unit"), values),
        )


def _add_counters(page: Page, report: Report) -> None:
    """The hardware's own error counters. They are gauges, since a reset or a reboot sets some of them back."""
    counts: dict[tuple[str, str], Any] = {}
    for subject, counters in _counters_by_subject(report.seen):
        counts |= {(name, subject): count for name, count in counters.items() if is_number(count)}
    if counts:
        page.add(
            "gpuvalidate_hardware_counter",
            "An error counter of a GPU, an RDMA port or the host's memory, as the last run read it.",
            _samples(("counter", "subject"), counts),
        )


def _counters_by_subject(seen: Inventory) -> Iterator[tuple[str, Mapping[str, int | None]]]:
    for gpu in seen.gpus or ():
        yield gpu.subject, gpu.counters
    for link in seen.pcie_links:
        yield gpu_subject(link.address), link.counters
    if seen.host_memory:
        yield "node", seen.host_memory.counters
    for adapter in seen.adapters or ():
        for port in adapter.ports:
            yield adapter.subject_of(port), port.counters


def _add_findings(page: Page, report: Report) -> None:
    findings: Counter[tuple[str, ...]] = Counter()
    actions: Counter[tuple[str, ...]] = Counter()
    for kind, found in (("cause", report.causes), ("warning", report.warnings), ("ignored", report.ignored)):
        for finding in found:
            findings[finding.code, kind, finding.subject] += 1
            if finding.action:
                actions[finding.code, kind, finding.subject, finding.action] += 1
    page.add(
        "gpuvalidate_findings",
        "The findings. gpuvalidate explain CODE says what one means.",
        _samples(("code", "kind", "subject"), findings),
    )
    # A metric of its own, since one more label would make new series of those that alerts already follow.
    page.add(
        "gpuvalidate_actions",
        "The findings, with what their fix comes down to.",
        _samples(("code", "kind", "subject", "action"), actions),
    )


def _samples(labels: tuple[str, ...], counts: Mapping[Any, float]) -> list[Sample]:
    """Return a sample for each entry. Its key holds the values of the labels."""
    return [(dict(zip(labels, values, strict=True)), count) for values, count in counts.items()]


def _ended(report: Report) -> float:
    """When the run ended, in seconds since 1970."""
    if not report.started:  # a run that wrong usage kept from starting
        return time.time()
    return calendar.timegm(time.strptime(report.started, "%Y-%m-%dT%H:%M:%SZ")) + report.seconds
