"""The options of `status` and `ungate`, which work on the marks on Nodes. Each field declares one."""

from typing import Annotated

from msgspec import Struct

from gpuvalidate.api.option import Option
from gpuvalidate.api.values import name, output, several, time_limit


class StatusSettings(Struct, frozen=True, kw_only=True):
    max_age: Annotated[
        float,
        Option(
            "a pass that was published longer ago than this is old, and undecided",
            "DURATION",
            time_limit,
            details="`watch` publishes after each run. If only `cluster` does, give a little more than the time between"
            " its runs.",
            default="1h",
            heading="what to show",
        ),
    ] = 3600.0
    all: Annotated[bool, Option("give each node a row, and shorten nothing")] = False
    json: Annotated[
        str | None,
        Option(
            "write every node's status as JSON",
            "FILE",
            output,
            details="Only the flag counts, since a variable or a config may name a report of another command.",
        ),
    ] = None


class UngateSettings(Struct, frozen=True, kw_only=True):
    all: Annotated[
        bool,
        Option(
            "every node", details="Only a flag chooses the nodes, never a variable or a config.", heading="which nodes"
        ),
    ] = False
    only_passes: Annotated[
        bool, Option("remove only the condition, and only where it is True", heading="what to remove")
    ] = False
    codes: Annotated[
        tuple[str, ...],
        Option(
            "forget only the causes with these codes, validators or patterns; alone, on every node",
            "CODE,..",
            several(name),
            details="A pattern looks like network.*. A node that another cause has closed stays closed, and a hold"
            " stays. Only a flag may give it.",
        ),
    ] = ()
