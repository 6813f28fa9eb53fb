"""An extension may ship one library in several builds, and load the one that fits."""

import re

from gpuvalidate.node.apps.model import Library, Package


def alternatives_in(package: Package) -> list[list[Library]]:
    """Return the package's libraries, with those together whose paths differ only in their numbers."""
    groups: dict[str, list[Library]] = {}
    for library in package.libraries:
        groups.setdefault(re.sub(r"\d+", "", library.path), []).append(library)
    return list(groups.values())
