"""Find where each validator comes from, and give it its name."""

import importlib.metadata
import os
import re

from gpuvalidate.api.settings import Settings
from gpuvalidate.errors import UsageError

BUILT_IN = (
    "driver", "toolkit", "glibc", "cuda", "health", "network", "devchar", "device-plugin", "slurmd", "app", "load",
)  # fmt: skip


def is_built_in(source: str) -> bool:
    return source.startswith("gpuvalidate.plugins.")


def sources_of(settings: Settings) -> dict[str, str]:
    """Return each validator's module name or directory, by its name. The built-in ones come first."""
    points = importlib.metadata.entry_points(group="gpuvalidate.validators")
    found = [(_plain(point.name), point.module) for point in points]
    found += [(_plain(os.path.basename(directory)), directory) for directory in settings.check_dirs]
    found.sort(key=_rank)

    sources: dict[str, str] = {}
    for name, source in found:
        first = sources.setdefault(name, source)
        if first == source:
            continue
        if is_built_in(first):
            raise UsageError(
                f"your validator {source} has the name of the built-in validator {name!r}. Rename its directory or"
                f" entry point, such as to site-{name}, and use the new name in its codes and in your options"
            )
        raise UsageError(f"two validators are named {name!r}: {first} and {source}. Rename one of them")
    return sources


def _plain(name: str) -> str:
    """Return a directory's or an entry point's name as a validator's: lower case, with `-` between words."""
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")


def _rank(validator: tuple[str, str]) -> tuple[int, str]:
    """Return a sort key that puts the built-in validators first, in their usual order."""
    name, source = validator
    if is_built_in(source) and name in BUILT_IN:
        return BUILT_IN.index(name), name
    return len(BUILT_IN), name
