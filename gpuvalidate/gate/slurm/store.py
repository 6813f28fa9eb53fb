"""The files in STATE-DIR/slurm: why we drained the node, what else we remember, some reports, and two locks."""

import contextlib
import fcntl
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
import tenacity

from gpuvalidate import writers
from gpuvalidate.gate.flaws import Flaw, upgraded
from gpuvalidate.gate.slurm.memory import Memory
from gpuvalidate.report.model import Report
from gpuvalidate.writers.files import write_atomically

log = logging.getLogger(__name__)
MOST_REPORTS = 50


class Drain(msgspec.Struct, frozen=True, kw_only=True):
    """A drain of ours. It stays ours for as long as Slurm shows this reason."""

    format: int = 1
    reason: str
    flaws: list[Flaw]


def unhealed(memory: Memory, drain: Drain | None) -> list[Flaw]:
    """Return every flaw that waits for proof: those that have not drained the node, and those that have."""
    if drain:
        return [*memory.waiting, *drain.flaws]
    return memory.waiting


class Store:
    """Trouble with these files is logged, and never keeps a broken node from being drained."""

    def __init__(self, state_dir: str) -> None:
        self._directory = Path(state_dir, "slurm")
        self._drain = self._directory / "drain.json"
        self._memory = self._directory / "memory.json"
        self._reports = self._directory / "reports"
        with _logged(f"create {self._reports}"):
            self._reports.mkdir(parents=True, exist_ok=True)

    def last_drain(self) -> Drain | None:
        """Return what was recorded. None if nothing was, or if it cannot be read."""
        with _logged(f"read {self._drain}"), contextlib.suppress(FileNotFoundError):
            drain = msgspec.json.decode(self._drain.read_bytes(), type=Drain)
            return Drain(reason=drain.reason, flaws=list(map(upgraded, drain.flaws)))
        return None

    def record(self, drain: Drain) -> None:
        """Store why we drained the node.

        If this fails, the old record goes too: it lacks a flaw, so it could resume a broken node.
        """
        self.forget()
        with _logged(f"write {self._drain}"):
            write_atomically(str(self._drain), msgspec.json.encode(drain))

    def forget(self) -> None:
        with _logged(f"remove {self._drain}"):
            self._drain.unlink(missing_ok=True)

    def memory(self) -> Memory:
        """Return what was remembered. It is empty if nothing was, or if it cannot be read."""
        with _logged(f"read {self._memory}"), contextlib.suppress(FileNotFoundError):
            return msgspec.json.decode(self._memory.read_bytes(), type=Memory)
        return Memory()

    def remember(self, memory: Memory) -> bool:
        """Store it, and return whether that worked."""
        with _logged(f"write {self._memory}"):
            write_atomically(str(self._memory), msgspec.json.encode(memory))
            return True
        return False

    def keep_report(self, report: Report, label: str) -> Path | None:
        """Save the report beside the latest others, and return its path."""
        path = self._reports / f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{label}.json"
        with _logged(f"write {path}"):
            older = sorted(self._reports.glob("*.json"), reverse=True)
            for each in older[MOST_REPORTS - 1 :]:
                each.unlink(missing_ok=True)
            write_atomically(str(path), writers.render("json", report))
            return path
        return None

    @contextlib.contextmanager
    def lock(self, name: str, seconds: float, shared: bool = False) -> Iterator[bool]:
        """Wait this long for the lock. Gives False if another process still holds it."""
        with contextlib.ExitStack() as files:
            is_free = True
            with _logged(f"lock {self._directory / name}"):
                descriptor = os.open(self._directory / f"{name}.lock", os.O_RDWR | os.O_CREAT, 0o600)
                files.callback(os.close, descriptor)
                is_free = _acquire(descriptor, seconds, shared)
            yield is_free


def _acquire(descriptor: int, seconds: float, shared: bool) -> bool:
    """Children do not inherit this kind of lock, so a probe that is stuck in the driver cannot keep it."""
    kind = fcntl.LOCK_EX
    if shared:
        kind = fcntl.LOCK_SH
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(BlockingIOError),
        stop=tenacity.stop_after_delay(seconds),
        wait=tenacity.wait_fixed(0.1),
    )
    try:
        retrying(fcntl.lockf, descriptor, kind | fcntl.LOCK_NB)
    except tenacity.RetryError:
        return False
    return True


@contextlib.contextmanager
def _logged(attempt: str) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        log.warning("cannot %s: %s", attempt, error)
