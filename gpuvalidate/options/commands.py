"""The options that are no part of a node's run, and so not in Settings. Each field declares one: see api/option.py."""

from typing import Annotated

from msgspec import Struct

from gpuvalidate.api import values
from gpuvalidate.api.option import Option
from gpuvalidate.api.values import duration, name, several, time_limit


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
            values.number_or_share,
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
    hold_timeout: Annotated[
        float,
        Option(
            "with --taint: a node that joined with a hold has failed if it has not passed after this long",
            "DURATION",
            duration,
            details="0 turns that off.",
        ),
    ] = 1800.0
    request_repairs: Annotated[
        bool,
        Option("with --publish and --taint: set the conditions GPURebootNeeded and GPUServiceNeeded on tainted nodes"),
    ] = False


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
