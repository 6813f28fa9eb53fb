"""Change the history file, under a lock and in one step."""

import contextlib
import fcntl
import os
import stat
from collections.abc import Callable, Iterator

from gpuvalidate.history.machine import Machine
from gpuvalidate.history.past import Past, Remember
from gpuvalidate.history.stored import FILE_NAME, SIZE_LIMIT, Damaged, RememberedValue, Stored, TooNew, encode, parse
from gpuvalidate.writers.files import write_and_rename

LOCK_SECONDS = 3
SET_ASIDE, PARTIAL, LOCK = f"{FILE_NAME}.damaged", f"{FILE_NAME}.new", f"{FILE_NAME}.lock"


def save(directory: str, past: Past, new: list[Remember]) -> list[str]:
    """Add one run's values, and return notices for its report. Nothing that goes wrong here fails a node."""
    notices: list[str] = []
    if past.borrowed:
        return notices
    if past.afresh:
        notices.append(f"The history in {directory} is that of another machine, so a new one begins")
    try:
        change(directory, lambda stored: _add(stored, past, new), notices.append)
    except (OSError, TooNew) as error:
        notices.append(f"The history in {directory} was not updated: {reason(error)}")
    return notices


def reason(error: Exception) -> str:
    if isinstance(error, BlockingIOError):
        return f"another run has held its lock for {LOCK_SECONDS} s"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error)


def _add(stored: Stored, past: Past, new: list[Remember]) -> None:
    """Another run may have saved since this one began. For each key, the run that began last wins."""
    if past.afresh and stored.machine.identities != past.identities:
        stored.entries, stored.machine = {}, Machine()
    stored.machine = Machine(past.identities, sorted(past.uuids.values()) or stored.machine.gpus)
    if stored.boot != past.boot:
        stored.boot, stored.booted, stored.clock = past.boot, past.booted, past.now
    stored.clock = max(stored.clock, past.now)
    for each in new:
        held = stored.entries.get(each.key)
        changed_meanwhile = held and held.value != past.values.get(each.key)
        if not (held and changed_meanwhile and held.written > past.now):
            stored.entries[each.key] = RememberedValue(each.value, written=past.now, expires=past.now + each.seconds)


def change(directory: str, edit: Callable[[Stored], None], notify: Callable[[str], None]) -> None:
    """Read the history, let `edit` change it, and write it. Raises OSError or TooNew."""
    os.makedirs(directory, mode=0o755, exist_ok=True)
    path = os.path.join(directory, FILE_NAME)
    with _locked(os.path.join(directory, LOCK)):
        try:
            stored = _load(path)
        except Damaged as error:
            os.replace(path, os.path.join(directory, SET_ASIDE))
            notify(f"The history {path} is damaged ({error}). It was set aside as {SET_ASIDE}, and a new one begun")
            stored = Stored()
        edit(stored)
        _replace(path, os.path.join(directory, PARTIAL), encode(stored))


@contextlib.contextmanager
def _locked(path: str) -> Iterator[None]:
    """The kernel frees the lock of a run that is killed. Only the file's owner can take it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    try:
        _take_lock(descriptor)
        yield
    finally:
        os.close(descriptor)


def _take_lock(descriptor: int) -> None:
    """Lock the file, waiting at most LOCK_SECONDS for another run. Raises BlockingIOError."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        import tenacity

        retrying = tenacity.Retrying(
            stop=tenacity.stop_after_delay(LOCK_SECONDS), wait=tenacity.wait_fixed(0.02), reraise=True
        )
        retrying(fcntl.flock, descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _load(path: str) -> Stored:
    if not os.path.lexists(path):
        return Stored()
    if not stat.S_ISREG(os.lstat(path).st_mode):
        raise Damaged("it is not a file")
    with open(path, "rb") as file:
        return parse(file.read(SIZE_LIMIT + 1))


def _replace(path: str, partial: str, data: bytes) -> None:
    """Write `data` to `partial`, and rename that to `path`.

    The partial file has a fixed name, so that runs which are killed leave one at most.
    """
    with contextlib.suppress(FileNotFoundError):
        os.unlink(partial)
    write_and_rename(path, partial, [data], mode=0o644)
