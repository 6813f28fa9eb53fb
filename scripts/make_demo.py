"""Make the captures behind `gpuvalidate demo`: python scripts/make_demo.py [FOLDER]

Run it as root, with the tests' parts fetched (python -m tests.support.parts), whenever a check reads a new fact.
With the same compiler and glibc, it writes the same bytes each time.
"""

import gzip
import json
import os
import random
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

PROJECT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(PROJECT))
NOW, STARTED = 1748779200, "2025-06-01T12:00:00Z"

with mock.patch("time.time", return_value=NOW):  # a simulated node takes its boot and file times from the clock
    from tests.support.apps import BUILDS, Venv
    from tests.support.command import run_installed
    from tests.support.node import A100, BOOTED, DRIVER_CONTAINER, H100, MULTIARCH, OPERATOR_TOOLKIT, P4, V100, Node

# Where each root beside the node would be on a real machine.
NEUTRAL_PATHS = {"host": "/host", "inner": "/srv/inner", "jail": "/srv/jail", "app": "/srv/app"}
# Round figures that no GPU gave.
MADE_UP = {"memory-bandwidth": (2000, "GB/s"), "host-to-device": (50, "GB/s"), "tensor-fp16": (400, "TFLOPS")}


def healthy(node):
    node.healthy(model=H100, gpus=8, version="570.124.06")


def nested(node):
    node.healthy(hostname="ci-3")
    inner = node.container("inner", libdir="/usr/lib64")
    inner.remove("/usr/bin/nvidia-persistenced")
    inner.mkdir("/usr/bin/nvidia-persistenced")
    return ["--container-root", inner.root]


def jail(node):
    node.healthy(hostname="worker-1", model=V100, version="535.104.05")
    shared = node.container("jail")
    shared.write(f"{MULTIARCH}/libnvidia-ml.so.550.90.12", "", 0o755)
    shared.link(f"{MULTIARCH}/libnvidia-ml.so.1", "libnvidia-ml.so.550.90.12")
    return ["--container-root", shared.root]


def reboot(node):
    node.set(hostname="gpu-12", centos7=True, kernel="3.10.0-1160.el7.x86_64")
    node.under_operator(version="1.4.0", fallback=False)
    node.without_containerd()
    node.docker(f"{OPERATOR_TOOLKIT}/nvidia-container-runtime")
    node.remove("/run/nvidia/*", "/proc/driver", "/sys/module/*", "/dev/char/*")
    node.remove("/sys/devices/*/*/driver", "/sys/bus/pci/drivers/*")
    node.mkdir(DRIVER_CONTAINER)
    node.machine()


def libc(node):
    node.healthy(hostname="edge-2", model=P4, gpus=1, version="535.104.05")
    app = node.container("app")
    mounted_host = Node(app / "/driver-root", centos7=True, version=node.version, model=P4, gpus=1)
    mounted_host.system()
    mounted_host.userspace()
    return ["--container-root", app.root, "--library-path", "/driver-root/lib64"]


def flatcar(node):
    node.set(hostname="flatcar-4", kernel="5.15.122-flatcar")
    node.under_operator(modules=f"{DRIVER_CONTAINER}/opt/nvidia/{node.version}/lib/modules/{node.kernel}")
    node.os_release("flatcar", "3510.2.6", "coreos")
    node.runc("1.1.4")
    node.remove("/dev/char/*")


def pytorch(node):
    node.healthy(hostname="train-5", model=A100)
    app = node.container("app")
    Venv.within(app).torch("13.0", version="2.14.1", builds=BUILDS)
    return ["--container-root", app.root]


def captured(build):
    with tempfile.TemporaryDirectory() as folder:
        node, file = Node(Path(folder, "host")), Path(folder, "capture")
        arguments = build(node) or []
        for path in Path(folder).rglob("*"):  # folders, and what lies in /proc and /run, have the real time
            if path.lstat().st_mtime > NOW:
                os.utime(path, (BOOTED, BOOTED), follow_symlinks=False)
        environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
        outcome = run_installed("capture", file, "--host-root", node.root, *arguments, env=environment)
        if outcome.status:
            sys.exit(repr(outcome))
        text = gzip.decompress(file.read_bytes()).decode()
    capture = json.loads(re.sub(rf"{re.escape(folder)}/(\w+)", lambda found: NEUTRAL_PATHS[found[1]], text))
    capture["report"] |= {"started": STARTED, "seconds": 0}
    for check in capture["report"]["checks"]:
        check["seconds"] = 0
    return gzip.compress(json.dumps(capture, separators=(",", ":")).encode(), mtime=0)


def fleet(capture):
    """Eight copies of the healthy node's report, a line each, with made-up measurements and one slow GPU."""
    report = json.loads(gzip.decompress(capture))["report"]
    report["inventory"]["load_test"] = {"calibrated": False}
    subjects = [f"gpu {gpu['address']}" for gpu in report["inventory"]["gpus"]]
    chance = random.Random(0)
    lines = []
    for number in range(1, 9):
        measurements = []
        for subject in subjects:
            for name, (value, unit) in MADE_UP.items():
                if (number, subject, name) == (6, subjects[3], "tensor-fp16"):
                    value *= 0.8
                value = round(value * chance.gauss(1, 0.01), 1)
                measurements.append({"name": name, "subject": subject, "value": value, "unit": unit})
        lines.append(json.dumps(report | {"node": f"gpu-{number}", "measurements": measurements}))
    return gzip.compress("\n".join(lines).encode(), mtime=0)


if __name__ == "__main__":
    target = Path(sys.argv[1]) if sys.argv[1:] else PROJECT / "gpuvalidate/demo"
    for build in (healthy, nested, jail, reboot, libc, flatcar, pytorch):
        (target / f"{build.__name__}.json.gz").write_bytes(captured(build))
    (target / "fleet.json.gz").write_bytes(fleet((target / "healthy.json.gz").read_bytes()))
