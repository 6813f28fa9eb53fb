"""Time and memory of replaying a bug report: python -m benchmarks.bug_report_speed [FILE]

Without a file it makes a report of 6 MB, nearly all of it dmesg, which is the costliest part to read.
The targets are 2 s and 150 MB. Time is CPU time, the forked run's included, so that other load counts for little.
"""

import gzip
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.command import COMMAND
from tests.support.nvidia_files import LOADED, bug_report

RUNS = 5
MOST_SECONDS, MOST_MEGABYTES = 2, 150
XID = "[{0:5}.000000] NVRM: Xid (PCI:0000:1a:00): 31, pid={0}, name=train, Ch {0:08x}, MMU Fault\n"
OTHER = "[{0:5}.500000] br-7: port 2(veth{0:07x}) entered forwarding state\n"


def made_up_report() -> bytes:
    lines = (XID.format(second) + OTHER.format(second) * 4 for second in range(5, 17_000))
    return bug_report({"dmesg:": LOADED + "".join(lines)})


def measure(file: Path) -> tuple[float, float]:
    """The mean CPU seconds of a replay, and the peak megabytes of its largest process."""
    for _ in range(RUNS):
        done = subprocess.run([COMMAND, "--replay", file], capture_output=True, text=True)
        if done.returncode not in (0, 1):
            sys.exit(done.stdout + done.stderr)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (usage.ru_utime + usage.ru_stime) / RUNS, usage.ru_maxrss * 1024 / 1e6


def main() -> int:
    with tempfile.TemporaryDirectory() as directory:
        if len(sys.argv) > 1:
            file = Path(sys.argv[1])
        else:
            file = Path(directory, "nvidia-bug-report.log.gz")
            data = made_up_report()
            file.write_bytes(gzip.compress(data))
            print(f"a made-up report of {len(data) / 1e6:.1f} MB")
        seconds, megabytes = measure(file)
    print(f"{seconds:.2f} s of CPU, {megabytes:.0f} MB")
    return int(seconds > MOST_SECONDS or megabytes > MOST_MEGABYTES)


if __name__ == "__main__":
    sys.exit(main())
