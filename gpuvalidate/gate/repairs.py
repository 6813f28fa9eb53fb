"""Which repair a closed node needs: a reboot, hardware service, or neither. No fault gets a second reboot."""

from collections.abc import Collection
from typing import Literal

from msgspec import Struct

from gpuvalidate.gate.expectations import was_never_met
from gpuvalidate.gate.flaws import Flaw

Repair = Literal["", "reboot", "service"]
# A reboot resets every GPU too.
BY_ACTION: dict[str, Repair] = {"reboot": "reboot", "reset-gpu": "reboot", "inspect-hardware": "service"}
RETURN_SECONDS = 24 * 3600  # a fault that is back this soon after its reboot was not fixed by it


class Reboot(Struct, frozen=True, kw_only=True):
    """A reboot that was made for some faults."""

    time: float  # in seconds since 1970
    codes: tuple[str, ...]  # not their subjects, since a virtual machine may give a GPU another address at each boot


def repair_of(flaw: Flaw, met: Collection[str]) -> Repair:
    """Return what the flaw's own action asks for. What a node never had, no repair brings back."""
    if was_never_met(flaw, met):
        return ""
    return BY_ACTION.get(flaw.action, "")


def still_counting(reboots: list[Reboot], flaws: list[Flaw], now: float) -> list[Reboot]:
    """Return the reboots to remember: the recent ones, and those for a flaw that has not healed since."""
    codes = {flaw.code for flaw in flaws}
    return [each for each in reboots if now - each.time < RETURN_SECONDS or not codes.isdisjoint(each.codes)]


def had_its_reboot(code: str, reboots: list[Reboot]) -> bool:
    return any(code in each.codes for each in reboots)
