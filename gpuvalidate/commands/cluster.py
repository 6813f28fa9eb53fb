"""gpuvalidate cluster: validate the GPU nodes of a Kubernetes cluster, a Job for each."""

import logging
import time
from typing import Any

from msgspec.structs import replace

from gpuvalidate.api.option import field_of
from gpuvalidate.api.settings import Settings
from gpuvalidate.cluster.dry_run import DryRunApi
from gpuvalidate.cluster.fleet_run import FleetRun
from gpuvalidate.cluster.job import JobSettings
from gpuvalidate.cluster.schedule import Schedule, Selection
from gpuvalidate.commands.shared.cluster_progress import FleetProgress
from gpuvalidate.commands.shared.fleet_report import report_on_fleet
from gpuvalidate.commands.shared.gating import make_gate, verify_gating
from gpuvalidate.commands.shared.node_config import load_test_in
from gpuvalidate.commands.shared.node_reports import read_baseline
from gpuvalidate.errors import UsageError
from gpuvalidate.fleet.summary import Fleet, summarize
from gpuvalidate.gate.kubernetes.gating import Gate
from gpuvalidate.kube.api import Api, ApiError
from gpuvalidate.kube.credentials import NoCredentials
from gpuvalidate.kube.nodes import TAINT
from gpuvalidate.load.results import LOAD_TEST_MARGIN
from gpuvalidate.options import table
from gpuvalidate.options.commands import GatingSettings
from gpuvalidate.options.fleet import FleetSettings
from gpuvalidate.options.parser import Parser
from gpuvalidate.options.sources import Sources
from gpuvalidate.report.model import Report
from gpuvalidate.report.wording import natural

log = logging.getLogger(__name__)
NODE_TIMEOUT = 900
RETRY_SECONDS = 180
FORBIDDEN = 403


def main(arguments: list[str]) -> int:
    parser = Parser(
        "gpuvalidate cluster",
        "Validate the GPU nodes of a Kubernetes cluster, a Job for each, and give one report.",
        usage="%(prog)s --image IMAGE [OPTIONS] [-- OPTIONS FOR EACH NODE]",
    )
    parser.add_options(table.of("cluster"))
    node_arguments: list[str] = []
    if "--" in arguments:
        split = arguments.index("--")
        arguments, node_arguments = arguments[:split], arguments[split + 1 :]
    return report_on_fleet("cluster", parser.parse_args, arguments, lambda sources: _validate(sources, node_arguments))


def _validate(sources: Sources, node_arguments: list[str]) -> Fleet:
    given = sources.read(table.of("cluster"))
    node_arguments = _passed_on(given) + node_arguments
    _verify_options(sources, given, node_arguments)
    verify_gating(_gating(sources))
    started = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    clock = time.monotonic()
    try:
        with Api(given.get("kubeconfig"), RETRY_SECONDS) as api:
            fleet = _run_jobs(api, sources, node_arguments)
            log.info("%d API calls", api.calls)
    except NoCredentials as error:
        raise UsageError(str(error)) from None
    except ApiError as error:
        fleet = summarize([], [str(error)])
    fleet.started = started
    fleet.seconds = round(time.monotonic() - clock, 3)
    return fleet


def _passed_on(given: dict[str, Any]) -> list[str]:
    """Return the flags that give each node's Job those of the given options that are meant for it."""
    flags = []
    for option in table.RUN.values():
        if not option.to_nodes or option.field not in given:
            continue
        if option.metavar:
            flags.append(f"{option.flag}={given[option.field]}")
        elif given[option.field]:
            flags.append(option.flag)
    return flags


def _verify_options(sources: Sources, given: dict[str, Any], node_arguments: list[str]) -> None:
    """Raise UsageError for wrong options, also for what each node would refuse."""
    _verify(given)
    on_nodes = _node_options(node_arguments)
    if "workload_image" in on_nodes and "service_account" not in given and "kubeconfig" not in on_nodes:
        raise UsageError("--workload-image needs --service-account: without one, no node could start the pod")
    if "config_map" not in given:
        _warn_of_keys_for_nodes(sources)
    _verify_time_limits(given.get("node_timeout"), on_nodes)


def _verify(given: dict[str, Any]) -> None:
    if "image" not in given:
        raise UsageError("name the gpuvalidate image that the nodes can pull, with --image or GPUVALIDATE_IMAGE")
    for name in ("parallel", "max-failed"):
        if given.get(field_of(name)) == 0:
            raise UsageError(f"--{name} must not be 0")
    for name in ("nodes", "selector"):
        if name in given and not given[name]:  # an empty variable in a script must not mean the whole fleet
            raise UsageError(f"--{name} must not be empty")


def _verify_time_limits(node_timeout: float | None, on_nodes: dict[str, Any]) -> None:
    """Raise UsageError for a limit that would cut the load test short."""
    needed = _time_for(on_nodes.get("load_test", 0))
    for flag, limit in {"--node-timeout": node_timeout, "--timeout": on_nodes.get("timeout")}.items():
        if limit and limit < needed:
            raise UsageError(f"{flag} is too short for --load-test, which needs {needed:g} s")


def _time_for(load_test: float) -> float:
    if not load_test:
        return 0.0
    return load_test + LOAD_TEST_MARGIN


