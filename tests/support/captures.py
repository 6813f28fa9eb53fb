"""Make, open and replay captures."""

import gzip
import json

from tests.support.command import run_main, validate


def capture(node, path, *args):
    """Capture a simulated node. Gives the path."""
    outcome = run_main("capture", path, "--host-root", node.root, *args)
    assert outcome.status == 0, outcome
    return path


def replay(path, *args):
    return validate(None, "--replay", path, *args)


def content(path):
    return json.loads(gzip.decompress(path.read_bytes()))


def save(path, changed):
    path.write_bytes(gzip.compress(json.dumps(changed).encode()))
    return path


def findings(report):
    """All of a JSON report that does not depend on when or how it was made."""
    kept = {key: value for key, value in report.items() if key not in ("started", "seconds", "replayed", "source")}
    return kept | {"checks": [check | {"seconds": 0} for check in report["checks"]]}
