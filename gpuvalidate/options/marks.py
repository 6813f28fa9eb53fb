"""The options of `status` and `ungate`, which work on the marks on Nodes. Each field declares one."""

from typing import Annotated

from msgspec import Struct

from gpuvalidate.api.option import Option


class StatusSettings(Struct, frozen=True, kw_only=True):
    pass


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
