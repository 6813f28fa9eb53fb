"""Keep thousands of reports in little memory. Most of one node's report repeats the others', so it is held once."""

import functools
import sys
from typing import Any

from gpuvalidate.api.findings import Measurement
from gpuvalidate.report.model import Report

INVENTORY_DEPTH = 6  # down to a port's counters


def share(report: Report) -> Report:
    """Give the report the strings and lists of earlier ones, and return it. Never change those lists in place."""
    for result in report.checks:
        result.id = sys.intern(result.id)
        result.validator = sys.intern(result.validator)
        result.reason = sys.intern(result.reason)
        result.repeats = sys.intern(result.repeats)
        result.gpu_use = sys.intern(result.gpu_use)
        result.codes = _shared_list(*result.codes)
        result.notes = _shared_list(*result.notes)
        result.subjects = _shared_list(*result.subjects)
    report.measurements = [
        Measurement(sys.intern(each.name), each.value, sys.intern(each.unit), sys.intern(each.subject))
        for each in report.measurements
    ]
    report.inventory = _with_shared_strings(report.inventory, INVENTORY_DEPTH)
    return report


@functools.lru_cache(maxsize=10_000)
def _shared_list(*words: str) -> list[str]:
    return list(words)


def _with_shared_strings(value: Any, depth: int) -> Any:
    if isinstance(value, str):
        return sys.intern(value)
    if depth and isinstance(value, dict):
        return {sys.intern(key): _with_shared_strings(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list):
        return [_with_shared_strings(item, depth - 1) for item in value]
    return value
