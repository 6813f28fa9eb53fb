"""The errors that the kernel counts for a PCIe link and for the host's memory, since boot."""

import posixpath
import re

from msgspec import Struct

from gpuvalidate.node.access.facts import fact
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.kernel.log_filter import PCI_ADDRESS
from gpuvalidate.node.kernel.pci import DEVICES
from gpuvalidate.varying import Varying

CONTROLLERS = "/sys/devices/system/edac/mc"
GENERATIONS = {"2.5": 1, "5": 2, "8": 3, "16": 4, "32": 5, "64": 6}  # by GT/s


class LinkEnd(Struct, frozen=True):
    """A GPU, or the port that it is plugged into. Each end counts the errors in what it receives."""

    address: str
    best_generation: int | None = None
    # None where the kernel has no AER, as when the firmware handles the errors or in a virtual machine.
    corrected: Varying[int | None] = None
    nonfatal: Varying[int | None] = None
    fatal: Varying[int | None] = None


@fact
def link_ends(node: Root, address: str) -> list[LinkEnd]:
    """Return the device and then, if it shows, its port. Nothing if the device is not on the bus."""
    if not (entry := node.stat(f"{DEVICES}/{address}")):
        return []
    directories = [entry.path]
    port = posixpath.dirname(entry.path)
    if re.fullmatch(PCI_ADDRESS, posixpath.basename(port)):
        directories.append(port)
    return [_link_end(node, directory) for directory in directories]


def _link_end(node: Root, directory: str) -> LinkEnd:
    """Read one end of a link from its directory in sysfs."""
    speed = (node.value(f"{directory}/max_link_speed") or "").partition(" ")[0].removesuffix(".0")
    return LinkEnd(
        address=posixpath.basename(directory),
        best_generation=GENERATIONS.get(speed),
        corrected=_total(node, f"{directory}/aer_dev_correctable"),
        nonfatal=_total(node, f"{directory}/aer_dev_nonfatal"),
        fatal=_total(node, f"{directory}/aer_dev_fatal"),
    )


def _total(node: Root, path: str) -> int | None:
    """Return the sum that an aer_dev_* file gives, or None if there is no such file."""
    if found := re.search(r"^TOTAL_ERR_\w+ (\d{1,20})$", node.value(path) or "", re.MULTILINE):
        return int(found[1])
    return None


@fact
def uncorrectable_host_errors(node: Root) -> dict[str, int]:
    """Return each memory controller's count, by the path of its file. Nothing where no EDAC driver is loaded."""
    paths = [f"{CONTROLLERS}/{name}/ue_count" for name in node.names(CONTROLLERS, "mc[0-9]*")]
    counts = {path: node.value(path) or "" for path in paths}
    return {path: int(count) for path, count in counts.items() if re.fullmatch(r"[0-9]{1,20}", count)}
