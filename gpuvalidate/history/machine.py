"""Tell a history that came with a cloned disk from this machine's own."""

import hashlib

from msgspec import Struct

from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.kernel.pci import pci_gpus

# The best first: an image often carries its machine id along. Only root may read DMI's UUID.
IDENTITIES = ("/sys/class/dmi/id/product_uuid", "/etc/machine-id")


class Machine(Struct, frozen=True):
    identities: dict[str, str] = {}  # by the file that tells it; see `digests`
    gpus: list[str] = []  # their UUIDs


def digests(node: Root, boot: str) -> dict[str, str]:
    """Return a digest of each identity. It differs for each boot, so that a capture does not give the machine away."""
    values = {path: node.known_value(path) for path in IDENTITIES}
    return {path: _digest(f"{boot} {value.lower()}") for path, value in values.items() if value}


def is_another(node: Root, earlier: Machine, earlier_boot: str, gpus: list[str]) -> bool:
    """Whether this node has another identity than the earlier machine, and none of its GPUs.

    Raise Unreadable while a GPU's UUID is not known, since the same GPUs may only have got a new main board.
    """
    own = digests(node, earlier_boot)
    best = next((path for path in IDENTITIES if path in own and path in earlier.identities), None)
    if not best or own[best] == earlier.identities[best] or set(gpus) & set(earlier.gpus):
        return False
    expected = [device for device in pci_gpus(node) if not device.passed_through]
    if earlier.gpus and expected and not gpus:
        raise Unreadable("the history may be another machine's, and the driver has not told the GPUs' UUIDs yet")
    return True


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
