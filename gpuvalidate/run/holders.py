"""Find the pods that hold a faulty GPU, so that the gate can tell their owners."""

import logging

from gpuvalidate.api.findings import gpu_subject
from gpuvalidate.api.settings import Settings
from gpuvalidate.inventory import Inventory, ListedGpu
from gpuvalidate.node.access.child import Child, NoAnswer
from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.kernel.loaded import known_driver_gpus
from gpuvalidate.node.usage.allocations import pods_by_device
from gpuvalidate.report.model import Report
from gpuvalidate.run.plan import fresh_root

log = logging.getLogger(__name__)
SECONDS = 5


def add_holders(report: Report, settings: Settings) -> None:
    """Add Inventory.holders. Nothing that goes wrong here changes the verdict."""
    faulty = {cause.subject for cause in report.causes if cause.subject.startswith(gpu_subject(""))}
    if not faulty:
        return
    node = fresh_root(settings)
    try:  # in a child, because a driver that hangs can block a read of its files
        holders = Child(lambda: _holders(node, faulty, report.seen.gpus or []), SECONDS).result(dict[str, list[str]])
    except (NoAnswer, Unreadable) as error:
        log.info("cannot tell which pods hold the faulty GPU: %s", error)
        return
    report.add_to_inventory(Inventory(holders=holders))


def _holders(node: Root, faulty: set[str], listed: list[ListedGpu]) -> dict[str, list[str]]:
    """Return the pods' UIDs for each faulty GPU that has any."""
    if not (pods := pods_by_device(node)):
        return {}
    names = _names_by_gpu(node, listed)
    nameless = [gpu for gpu in sorted(names.keys() | faulty) if not _uuids(names.get(gpu, set()))]
    if nameless and faulty.issuperset(nameless):  # a lost GPU tells no UUID, so it has one that no other has
        unclaimed = _uuids(set(pods)).difference(*names.values())
        names.setdefault(nameless[0], set()).update(unclaimed)
    holders = {gpu: sorted({uid for name in names.get(gpu, ()) for uid in pods.get(name, ())}) for gpu in faulty}
    return {gpu: uids for gpu, uids in sorted(holders.items()) if uids}


def _names_by_gpu(node: Root, listed: list[ListedGpu]) -> dict[str, set[str]]:
    """Return every name under which a device plugin may offer each GPU."""
    names: dict[str, set[str]] = {}
    for gpu in listed:
        names[gpu.subject] = {str(gpu.index), gpu.uuid or "", *gpu.mig_instances}
    for taken in known_driver_gpus(node):
        names.setdefault(gpu_subject(taken.address), set()).update({taken.uuid or "", f"nvidia{taken.minor}"})
    return names


def _uuids(names: set[str]) -> set[str]:
    return {name for name in names if name.startswith("GPU-")}
