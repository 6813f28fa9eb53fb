"""Findings as log lines, for a process that validates again and again."""

import logging
from collections.abc import Sequence

from gpuvalidate.report.model import Finding


def describe(finding: Finding) -> str:
    """A finding on one line, with a little evidence and its fix."""
    parts = [finding.summary, *finding.evidence[:3]]
    if finding.code:
        parts[0] += f" [{finding.code}]"
    if finding.fix:
        parts.append(f"fix: {finding.fix}")
    return " | ".join(filter(None, parts))


class News:
    """Remembers which findings were logged."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._logged: dict[str, list[tuple[str, str]]] = {}

    def log_once(self, label: str, findings: Sequence[Finding]) -> None:
        """Log each finding once, for as long as it lasts under this label."""
        for finding in findings:
            if (finding.code, finding.summary) not in self._logged.get(label, ()):
                self._log.warning("%s: %s", label, describe(finding))
        self._logged[label] = [(finding.code, finding.summary) for finding in findings]
