"""--reboot: have Slurm reboot a node that we drained. Each fault gets one reboot."""

from msgspec.structs import replace

from gpuvalidate.gate.flaws import Flaw
from gpuvalidate.gate.repairs import Reboot, Target, had_its_reboot, is_any_left, repair_of, still_counting, targets_of
from gpuvalidate.gate.slurm.controller import Controller
from gpuvalidate.gate.slurm.memory import Memory, RebootRequest
from gpuvalidate.gate.slurm.store import Store


def has_booted_since(request: RebootRequest, boot: str) -> bool:
    return bool(boot) and boot != request.boot


def with_reboots_noted(memory: Memory, boot: str, unhealed: list[Flaw], shown: list[Flaw], now: float) -> Memory:
    """Return the memory once a new boot has answered our request, or no flaw is left that needs one."""
    request, reboots = memory.request, memory.reboots
    if request and has_booted_since(request, boot):
        reboots = [*reboots, Reboot(time=now, targets=request.targets)]
        request = None
    elif request and not is_any_left(request.targets, [*unhealed, *shown]):
        request = None
    return replace(memory, request=request, reboots=still_counting(reboots, unhealed, now))


def outlasted_a_reboot(flaws: list[Flaw], memory: Memory) -> bool:
    return any(repair_of(flaw, memory.met) and had_its_reboot(flaw, memory.reboots) for flaw in flaws)


def targets_of_a_reboot(flaws: list[Flaw], memory: Memory) -> tuple[Target, ...]:
    """Return those of the flaws that a reboot should fix, if the node is to get one."""
    if memory.request and memory.request.accepted:
        return ()  # an administrator has cancelled it
    if outlasted_a_reboot(flaws, memory) or any(repair_of(flaw, memory.met) == "service" for flaw in flaws):
        return ()  # it would not reopen the node, and could wipe the evidence
    return targets_of(flaw for flaw in flaws if repair_of(flaw, memory.met) == "reboot")


def request_reboot(name: str, request: RebootRequest, controller: Controller, store: Store) -> str:
    """Ask Slurm for the reboot, and return a line for the log. Raises SlurmError."""
    memory = store.memory()
    if not request.boot:
        return "The node is not rebooted: its boot id cannot be read"
    # Noted first, because a reboot that is not remembered would be repeated for ever.
    if not store.remember(replace(memory, request=request)):
        return "The node is not rebooted: that could not be noted in --state-dir"
    controller.reboot(name)
    store.remember(replace(memory, request=replace(request, accepted=True)))
    codes = dict.fromkeys(target.code for target in request.targets)
    return f"Slurm will reboot the node for {', '.join(codes)}. It stays drained until it is proven"
