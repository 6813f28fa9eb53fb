"""The options that are no part of a node's run, and so not in Settings. Each field declares one: see api/option.py."""

from typing import Annotated

from msgspec import Struct

from gpuvalidate.api import values
from gpuvalidate.api.option import Option
from gpuvalidate.api.values import count, duration, matching, name, one_of, path, several, text, time_limit

_object_name = matching(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", "gpuvalidate or gpu-7")
_node_names = several(lambda word: _object_name(word.lower().removeprefix("node/")))


class CaptureSettings(Struct, frozen=True, kw_only=True):
    anonymize: Annotated[bool, Option("replace host names, UUIDs and serial numbers", heading="capturing")] = False


class DiffSettings(Struct, frozen=True, kw_only=True):
    all: Annotated[
        bool,
        Option(
            "shorten nothing, and also compare times, ids and readings",
            details="Without it, a section has at most 40 lines, and these are left out: times, process ids, UUIDs,"
            " file sizes, readings such as temperatures and counters, and a measurement that changed by less"
            " than 5 %.",
            heading="what to show",
        ),
    ] = False


class GatingSettings(Struct, frozen=True, kw_only=True):
    publish: Annotated[
        bool, Option("set the node condition GPUValidated, with an event for each change", heading="gating")
    ] = False
    taint: Annotated[
        bool, Option("add the taint gpuvalidate.io/failed on a failure, and remove it once it is proven healed")
    ] = False
    max_tainted: Annotated[
        str,
        Option(
            "taint at most this many GPU nodes, or this share of them; a share allows at least one",
            "N|P%",
            matching(r"[0-9]{1,6}|(100|[0-9]{1,2})%", "5 or 10%"),
        ),
    ] = "10%"
    taint_on: Annotated[
        tuple[str, ...],
        Option(
            "only these codes, validators or patterns taint",
            "CODE,..",
            several(name),
            details="A pattern looks like health.ecc*.",
            default="all",
        ),
    ] = ()
    taint_grace: Annotated[float, Option("a cause that can heal taints only after this long", "DURATION", duration)] = (
        300.0
    )


class WatchSettings(Struct, frozen=True, kw_only=True):
    interval: Annotated[
        float,
        Option(
            "the longest pause between runs",
            "DURATION",
            time_limit,
            details="A change of the driver starts a run after 2 s.",
            heading="watching",
        ),
    ] = 60.0
    listen: Annotated[
        tuple[str, int],
        Option(
            "where to serve the metrics; no HOST is every address",
            "HOST:PORT",
            values.address,
            default="127.0.0.1:9405",
        ),
    ] = ("127.0.0.1", 9405)
    workload: Annotated[
        bool,
        Option(
            "also run the checks that take a CUDA context or start a pod",
            details="--require-workload, or a -m that names workload, also turns them on.",
        ),
    ] = False

    hold: Annotated[
        bool,
        Option(
            "with --taint: keep new pods off after an upgrade or a reboot, until a kernel has passed", heading="gating"
        ),
    ] = False


class FleetSettings(Struct, frozen=True, kw_only=True):
    """The options of `cluster`. `merge` and `ungate` take some of them."""

    selector: Annotated[
        str,
        Option(
            "the nodes with these labels",
            "LABELS",
            text,
            details="Without --selector or --nodes, `cluster` takes each node with a GPU resource (even at 0), a GPU"
            " label or a GPU taint.",
            heading="which nodes",
            also=("ungate",),
        ),
    ] = ""
    nodes: Annotated[tuple[str, ...], Option("these nodes", "A,..", _node_names, also=("ungate",))] = ()
    leave_out: Annotated[
        tuple[str, ...],
        Option(
            "list such nodes, and do not validate them",
            "cordoned,not-ready",
            several(one_of("cordoned", "not-ready", notready="not-ready")),
            details="Such a node counts towards --expect-nodes, and is validated after all if it comes back before"
            " the run ends. A node whose driver upgrade is under way or has failed is never left out,"
            " although the upgrade cordons it.",
        ),
    ] = ()

    image: Annotated[
        str,
        Option(
            "a gpuvalidate image that the nodes can pull; required",
            "IMAGE",
            matching(r"\S+", "example.com/gpuvalidate:1"),
            heading="the Job on each node",
        ),
    ] = ""
    namespace: Annotated[
        str | None,
        Option("the Jobs' namespace; it must allow privileged pods", "NAME", _object_name, default="the context's"),
    ] = None
    service_account: Annotated[
        str | None,
        Option(
            "the pods' account; turns on the checks that ask the API",
            "NAME",
            _object_name,
            details="Without one, the pods get no token.",
        ),
    ] = None
    config_map: Annotated[
        str | None,
        Option(
            "its key config.yaml is the config of each node's run",
            "NAME",
            _object_name,
            details="To find a load-test in it, `cluster` needs the right to get it. Without that right it warns,"
            " and the test runs with its node open and no extra time.",
        ),
    ] = None
    parallel: Annotated[
        int | None,
        Option(
            "nodes at a time",
            "N",
            count,
            default="50; under a load test a tenth of the nodes, unless they are cordoned",
        ),
    ] = None
    node_timeout: Annotated[
        float,
        Option(
            "limit for one node, with the image pull",
            "DURATION",
            time_limit,
            default="15m plus the node's --wait and load test",
        ),
    ] = 0.0

    expect_nodes: Annotated[
        int, Option("fewer nodes than this fail the run", "N", count, heading="what must hold", also=("merge",))
    ] = 0
    baseline: Annotated[
        str | None,
        Option(
            "an earlier fleet's JSON report, to compare the nodes with",
            "FILE",
            path,
            details="Its nodes are only peers: they are not judged or listed. It needs four like nodes, and is never"
            " overwritten.",
            also=("merge",),
            reads_file=True,
        ),
    ] = None
    max_failed: Annotated[
        int,
        Option(
            "stop once this many nodes have failed",
            "N",
            count,
            details="The nodes that are not done are undecided. With --expect-driver, a node that turns"
            " upgrade-failed during the run counts at once.",
            default="never",
        ),
    ] = 0
    wait: Annotated[
        float,
        Option(
            "wait this long for nodes to join, be Ready and be upgraded",
            "DURATION",
            duration,
            details="Each node's own run also waits, for up to 2 minutes.",
            default="0",
        ),
    ] = 0.0


class UngateSettings(Struct, frozen=True, kw_only=True):
    all: Annotated[
        bool,
        Option(
            "every node", details="Only a flag chooses the nodes, never a variable or a config.", heading="which nodes"
        ),
    ] = False
    only_passes: Annotated[
        bool, Option("remove only the condition, and only where it is True", heading="what to remove")
    ] = False
