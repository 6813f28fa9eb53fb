"""Time and memory of merging a large fleet to JSON and HTML: python -m benchmarks.merge_speed [NODES]

Each node's report is that of the demo's healthy node, with eight adapters and 50 made-up measurements of 1 % noise.
One GPU is 15 % slow, and must be the only outlier. A second run judges that node with the first run's JSON as its
baseline. The targets are 30 s and 500 MB for 5,000 nodes. Time is CPU time, so other load counts for little.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from gpuvalidate.commands.demo import capture_path
from gpuvalidate.inputs.replay import open_replay
from gpuvalidate.writers.json import render
from tests.support.command import COMMAND
from tests.support.measured import adapter

NODES = 5000
MOST_SECONDS, MOST_MEGABYTES = 30, 500
OF_EACH_GPU = ("memory-bandwidth", "host-to-device", "device-to-host", "peer-copy", "fp32", "tensor-fp16")
OF_THE_NODE = ("all-reduce", "all-reduce-rdma")
STRAGGLER = "gpu-0"


def write_reports(directory: Path, count: int) -> None:
    report = json.loads(render(open_replay(capture_path("healthy")).capture.report))
    inventory = report["inventory"]
    inventory["adapters"] = [adapter(index) for index in range(8)]
    topics = [(name, f"gpu {gpu['address']}") for gpu in inventory["gpus"] for name in OF_EACH_GPU]
    topics += [(name, "node") for name in OF_THE_NODE]
    chance = random.Random(0)
    for number in range(count):
        report["node"] = f"gpu-{number}"
        for gpu in inventory["gpus"]:
            gpu["uuid"] = f"GPU-{uuid.UUID(int=chance.getrandbits(128))}"
        inventory["workload_uuids"] = [gpu["uuid"] for gpu in inventory["gpus"]]
        for check in report["checks"]:
            check["seconds"] = round(chance.random() / 10, 3)
        report["measurements"] = [
            {"name": name, "subject": subject, "value": round(chance.gauss(100, 1), 2), "unit": "GB/s"}
            for name, subject in topics
        ]
        if report["node"] == STRAGGLER:
            report["measurements"][0]["value"] *= 0.85
        (directory / f"{report['node']}.json").write_text(json.dumps(report, indent=2))


def measure(title: str, *arguments: str | Path) -> bool:
    """Run merge and print its figures. Return whether it met the targets and found just the straggler."""
    started = time.monotonic()
    with subprocess.Popen([COMMAND, "merge", *arguments], stdout=subprocess.PIPE, text=True) as process:
        text = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds, megabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6
    is_right = status == 0 and text.count(", where ") == text.count(f"| {STRAGGLER}, gpu ") == 1
    print(f"{title}: {seconds:.1f} s of CPU, {time.monotonic() - started:.1f} s in all, {megabytes:.0f} MB")
    if not is_right:
        print(f"the straggler is not the only outlier:\n{text}")
    return is_right and seconds < MOST_SECONDS and megabytes < MOST_MEGABYTES


def main() -> int:
    count = NODES
    if len(sys.argv) > 1:
        count = int(sys.argv[1])
    with tempfile.TemporaryDirectory() as name:
        reports, fleet, page = Path(name, "reports"), Path(name, "fleet.json"), Path(name, "fleet.html")
        reports.mkdir()
        write_reports(reports, count)
        met = measure(f"{count} nodes", reports, "--json", fleet, "--html", page)
        print(f"JSON of {fleet.stat().st_size / 1e6:.0f} MB, HTML of {page.stat().st_size / 1e6:.1f} MB")
        met &= measure("one node against that baseline", reports / f"{STRAGGLER}.json", "--baseline", fleet)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
