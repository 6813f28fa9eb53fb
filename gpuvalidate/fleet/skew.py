"""How a fleet's nodes differ in their versions."""

from msgspec import Struct

from gpuvalidate.report.model import Report
from gpuvalidate.report.wording import natural

SKEW_KEYS = ("driver", "toolkit", "kernel")


class Skew(Struct):
    """A version in which the nodes differ."""

    key: str  # driver, toolkit or kernel
    versions: dict[str, list[str]]  # the nodes that have each, the commonest first
    odd: list[str]  # the nodes that differ from a version which more than half share


def find_skew(nodes: list[Report]) -> list[Skew]:
    by_key: dict[str, dict[str, list[str]]] = {key: {} for key in SKEW_KEYS}
    for report in nodes:
        seen = report.seen
        for key, versions in by_key.items():
            if version := getattr(seen, key):
                versions.setdefault(version, []).append(report.node)
    return list(filter(None, (_skew(key, versions) for key, versions in by_key.items())))


def _skew(key: str, versions: dict[str, list[str]]) -> Skew | None:
    """How the nodes differ in one version of their inventories. None if they agree."""
    if len(versions) < 2:
        return None
    versions = dict(sorted(versions.items(), key=lambda item: -len(item[1])))
    commonest, *others = versions.values()
    rest = sorted((name for names in others for name in names), key=natural)
    if len(commonest) > len(rest):
        return Skew(key, versions, odd=rest)
    return Skew(key, versions, odd=[])
