"""What the warps of an arithmetic launch report, and which SMs that shows to be wrong."""

import struct
from collections import Counter
from typing import NamedTuple

from gpuvalidate.load.problems import PROBLEMS

LAYOUT = struct.Struct("<4Q")


class Tally(NamedTuple):
    """One warp's report: `struct Tally` in kernels/arithmetic.cuh."""

    sm: int
    passes: int
    wrong: int  # sums that differ from the CPU's
    digest: int  # of all its sums


def unpack(data: bytes) -> list[Tally]:
    return list(map(Tally._make, LAYOUT.iter_unpack(data)))


def wrong_by_sm(tallies: list[Tally]) -> dict[int, int]:
    """Return how many sums each SM got wrong, if any."""
    counts: Counter[int] = Counter()
    for tally in tallies:
        if tally.wrong:
            counts[tally.sm] += tally.wrong
    return dict(counts)


def outvoted_by_sm(tallies: list[Tally]) -> dict[int, int]:
    """Return how many warps of each SM got other sums than most of those that had the same problems."""
    convicted = set(wrong_by_sm(tallies))
    outvoted = []
    for first_problem in range(PROBLEMS):
        alike = [tally for tally in tallies[first_problem::PROBLEMS] if tally.passes]
        outvoted += _outvoted(alike, convicted)
    return dict(Counter(tally.sm for tally in outvoted))


def _outvoted(alike: list[Tally], convicted: set[int]) -> list[Tally]:
    """Return the warps whose digest is not the usual one, or all of them where the votes are even.

    An SM that the CPU has shown to be wrong has no vote.
    """
    if len({tally.digest for tally in alike}) <= 1:
        return []
    votes = Counter(tally.digest for tally in alike if tally.sm not in convicted)
    winners = [digest for digest, count in votes.items() if count == max(votes.values())]
    if len(winners) != 1:
        return alike
    return [tally for tally in alike if tally.digest != winners[0]]
