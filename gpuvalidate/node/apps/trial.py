"""Start the application's Python in a probe, and have one framework compute on each device."""

import collections
import contextlib
import functools
import math
import os
import pwd
import signal
import subprocess
import tempfile
import threading
import time
from typing import Any

import msgspec
from msgspec.structs import replace

from gpuvalidate.node.access.child import describe_exit_code, die_with_parent
from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.apps.model import Request, Trial, Trials
from gpuvalidate.node.apps.trial_program import BUSY, MARK
from gpuvalidate.node.apps.trial_start import MayNotRun, Start, how_to_start
from gpuvalidate.node.logs.secrets import scrubbed
from gpuvalidate.node.probes.probe import Probe, ProbedLibrary
from gpuvalidate.node.probes.scratch_dev import mount_dev_at
from gpuvalidate.node.probes.surveys import SIDE_BY_SIDE
from gpuvalidate.node.system.machine import given_variables

QUOTED_LINES = 6
LONGEST_LINE = 1 << 16
SECONDS_TO_REPORT = 2  # of the run's own time, so that a slow framework leaves the node's verdict alone
SHARED_MEMORY = "/dev/shm"  # a pod with a read-only root can still write here
FOR_A_SMALL_TRIAL = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "XLA_PYTHON_CLIENT_ALLOCATOR": "platform",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "CUDA_MODULE_LOADING": "LAZY",
    "CUPY_CACHE_IN_MEMORY": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    "JAX_PLATFORMS": "cuda",  # it then says why that does not start
}


class _Message(msgspec.Struct):
    step: str = ""
    wrong: str = ""
    error: str = ""
    busy: bool = False
    exit_code: int | None = None  # we add this message when Python has ended


def run_trials(node: Root, request: Request, library: ProbedLibrary, module: str, devices: tuple[str, ...]) -> Trials:
    """Return how the framework fared on each device. Call this inside a reader.

    The first device goes alone. If the framework does not even import, or hangs, no more are tried.
    """
    try:
        start = how_to_start(node, request, library)
    except MayNotRun as reason:
        return Trials(refusal=str(reason))
    batches = [devices[:1], *(devices[at : at + SIDE_BY_SIDE] for at in range(1, len(devices), SIDE_BY_SIDE))]
    trials: dict[str, Trial] = {}
    with _scratch_directory(start.user) as home:
        ask = functools.partial(_ask, start=start, module=module, home=home, deadline=node.deadline or math.inf)
        for batch in batches:
            probes = {name: Probe(node, library, ask, {"CUDA_VISIBLE_DEVICES": name}) for name in batch}
            trials |= {name: probe.answer(Trial) for name, probe in probes.items()}
            if any(each.failure or (each.error and not each.imported and not each.busy) for each in trials.values()):
                break
    return Trials(by_device=trials)


def _scratch_directory(user: pwd.struct_passwd | None) -> "tempfile.TemporaryDirectory[str]":
    """Return a home for the frameworks' caches, so that they leave nothing behind."""
    parent = None
    if os.access(SHARED_MEMORY, os.W_OK):
        parent = SHARED_MEMORY
    try:
        directory = tempfile.TemporaryDirectory(prefix="gpuvalidate-", dir=parent, ignore_cleanup_errors=True)
    except OSError as error:
        raise Unreadable(f"the frameworks need a temporary directory: {error}") from None
    if user:
        os.chown(directory.name, user.pw_uid, user.pw_gid)
    return directory


def _ask(probe: Probe, start: Start, module: str, home: str, deadline: float) -> Trial:
    """In the probe: run the program, and follow its messages."""

    def begin(step: str) -> None:
        probe.calling(step[:100], limit=max(0.1, round(deadline - time.monotonic() - SECONDS_TO_REPORT, 1)))

    begin("the start of Python")
    output, to_output = os.pipe()
    try:
        process = _launch(probe, start, module, home, to_output)
    except OSError as error:
        return Trial(step=probe.current_call, error=[f"{start.command[0]}: {error.strerror}"])
    threading.Thread(target=_tell_its_end, args=(process, to_output), daemon=True).start()
    printed: collections.deque[str] = collections.deque(maxlen=QUOTED_LINES)
    steps = 0
    with open(output, errors="replace") as lines:
        while True:
            line = lines.readline(LONGEST_LINE)
            if not (message := _message_in(line)):
                printed.extend(filter(None, [line.strip()]))
            elif message.step:
                steps += 1
                begin(message.step)
            else:
                return _ended(Trial(probe.current_call, imported=steps > 1), message, _quoted(list(printed)))


def _tell_its_end(process: "subprocess.Popen[bytes]", output: int) -> None:
    """The end of its output would not tell, since a process that it started may hold that open."""
    os.write(output, f'\n{MARK}{{"exit_code": {process.wait()}}}\n'.encode())


def _ended(trial: Trial, last: _Message, printed: list[str]) -> Trial:
    """Return the trial with its outcome."""
    if last.exit_code == -signal.SIGKILL:
        raise Unreadable(f"Python was killed in {trial.step}, most likely for lack of the host's memory")
    if last.exit_code is not None:
        ending = f"Python ended without an answer: {describe_exit_code(last.exit_code)}"
        is_busy = any(map(BUSY.search, printed))  # XLA aborts where it has no memory
        return replace(trial, error=[ending, *printed], busy=is_busy)
    if last.error:
        raised = _quoted(last.error.splitlines())[:QUOTED_LINES]
        return replace(trial, error=raised, busy=last.busy, printed=printed[-2:])
    return replace(trial, wrong=last.wrong)


def _launch(probe: Probe, start: Start, module: str, home: str, output: int) -> "subprocess.Popen[bytes]":
    if start.chroot and probe.has_scratch_dev:
        mount_dev_at(f"{start.chroot}/dev")

    def enter() -> None:
        if start.chroot:
            os.chroot(start.chroot)
        os.chdir(home if os.path.isdir(home) else "/")
        die_with_parent()

    identity: dict[str, Any] = {}
    if user := start.user:
        identity = {"user": user.pw_uid, "group": user.pw_gid}
        identity["extra_groups"] = os.getgrouplist(user.pw_name, user.pw_gid)
    return subprocess.Popen(
        [*start.command, module, *start.driver_libraries],
        env=given_variables() | start.variables | FOR_A_SMALL_TRIAL | {"HOME": home, "TMPDIR": home},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        preexec_fn=enter,
        umask=0o077,
        **identity,
    )


def _message_in(line: str) -> _Message | None:
    if line.startswith(MARK):
        with contextlib.suppress(msgspec.MsgspecError):
            return msgspec.json.decode(line.removeprefix(MARK), type=_Message)
    return None


def _quoted(lines: list[str]) -> list[str]:
    return [scrubbed(line) for line in lines if line.strip(" =-")]
