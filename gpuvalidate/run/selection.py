"""Check ids, and which of them --only and --skip select.

An id is VALIDATOR.CHECK. A case of a parametrized check is VALIDATOR.CHECK[CASE].
"""

import re
from collections.abc import Collection

from gpuvalidate.api.settings import Settings

NOT_SELECTED = "not selected"


def validator_of(check_id: str) -> str:
    return check_id.partition(".")[0]


def without_case(check_id: str) -> str:
    return check_id.partition("[")[0]


def names_of(check_id: str) -> set[str]:
    """Return every name that stands for this check or case in an option."""
    return {check_id, without_case(check_id), validator_of(check_id)}


def case_id(check_id: str, pytest_id: str, taken: Collection[str]) -> str:
    """Return an id for a case that is not yet taken, and that --only, --skip and --findings can spell."""
    case = re.sub(r"::+|[^a-z0-9./:+-]+", "-", pytest_id.lower())
    candidate, number = f"{check_id}[{case}]", 1
    while candidate in taken:
        number += 1
        candidate = f"{check_id}[{case}-{number}]"
    return candidate


def is_stated(settings: Settings, option: str) -> bool:
    """Whether an option, such as "expect-gpus", differs from its default."""
    field = option.replace("-", "_")
    return bool(getattr(settings, field, None) != getattr(Settings(), field, None))


def skipped(settings: Settings, check_id: str) -> bool:
    """Whether --skip names this check or its validator."""
    return not names_of(check_id).isdisjoint(settings.skip)


def selected(settings: Settings, check_id: str) -> bool:
    """Whether --only and --skip let this check run, or at least one of its cases."""
    if skipped(settings, check_id):
        return False
    if not settings.only:
        return True
    return any(word in names_of(check_id) or without_case(word) == check_id for word in settings.only)


def validator_selected(settings: Settings, name: str) -> bool:
    """Whether --only and --skip may let a check of this validator run."""
    if name in settings.skip:
        return False
    return not settings.only or name in map(validator_of, settings.only)


def waivers_of(settings: Settings) -> list[str]:
    """Return Report.waivers: the codes that are ignored, and what the config or a variable skips.

    The flag --skip waives nothing, since it only narrows one run.
    """
    waivers = [code for code, weight in settings.findings.items() if weight == "ignore"]
    if "skip" not in settings.flags:
        waivers += settings.skip
    return waivers


def without_workloads(markers: str) -> str:
    """Return the -m expression that also leaves out every check which takes a GPU or starts a pod."""
    if markers:
        return f"({markers}) and not workload"
    return "not workload"
