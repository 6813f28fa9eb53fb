"""A node's JSON report."""

from gpuvalidate.inputs.kind import Kind, Shows
from gpuvalidate.writers.json import report_from

KIND = Kind(
    name="a JSON report",
    shows=Shows.REPORT,
    marks=(b'"schema":',),
    recognize=lambda given: isinstance(given.json.get("schema"), int) and given.json.get("kind") != "fleet",
    open=lambda given: [report_from(given.json, given.name)],
    order=40,
)
