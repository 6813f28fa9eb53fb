"""Run something that may hang or crash in a forked child, with a deadline."""

import contextlib
import ctypes
import json
import math
import os
import select
import signal
import sys
import time
from collections.abc import Callable
from typing import Any, TextIO, TypeVar

import msgspec

from gpuvalidate.node.access.facts import Unreadable

T = TypeVar("T")
PR_SET_PDEATHSIG, PR_SET_NAME = 1, 15
ANSWER_LIMIT = 16 << 20
GRACE_SECONDS = 0.5

libc = ctypes.CDLL(None, use_errno=True)
_unreaped: list[int] = []
_to_parent: TextIO | None = None  # in a child


class NoAnswer(Exception):
    """The child hung or died. The message says which: "no answer in 2 s" or "killed by SIGSEGV"."""

    def __init__(self, message: str, hung: bool, killed_by: int | None = None) -> None:
        super().__init__(message)
        self.hung = hung
        self.killed_by = killed_by  # a signal's number


class Child:
    """A function running in a forked child. It starts at once, and must return plain data."""

    def __init__(self, function: Callable[[], Any], seconds: float, name: str = "gpuval-child") -> None:
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._unfinished_line = b""
        self._so_far: Any = None
        self._answer: dict[str, Any] | None = None
        self._complete = False
        self._status: int | None = None
        self._interrupted = math.inf  # when
        self._pipe, out = os.pipe()
        parent = os.getpid()
        try:
            self.pid = os.fork()
        except OSError as error:
            raise Unreadable(f"cannot start a process: {error.strerror}") from None
        if not self.pid:
            try:
                detach(parent, keep=out)
                libc.prctl(PR_SET_NAME, name.encode())
                _serve(function, out)
            finally:
                os._exit(0)
        os.close(out)

    def settled(self, seconds: float) -> bool:
        """Wait up to this long. Return whether the child has answered, died or run out of time."""
        until = min(time.monotonic() + seconds, self._deadline)
        poll = select.poll()
        poll.register(self._pipe, select.POLLIN)
        while not self._complete and poll.poll(max(0.0, until - time.monotonic()) * 1000):
            piece = os.read(self._pipe, 1 << 16)
            *lines, self._unfinished_line = (self._unfinished_line + piece).split(b"\n")
            for message in map(json.loads, lines):
                if "so_far" in message:
                    self._so_far = message["so_far"]
                else:
                    self._answer = message
            self._complete = not piece or bool(self._answer) or len(self._unfinished_line) > ANSWER_LIMIT
        return self._complete or time.monotonic() >= self._deadline

    def result(self, kind: type[T]) -> T:
        """Wait for the function's value and return it. Raises NoAnswer, or Unreadable if the function raised."""
        self.settled(self._seconds)
        self.kill()
        if not self._complete:
            raise NoAnswer(f"no answer in {self._seconds:g} s", hung=True)
        if not self._answer:
            raise NoAnswer(describe_exit(self._status), hung=False, killed_by=_signal_in(self._status))
        if "error" in self._answer:
            raise Unreadable(self._answer["error"])
        return msgspec.convert(self._answer["value"], kind, str_keys=True)

    def so_far(self, kind: type[T]) -> T:
        """Return the struct that the function last gave to `tell_parent`, or an empty one."""
        if self._pipe >= 0:
            self.settled(0)
        return msgspec.convert(self._so_far or {}, kind, str_keys=True)

    def interrupt(self) -> None:
        """Send the child SIGKILL, and do not wait for it to die. `kill` must still follow."""
        if self._pipe >= 0:
            os.kill(self.pid, signal.SIGKILL)
            self._interrupted = min(self._interrupted, time.monotonic())

    def kill(self) -> None:
        """End the child. One that is stuck in the kernel is left behind."""
        if self._pipe >= 0:
            self.interrupt()
            os.close(self._pipe)
            self._pipe = -1
            self._status = reap(self.pid, self._interrupted + GRACE_SECONDS - time.monotonic())


def tell_parent(so_far: msgspec.Struct) -> None:
    """In a child: hand over what is known so far, which a later hang or crash then cannot take away.

    The parent must keep calling `settled`, or the pipe fills and this waits.
    """
    _send({"so_far": msgspec.to_builtins(so_far, str_keys=True)})


def _serve(function: Callable[[], Any], pipe: int) -> None:
    """In a child: call the function, and send its answer."""
    global _to_parent
    with open(pipe, "w") as _to_parent:
        _send(_answer(function))


def _send(message: dict[str, Any]) -> None:
    print(json.dumps(message), file=_to_parent, flush=True)


def _answer(function: Callable[[], Any]) -> dict[str, Any]:
    """Call the function, and return its value or its error as plain data."""
    try:
        return {"value": msgspec.to_builtins(function(), str_keys=True)}
    except Unreadable as error:
        return {"error": str(error)}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends."""
    libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def detach(parent: int, keep: int, stderr: int | None = None) -> None:
    """In a fresh child: die with the parent, and hold none of its files, so that nobody waits on us."""
    die_with_parent()
    if os.getppid() != parent:
        os._exit(1)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    null = os.open(os.devnull, os.O_RDWR)
    # Pointed at /dev/null rather than closed: the parent's Python objects still own these numbers.
    try:
        inherited = [int(name) for name in os.listdir("/proc/self/fd")]
    except OSError:
        inherited = [0, 1, 2]
    for descriptor in set(inherited) - {null, keep, stderr}:
        with contextlib.suppress(OSError):
            os.fstat(descriptor)
            os.dup2(null, descriptor, inheritable=descriptor <= 2)
    if stderr is not None:
        os.dup2(stderr, 2)
    sys.stdout, sys.stderr = (open(fd, "w", 1, errors="backslashreplace", closefd=False) for fd in (1, 2))  # noqa: SIM115


def reap(pid: int, seconds: float = GRACE_SECONDS) -> int | None:
    """Return the wait status of a child that was killed, or None if it does not die in this time."""
    for earlier in _unreaped[:]:
        if os.waitpid(earlier, os.WNOHANG)[0]:
            _unreaped.remove(earlier)
    # waitpid has no time limit, so poll. Not with tenacity: every run comes here, and importing it takes 40 ms.
    give_up = time.monotonic() + seconds
    pause = 0.0005
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if time.monotonic() >= give_up:
            _unreaped.append(pid)
            return None
        pause = min(pause * 1.5, 0.02)
        time.sleep(pause)
    return ended[1]


def _signal_in(status: int | None) -> int | None:
    """Return the signal that killed a child, from what `reap` gave."""
    if status is not None and os.WIFSIGNALED(status):
        return os.WTERMSIG(status)
    return None


def describe_exit(status: int | None) -> str:
    """Return what `reap` gave in words, such as "exit status 1"."""
    if status is None:
        return "stuck while exiting"
    return describe_exit_code(os.waitstatus_to_exitcode(status))


def describe_exit_code(code: int) -> str:
    """Return "exit status 1" for 1, and "killed by SIGSEGV" for -11."""
    if code >= 0:
        return f"exit status {code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"killed by {names.get(-code, f'signal {-code}')}"


os.register_at_fork(after_in_child=_unreaped.clear)
