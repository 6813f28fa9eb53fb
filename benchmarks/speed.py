"""Each speed figure beside its baseline, measured in one run: python -m benchmarks.speed

The nodes are simulated, so no time inside a real driver is counted. Exits 1 if a target is missed.
"""

import argparse
import compileall
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.support import elf
from tests.support.command import COMMAND
from tests.support.network import add_adapters
from tests.support.node import MULTIARCH, Node
from tests.support.tree import device_maker

TOP = Path(__file__).parents[1]
TICKS = os.sysconf("SC_CLK_TCK")


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # peak resident size of the largest process


def measure(command: list[object], cwd: Path, status: int = 0) -> Cost:
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    # Through a small program, since a child's peak starts at the size of whatever forked it.
    timed = [shutil.which("time") or sys.exit("this needs GNU time"), "-f%M", "-o", cwd / "peak", *command]
    start = time.perf_counter()
    done = subprocess.run([str(word) for word in timed], cwd=cwd, env=environment, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if done.returncode != status:
        sys.exit(f"{command} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return Cost(seconds, int((cwd / "peak").read_text().split()[-1]) / 1024)


def median(costs: list[Cost]) -> Cost:
    return Cost(statistics.median(cost.seconds for cost in costs), max(cost.megabytes for cost in costs))


def grown(folder: Path, times: int) -> Node:
    """The usual size is 8 GPUs, 2,000 cache entries, 2,000 processes and 1.6 MB of kernel log."""
    node = Node(folder).healthy(gpus=8 * times)
    library = elf.library("libfiller-000000.so.1").read_bytes()
    for number in range(2000 * times):
        name = f"libfiller-{number:06}.so.1"
        node.write(f"{MULTIARCH}/{name}", library.replace(b"libfiller-000000.so.1", name.encode()))
        node.write(f"/proc/{1000 + number}/comm", f"worker{number % 50}\n")
    node.ldconfig()
    lines = (f"6,{n},{n}000,-;{'NVRM: note' if n % 20 == 0 else 'eth0: link'} {n:060}\n" for n in range(17_500 * times))
    node.append("/dev/kmsg", "".join(lines))
    return node


def waiting(node: Node) -> subprocess.Popen[str]:
    command = [str(COMMAND), "--host-root", str(node.root), "-m", "not workload", "--wait", "10m"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    assert process.stderr
    assert "waiting" in process.stderr.readline()
    return process


def reaction(folder: Path, delay: float) -> float:
    """From the module's appearing to the exit. Files that come before it are in place already."""
    node = Node(folder).healthy(gpus=8)
    os.rename(node / "/proc/driver", folder / "driver")
    with waiting(node) as process:
        time.sleep(delay)
        os.rename(folder / "driver", node / "/proc/driver")
        start = time.perf_counter()
        assert process.wait() == 0
        return time.perf_counter() - start


def cpu_seconds(pid: int) -> float:
    """Of the process, its finished children and its live ones."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    parents = {
        stat: stat.read_text().rpartition(")")[2].split()[1]
        for stat in Path("/proc").glob("[0-9]*/stat")
        if stat.exists()
    }
    live = [int(stat.parent.name) for stat, parent in parents.items() if parent == str(pid)]
    return sum(map(int, fields[11:15])) / TICKS + sum(map(cpu_seconds, live))


def share_of_a_core(folder: Path, seconds: float) -> float:
    with waiting(Node(folder).installed(gpus=8)) as process:
        before = cpu_seconds(process.pid)
        time.sleep(seconds)
        used = cpu_seconds(process.pid) - before
        process.terminate()
    return used / seconds


def rows(work: Path, runs: int, wait: float) -> list[tuple[str, str, str, bool]]:
    (empty := work / "empty").mkdir()
    node = Node(work / "node").healthy(gpus=8)
    with_adapters = Node(work / "adapters").healthy(gpus=8)
    add_adapters(with_adapters, count=8)
    quick = ["-m", "not workload"]
    commands = {
        "node": [COMMAND, "--host-root", node.root, *quick],
        "adapters": [COMMAND, "--host-root", with_adapters.root, *quick],
        "container": [COMMAND, "--host-root", Node(work / "pod").healthy(gpus=1).root, "--scope", "container"],
        "usual": [COMMAND, "--host-root", grown(work / "usual", 1).root, *quick],
        "tenfold": [COMMAND, "--host-root", grown(work / "tenfold", 10).root, *quick],
    }
    samples: dict[str, list[Cost]] = {name: [] for name in ("floor", *commands)}
    reactions = []
    for run in range(runs):  # interleaved, so that a busy moment costs all alike
        samples["floor"].append(measure([sys.executable, "-m", "pytest"], empty, status=5))
        for name, command in commands.items():
            samples[name].append(measure(command, work))
        reactions.append(reaction(work / f"reaction-{run}", 0.3 + 0.1 * run / runs))
    floor, whole, adapters, container, usual, tenfold = (median(costs) for costs in samples.values())
    react, share = statistics.median(reactions), share_of_a_core(work / "idle", wait)

    def against_floor(title: str, seconds: float, most: float) -> tuple[str, str, str, bool]:
        ratio = seconds / floor.seconds
        return title, f"{seconds:.2f} s, {ratio:.2f} x the floor", f"{most} x", ratio <= most

    def growth(title: str, small: float, large: float, unit: str) -> tuple[str, str, str, bool]:
        return title, f"{small:.3g} to {large:.3g} {unit}, {large / small:.1f} x", "10 x", large <= 10 * small

    table = [
        ("The floor: an empty pytest run", f"{floor.seconds:.2f} s, {floor.megabytes:.0f} MB", "", True),
        against_floor("Every check but `workload`, 8 GPUs", whole.seconds, 1.8),
        against_floor("The same with 8 RDMA adapters", adapters.seconds, 1.8),
        ("Its memory", f"{adapters.megabytes:.0f} MB", "80 MB", adapters.megabytes <= 80),
        against_floor("Container scope, with the kernel", container.seconds, 1.6),
        against_floor("From the driver appearing to exit", react, 2.0),
        (f"CPU while waiting, over {wait:g} s", f"{share:.1%} of a core", "2 %", share < 0.02),
        growth("Ten times the usual size: time", usual.seconds, tenfold.seconds, "s"),
        growth("Ten times the usual size: memory", usual.megabytes, tenfold.megabytes, "MB"),
    ]
    if os.path.exists("/proc/driver/nvidia/version"):
        real = median([measure([COMMAND], work) for _ in range(runs)]).seconds
        return [*table, ("The whole run on this machine's GPUs", f"{real:.2f} s", "2 s", real < 2)]
    return [*table, ("The whole run on a real GPU", "not measured: no GPU here", "2 s", True)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=11, help="each time is the median of this many")
    parser.add_argument("--wait", type=float, default=65, help="seconds of waiting over which CPU is counted")
    options = parser.parse_args()
    device_maker()
    for folder in ("gpuvalidate", "plugins", "suites"):  # as an installation would
        compileall.compile_dir(TOP / folder, quiet=1)
    with tempfile.TemporaryDirectory() as work:
        table = rows(Path(work), options.runs, options.wait)
    print("| Work | Measured | Target |\n|---|---|---|")
    for title, measured, target, met in table:
        print(f"| {title} | {measured} | {target}{'' if met else ' MISSED'} |")
    return int(not all(met for *_, met in table))


if __name__ == "__main__":
    sys.exit(main())
