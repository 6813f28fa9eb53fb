"""The baseline that the recipes for new nodes take."""

import json

from tests.support.command import run_main, validate
from tests.support.load import ONE_ROUND

SHORT_LOAD_TEST = f"GPUVALIDATE_LOAD_TEST={ONE_ROUND[1]}"


def write_baseline(node, path):
    """Write the report of a load test on four nodes like this one."""
    report = validate(node, *ONE_ROUND).report
    nodes = path.with_suffix(".nodes")
    nodes.write_text("".join(json.dumps(report | {"node": f"old-{number}"}) + "\n" for number in range(4)))
    merged = run_main("merge", nodes, "--json", path)
    assert merged.status == 0, merged
