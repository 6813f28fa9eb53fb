"""The JSON of `status`: every node, in the order of the table."""

import json

import msgspec

from gpuvalidate.fleet.status import FleetStatus
from gpuvalidate.writers.signature import AFTER_THE_JSON, Signature

SIGNATURE = Signature("a fleet's status", ('{ "schema": 9, "kind": "status", "verdict": "',), AFTER_THE_JSON)


def render(status: FleetStatus) -> str:
    content = {
        "schema": 1,
        "kind": "status",
        "verdict": status.verdict,
        "time": status.time,
        "counts": status.counts,
        "warnings": status.warnings,
        "problems": status.problems,
        "nodes": [node for alike in status.like_nodes() for node in alike],
    }
    return json.dumps(msgspec.to_builtins(content), indent=2) + "\n"
