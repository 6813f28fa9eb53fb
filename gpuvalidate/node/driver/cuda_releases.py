"""Which CUDA release, and which version of PTX, each driver supports."""

from gpuvalidate.node.system.machine import version_key

# The driver branch that came with each CUDA release.
BRANCHES = {
    (10, 0): 410, (10, 1): 418, (10, 2): 440,
    (11, 0): 450, (11, 1): 455, (11, 2): 460, (11, 3): 465, (11, 4): 470, (11, 5): 495, (11, 6): 510, (11, 7): 515,
    (11, 8): 520,
    (12, 0): 525, (12, 1): 530, (12, 2): 535, (12, 3): 545, (12, 4): 550, (12, 5): 555, (12, 6): 560, (12, 8): 570,
    (12, 9): 575,
    (13, 0): 580, (13, 1): 590, (13, 2): 595,
}  # fmt: skip
MINOR_COMPATIBLE_SINCE = 11
Release = tuple[int, int]
# CUDA 11.4 brought PTX 7.4, and 13.0 brought 9.0. These releases are the exceptions.
OTHER_PTX = {(10, 0): (6, 3), (10, 1): (6, 4), (10, 2): (6, 5), (12, 6): (8, 5), (12, 7): (8, 6), (12, 8): (8, 7),
             (12, 9): (8, 8)}  # fmt: skip
PTX_BEHIND_CUDA = 4


def dotted(release: tuple[int, ...]) -> str:
    """Return `12.4` for (12, 4)."""
    return ".".join(map(str, release))


def release_of(driver_version: str | None) -> Release | None:
    """Return the CUDA release that came with this driver. None for a branch that the table does not reach."""
    branch = version_key(driver_version or "0")[0]
    releases = [release for release, since in BRANCHES.items() if since <= branch <= max(BRANCHES.values())]
    return max(releases, default=None)


def first_branch_with(release: tuple[int, ...]) -> int | None:
    """Return the first driver branch that supports this release, if the table reaches it."""
    return next((branch for each, branch in BRANCHES.items() if each >= release), None)


def oldest_that_runs(build: tuple[int, ...]) -> tuple[int, ...]:
    """Return the oldest release whose driver runs a build for this one. That is the first of its major version."""
    if build[0] >= MINOR_COMPATIBLE_SINCE:
        return build[0], 0
    return build


def newest_ptx(release: Release) -> tuple[int, int]:
    """Return the newest version of PTX that a driver of this release compiles."""
    return OTHER_PTX.get(release, (release[0] - PTX_BEHIND_CUDA, release[1]))


def first_release_with(ptx: tuple[int, int]) -> Release | None:
    """Return the first release that compiles this version of PTX, if the table reaches it."""
    return next((release for release in BRANCHES if newest_ptx(release) >= ptx), None)
