"""How a check reads what earlier runs remembered, and hands over something new."""

import contextlib
import os
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuvalidate.api.findings import Note, gpu_subject
from gpuvalidate.api.settings import Settings
from gpuvalidate.durations import DAY, duration
from gpuvalidate.history.borrowing import ABANDONED_AFTER, must_borrow
from gpuvalidate.history.machine import digests, is_another
from gpuvalidate.history.stored import FILE_NAME, SIZE_LIMIT, Damaged, Stored, TooNew, parse
from gpuvalidate.node.access.facts import Facts, Unreadable, fact
from gpuvalidate.node.access.optional import if_known, if_recorded
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.kernel.loaded import known_driver_gpus
from gpuvalidate.node.kernel.xids import uptime
from gpuvalidate.varying import Varying

Value = TypeVar("Value")

UNTIL_ACCEPTED = 100 * 365 * DAY
BOOT_ID = "/proc/sys/kernel/random/boot_id"


class Remember(Note, frozen=True, kw_only=True):
    """A check yields this to keep a value for later runs. A key that no check yields keeps its value."""

    key: str
    value: Any  # plain data or a Struct
    seconds: float = 30 * DAY  # how long it is kept


class Past(Struct, frozen=True):
    """What earlier runs remembered, and where this run stands in time."""

    boot: str  # the kernel's id for this boot
    booted: float  # the history's clock as this boot began
    now: float  # the history's clock: seconds that the node has been up, over all boots
    values: dict[str, Any] = {}
    uuids: dict[str, str] = {}  # of the GPUs that the module holds now, by subject
    identities: dict[str, str] = {}  # of this machine
    afresh: bool = False  # the file is another machine's, so it gave no values
    borrowed: bool = False  # another run keeps it, and this one only reads it

    def get(self, key: str, kind: type[Value]) -> Value | None:
        """Return the remembered value, or None if there is none of this type."""
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.convert(self.values.get(key), kind)
        return None


class _Source(NamedTuple):
    """The fact's first argument. The directory is not among its other arguments, so a replay need not know it."""

    name: str
    facts: Facts
    node: Root
    directory: str


class _Loan(Struct, frozen=True):
    """The history that another run keeps. A node that has none gives neither field."""

    past: Past | None = None
    refusal: str = ""  # why the node's history cannot be used


@if_known(otherwise=None)
def recall(node: Root, settings: Settings) -> Past | None:
    """Return the history, or None if there is none to be had. For a check that stands without it."""
    return recall_or_raise(node, settings)


def recall_or_raise(node: Root, settings: Settings) -> Past | None:
    """Return the history. None without --state-dir, and in the replay of a file that holds none.

    Raise Unreadable if the node does not tell its boot or its uptime, or whether the history is its own.
    """
    if not settings.state_dir and not node.facts.replaying:
        return None
    source = _Source(node.name, node.facts, node, settings.state_dir or "")
    if node.facts.replaying:
        return remembered_history(source) or borrowed_history(source).past
    if must_borrow(settings):
        return borrowed_history(source).past
    return remembered_history(source)


def why_none_is_kept(node: Root, settings: Settings) -> list[str]:
    """Return a notice if --state-dir was given, and this run cannot use it."""
    if must_borrow(settings):
        loan = borrowed_history(_Source(node.name, node.facts, node, settings.state_dir or ""))
        if loan.refusal:
            return [f"The node's history in {settings.state_dir} is not used: {loan.refusal}"]
    try:
        recall_or_raise(node, settings)
    except Unreadable as reason:
        if not node.facts.replaying:
            return [f"This run neither reads nor changes the history: {reason}"]
    return []


@if_recorded(otherwise=None)
@fact
def remembered_history(source: _Source) -> Varying[Past]:
    """Read the history file."""
    return _past_of(source.node, _read(source.directory))


@if_recorded(otherwise=_Loan())
@fact
def borrowed_history(source: _Source) -> Varying[_Loan]:
    """Read the history file beneath the node's root. One that cannot be used does not count as an empty history."""
    try:
        data = source.node.read(os.path.join(source.directory, FILE_NAME), SIZE_LIMIT)
        if data is None:
            return _Loan()
        stored = parse(data)
        past = _past_of(source.node, stored)
    except (Unreadable, Damaged, TooNew) as error:
        return _Loan(refusal=str(error))
    if past.afresh:
        return _Loan(refusal="it is another machine's")
    if past.now - stored.clock > ABANDONED_AFTER:
        return _Loan(refusal=f"no run has added to it for over {duration(ABANDONED_AFTER)}")
    return _Loan(replace(past, borrowed=True))


def _past_of(node: Root, stored: Stored) -> Past:
    """Return the values that have not expired, with this boot's id and the time."""
    boot, up = node.value(BOOT_ID), uptime(node)
    if not boot or up is None:
        raise Unreadable(f"{BOOT_ID} or /proc/uptime is missing")
    boot = boot[:64]
    booted = stored.clock
    if boot == stored.boot:
        booted = stored.booted
    now = booted + up
    uuids = {gpu_subject(gpu.address): gpu.uuid for gpu in known_driver_gpus(node) if gpu.uuid}
    afresh = is_another(node, stored.machine, stored.boot, list(uuids.values()))
    values = {key: entry.value for key, entry in stored.entries.items() if entry.expires > now and not afresh}
    return Past(boot, booted, now, values, uuids, digests(node, boot), afresh)


def _read(directory: str) -> Stored:
    """Return the content of the history file.

    A file that cannot be used counts as empty. The supervisor says so when it saves.
    """
    with contextlib.suppress(Unreadable, Damaged, TooNew):
        if data := Root("/", Facts()).read(os.path.join(directory, FILE_NAME), SIZE_LIMIT):
            return parse(data)
    return Stored()