def _node_options(node_arguments: list[str]) -> dict[str, Any]:
    """Return the options after `--`, by field name."""
    parser = Parser("gpuvalidate", "", add_help=False)
    parser.add_options(table.RUN)
    try:
        flags = parser.parse_args(node_arguments)
        for option in table.RUN.values():
            if option.not_in_a_job and getattr(flags, option.field) is not None:
                raise UsageError(f"{option.flag} is not for a node's run")
        return Sources(flags, environ={}, with_config=False).read(table.RUN)
    except UsageError as error:
        raise UsageError(f"after --: {error}") from None


def _warn_of_keys_for_nodes(sources: Sources) -> None:
    """Say so if the config holds keys such as expect-gpus, because a pass does not prove them."""
    only_for_nodes = table.RUN.keys() - table.of("cluster").keys()
    if unsent := sorted(only_for_nodes & sources.config.values.keys()):
        log.warning(
            "the nodes do not get these keys of %s: %s; give them after -- or with --config-map",
            sources.config.path,
            ", ".join(unsent),
        )


def _job_settings(api: Api, settings: FleetSettings, node_arguments: list[str]) -> tuple[JobSettings, str]:
    """Return each node's Job, and why --config-map could not be read, if so. Raises ApiError."""
    namespace = settings.namespace or api.namespace or "default"
    on_nodes = _node_options(node_arguments)
    refusal = ""
    if settings.config_map and "load_test" not in on_nodes:
        try:
            on_nodes["load_test"] = load_test_in(api, namespace, settings.config_map)
        except ApiError as error:
            if error.status != FORBIDDEN:
                raise
            refusal = str(error)
        try:
            _verify_time_limits(settings.node_timeout, on_nodes)
        except UsageError as error:  # the nodes' other options may leave the test out
            log.warning("--config-map asks for a load test: %s", error)
    load_test = on_nodes.get("load_test", 0)
    job = JobSettings(
        image=settings.image,
        namespace=namespace,
        service_account=settings.service_account,
        config_map=settings.config_map,
        state_dir=settings.state_dir,
        seconds=settings.node_timeout or NODE_TIMEOUT + on_nodes.get("wait", 0) + _time_for(load_test),
        options=tuple(node_arguments),
        has_load_test=bool(load_test),
    )
    return job, refusal


def _gating(sources: Sources) -> GatingSettings:
    """A dry run is there to say what --taint would do, so it implies that option. One run outlasts no grace."""
    gating = sources.settings(GatingSettings, "cluster")
    if sources.settings(FleetSettings, "cluster").dry_run:
        return replace(gating, taint=True, taint_grace=0)
    return gating


def _gate(api: Api, sources: Sources, schedule: Schedule, dry_run: bool) -> tuple[Gate, str]:
    """Return the gate and, in a dry run, why a real one would refuse --taint. Raises ApiError and UsageError."""
    gating = _gating(sources)
    if dry_run:
        gate = make_gate(gating, DryRunApi(api, schedule.nodes))
        return gate, gate.tolerations.refusal(TAINT)
    gate = make_gate(gating, api)
    if gate.taint and (refusal := gate.tolerations.refusal(TAINT)):
        raise UsageError(f"--taint: {refusal}")
    return gate, ""


def _selection(settings: FleetSettings, expect_driver: str | None) -> Selection:
    return Selection(
        selector=settings.selector,
        names=settings.nodes,
        expect_driver=expect_driver,
        expect_nodes=settings.expect_nodes,
        wait=settings.wait,
        max_failed=settings.max_failed,
        leave_out=settings.leave_out,
    )


def _run_jobs(api: Api, sources: Sources, node_arguments: list[str]) -> Fleet:
    settings, of_nodes = sources.settings(FleetSettings, "cluster"), sources.settings(Settings, "cluster")
    baseline = read_baseline(settings.baseline)
    schedule = Schedule(_selection(settings, of_nodes.expect_driver))
    gate, refusal_of_taint = _gate(api, sources, schedule, settings.dry_run)
    job, refusal_of_config = _job_settings(api, settings, node_arguments)
    run = FleetRun(api, schedule, job, settings.parallel, gate)
    progress = FleetProgress()
    try:
        reports = run.run(progress.show, progress.announce)
    finally:
        progress.clear()
    if refusal_of_config and any(report.seen.load_test for report in reports):
        log.warning("new pods were not kept off the load test that --config-map asks for: %s", refusal_of_config)
    _warn_of_no_history(settings.state_dir, reports)
    left_out = schedule.left_out
    if left_out and not reports:
        run.problems.append("Every node was left out")
    found = len(reports) + len(left_out)
    fleet = summarize(
        reports,
        run.problems,
        settings.expect_nodes,
        expect_driver=of_nodes.expect_driver,
        distinct=found,
        strict=of_nodes.strict,
        baseline=baseline,
        since=_node_options(node_arguments).get("since", 0.0),
        tolerate=settings.tolerate,
        max_failed=settings.max_failed,
    )
    fleet.gating, fleet.dry_run = run.gate.summary(), run.gate.dry_run()
    if refusal_of_taint:  # it must be said also if no node failed
        fleet.gating[f"a real run with --taint would not start, because {refusal_of_taint}"] = []
    for name in sorted(left_out, key=natural):
        fleet.left_out.setdefault(left_out[name], []).append(name)
    return fleet


def _warn_of_no_history(state_dir: str, reports: list[Report]) -> None:
    """A node may keep none. But if a directory was named and no node has one there, the name is probably wrong."""
    validated = [report for report in reports if report.checks]
    if state_dir != FleetSettings().state_dir and validated and not any(report.seen.history for report in validated):
        log.warning("--state-dir: no node has a history in %s that could be used", state_dir)
