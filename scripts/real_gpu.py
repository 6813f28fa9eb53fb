#!/usr/bin/env python3
"""Try this source tree on a machine that has a GPU, and leave all the results in one directory.

It needs no network if the wheels were fetched first: see docs/contribute/develop.md.
It exits 0 if every step went well.
"""

import argparse
import importlib.util
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

PROJECT = Path(__file__).resolve().parent.parent
SOURCES = ("pyproject.toml", "README.md", "gpuvalidate", "plugins", "suites")
TEST_PACKAGES = ("hypothesis", "jsonschema", "junitparser", "pyelftools", "tomli")
PLATFORMS = ("manylinux_2_28", "manylinux_2_17", "manylinux2014")
SECONDS_IN_ALL, SECONDS_A_COMMAND = 540, 150
TIMED_RUNS, TARGET_SECONDS = 5, 2.0
MOST_SPREAD = 0.02  # between two load tests
SHARES_OF_PYTORCH = {"memory-bandwidth": 0.9, "tensor-fp16": 0.6}  # the targets for an H100
# The installed package knows how much of a duration its arithmetic gets.
PRINT_ARITHMETIC_SECONDS = """
import sys
from gpuvalidate.load.device_run import MEMORY_ENDS
from gpuvalidate.api.values import duration
print(duration(sys.argv[1]) * (1 - MEMORY_ENDS))
"""


class StepFailed(Exception):
    pass


