"""Signals that end a run. They are only noted, so that none can interrupt the writing of a report."""

import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
BLOCK_LIMIT = 30
GRACE_SECONDS = 2
POLL_SECONDS = 0.1
STDERR = 2
_received: list[int] = []


@contextmanager
def deferred() -> Iterator[None]:
    """Note ending signals instead of acting on them. Within this block, loops must ask `received()` and stop."""
    _received.clear()
    before = {number: signal.getsignal(number) for number in ENDING}
    for number in ENDING:
        if before[number] != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: _received.append(number))
    # Our caller may ignore SIGCHLD. We would inherit that, and could not wait for any child.
    before[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        yield
    finally:
        _received.clear()
        for number, handler in before.items():
            signal.signal(number, handler)


def received() -> str | None:
    """Return the name of the first ending signal that arrived, such as "SIGTERM"."""
    if not _received:
        return None
    return signal.Signals(_received[0]).name


def sleep(seconds: float) -> None:
    """Sleep this long, or until an ending signal arrives."""
    deadline = time.monotonic() + seconds
    while not _received and time.monotonic() < deadline:
        time.sleep(min(seconds, POLL_SECONDS))


@contextmanager
def bounded(
    what: str, status: int = 3, seconds: float | None = None, before_exit: Callable[[], None] | None = None
) -> Iterator[None]:
    """End the process if this block hangs, as on a dead mount or a pipe that nobody reads. Do not fork within it.

    The block gets `seconds` (default: BLOCK_LIMIT), and at most GRACE_SECONDS once an ending signal has arrived.
    """
    done = threading.Event()

    def watch(has_ending_signal: Callable[[], bool]) -> None:
        deadline = time.monotonic() + (seconds or BLOCK_LIMIT)
        while not done.wait(POLL_SECONDS):
            if _received or has_ending_signal():
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            if time.monotonic() > deadline:
                _give_up(what, status, before_exit)

    with _signal_pipe() as has_ending_signal:
        watchdog = threading.Thread(target=watch, args=[has_ending_signal], daemon=True)
        watchdog.start()
        try:
            yield
        finally:
            done.set()
            watchdog.join()


@contextmanager
def _signal_pipe() -> Iterator[Callable[[], bool]]:
    """Let another thread ask whether an ending signal has arrived since it last asked.

    Handlers run in the main thread alone, so a signal that comes just before that thread hangs is never noted.
    """
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def has_ending_signal() -> bool:
        try:
            return any(number in ENDING for number in os.read(reader, select.PIPE_BUF))
        except BlockingIOError:
            return False

    before = signal.set_wakeup_fd(writer)
    try:
        yield has_ending_signal
    finally:
        signal.set_wakeup_fd(before)
        os.close(reader)
        os.close(writer)


def _give_up(what: str, status: int, before_exit: Callable[[], None] | None) -> NoReturn:
    cleanup = threading.Thread(target=before_exit, daemon=True)  # in a thread, because it may hang too
    cleanup.start()
    cleanup.join(GRACE_SECONDS)
    with suppress(OSError):
        _, writable, _ = select.select([], [STDERR], [], 0)
        if writable:
            os.write(STDERR, f"gpuvalidate: gave up {what}: no answer\n".encode())
    os._exit(status)
