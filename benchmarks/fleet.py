"""`gpuvalidate cluster` on simulated Node objects in the real test cluster: python -m benchmarks.fleet

The API server, etcd, the Job controller and the garbage collector are real. One stand-in plays every kubelet: it
ends each pod at once, and serves a real run's report as its log. Needs root. Exits 1 if a target is missed.
"""

import argparse
import json
import math
import os
import queue
import re
import shutil
import signal
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from gpuvalidate.cluster.fleet_run import PARALLEL
from gpuvalidate.cluster.job import JobSettings, node_job
from gpuvalidate.kube.api import JOBS, NODES, PODS, Api, Request
from gpuvalidate.kube.watching import follow
from tests.e2e.kube import Cluster, wait_for
from tests.support.command import COMMAND, validate
from tests.support.node import Node

NAMESPACE, NODE_ADDRESS, BROKEN_EVERY = "default", "10.88.0.1", 20
MOST_CALLS, MOST_MEGABYTES, MOST_SECONDS = 10, 300, 60
# Without the controller that would find the simulated nodes dead, and without the default of 20 calls a second.
CONTROLLERS = ["--controllers=job,garbagecollector", "--kube-api-qps=1000", "--kube-api-burst=1000"]


def node_object(name: str, port: int) -> dict:
    """About as large as a real GPU node's, with its many labels and images."""
    labels = {f"feature.node.kubernetes.io/cpu-cpuid.FLAG{number}": "true" for number in range(100)}
    images = [{"names": [f"example.com/team/image-{n}@sha256:{n:064x}"], "sizeBytes": 1 << 30} for n in range(50)]
    status = {
        "capacity": {"nvidia.com/gpu": "8"},
        "conditions": [{"type": "Ready", "status": "True"}],
        "addresses": [{"type": "InternalIP", "address": NODE_ADDRESS}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
        "images": images,
        "nodeInfo": {"bootID": f"boot-of-{name}"},
    }
    return {"metadata": {"name": name, "labels": labels}, "status": status}


class Kubelets:
    def __init__(self, api: Api, folder: Path) -> None:
        self.api, self.logs, self.ended = api, {}, 0
        self.awaited: dict[str, queue.Queue] = {}  # by a Job's name; its pod's name is put there as it ends
        self.reports = [(folder / f"{name}.json").read_bytes() for name in ("healthy", "broken")]
        logs = self.logs

        class Handler(BaseHTTPRequestHandler):
            protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

            def do_GET(self) -> None:
                self.send_response(200)
                self.send_header("Content-Length", str(len(log := logs[self.path.split("/")[3]])))
                self.end_headers()
                self.wfile.write(log)

            def log_message(self, *_: object) -> None:
                pass

        self.server, pki = ThreadingHTTPServer((NODE_ADDRESS, 0), Handler), Cluster().kubeconfig.with_name("pki")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(pki / "apiserver.crt", pki / "apiserver.key")
        self.server.socket = context.wrap_socket(self.server.socket, server_side=True)
        self.server.handle_error = lambda *_: None
        for target in (self.server.serve_forever, self._follow):
            threading.Thread(target=target, daemon=True).start()

    def _follow(self) -> None:
        with ThreadPoolExecutor(8) as pool:
            for change in follow(self.api, PODS.within(NAMESPACE)):
                if change.kind == "seen" and change.name not in self.logs:
                    code = int(int(change.object["spec"]["nodeName"].partition("-")[2]) % BROKEN_EVERY == 0)
                    self.logs[change.name] = self.reports[code]
                    pool.submit(self._end, change.name, code)

    def _end(self, pod: str, code: int) -> None:
        container = {"name": "gpuvalidate", "state": {"terminated": {"exitCode": code}}}
        status = {"phase": "Failed" if code else "Succeeded", "containerStatuses": [container]}
        self.api.patch(PODS.within(NAMESPACE), pod, {"status": status}, "status")
        self.ended += 1
        if waiter := self.awaited.pop(pod.rpartition("-")[0], None):
            waiter.put(pod)


def restart(program: str, *more: str) -> None:
    """Kill one of the cluster's daemons and start it again. This /proc shows only the cluster's processes."""
    assert os.environ.get("CLUSTER_INSIDE")
    home = next(path.parent for path in Path("/proc").glob("[0-9]*/comm") if path.read_text().strip() == program[:15])
    argv, folder = (home / "cmdline").read_text().split("\0")[:-1], (home / "cwd").resolve()
    os.kill(int(home.name), signal.SIGKILL)
    time.sleep(3)
    subprocess.Popen([*argv, *more], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def bare_jobs(count: int, api: Api, kubelets: Kubelets) -> float:
    """The seconds that the cluster itself needs: the same Jobs and logs, as many at a time, and nothing else."""
    jobs, settings = JOBS.within(NAMESPACE), JobSettings(image="none", namespace=NAMESPACE)

    def visit(number: int) -> None:
        ended = kubelets.awaited[name := f"bare-{number}"] = queue.Queue()
        api.create(jobs, node_job(settings, "bare", name, f"gpu-{number}", []))
        api.send(Request("get", PODS.within(NAMESPACE), ended.get(timeout=300), "log"))
        api.delete(jobs, name)

    start = time.perf_counter()
    with ThreadPoolExecutor(PARALLEL) as pool:
        list(pool.map(visit, range(1, count + 1)))
    seconds = time.perf_counter() - start
    print(f"bare Jobs: {seconds:.0f} s at load {os.getloadavg()[0]:.1f}", flush=True)
    return seconds


def measure(title: str, count: int, folder: Path, api: Api, baseline: float) -> bool:
    outputs = [f"--{kind}={folder / kind}" for kind in ("json", "junit-xml", "html")]
    command = [COMMAND, "cluster", "--image=none", "--publish", "--taint", "--log-level=info", *outputs]
    timed = [shutil.which("time") or sys.exit("this needs GNU time"), "-f%M %U %S %e", "-o", folder / "cost"]
    done = subprocess.run([*timed, *command], capture_output=True, text=True)
    kilobytes, user, system, wall = map(float, (folder / "cost").read_text().splitlines()[-1].split())
    calls = int(re.findall(r"(\d+) API calls", done.stderr)[0]) / count
    fleet = json.loads((folder / "json").read_text())
    passed = sum(node["verdict"] == "pass" for node in fleet["nodes"])
    right = len(fleet["nodes"]) == count and passed == count - count // BROKEN_EVERY and len(fleet["causes"]) == 1
    wait_for(lambda: not list(api.list(JOBS.within(NAMESPACE))), "Jobs are left", 10)
    print(
        f"{title}: {calls:.1f} API calls a node, {kilobytes / 1000:.0f} MB, {user + system:.1f} s of CPU,"
        f" {wall:.0f} s in all at load {os.getloadavg()[0]:.1f}; {passed} of {count} passed",
        flush=True,
    )
    if not right or fleet["problems"]:
        print(f"WRONG\n{done.stdout}{done.stderr[-2000:]}")
        return False
    return (
        calls <= MOST_CALLS
        and kilobytes / 1000 <= MOST_MEGABYTES
        and max(user + system, wall - baseline) <= MOST_SECONDS
    )


def inside(count: int, folder: Path) -> int:
    restart("kube-controller-manager", *CONTROLLERS)
    with Api(retry_seconds=180) as api:
        kubelets = Kubelets(api, folder)
        api.delete(NODES, Cluster.node)
        with ThreadPoolExecutor(8) as pool:
            objects = (node_object(f"gpu-{n}", kubelets.server.server_port) for n in range(1, count + 1))
            list(pool.map(lambda node: api.create(NODES, node), objects))
        baseline = bare_jobs(count, api, kubelets)
        met = measure("first run", count, folder, api, baseline)

        def restart_halfway() -> None:
            wait_for(lambda: kubelets.ended >= count * 2.5, "the second run did not get halfway", 900)
            restart("kube-apiserver")

        with ThreadPoolExecutor(1) as pool:
            restarted = pool.submit(restart_halfway)
            met &= measure("API server killed halfway", count, folder, api, math.inf)
            restarted.result()
    return int(not met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    arguments, cluster = parser.parse_args(), Cluster(os.environ.setdefault("CLUSTER_NAME", "benchmark"))
    if arguments.inside:
        os._exit(inside(arguments.nodes, arguments.inside))  # the watch never ends by itself
    if reason := cluster.missing():
        sys.exit(reason)
    with tempfile.TemporaryDirectory() as folder:
        node = Node(Path(folder, "node")).healthy(gpus=8)
        for name, options in {"healthy": [], "broken": ["--expect-gpus=9"]}.items():
            report = validate(node, "-m", "not workload", *options).report
            Path(folder, f"{name}.json").write_text(json.dumps(report, indent=2))
        print(f"{arguments.nodes} nodes, each with a report of {len(report['checks'])} checks", flush=True)
        try:
            cluster.script("up")
            own = ["-m", "benchmarks.fleet", "--nodes", arguments.nodes, "--inside", folder]
            return subprocess.run(cluster.command("exec", sys.executable, *own)).returncode
        finally:
            cluster.script("down")


if __name__ == "__main__":
    sys.exit(main())
