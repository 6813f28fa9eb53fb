"""What reading an environment adds to a replay: python -m benchmarks.app_speed [ENVIRONMENT]

The default is the real PyTorch that `python -m tests.support.app_parts` fetches. The targets are 1.5 s and 100 MB.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.app_parts import part
from tests.support.captures import capture
from tests.support.command import COMMAND
from tests.support.node import A100, Node

RUNS = 7
MOST_SECONDS, MOST_MEGABYTES = 1.5, 100
# A process counts its parent's memory at the fork as its own, so a small one starts it.
MEASURE = "import os, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
MEASURE += "import resource; print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"


def measure(*arguments: str | Path) -> tuple[float, float]:
    """Return the seconds of a run that passes, and the peak megabytes of its largest process."""
    start = time.perf_counter()
    kibibytes = subprocess.check_output([sys.executable, "-S", "-c", MEASURE, COMMAND, *arguments])
    return time.perf_counter() - start, int(kibibytes) * 1024 / 1e6


def forget(environment: Path) -> None:
    """Have the kernel drop the libraries from its page cache."""
    for path in environment.rglob("*.so*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> int:
    environment = Path(sys.argv[1]) if sys.argv[1:] else part("torch-2.14")
    with tempfile.TemporaryDirectory() as work:
        node = Node(Path(work, "host")).healthy(model=A100, version="580.95.05")
        replay = ("--replay", capture(node, Path(work, "node.json.gz")))
        forget(environment)
        cold_seconds, _ = measure(*replay, "--python", environment)
        runs = [(*measure(*replay), *measure(*replay, "--python", environment)) for _ in range(RUNS)]
    bare_seconds, bare_megabytes, seconds, megabytes = map(statistics.median, zip(*runs, strict=True))
    print(f"without: {bare_seconds:.2f} s, {bare_megabytes:.0f} MB")
    print(f"with:    {seconds:.2f} s, {megabytes:.0f} MB; {cold_seconds:.2f} s with the libraries read from disk")
    return int(seconds - bare_seconds > MOST_SECONDS or megabytes - bare_megabytes > MOST_MEGABYTES)


if __name__ == "__main__":
    sys.exit(main())
