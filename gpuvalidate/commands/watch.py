"""gpuvalidate watch: keep validating, serve metrics, and keep the node's condition and taint current."""

import contextlib
import logging
import re
from collections.abc import Iterator

from msgspec.structs import replace

from gpuvalidate import signals, writers
from gpuvalidate.api.settings import Settings
from gpuvalidate.commands.shared import preparing
from gpuvalidate.commands.shared.gating import make_gate, verify_gating
from gpuvalidate.errors import UsageError
from gpuvalidate.gate.kubernetes.steady_gate import SteadyGate
from gpuvalidate.inventory import KERNEL
from gpuvalidate.kube.api import Api
from gpuvalidate.kube.credentials import NoCredentials
from gpuvalidate.options import table
from gpuvalidate.options.commands import GatingSettings, WatchSettings
from gpuvalidate.options.parser import Parser
from gpuvalidate.options.sources import Sources
from gpuvalidate.run.selection import skipped, without_workloads
from gpuvalidate.watch.metrics_server import Address, MetricsServer
from gpuvalidate.watch.watcher import Watcher

log = logging.getLogger(__name__)
DAEMON_LOGGERS = (__name__, "gpuvalidate.watch.watcher", "gpuvalidate.gate.kubernetes.steady_gate")


def main(arguments: list[str]) -> int:
    parser = Parser(
        "gpuvalidate watch",
        "Validate at an interval and when the driver changes, and serve /metrics and /healthz. Exits 0 on SIGTERM.",
        usage="%(prog)s [OPTIONS]",
    )
    parser.add_options(table.of("watch"))
    flags = parser.parse_args(arguments)
    with signals.bounded(preparing.OPENING_FILES):
        sources = Sources(flags)
    watch = sources.settings(WatchSettings, "watch")
    gating = sources.settings(GatingSettings, "watch")
    settings = _for_watching(preparing.prepare(sources), watch)
    _verify_options(settings, gating, watch.hold)
    _log_what_the_daemon_does(settings.log_level)

    with MetricsServer(Address(*watch.listen)) as server, _gate(settings, gating, watch.hold) as gate:
        log.info("serving /metrics and /healthz on %s", server.address)
        Watcher(settings, watch.interval, server, gate).run()
    return 0


def _verify_options(settings: Settings, gating: GatingSettings, hold: bool) -> None:
    if (gating.publish or gating.taint) and not settings.node_name:
        raise UsageError("--publish and --taint need --node-name")
    if hold and not gating.taint:
        raise UsageError("--hold needs --taint")
    if hold and "skip" in settings.flags and skipped(settings, KERNEL):
        raise UsageError(f"--hold waits for {KERNEL}, which --skip leaves out; to do without it, skip it in the config")
    verify_gating(gating)


def _for_watching(settings: Settings, watch: WatchSettings) -> Settings:
    """Return the settings of each run: no waiting, no load test, and no workload unless it was asked for."""
    if writers.writer_for_stdout(settings):
        raise UsageError("watch writes each report to files, not to stdout")
    if settings.load_test and "load-test" in settings.flags:
        raise UsageError("watch runs no load test: use --load-test with a single run, or with cluster")
    if settings.load_test:
        log.warning("load-test is ignored: watch runs no load test")
    markers = _markers(settings, watch)
    if markers in (without_workloads(""), without_workloads(settings.markers)):
        settings = replace(settings, workload_image=None)  # the chart names one whether or not a watcher starts pods
    # A config's wait is meant for one-shot runs. Here it would keep probing while an upgrade begins.
    return replace(settings, markers=markers, wait=0, load_test=0)


def _markers(settings: Settings, watch: WatchSettings) -> str:
    if watch.workload or settings.require_workload or re.search(r"\bworkload\b", settings.markers):
        return settings.markers
    return without_workloads(settings.markers)


def _log_what_the_daemon_does(log_level: str) -> None:
    """At the default level, also show the info lines of the watcher, though not those of each check."""
    for name in DAEMON_LOGGERS:
        if log_level == "warning":
            logging.getLogger(name).setLevel(logging.INFO)
        else:
            logging.getLogger(name).setLevel(logging.NOTSET)


@contextlib.contextmanager
def _gate(settings: Settings, gating: GatingSettings, hold: bool) -> Iterator[SteadyGate | None]:
    """Give what reads and marks this node in Kubernetes, or None outside a cluster."""
    gate = None
    with contextlib.ExitStack() as stack:
        if settings.node_name:
            try:
                api = stack.enter_context(Api(settings.kubeconfig))
                gate = SteadyGate(make_gate(gating, api, hold), settings.node_name, settings.state_dir)
            except NoCredentials as error:
                if gating.publish or gating.taint or settings.kubeconfig:
                    raise UsageError(str(error)) from None
                log.warning("runs will not pause for an upgrade or a MIG change: %s", error)
        yield gate
