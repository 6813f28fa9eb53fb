"""When a probe last made progress, so that the supervisor can tell a slow driver from a check that hangs.

The page is shared with every process that is forked after this module is imported.
"""

import ctypes
import mmap
import time

_last_beat = ctypes.c_double.from_buffer(mmap.mmap(-1, ctypes.sizeof(ctypes.c_double)))


def beat() -> None:
    """Note that a probe has made progress."""
    _last_beat.value = time.monotonic()


def seconds_since_beat() -> float:
    return time.monotonic() - _last_beat.value
