"""A fleet's JSON report. That of thousands of nodes is too large to hold, so it is made as it is written."""

import json
from collections.abc import Iterator

import msgspec

from gpuvalidate.fleet.summary import Fleet
from gpuvalidate.writers.signature import AFTER_THE_JSON, Signature

SIGNATURE = Signature("a fleet's JSON report", ('{ "schema": 9, "kind": "fleet", "verdict": "',), AFTER_THE_JSON)


def render(fleet: Fleet) -> Iterator[str]:
    """The summary indented, and then each node's report on one line."""
    summary = msgspec.to_builtins(msgspec.structs.replace(fleet, nodes=[]))
    del summary["nodes"]
    yield json.dumps(summary, indent=2).removesuffix("\n}") + ',\n  "nodes": ['
    separator = ""
    for report in fleet.nodes:
        yield f"{separator}\n    {json.dumps(msgspec.to_builtins(report))}"
        separator = ","
    yield "\n  ]\n}\n"
