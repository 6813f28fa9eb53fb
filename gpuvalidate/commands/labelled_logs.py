"""Take off what a program put before each line of a log, so that the reports in it can be read."""

import re
from collections import defaultdict

LABEL = rb"\[pod/\S{1,600}\] | {0,8}[\w.-]{1,253}: "  # kubectl logs --prefix; srun --label, pdsh and clush
TIME = rb"\d{4}-\d\d-\d\dT[\d:.]{8,20}(?:Z|[+-]\d\d:\d\d) "  # kubectl logs and docker logs, with --timestamps
PREFIX = rb"^(?P<label>%b)?(?P<time>%b)?" % (LABEL, TIME)
REPORT_START = re.compile(PREFIX + rb'(?:  |\{)"schema": ?\d', re.MULTILINE)
LINE = re.compile(PREFIX + rb"(?P<text>.*)", re.MULTILINE)
LONGEST_PREFIX = 1024


def without_labels(log: bytes) -> bytes:
    """The bare lines, with those of each report's label together. A log with no labelled report is left as it is."""
    if not _has_labelled_report(log):
        return log
    labels = {start["label"] for start in REPORT_START.finditer(log)}
    by_label: dict[bytes | None, bytearray] = defaultdict(bytearray)
    for line in LINE.finditer(log):
        if line["label"] in labels:
            by_label[line["label"]] += line["text"] + b"\n"
        else:  # kept, since it may hold a report that is cut short
            by_label[b""] += line[0] + b"\n"
    return b"".join(by_label.values())


def _has_labelled_report(log: bytes) -> bool:
    """It looks only at the lines that may start a report, since a fleet's own file is large."""
    for key in re.finditer(rb'"schema":', log):
        start = REPORT_START.match(log, log.rfind(b"\n", max(0, key.start() - LONGEST_PREFIX), key.start()) + 1)
        if start and (start["label"] or start["time"]):
            return True
    return False
