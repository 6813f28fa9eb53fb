"""Name the GPUs that have set bad memory aside, also where that is too little for a warning."""

from collections.abc import Iterator

from msgspec import Struct

from gpuvalidate.report.model import Report

# The inventory's counters that last for a GPU's life, the gravest first.
COUNTERS = {
    "remapped_rows_uncorrected": "Rows remapped for uncorrectable errors",
    "retired_pages": "Retired pages",
    "remapped_rows_corrected": "Rows remapped for corrected errors",
}
# A GPU with one of these findings is named already.
CODES = ("health.remapped-rows", "health.memory-wearing", "health.memory-worn-out")


class Wear(Struct, kw_only=True):
    """A count of bad memory that a GPU has set aside, and of which its node does not warn."""

    node: str  # its name
    subject: str  # the GPU
    counter: str  # its name in the inventory
    count: int  # over the GPU's life


def find_wear(nodes: list[Report]) -> list[Wear]:
    """Return the counts above zero, the highest first."""
    return sorted((wear for report in nodes for wear in _wear_of(report)), key=lambda wear: -wear.count)


def by_meaning(wear: list[Wear]) -> dict[str, list[Wear]]:
    """Return the counts under what each counter means."""
    groups = {meaning: [each for each in wear if each.counter == counter] for counter, meaning in COUNTERS.items()}
    return {meaning: group for meaning, group in groups.items() if group}


def _wear_of(report: Report) -> Iterator[Wear]:
    named = {finding.subject for finding in report.causes + report.warnings if finding.code in CODES}
    for gpu in report.seen.gpus or ():
        for counter in COUNTERS:
            if gpu.subject not in named and (count := gpu.counters.get(counter)):
                yield Wear(node=report.node, subject=gpu.subject, counter=counter, count=count)
