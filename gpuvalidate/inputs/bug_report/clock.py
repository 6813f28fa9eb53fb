"""How long the node had been up when the report was made. The report does not say, yet an Xid's age matters."""

import contextlib
import re
from datetime import datetime

TIMED_LINE = re.compile(r"^\[ *(\d{1,12}\.\d+)\]", re.MULTILINE)
# Lines that give the time since boot and the time since 1970 together.
DATED_LINE = re.compile(
    r"\n\[ *(\d{1,12}\.\d+)\] (?:audit: type=\d+ audit|.{0,40}setting system clock to .{0,40}?)\((\d{10})\b"
)
FILE_TIME = re.compile(r"(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)\.\d+ ([+-]\d{4})")
LONGEST_UPTIME = 3 * 365 * 24 * 3600  # beyond this, the clock was wrong at boot


def estimate_uptime(dmesg: str, proc_file_listing: str) -> float | None:
    """Seconds since boot: at least the time of the last kernel message. None if the log has no times.

    A file in /proc bears the time at which it was first looked up, so the report was made then or later.
    """
    times = TIMED_LINE.findall(dmesg[-100_000:])
    if not times:
        return None
    last_message = float(times[-1])
    dated, listed = DATED_LINE.findall(dmesg), _file_time(proc_file_listing)
    if not dated or not listed:
        return last_message
    since_boot, since_1970 = dated[-1]
    by_the_clock = listed - (int(since_1970) - float(since_boot))
    if last_message < by_the_clock < LONGEST_UPTIME:
        return by_the_clock
    return last_message


def _file_time(listing: str) -> float | None:
    if found := FILE_TIME.search(listing):
        with contextlib.suppress(ValueError):
            return datetime.strptime(found[1] + found[2], "%Y-%m-%d %H:%M:%S%z").timestamp()
    return None
