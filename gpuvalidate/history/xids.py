"""Keep this boot's Xids after the kernel has overwritten them."""

from typing import NamedTuple

from msgspec import Struct

from gpuvalidate.history.past import Past, Remember
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.kernel.loaded import module_instance
from gpuvalidate.node.kernel.log import kernel_messages
from gpuvalidate.node.kernel.log_filter import MODULE_BEGAN, Message, needed
from gpuvalidate.node.kernel.xids import Xid, tells_of_an_error, xids, xids_in

KEY = "xids"
MOST_LINES = 500


class _Lines(Struct, frozen=True):
    boot: str
    module: int | None  # see module_instance
    messages: list[Message]


class XidsOfTheBoot(NamedTuple):
    xids: list[Xid]
    remember: list[Remember]  # for the check to yield


def xids_of_the_boot(node: Root, past: Past | None) -> XidsOfTheBoot:
    """Return the Xids in the log, and those that earlier runs saw there in this boot."""
    if not past:
        return XidsOfTheBoot(xids(node), [])
    logged = kernel_messages(node)
    module = module_instance(node)
    overwritten = [message for message in _seen_earlier(past, module) if message not in logged]
    messages = sorted([*overwritten, *logged], key=lambda message: message.seconds)
    kept = needed(filter(tells_of_an_error, messages))[-MOST_LINES:]
    return XidsOfTheBoot(xids_in(messages), [Remember(key=KEY, value=_Lines(past.boot, module, kept))])


def _seen_earlier(past: Past, module: int | None) -> list[Message]:
    """Return the remembered lines. A reload is added, since its own line may have been overwritten too."""
    earlier = past.get(KEY, _Lines)
    if not earlier or earlier.boot != past.boot or not earlier.messages:
        return []
    if module and earlier.module and module != earlier.module:
        return [*earlier.messages, Message(earlier.messages[-1].seconds, MODULE_BEGAN)]
    return earlier.messages
