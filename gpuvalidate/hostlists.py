"""Lists of names as Slurm, pdsh and clush write them."""

import re
from collections.abc import Iterator


def expand(names: str) -> Iterator[str]:
    """Yield a, gpu08 and gpu09 for `a,gpu[08-09]`. Raises ValueError for a range that is no number.

    A short list can stand for billions of names, so take only as many as you can use.
    """
    for pattern in re.findall(r"(?:\[[^\]]*\]|[^,\[])+", names):
        yield from _names_of(pattern)


def _names_of(pattern: str) -> Iterator[str]:
    bracket = re.fullmatch(r"([^\[]*)\[([^\]]*)\](.*)", pattern)
    if not bracket:
        yield pattern
        return
    before, ranges, after = bracket.groups()
    for each_range in ranges.split(","):
        if not (ends := re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", each_range)):
            raise ValueError("a range that is no number")
        for number in range(int(ends[1]), int(ends[2] or ends[1]) + 1):
            for rest in _names_of(after):
                yield f"{before}{number:0{len(ends[1])}}{rest}"
