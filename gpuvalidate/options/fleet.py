"""The options of `cluster` and `merge`. Each field declares one: see api/option.py."""

from typing import Annotated

from msgspec import Struct

from gpuvalidate.api.option import Option
from gpuvalidate.api.values import (
    count,
    duration,
    matching,
    node_path,
    number_or_share,
    one_of,
    path,
    several,
    text,
    time_limit,
)

_object_name = matching(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", "gpuvalidate or gpu-7")
_node_names = several(lambda word: _object_name(word.lower().removeprefix("node/")))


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
            also=("ungate", "status"),
        ),
    ] = ""
    nodes: Annotated[tuple[str, ...], Option("these nodes", "A,..", _node_names, also=("ungate", "status"))] = ()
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
    state_dir: Annotated[
        str,
        Option(
            "where a watcher keeps its history on each node",
            "DIR",
            node_path,
            details="Each Job reads that history if its node has one, and never changes it.",
        ),
    ] = "/var/lib/gpuvalidate"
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
    tolerate: Annotated[
        str,
        Option(
            "pass although this many nodes, or this share of them, fail or are undecided",
            "N|P%",
            number_or_share,
            details="They are still listed and gated. A share is of the nodes in the report, and is rounded down."
            " Nothing is tolerated if no node passed, if --expect-nodes is not met, if --max-failed is reached, or if"
            " the run itself had a problem.",
            default="none",
            also=("merge",),
        ),
    ] = ""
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

    dry_run: Annotated[
        bool,
        Option(
            "validate, and say which nodes --taint would close or reopen; mark none",
            details="It writes no taint, condition, annotation or event, and needs no right to patch a Node. It must"
            " be able to list DaemonSets. Beyond --max-tainted, which nodes are spared depends on whose reports come"
            " last. It gives no cause --taint-grace. The exit status is that of the validation.",
            heading="gating",
        ),
    ] = False
