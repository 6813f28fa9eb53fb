"""A pod's termination message, which `kubectl describe` shows."""

from gpuvalidate.report.model import Report
from gpuvalidate.text import printable
from gpuvalidate.writers.signature import Signature

# The kubelet keeps 4096 bytes a container and 12 KiB a pod, and cuts from the front.
LIMIT = 2048
SIGNATURE = Signature("a termination message", ("PASS", "FAIL", "UNDECIDED"), shared=True)


def render(report: Report) -> str:
    lines = []
    for cause in report.causes:
        lines += [
            f"FAIL {cause.code}: {cause.summary}",
            *(f"  {line}" for line in cause.evidence[:3]),
            f"  Fix: {cause.fix}",
        ]
    lines = lines or [f"UNDECIDED {problem}" for problem in report.problems] or [f"PASS {report.headline}"]
    lines += [f"WARN {warning.code}: {warning.summary}" for warning in report.warnings]
    lines += [f"NOTE {remark}" for remark in report.remarks]
    return within_limit(lines)


def within_limit(lines: list[str]) -> str:
    """As much of the lines as the kubelet keeps."""
    return "\n".join(map(printable, lines)).encode()[: LIMIT - 1].decode(errors="ignore") + "\n"
