"""What the hooks remember of a node from one run to the next, whether or not it is drained."""

from msgspec import Struct

from gpuvalidate.gate.flaws import Flaw
from gpuvalidate.gate.repairs import Reboot, Target


class Told(Struct, frozen=True, kw_only=True):
    """A warning that the log already has."""

    code: str
    subject: str
    checks: tuple[str, ...]  # those that raised it


class RebootRequest(Struct, frozen=True, kw_only=True):
    boot: str  # the id of the boot in which we asked
    targets: tuple[Target, ...]
    accepted: bool = False  # without an answer, Slurm may still have got it


class Memory(Struct, frozen=True, kw_only=True):
    format: int = 1
    met: list[str] = []  # the expectations that the node has ever met
    waiting: list[Flaw] = []  # those that are in no drain's record, because of the grace or the cap
    why_waiting: str = ""  # as the log last had it
    warnings: list[Told] = []
    request: RebootRequest | None = None  # until the node has booted again
    reboots: list[Reboot] = []
