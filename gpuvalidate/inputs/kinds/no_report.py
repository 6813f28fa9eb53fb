"""An empty file, or a host's lines in which nothing else is found. In a fleet, such a node must not go unnoticed."""

import os
from collections.abc import Iterator

from gpuvalidate.fleet import codes
from gpuvalidate.inputs.kind import Kind, Shows
from gpuvalidate.inputs.reading import HEAD, Input
from gpuvalidate.report.model import Report
from gpuvalidate.text import decode, shortened

FIX = "Run gpuvalidate on that node, and read its stderr"


def _recognize(given: Input) -> bool:
    if given.host:
        return b'"schema":' not in given.data  # a damaged report is refused
    return not given.data or given.data.isspace()


def _open(given: Input) -> Iterator[Report]:
    data = given.whole()
    if given.host:
        lines = [line.strip() for line in decode(data[-HEAD:]).splitlines() if line.strip()]
        evidence = [f"{given.name}: {shortened(line)}" for line in lines[-3:] or ["no output"]]
        yield codes.failure(given.host, codes.NO_REPORT, "The node gave no report", evidence, FIX)
    else:
        node = os.path.splitext(os.path.basename(given.name))[0]
        yield codes.failure(node, codes.NO_REPORT, "The node's report is empty", [f"{given.name} is empty"], FIX)


KIND = Kind(name="empty", shows=Shows.FLEET, recognize=_recognize, open=_open, order=100, offered=False)
