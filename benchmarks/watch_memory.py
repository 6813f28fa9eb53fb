"""Does the memory of `gpuvalidate watch` stay flat? Run as: python -m benchmarks.watch_memory [--runs N] [--full]

The real command runs with --publish --taint --textfile against the tests' API server, and is scraped throughout.
A run's checks happen in a forked process whose memory ends with it, and they take nearly all of the time. So by default
that process only sends the events of two real runs again (a healthy and a broken simulated node, five runs of each in
turn, with the summaries numbered so that no text repeats). With --full every run validates the healthy node afresh.
"""

import argparse
import itertools
import os
import sys
import tempfile
import time
from pathlib import Path

from gpuvalidate import cli
from gpuvalidate.api.settings import Settings
from gpuvalidate.node.access.child import Child
from gpuvalidate.run.engine import pytest_run
from gpuvalidate.run.plan import Answered, Event, Plan
from gpuvalidate.run.supervisor import Supervisor
from tests.support.apiserver import ApiServer, gpu_node
from tests.support.daemons import Daemon
from tests.support.node import Node

MOST_GROWTH_KIB = 1024


def watch_with_recorded_runs(healthy, broken, arguments):
    def record(root):
        events = []
        pytest_run.run(Plan(Settings(host_root=root, markers="not workload"), supervised=True), events.append)
        return events

    recordings = [Child(lambda root=root: record(root), 300).result(list[Event]) for root in (healthy, broken)]
    validate, numbers = Supervisor.validate, itertools.count()

    def numbered(supervisor):
        number = next(numbers)

        def resend(_, send):
            for event in recordings[number // 5 % 2]:
                for raised in event.outcome.raised if isinstance(event, Answered) else ():
                    raised.finding.summary += f" ({number})"
                send(event)

        pytest_run.run = resend
        return validate(supervisor)

    Supervisor.validate = numbered
    cli.leave(cli.main(arguments))


def usage(pid):
    """Anonymous resident KiB and open files. The least of a few looks, since a run's pipes come and go.

    Mapped files are left out: the kernel drops their pages at will, which could hide growth.
    """
    looks = []
    for _ in range(10):
        status = Path(f"/proc/{pid}/status").read_text()
        looks.append((int(status.partition("RssAnon:")[2].split()[0]), len(os.listdir(f"/proc/{pid}/fd"))))
        time.sleep(0.007)
    return tuple(map(min, zip(*looks, strict=True)))


def measure(runs, full, folder):
    healthy, broken = Node(folder / "healthy").healthy(gpus=8), Node(folder / "broken").installed(gpus=8)
    with ApiServer(folder) as api:
        api.add("nodes", gpu_node("gpu-7", 8))
        command = ["-m", "gpuvalidate"] if full else ["-m", __spec__.name, "recorded", healthy.root, broken.root]
        command += ["watch", "--listen=127.0.0.1:0", "--interval=0.001ms", "--host-root", healthy.root]
        command += ["--node-name=gpu-7", "--kubeconfig", api.kubeconfig, "--publish", "--taint", "--taint-grace=0"]
        with Daemon([sys.executable, *command, "--textfile", folder / "node.prom"], folder / "log") as watcher:
            watcher.get("/healthz")
            pid, began, rows = watcher.process.pid, time.monotonic(), []
            server = int(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0])
            print(f"{'runs':>6} {'seconds':>8} {'watcher KiB':>12} {'files':>6} {'server KiB':>11} {'files':>6}")
            for mark in range(runs // 10, runs + 1, runs // 10):
                while (done := watcher.metric("gpuvalidate_watch_runs_total") or 0) < mark:
                    time.sleep(0.25)
                rows.append((*usage(pid), *usage(server)))
                seconds = time.monotonic() - began
                print("{:6.0f} {:8.0f} {:12} {:6} {:11} {:6}".format(done, seconds, *rows[-1]), flush=True)
            print(f"{len(api.calls)} API calls, {watcher.log.count('added the taint')} taints added")
    return rows[-1][0] + rows[-1][2] - rows[0][0] - rows[0][2]


def main():
    if sys.argv[1:2] == ["recorded"]:
        watch_with_recorded_runs(*sys.argv[2:4], sys.argv[4:])
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--full", action="store_true", help="run the checks each time")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        growth = measure(max(given.runs, 10), given.full, Path(folder))
    print(f"growth after the first tenth: {growth} KiB (target: under {MOST_GROWTH_KIB})")
    return int(growth >= MOST_GROWTH_KIB)


if __name__ == "__main__":
    sys.exit(main())
