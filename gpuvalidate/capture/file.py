"""The capture file: a run's facts, the options that it ran with and its report, as gzipped JSON."""

import gzip
import json
from typing import Any

import msgspec
from msgspec import Struct

from gpuvalidate.api.settings import Settings
from gpuvalidate.capture.upgrade import upgraded_facts
from gpuvalidate.errors import UsageError
from gpuvalidate.node.access.facts import split_label
from gpuvalidate.report.model import Report
from gpuvalidate.writers.json import LIMIT, MOST_VALUES, count_values

FORMAT = 1
REVISION = 1  # of the facts within the format. Raise it with each new step in upgrade.py

# The only options that a capture holds or can set. They describe the node and what was asked of it, and on replay
# none of them writes, runs or loads anything. `site` is free-form and may hold a token, so it stays out.
KEPT_OPTIONS = (
    *("only", "skip", "markers", "keywords", "findings"),
    *("host-root", "mounts", "driver-root", "scope", "container-root", "library-path", "pid"),
    *("expect-gpus", "expect-driver", "expect-modules", "cuda-version", "gpus", "require-workload", "probe-timeout"),
    *("expect-ports", "expect-idle", "strict", "load-test", "nccl-library"),
    *("node-name", "namespace", "workload-image", "runtime-class"),
)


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
    fields = {key: key.replace("-", "_") for key in KEPT_OPTIONS}
    options = {key: given[field] for key, field in fields.items() if given[field] != defaults[field]}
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
        capture = msgspec.convert(content, Capture)
        for label in capture.facts:
            split_label(label)
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise UsageError(f"{source} is a damaged capture: {error}") from None
    if capture.revision < REVISION:
        capture.facts = upgraded_facts(capture.facts, capture.report.version, capture.report.scope)
        capture.revision = REVISION
    return capture
