"""The capture file: a run's facts, the options that it ran with and its report, as gzipped JSON."""

import gzip
import json
from typing import Any

import msgspec
from msgspec import Struct

from gpuvalidate.api.option import declared
from gpuvalidate.api.settings import Settings
from gpuvalidate.capture.upgrade import note_unanswered, upgraded_facts
from gpuvalidate.errors import UsageError
from gpuvalidate.node.access.facts import split_label
from gpuvalidate.report.model import Report
from gpuvalidate.report.upgrade import upgraded
from gpuvalidate.writers.json import LIMIT, MOST_VALUES, count_values

FORMAT = 1
REVISION = 1  # of the facts within the format. Raise it with each new step in upgrade.py


class Capture(Struct, kw_only=True):
    capture: int = FORMAT
    revision: int = 0
    options: dict[str, Any]
    site_keys: list[str] = []
    report: Report
    facts: dict[str, Any]


def make_capture(settings: Settings, report: Report, facts: dict[str, Any]) -> Capture:
    """A run's capture, with those of its options that are kept and differ from their defaults."""
    given, defaults = msgspec.to_builtins(settings), msgspec.to_builtins(Settings())
    kept = [option for option in declared(Settings).values() if option.kept]
    options = {option.name: given[option.field] for option in kept if given[option.field] != defaults[option.field]}
    return Capture(
        revision=REVISION,
        options=options,
        site_keys=sorted(settings.site),
        report=report,
        facts=dict(sorted(facts.items())),
    )


def pack(capture: Capture) -> bytes:
    """The bytes of the file. Raises UsageError for a capture too large to be read again."""
    data = json.dumps(msgspec.to_builtins(capture), separators=(",", ":")).encode()
    if len(data) > LIMIT or count_values(data) > MOST_VALUES:
        raise UsageError(
            f"the capture would be larger than {LIMIT >> 20} MiB or {MOST_VALUES:,} values;"
            " narrow it with --only or --skip"
        )
    return gzip.compress(data, mtime=0)


def capture_from(content: Any, source: str) -> Capture | None:
    """The capture in loaded JSON, or None if that is something else. Raises UsageError for a damaged one."""
    if not isinstance(content, dict) or not isinstance(content.get("capture"), int):
        return None
    if content["capture"] > FORMAT:
        raise UsageError(
            f"{source} is a capture of format {content['capture']}, newer than this gpuvalidate reads; upgrade"
        )
    try:
        capture = msgspec.convert(content | {"report": upgraded(content.get("report"))}, Capture)
        for label in capture.facts:
            split_label(label)
        if capture.revision < REVISION:
            capture.facts = upgraded_facts(capture.facts, capture.report.version, capture.report.scope)
            note_unanswered(capture.options, capture.report)
            capture.revision = REVISION
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise UsageError(f"{source} is a damaged capture: {error}") from None
    return capture
