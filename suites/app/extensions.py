"""What both the check of builds and that of libraries must know of an extension."""

import re

from gpuvalidate.node.apps.model import Application, Library, Package


def alternatives_in(package: Package) -> list[list[Library]]:
    """Return the package's libraries, with those together whose paths differ only in their numbers.

    It may ship one library in several builds, and load the one that fits.
    """
    groups: dict[str, list[Library]] = {}
    for library in package.libraries:
        groups.setdefault(re.sub(r"\d+", "", library.path), []).append(library)
    return list(groups.values())


def framework_of(app: Application, package: Package) -> Package | None:
    return next((each for each in app.frameworks if each.module == package.uses), None)


def is_for_another_cuda(app: Application, package: Package) -> bool:
    """Whether it says that it was built for another major version of CUDA than its framework."""
    framework = framework_of(app, package)
    return bool(framework and framework.cuda and package.cuda and package.cuda[0] != framework.cuda[0])
