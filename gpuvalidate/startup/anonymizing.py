"""Anonymize a capture, and make sure that it still replays to the same findings."""

import logging

from msgspec.structs import replace

from gpuvalidate.api.settings import Settings
from gpuvalidate.capture.anonymize import without_names
from gpuvalidate.capture.file import Capture
from gpuvalidate.capture.replay import from_capture
from gpuvalidate.results.report import Report
from gpuvalidate.startup.replaying import judge

log = logging.getLogger(__name__)


def anonymize(capture: Capture, settings: Settings) -> Capture:
    """The capture with stand-ins for its names. Its report comes from a replay, so nothing of the live one is left."""
    thorough = _with_replayed_report(without_names(capture, node_everywhere=True), settings)
    if _outcomes(thorough.report) == _outcomes(capture.report):
        return thorough
    # A node named nvidia or dev: the word is part of paths that the checks ask for.
    careful = _with_replayed_report(without_names(capture, node_everywhere=False), settings)
    if _outcomes(careful.report) == _outcomes(capture.report):
        log.warning("the node's name is also a word in its paths or settings, and stays there")
        return careful
    log.warning("the anonymized capture replays to other findings than this run gave")
    return thorough


def _outcomes(report: Report) -> list[tuple[str, str, list[str]]]:
    return [(result.id, result.status, result.codes) for result in report.checks]


def _with_replayed_report(capture: Capture, settings: Settings) -> Capture:
    """Return the capture with the report that its own replay gives, and the live run's times."""
    own = {field: getattr(settings, field) for field in ("check_dirs", "site", "log_level", "log_format")}
    report = judge(from_capture(capture), "the capture", **own)
    live = capture.report
    report = replace(report, started=live.started, seconds=live.seconds, replayed=live.replayed, source=live.source)
    return replace(capture, report=report)
