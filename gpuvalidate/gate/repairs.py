"""Which repair a closed node needs: a reboot, hardware service, or neither. No fault gets a second reboot."""

from collections.abc import Collection, Iterable
from typing import Literal

from msgspec import Struct

from gpuvalidate.gate.expectations import was_never_met
from gpuvalidate.gate.flaws import Flaw

Repair = Literal["", "reboot", "service"]
# A reboot resets every GPU too.
BY_ACTION: dict[str, Repair] = {"reboot": "reboot", "reset-gpu": "reboot", "inspect-hardware": "service"}
RETURN_SECONDS = 24 * 3600  # a fault that is back this soon after its reboot was not fixed by it


class Target(Struct, frozen=True, order=True):
    """A fault that a reboot is to fix. It has no address, since a virtual machine may get new ones at each boot."""

    code: str
    uuid: str = ""
    driver: str = ""  # so that the next upgrade's mismatch is another fault

    def covers(self, flaw: Flaw) -> bool:
        """What either side does not know counts as the same: a lost GPU tells no UUID."""
        pairs = [(self.uuid, flaw.uuid), (self.driver, flaw.driver)]
        return self.code == flaw.code and all(ours == its for ours, its in pairs if ours and its)


class Reboot(Struct, frozen=True, kw_only=True):
    time: float  # in seconds since 1970
    targets: tuple[Target, ...]


def repair_of(flaw: Flaw, met: Collection[str]) -> Repair:
    """Return what the flaw's own action asks for. What a node never had, no repair brings back."""
    if was_never_met(flaw, met):
        return ""
    return BY_ACTION.get(flaw.action, "")


def targets_of(flaws: Iterable[Flaw]) -> tuple[Target, ...]:
    return tuple(sorted({Target(flaw.code, flaw.uuid, flaw.driver) for flaw in flaws}))


def is_any_left(targets: Iterable[Target], flaws: list[Flaw]) -> bool:
    return any(target.covers(flaw) for target in targets for flaw in flaws)


def still_counting(reboots: list[Reboot], flaws: list[Flaw], now: float) -> list[Reboot]:
    """Return the reboots to remember: the recent ones, and those for a flaw that has not healed since."""
    return [each for each in reboots if now - each.time < RETURN_SECONDS or is_any_left(each.targets, flaws)]


def had_its_reboot(flaw: Flaw, reboots: list[Reboot]) -> bool:
    return any(is_any_left(each.targets, [flaw]) for each in reboots)
