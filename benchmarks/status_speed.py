"""`gpuvalidate status` on 5,000 simulated Node objects in the real test cluster: python -m benchmarks.status_speed

The API server and etcd are real. The gate itself marks one node of each kind, and the others are copies. Needs root.
Exits 1 if the target is missed, or a node is shown in the wrong state.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.fleet import CONTROLLERS, node_object, restart
from gpuvalidate.gate.kubernetes.gating import Gate
from gpuvalidate.kube.api import NODES, PAGE_SIZE, Api, Request
from gpuvalidate.kube.events import timestamp
from tests.e2e.kube import Cluster
from tests.support.command import COMMAND
from tests.support.gpu_reports import run_on

BROKEN_EVERY, MOST_SECONDS = 12, 10
KUBELET_CONDITIONS = ("MemoryPressure", "DiskPressure", "PIDPressure", "NetworkUnavailable")


def marked_node(api: Api, name: str, **faults: list[int]) -> dict:
    """Return a Node as the API server keeps it after the gate has marked it, with its managedFields."""
    node = node_object(name, port=10250)
    node["metadata"]["annotations"] = {"nfd.node.kubernetes.io/feature-labels": ",".join(node["metadata"]["labels"])}
    for image in node["status"]["images"]:  # the kubelet lists each by its digest and by its tag
        image["names"].append(image["names"][0].partition("@")[0] + ":v1.2.3")
    times = {"lastHeartbeatTime": timestamp(), "lastTransitionTime": timestamp()}
    for kind in KUBELET_CONDITIONS:
        condition = {"type": kind, "status": "False", "reason": f"KubeletHasNo{kind}", "message": f"no {kind}"}
        node["status"]["conditions"].append(condition | times)
    api.create(NODES, node)
    marked = Gate(api, publish=True, taint=True, cap="100%").apply(run_on(name, **faults)).node
    api.delete(NODES, name)
    return marked


def add_nodes(api: Api, count: int) -> Counter:
    """Return how many nodes there now are in each state."""
    models = {"passed": marked_node(api, "sound"), "closed": marked_node(api, "broken", wrong=[0])}
    states = ["passed"] * count
    states[::BROKEN_EVERY] = ["closed"] * len(states[::BROKEN_EVERY])

    def add(number: int) -> None:
        model = models[states[number]]
        kept = {key: model["metadata"][key] for key in ("labels", "annotations", "managedFields")}
        api.create(NODES, model | {"metadata": {"name": f"gpu-{number}", **kept}})

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, range(count)))
    return Counter(states)


def measure(folder: str) -> tuple[float, float, float]:
    """Return the wall time, our CPU time and our peak memory in MB."""
    timed = [shutil.which("time") or sys.exit("this needs GNU time"), "-f%M %U %S %e", "-o", f"{folder}/cost"]
    subprocess.run([*timed, COMMAND, "status", f"--json={folder}/status.json"], stdout=subprocess.DEVNULL)
    kilobytes, user, system, wall = map(float, Path(folder, "cost").read_text().splitlines()[-1].split())
    print(f"{wall:.1f} s, {user + system:.1f} s of CPU, at load {os.getloadavg()[0]:.1f}", flush=True)
    return wall, user + system, kilobytes / 1000


def inside(count: int, runs: int) -> int:
    restart("kube-controller-manager", *CONTROLLERS)
    with Api(retry_seconds=180) as api:
        api.delete(NODES, Cluster.node)
        expected = add_nodes(api, count)
        page = api.send(Request("list", NODES, query={"limit": PAGE_SIZE}))
    size = len(page.data) / min(count, PAGE_SIZE)
    packing = page.headers.get("Content-Encoding", "plain")
    print(f"{count} nodes of {size / 1000:.0f} kB each, sent as {packing}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        wall, cpu, megabytes = map(statistics.median, zip(*(measure(folder) for _ in range(runs)), strict=True))
        status = json.loads(Path(folder, "status.json").read_text())
    print(f"median of {runs}: {wall:.1f} s, {cpu:.1f} s of our CPU, {megabytes:.0f} MB; {status['counts']}")
    if status["counts"] != expected or status["problems"]:
        print(f"WRONG: expected {expected}, {status['problems']}")
        return 1
    return int(wall > MOST_SECONDS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        return inside(arguments.nodes, arguments.runs)
    cluster = Cluster(os.environ.setdefault("CLUSTER_NAME", "benchmark"))
    if reason := cluster.missing():
        sys.exit(reason)
    try:
        cluster.script("up")
        own = ["-m", "benchmarks.status_speed", *sys.argv[1:], "--inside"]
        return subprocess.run(cluster.command("exec", sys.executable, *own)).returncode
    finally:
        cluster.script("down")


if __name__ == "__main__":
    sys.exit(main())