class Trial:
    """The steps. Each returns one line about its result, or raises StepFailed."""

    def __init__(self, options: argparse.Namespace, work: Path) -> None:
        self.options = options
        self.results: Path = options.results
        self.work = work
        self.python = work / "venv/bin/python"
        self.deadline = time.monotonic() + SECONDS_IN_ALL
        self.node = [f"--host-root={options.host_root}"] if options.host_root else []

    def run(self, *command: str | Path, good: tuple[int, ...] = (0,)) -> str:
        """Run a command and return its output, which also goes to log.txt."""
        seconds = min(SECONDS_A_COMMAND, self.deadline - time.monotonic())
        if seconds <= 0:
            raise StepFailed("no time was left")
        with open(self.results / "log.txt", "a") as log:
            print(f"\n$ {shlex.join(map(str, command))}", file=log, flush=True)
            try:
                done = subprocess.run(
                    command, cwd=PROJECT, stdout=subprocess.PIPE, stderr=log, errors="replace", timeout=seconds
                )
            except (OSError, subprocess.TimeoutExpired) as error:
                raise StepFailed(str(error)) from None
            log.write(done.stdout)
        if done.returncode not in good:
            raise StepFailed(f"exit status {done.returncode}: {last_line(done.stdout) or 'see log.txt'}")
        return done.stdout

    def gpuvalidate(self, *arguments: str | Path, good: tuple[int, ...] = (0,)) -> str:
        return self.run(self.python.with_name("gpuvalidate"), *arguments, good=good)

    def install(self) -> str:
        self.run(sys.executable, "-m", "venv", "--without-pip", self.work / "venv")
        pip = [sys.executable, "-m", "pip", "--python", self.python, "install", "--quiet"]
        if self.options.wheels:
            pip += ["--no-index", "--find-links", self.options.wheels]
        self.run(*pip, "-c", PROJECT / "constraints.txt", copy_of_the_source(self.work), *TEST_PACKAGES)
        return f"{self.gpuvalidate('--version').strip()} on Python {sys.version.split()[0]}"

    def node_scope(self) -> str:
        report = self.results / "node.json"
        return last_line(self.gpuvalidate(*self.node, "--scope=node", "--require-workload", "--json", report))

    def container_scope(self) -> str:
        report = self.results / "container.json"
        return last_line(self.gpuvalidate(*self.node, "--scope=container", "--require-workload", "--json", report))

    def gpu_tests(self) -> str:
        # The console script, unlike `python -m`, leaves the source tree off the path.
        pytest = [self.python.with_name("pytest"), "-q", "-pno:cacheprovider", "-m", "gpu"]
        (self.work / "path").mkdir()
        (self.work / "path/tests").symlink_to(PROJECT / "tests")
        result = last_line(self.run(*pytest, f"-opythonpath={self.work / 'path'}"))
        if "skipped" in result:
            raise StepFailed(result)
        return result

    def capture_and_replay(self) -> str:
        capture = self.work / "capture.json.gz"
        live, replayed = self.work / "live.json", self.work / "replayed.json"
        self.gpuvalidate("capture", capture, *self.node, "--json", live)
        anonymous = self.results / "capture.json.gz"
        self.gpuvalidate("capture", anonymous, "--replay", capture, "--anonymize")
        self.gpuvalidate("--replay", anonymous, "--json", replayed, good=(0, 1, 3))
        before, after = statuses(live), statuses(replayed)
        if changed := [check for check in before if before[check] != after.get(check)]:
            raise StepFailed(f"the replay differs in {', '.join(changed)}")
        return f"the anonymized capture replays alike in all {len(before)} checks"

    def nvml_against_nvidia_smi(self) -> str:
        printed = self.results / "nvidia-smi.xml"
        printed.write_text(self.run(self.options.nvidia_smi, "-q", "-x"))
        compare = PROJECT / "scripts/compare_nvml.py"
        return last_line(self.run(self.python, compare, self.work / "capture.json.gz", printed))

    def timing(self) -> str:
        seconds = []
        for _ in range(TIMED_RUNS):
            start = time.perf_counter()
            self.gpuvalidate(*self.node, "--require-workload")
            seconds.append(time.perf_counter() - start)
        median = statistics.median(seconds)
        target = target_words(f"{TARGET_SECONDS:g} s", met=median < TARGET_SECONDS)
        return f"a whole run takes {median:.2f} s, the median of {TIMED_RUNS}; {target}"

    def load_test(self) -> str:
        reports = [self.results / "load.json", self.results / "load-again.json"]
        for report in reports:
            self.gpuvalidate(*self.node, "--only=load", "--load-test", self.options.load_test, "--json", report)
        first, second = map(measurements, reports)
        spreads = {key: abs(second[key] / first[key] - 1) for key in first.keys() & second.keys()}
        if not spreads:
            raise StepFailed("it measured nothing")
        name, subject = widest = max(spreads, key=spreads.__getitem__)
        target = target_words(f"{MOST_SPREAD:.0%}", met=spreads[widest] <= MOST_SPREAD)
        return f"two runs differ by {spreads[widest]:.1%} at most, in {name} of {subject}; {target}"

    def beside_pytorch(self) -> str:
        if not importlib.util.find_spec("torch"):
            raise StepFailed(f"{sys.executable} has no PyTorch")
        seconds = last_line(self.run(self.python, "-Ic", PRINT_ARITHMETIC_SECONDS, self.options.load_test))
        theirs = json.loads(last_line(self.run(sys.executable, PROJECT / "scripts/torch_baseline.py", seconds)))
        ours = measurements(self.results / "load.json")
        words = []
        for name, least in SHARES_OF_PYTORCH.items():
            values = [value for (measured, _), value in ours.items() if measured == name]
            if not values:
                raise StepFailed(f"the load test has no {name}")
            share = values[0] / theirs[name]
            target = target_words(f"{least:.0%}", met=share >= least)
            words.append(f"{name} {values[0]:.4g} against {theirs[name]:.4g}: {share:.0%}, {target}")
        conditions = conditions_under_load(self.results / "load.json")
        words.append(f"median power {watts(conditions, 'median_watts')} against {watts(theirs, 'median_watts')}")
        words.append(f"highest power {watts(conditions, 'most_watts')} against {watts(theirs, 'most_watts')}")
        words.append(f"power limit {watts(conditions, 'power_limit')}")
        words.append(f"PyTorch's power is of {float(seconds):.3g} s")
        return "; ".join(words)

    def application(self) -> str:
        if not importlib.util.find_spec("torch"):
            raise StepFailed(f"{sys.executable} has no PyTorch")
        report = self.work / "application.json"
        self.gpuvalidate(*self.node, "--only=app", "--python", sys.executable, "--require-workload", "--json", report)
        result = json.loads(report.read_text())
        if result["warnings"]:
            raise StepFailed(f"it warns: {result['warnings'][0]['summary']}")
        seconds = {check["id"]: check["seconds"] for check in result["checks"]}
        notes = ", ".join(note for check in result["checks"] for note in check["notes"])
        return f"{notes}; reading took {seconds['app.build']:.2f} s, and computing {seconds['app.compute']:.1f} s"

    def steps(self) -> dict[str, Callable[[], str]]:
        return {
            "node scope": self.node_scope,
            "container scope": self.container_scope,
            "capture": self.capture_and_replay,
            "nvidia-smi": self.nvml_against_nvidia_smi,
            "timing": self.timing,
            "load test": self.load_test,
            "PyTorch": self.beside_pytorch,
            "application": self.application,
            "gpu tests": self.gpu_tests,
        }


