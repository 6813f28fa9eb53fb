"""How soon does nvidia-validator go on once the driver is ready? Run as: python -m benchmarks.driver_step

It waits on a simulated node with 8 GPUs. The time is from the last thing that the driver does to driver-ready.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from gpuvalidate.node.kubernetes.operator_paths import DRIVER_CONTAINER_READY, VALIDATIONS
from tests.support.apiserver import ApiServer
from tests.support.command import COMMAND
from tests.support.daemons import Daemon
from tests.support.node import DRIVER_CONTAINER, Node

ROUNDS, TARGET_SECONDS = 7, 1.0


def on_the_host(node):
    node.installed(gpus=8)
    return node.start


def in_a_container(node):
    node.set(gpus=8).under_operator().remove(DRIVER_CONTAINER_READY, "/dev/char/*")
    # As the driver lists them: the step makes a link for each.
    instances = [f"gpu{gpu}/gi{gi}" for gpu in range(32) for gi in range(15)]
    names = [f"{gi}/{ci}access" for gi in instances for ci in ("", *(f"ci{number}/" for number in range(8)))]
    lines = (f"{name} {minor}\n" for minor, name in enumerate(["config", "monitor", *names], 1))
    node.write("/proc/driver/nvidia-caps/mig-minors", "".join(lines))
    return lambda: node.write(DRIVER_CONTAINER_READY)


def delay(layout, folder):
    node = Node(folder / "node")
    come_up = layout(node)
    with ApiServer(folder) as api:
        owner = {"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "controller": True}
        labels = {"app.kubernetes.io/component": "nvidia-driver"}
        api.add("daemonsets", {"metadata": {"name": "driver", "labels": labels, "ownerReferences": [owner]}}, "ops")
        command = [COMMAND.with_name("nvidia-validator"), "-c", "driver", "-w", "-ns", "ops"]
        command += ["-o", node / VALIDATIONS, "--driver-install-dir-ctr-path", node / DRIVER_CONTAINER]
        variables = {"GPUVALIDATE_HOST_ROOT": str(node.root), "KUBECONFIG": str(api.kubeconfig)}
        with Daemon(command, folder / "log", env=os.environ | variables) as step:
            step.says("waiting")
            time.sleep(1)
            come_up()
            came_up = time.time()
            assert step.process.wait(60) == 0, step.log
    return (node / f"{VALIDATIONS}/driver-ready").stat().st_mtime - came_up


def main():
    medians = []
    for layout in (on_the_host, in_a_container):
        delays = []
        for _ in range(ROUNDS):
            with tempfile.TemporaryDirectory() as folder:
                delays.append(delay(layout, Path(folder)))
        medians.append(statistics.median(delays))
        print(f"{layout.__name__}: median {medians[-1]:.2f} s, slowest {max(delays):.2f} s of {ROUNDS}")
    return int(max(medians) > TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
