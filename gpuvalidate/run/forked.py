"""The supervisor's handle on one forked pytest run: its process, its events and its log."""

import contextlib
import gc
import importlib
import json
import os
import select
import signal

import msgspec

from gpuvalidate import logs
from gpuvalidate.node.access import stalls
from gpuvalidate.node.access.child import describe_exit, detach, reap
from gpuvalidate.run.plan import Ended, Event, Plan

POLL_SECONDS = 0.05
CLEAN_UP_SECONDS = 3


def preload() -> None:
    """Import pytest now, so that each of many runs need not.

    A single run is quicker without this: it would have to copy most of the memory that it inherits.
    """
    importlib.import_module("gpuvalidate.run.engine.pytest_run")


class ForkedRun:
    """Starts at once. Call `kill` when done with it, also after its last event."""

    def __init__(self, plan: Plan, shared_stalls: stalls.Stalls) -> None:
        self.died = False  # its events pipe is closed
        self._unfinished_line = b""
        self._events, events_out = os.pipe()
        self._stderr, stderr_out = os.pipe()
        self._open_pipes = [self._events, self._stderr]
        parent = os.getpid()
        self._pid = os.fork()
        if not self._pid:
            try:
                # Even its stderr is a pipe to us: a run that will not die must not hold our caller's.
                detach(parent, keep=events_out, stderr=stderr_out)
                _run(plan, shared_stalls, events_out)
            finally:
                os._exit(0)
        os.close(events_out)
        os.close(stderr_out)

    def poll(self) -> list[Event]:
        """Wait a moment, pass on the run's log, and return its new events."""
        ready = select.select(self._open_pipes, [], [], POLL_SECONDS)[0]
        if self._stderr in ready and not self._copy_log():
            self._open_pipes.remove(self._stderr)
        if self._events not in ready:
            return []
        data = os.read(self._events, 1 << 20)
        self.died = not data
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        # NaN and Infinity become null, since they would make the report invalid JSON.
        return [msgspec.convert(json.loads(line, parse_constant=lambda _: None), Event) for line in lines]

    def flush_log(self) -> None:
        """Pass on what the run has logged so far."""
        while select.select([self._stderr], [], [], 0)[0] and self._copy_log():
            pass

    def ask_to_end(self) -> None:
        """Give the run a moment to clean up, such as to remove its pod."""
        self._signal(signal.SIGTERM)
        select.select([self._events], [], [], CLEAN_UP_SECONDS)

    def kill(self) -> str:
        """End the run and its children. Return how it ended, such as "killed by SIGABRT"."""
        self._signal(signal.SIGKILL)
        status = reap(self._pid)
        os.close(self._events)
        os.close(self._stderr)
        return describe_exit(status)

    def _signal(self, number: int) -> None:
        try:
            os.killpg(self._pid, number)
        except OSError:  # it does not lead its group yet
            with contextlib.suppress(OSError):
                os.kill(self._pid, number)

    def _copy_log(self) -> bool:
        """Copy some of the run's log to ours, or drop it if nobody reads ours. Return False at its end."""
        data = os.read(self._stderr, select.PIPE_BUF)
        with contextlib.suppress(OSError):
            if select.select([], [2], [], 1)[1]:
                os.write(2, data)
        return bool(data)


def _run(plan: Plan, shared_stalls: stalls.Stalls, events_out: int) -> None:
    """In the child: run pytest, and write each event to the pipe as a line of JSON."""
    os.setsid()
    gc.set_threshold(1_000_000)  # a run is short, and its memory is freed when it ends
    stalls.use(shared_stalls)
    logs.configure(plan.settings.log_level, plan.settings.log_format)
    with open(events_out, "w", buffering=1) as pipe:

        def send(event: Event) -> None:
            print(json.dumps(msgspec.to_builtins(event)), file=pipe)

        try:
            from gpuvalidate.run.engine import pytest_run
        except ImportError as error:
            send(Ended(problem=f"gpuvalidate is not installed whole: {error}"))
        else:
            pytest_run.run(plan, send)
