"""Ways to damage a file on a simulated node."""

import contextlib
import ctypes
import os
import random
import shutil

UNREADABLE = ("directory", "fifo", "loop", "forbidden", "huge")
DAMAGES = ("missing", "empty", "garbage", "escape", *UNREADABLE)
CAPABILITY_VERSION = 0x20080522
OVERRIDES = 0b110  # CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH


def inflict(damage, path, aside):
    """The sound file lies at `aside`, outside the root."""
    if damage in ("empty", "garbage", "huge", "forbidden"):
        shutil.copy(aside, path)
    match damage:
        case "empty":
            os.truncate(path, 0)
        case "garbage":
            with open(path, "wb") as file:
                file.write(random.Random(0).randbytes(3000))
        case "huge":
            os.truncate(path, 0)
            os.truncate(path, 10 << 30)
        case "forbidden":
            os.chmod(path, 0)
        case "directory":
            os.mkdir(path)
        case "fifo":
            os.mkfifo(path)
        case "loop":
            os.symlink(os.path.basename(path), path)
        case "escape":
            os.symlink("../" * 40 + str(aside), path)


@contextlib.contextmanager
def damaged(damage, path, aside):
    """Damage a file for the time of the block. A directory can only be forbidden."""
    if os.path.isdir(path):
        mode = os.stat(path).st_mode
        os.chmod(path, 0)
        try:
            yield
        finally:
            os.chmod(path, mode)
        return
    os.rename(path, aside)
    inflict(damage, path, aside)
    try:
        yield
    finally:
        if damage == "directory":
            os.rmdir(path)
        os.replace(aside, path)


@contextlib.contextmanager
def modes_enforced():
    """Make file modes hold for root too, in this thread and in what it forks."""
    libc = ctypes.CDLL(None)
    header, sets = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    effective = sets[0]
    sets[0] &= ~OVERRIDES
    assert libc.capset(header, sets) == 0
    try:
        yield
    finally:
        sets[0] = effective
        assert libc.capset(header, sets) == 0
