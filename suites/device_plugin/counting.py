"""Compare the devices that a plugin offers with those that the node has."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from gpuvalidate import NotApplicable, Root, Unreadable
from gpuvalidate.node.access.optional import if_recorded
from gpuvalidate.node.kernel.loaded import driver_gpus
from gpuvalidate.node.kernel.pci import PciDevice
from gpuvalidate.node.kubernetes.kubelet import gpus_to_offer, mig_instances, minors_with_mig_instances
from gpuvalidate.node.probes.nvml import Nvml

_gpus_to_offer = if_recorded(otherwise=None)(gpus_to_offer)


class Counts(NamedTuple):
    """What a plugin offers. A shared device counts once."""

    gpus: int = 0
    instances: int = 0


class Shortage(NamedTuple):
    """Fewer devices are offered than the node has."""

    offered: int
    wanted: int
    noun: Literal["GPUs", "whole GPUs", "MIG instances"]
    in_mig_mode: frozenset[str] = frozenset()  # the addresses of the GPUs that were not expected whole

    def __str__(self) -> str:
        return f"only {self.offered} of {self.wanted} {self.noun}"


class NodeDevices:
    """The node's GPUs and MIG instances. `ask_nvml` is called only where the node's files leave a doubt."""

    def __init__(self, node: Root, gpus: list[PciDevice], ask_nvml: Callable[[], Nvml]) -> None:
        self.node = node
        self.gpus = gpus
        self._ask_nvml = ask_nvml

    def shortage(self, offered: Counts, offers_mig: bool) -> Shortage | None:
        """Return what is missing from the offer, if anything. A plugin that does not offer MIG counts each GPU once."""
        if not offers_mig:
            return self._shortage_of_gpus(offered.gpus)
        wanted = mig_instances(self.node)
        if offered.instances < wanted:
            return Shortage(offered.instances, wanted, "MIG instances")
        return self._shortage_beside_mig(offered.gpus)

    def _shortage_of_gpus(self, offered: int) -> Shortage | None:
        """Return the shortage, if any, for a plugin that offers only whole GPUs."""
        wanted = 1  # WSL2 and Jetson have a GPU that is not on the PCI bus
        if self.gpus:
            wanted = gpus_to_offer(self.node, self.gpus)
        if not wanted:
            raise NotApplicable("the nvidia module excludes every GPU")
        if offered < wanted:
            return Shortage(offered, wanted, "GPUs")
        return None

    def _shortage_beside_mig(self, offered: int) -> Shortage | None:
        """Return the shortage of whole GPUs, if any.

        With mixed MIG, each GPU that is not in MIG mode must be offered whole.
        """
        total = _gpus_to_offer(self.node, self.gpus)
        if total is None:
            total = len(self.gpus)
        minors = minors_with_mig_instances(self.node)
        if offered >= total - len(minors):
            return None
        # A GPU in MIG mode with no instance is rightly not offered, and only NVML shows that mode.
        in_mig_mode = {gpu.address for gpu in driver_gpus(self.node) if gpu.minor in minors}
        in_mig_mode |= self._in_mig_mode_by_nvml()
        wanted = total - len(in_mig_mode)
        if offered < wanted:
            return Shortage(offered, wanted, "whole GPUs", frozenset(in_mig_mode))
        return None

    def _in_mig_mode_by_nvml(self) -> set[str]:
        """Return the addresses of the GPUs in MIG mode. Raises Unreadable if NVML does not tell for one."""
        gpus = self._ask_nvml().gpus
        for gpu in gpus:
            if "mig" in gpu.declined:
                raise Unreadable(f"NVML did not say whether {gpu.label} is in MIG mode")
        return {gpu.address for gpu in gpus if gpu.mig and gpu.address}
