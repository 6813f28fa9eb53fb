"""One short line: the message of a Node Problem Detector condition, or the reason of a drained Slurm node."""

import re

from gpuvalidate.report.model import Report
from gpuvalidate.text import counted, printable

# Node Problem Detector cuts at this many bytes, in the middle of a character if need be.
LIMIT = 80
# A GPU's address and UUID would leave no room for what is wrong with it.
SHORTER_NAMES = (
    (r"(GPU \d+) \((?:[0-9a-f]+:[0-9a-f:.]+|GPU-)[^()]*\)", r"\1"),
    (r"GPU \(([0-9a-f]+:[0-9a-f:.]+)[^()]*\)", r"GPU \1"),
    (r"\b((?:GPU|MIG)-[0-9a-f]{8})-[0-9a-f-]{27}", r"\1"),
)


def render(report: Report) -> str:
    """The line. It holds no time, so that the condition is updated only when the node changes."""
    text, tail = _with_short_names(report.headline), ""
    if report.causes:
        text = f"{report.causes[0].code}: {text}"
        if len(report.causes) > 1:
            tail = f" (+{len(report.causes) - 1})"
    elif report.verdict != "pass":
        text = f"Undecided: {text}"
    elif report.warnings:
        tail = f" ({counted(len(report.warnings), 'warning')})"
    data, room = printable(text).encode(), LIMIT - len(tail)
    if len(data) > room:
        data = data[: room - 3] + b"..."
    return data.decode(errors="ignore") + tail + "\n"


def _with_short_names(text: str) -> str:
    for pattern, replacement in SHORTER_NAMES:
        text = re.sub(pattern, replacement, text)
    return text