def target_words(target: str, met: bool) -> str:
    """A missed target fails no step, since the targets are for an H100."""
    if met:
        return f"the target of {target} is met"
    return f"the target of {target} is MISSED"


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def statuses(report: Path) -> dict[str, str]:
    return {check["id"]: check["status"] for check in json.loads(report.read_text())["checks"]}


def measurements(report: Path) -> dict[tuple[str, str], float]:
    """A report's values, by name and subject."""
    return {(each["name"], each["subject"]): each["value"] for each in json.loads(report.read_text())["measurements"]}


def conditions_under_load(report: Path) -> dict[str, Any]:
    """What NVML said of the first GPU during the arithmetic."""
    gpus = json.loads(report.read_text()).get("inventory", {}).get("load_conditions", {})
    return next(iter(gpus.values()), {}).get("during", {})


def watts(figures: dict[str, Any], name: str) -> str:
    if figures.get(name) is None:
        return "not measured"
    return f"{figures[name]} W"


def copy_of_the_source(work: Path) -> Path:
    """A build writes beside its source, and would reuse stale files that an earlier build left there."""
    source = work / "source"
    source.mkdir()
    for name in SOURCES:
        if (PROJECT / name).is_dir():
            shutil.copytree(PROJECT / name, source / name)
        else:
            shutil.copy(PROJECT / name, source)
    return source


def fetch_wheels(options: argparse.Namespace, work: Path) -> int:
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += ["--dest", options.fetch_wheels, "--python-version", options.python]
    command += [f"--platform={name}_{options.arch}" for name in PLATFORMS]
    command += ["-c", PROJECT / "constraints.txt", copy_of_the_source(work), "setuptools", *TEST_PACKAGES]
    return subprocess.run(command).returncode


def record(results: Path, name: str, step: Callable[[], str]) -> bool:
    """Run one step, and write its line to summary.txt at once. Returns whether it went well."""
    try:
        line, good = f"ok    {name}: {step()}", True
    except (StepFailed, OSError) as failure:
        line, good = f"FAIL  {name}: {failure}", False
    print(line, flush=True)
    with open(results / "summary.txt", "a") as summary:
        print(line, file=summary)
    return good


def run_trial(options: argparse.Namespace, work: Path) -> int:
    trial = Trial(options, work)
    if not record(options.results, "install", trial.install):
        return 1
    outcomes = [record(options.results, name, step) for name, step in trial.steps().items()]
    return int(not all(outcomes))


def absolute(path: str) -> Path:
    return Path(path).resolve()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="?", type=absolute, help="an empty or new directory for the results")
    parser.add_argument("--wheels", type=absolute, metavar="DIR", help="install from these wheels, with no network")
    parser.add_argument("--host-root", type=absolute, metavar="DIR", help="where the node is mounted, or simulated")
    parser.add_argument("--nvidia-smi", default="nvidia-smi", metavar="PROGRAM")
    parser.add_argument("--load-test", default="30s", metavar="DURATION", help="of each of the two (default: 30s)")
    fetching = parser.add_argument_group("beforehand, on a machine with a network")
    fetching.add_argument("--fetch-wheels", type=absolute, metavar="DIR", help="only download the wheels")
    fetching.add_argument("--python", default="3.12", help="the GPU machine's Python (default: 3.12)")
    fetching.add_argument("--arch", default="x86_64", help="the GPU machine's architecture (default: x86_64)")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as work:
        if options.fetch_wheels:
            return fetch_wheels(options, Path(work))
        if not options.results:
            parser.error("name a directory for the results")
        try:
            options.results.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"cannot make {options.results}: {error.strerror}")
        if os.listdir(options.results):
            parser.error(f"{options.results} is not empty")
        return run_trial(options, Path(work))


if __name__ == "__main__":
    sys.exit(main())
