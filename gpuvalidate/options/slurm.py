"""The options of `slurm`. Each field declares one: see api/option.py."""

from typing import Annotated

from msgspec import Struct

from gpuvalidate.api import values
from gpuvalidate.api.option import Option


class SlurmSettings(Struct, frozen=True, kw_only=True):
    max_drained: Annotated[
        str,
        Option(
            "drain at most this many GPU nodes, or this share of them; a share allows at least one",
            "N|P%",
            values.number_or_share,
            details="Only gpuvalidate's own drains count. At the cap a cause is logged, and jobs start.",
            heading="draining",
        ),
    ] = "10%"
    drain_grace: Annotated[
        float,
        Option(
            "a cause that can heal drains only after this long",
            "DURATION",
            values.duration,
            details="Meanwhile the prolog requeues batch jobs, unless the node never met what it now fails.",
        ),
    ] = 300.0
    reboot: Annotated[
        bool,
        Option(
            "have Slurm reboot a drained node if that should fix it, once for each fault",
            details="It needs RebootProgram in slurm.conf.",
        ),
    ] = False
