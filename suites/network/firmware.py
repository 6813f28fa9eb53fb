"""An adapter's firmware is alive, and is the version that its peers run."""

import re

from gpuvalidate import Caution, Code, Examined, Fault, Findings, NotApplicable, Root, check
from gpuvalidate.history.past import DAY
from gpuvalidate.node.hints import known_or
from gpuvalidate.node.kernel.log import kernel_messages, last_match, quote, quoted, readable_log
from gpuvalidate.node.kernel.xids import recent_messages
from gpuvalidate.node.network.adapters import Adapter, rdma_adapters
from gpuvalidate.node.network.cards import MELLANOX, Card, rdma_cards, slot_of

from .peers import majority

DEAD = Code(
    "network.firmware-dead",
    "The kernel log says that an adapter's firmware stopped answering, and the driver has not recovered it since.",
    action="reboot",
)
DIFFERS = Code(
    "network.firmware-differs",
    "An adapter runs other firmware than most like boards of this node.",
    action="reconfigure",
)
DIED = re.compile(
    r"Will cause a leak of a command resource|health compromised|unrecoverable hardware error"
    r"|Fatal error \d+ detected|health recovery failed|Firmware over \d+ MS"
)
RECOVERED = re.compile(r"health recovery succeeded|firmware version: ")  # the driver logs the version at each start


@check(scope="node", required=False)
def firmware(node: Root) -> Findings:
    """No adapter's firmware has died since boot."""
    cards = _mellanox_cards(node)
    if not cards:
        raise NotApplicable("no ConnectX or BlueField adapter on this node")
    kernel_messages(node)  # an unreadable log proves nothing
    for card in cards:
        yield Examined(card.subject)
    yield from dead_cards(node).values()


def _mellanox_cards(node: Root) -> list[Card]:
    return [card for card in rdma_cards(node) if card.vendor == MELLANOX and not card.passed_through]


def dead_cards(node: Root) -> dict[str, Fault]:
    """Return one fault for each card whose firmware is dead, by its slot."""
    faults: dict[str, Fault] = {}
    if not any(line.startswith("mlx5_core") and DIED.search(line) for line in readable_log(node)):
        return faults
    for card in known_or(None, _mellanox_cards, node) or []:
        lines = _lines_of_death(node, card.address)
        if lines and not _has_outlived(node, card, lines[-1]):
            faults.setdefault(slot_of(card.address), _dead(node, card, lines))
    return faults


def _lines_of_death(node: Root, address: str) -> list[str]:
    """Return the fatal lines since the firmware last started."""
    fatal = []
    for line in _lines_about(node, address):
        if DIED.search(line):
            fatal.append(line)
        elif RECOVERED.search(line):
            fatal.clear()
    return fatal


def _has_outlived(node: Root, card: Card, line: str) -> bool:
    """Tell whether the line is over a day old, and the firmware reports an active port. Timeouts log no recovery."""
    if any(message.text == line for message in recent_messages(node, DAY)):
        return False
    adapters = [adapter for adapter in known_or(None, rdma_adapters, node) or [] if adapter.address == card.address]
    return any(port.is_active for adapter in adapters for port in adapter.ports)


def _lines_about(node: Root, address: str) -> list[str]:
    return [line for line in readable_log(node) if line.startswith("mlx5_core") and f" {address}" in line]


def logged_about(node: Root, address: str, pattern: str) -> list[str]:
    """Return as evidence the driver's last line about this adapter that matches."""
    if not address:
        return []
    return quoted(last_match(_lines_about(node, address), pattern))


def _dead(node: Root, card: Card, lines: list[str]) -> Fault:
    """Return the fault for a card whose firmware no longer answers. `lines` are from the kernel log."""
    adapters = known_or(None, rdma_adapters, node) or []
    label = next((adapter.label for adapter in adapters if adapter.address == card.address), card.address)
    return Fault(
        f"The firmware of adapter {label} has stopped answering",
        evidence=[*map(quote, lines[-3:]), *logged_about(node, card.address, "High Temperature|insufficient power")],
        fix="Drain the node and power-cycle it. If it comes back, update the adapter's firmware or replace the adapter",
        code=DEAD,
        subject=card.subject,
    )


@check(scope="node", required=False)
def firmware_versions(rdma_for_jobs: list[Adapter]) -> Findings:
    """Like boards run the same firmware."""
    known = [adapter for adapter in rdma_for_jobs if adapter.board and adapter.firmware]
    for adapter in known:
        versions = [peer.firmware for peer in known if peer.board == adapter.board]
        if len(versions) == 1:
            continue
        yield Examined(adapter.subject)
        usual = majority(versions)
        if usual and usual != adapter.firmware:
            yield Caution(
                f"Adapter {adapter.label} runs firmware {adapter.firmware}, and its peers {usual}",
                evidence=[f"{versions.count(usual)} of {len(versions)} adapters of board {adapter.board} run {usual}"],
                fix="Give them all one version with the vendor's firmware tool, then drain the node and reboot it",
                code=DIFFERS,
                subject=adapter.subject,
            )
