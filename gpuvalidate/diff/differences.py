"""What differs between two runs, without what differs between any two: times, process ids, UUIDs and readings."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.inspect import type_info

from gpuvalidate.capture.anonymize import UUID
from gpuvalidate.diff.changes import Change, changes, shown
from gpuvalidate.diff.steady import fact_type, varies, without_varying
from gpuvalidate.inventory import Inventory
from gpuvalidate.node.access.facts import describe, split_label
from gpuvalidate.report.model import Finding, Report, Status
from gpuvalidate.report.wording import amount

# The files of a process, and those that say which machine or boot this is.
NOISY_PATHS = re.compile(r"^/proc/(\d+|uptime|stat|sys/kernel/(hostname|random))\b|^/etc/(hostname|machine-id)$")
MEASURING_NOISE = 0.05  # as a share of the larger value


class Differences(Struct):
    gone: list[tuple[str, Finding]]  # each with its weight: cause, warn or ignored
    new: list[tuple[str, Finding]]
    sections: dict[str, list[Change]]

    def __bool__(self) -> bool:
        return bool(self.gone or self.new or any(self.sections.values()))


def compare(a: Report, b: Report, facts_a: dict[str, Any], facts_b: dict[str, Any], noise: bool = False) -> Differences:
    """What differs between two runs. With `noise`, also what differs between any two.

    A fact that only one run read is left out: the other run did not look, so we do not know that it differs.
    """
    old, new = _findings(a), _findings(b)
    sections = {
        "run": changes("", _about_the_run(a), _about_the_run(b)),
        "inventory": changes("", _inventory(a, noise), _inventory(b, noise)),
        "measurements": _measurement_changes(a, b, noise),
        "checks": _check_changes(_statuses(a), _statuses(b)),
        "facts": _fact_changes(_comparable(facts_a, noise), _comparable(facts_b, noise)),
    }
    return Differences(
        gone=[found for key, found in old.items() if key not in new],
        new=[found for key, found in new.items() if key not in old],
        sections={title: list(found) for title, found in sections.items()},
    )


def _about_the_run(report: Report) -> dict[str, str]:
    return {"verdict": report.verdict, "scope": report.scope, "gpuvalidate": report.version}


def _inventory(report: Report, noise: bool) -> Any:
    if noise:
        return report.inventory
    return _without_ids(without_varying(report.inventory, type_info(Inventory)))


def _statuses(report: Report) -> dict[str, Status]:
    return {check.id: check.status for check in report.checks}


def _measurement_changes(a: Report, b: Report, noise: bool) -> Iterator[Change]:
    """The measurements that both runs made, and that differ by more than any two runs' do."""
    earlier = {(each.name, each.subject, each.unit): each.value for each in a.measurements}
    for each in b.measurements:
        before = earlier.get((each.name, each.subject, each.unit), each.value)
        if before == each.value or (not noise and math.isclose(before, each.value, rel_tol=MEASURING_NOISE)):
            continue
        after = amount(each.value, each.unit)
        if before:
            after += f" ({each.value / before - 1:+.1%})"
        yield Change(f"{each.name} {each.subject}", amount(before, each.unit), after)


def _fact_changes(before: dict[str, Any], after: dict[str, Any]) -> Iterator[Change]:
    for name in sorted(before.keys() & after.keys()):
        yield from changes(name, before[name], after[name])


def _check_changes(before: dict[str, Status], after: dict[str, Status]) -> Iterator[Change]:
    """The checks whose status changed. One cause blocks many checks, so like changes share a line."""
    alike: dict[tuple[str | None, str | None], list[str]] = {}
    for change in changes("", before, after):
        alike.setdefault((change.before, change.after), []).append(change.what)
    return (Change(", ".join(ids), *statuses) for statuses, ids in alike.items())


def _findings(report: Report) -> dict[tuple[str, ...], tuple[str, Finding]]:
    """Return each finding with its weight, under a key that is equal for the same finding in another run."""
    weights = {"cause": report.causes, "warn": report.warnings, "ignored": report.ignored}
    return {
        (weight, finding.code, finding.subject, _without_ids(finding.summary)): (weight, finding)
        for weight, findings in weights.items()
        for finding in findings
    }


def _comparable(facts: dict[str, Any], noise: bool) -> dict[str, Any]:
    """Each fact's value, under a name that it also has on another node."""
    daemons = _process_names(facts)
    values: dict[str, Any] = {}
    for label, entry in facts.items():
        name, root, arguments = split_label(label)
        if not isinstance(entry, dict) or not (noise or _is_meaningful(name, arguments)):
            continue
        # A structured argument, such as a process or a library's files, only repeats what other facts say.
        words = [daemons.get(word, word) for word in arguments if not isinstance(word, (dict, list))]
        values.setdefault(describe(json.dumps([name, root, *words])), _fact_value(name, entry, noise))
    return values


def _fact_value(name: str, entry: dict[str, Any], noise: bool) -> Any:
    """One fact's value as it is compared and shown."""
    value = entry.get("value", f"unreadable: {entry.get('unreadable')}")
    if not noise:
        value = _without_ids(without_varying(value, fact_type(name)))
    if name == "stat" and isinstance(value, dict) and isinstance(value.get("mode"), int):
        value = value | {"mode": f"{value['mode']:04o}", "device": shown(value.get("device"))}
    return value


def _is_meaningful(name: str, arguments: list[Any]) -> bool:
    """Whether a difference in this fact means something."""
    return not varies(fact_type(name)) and not any(NOISY_PATHS.search(str(word)) for word in arguments[:1])


def _process_names(facts: dict[str, Any]) -> dict[int, str]:
    """The name of each process in the facts, by its id."""
    lists = [entry.get("value") for entry in facts.values() if isinstance(entry, dict)]
    items = [item for found in lists if isinstance(found, list) for item in found if isinstance(item, dict)]
    return {item["pid"]: item["name"] for item in items if isinstance(item.get("pid"), int) and "name" in item}


def _without_ids(value: Any) -> Any:
    """The value without the UUIDs and process ids in its text."""
    if isinstance(value, dict):
        return {UUID.sub(str(place), key): _without_ids(item) for place, (key, item) in enumerate(value.items())}
    if isinstance(value, list):
        return [_without_ids(item) for item in value]
    if isinstance(value, str):
        return re.sub(r"\bpid=\d+", "pid=N", UUID.sub("UUID", value))
    return value
