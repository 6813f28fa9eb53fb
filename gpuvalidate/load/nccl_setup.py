"""Where NCCL is, and how to make it use the node's RDMA adapters."""

import contextlib
import os
import sys

from gpuvalidate.load.results import NCCL, Order
from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.access.root import Entry, Root
from gpuvalidate.node.probes.probe import trusted_file

# With every other way between the GPUs closed, the data leaves by one adapter and comes back by another.
ONLY_THE_NETWORK = {
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
}
RDMA_DEFAULTS = {
    "NCCL_NET": "IB",  # or NCCL would fall back to TCP without a word
    "NCCL_IB_TIMEOUT": "16",  # an adapter that is out of reach gives an error in seconds, before it counts as a hang
    "NCCL_IB_MQP_RETRY_CNT": "2",  # by default NCCL tries for over a minute to find a route over RoCE
}
DEFAULTS = {"NCCL_SOCKET_IFNAME": "lo"}


def nccl_file(node: Root, order: Order) -> str | None:
    """The library that was named, or the node's, or the one that pip installed beside gpuvalidate."""
    if order.named_nccl:
        return order.named_nccl
    if order.nodes_nccl:
        with contextlib.suppress(Unreadable):
            return trusted_file(node, order.nodes_nccl, order.cuda)
    from_pip = (os.path.join(directory, "nvidia/nccl/lib", NCCL) for directory in sys.path if os.path.isabs(directory))
    return next(filter(os.path.isfile, from_pip), None)


def nccl_variables(rdma: bool) -> dict[str, str]:
    """The environment for one all-reduce. The operator's own NCCL_* variables replace the defaults."""
    defaults, forced = DEFAULTS, {}
    if rdma:
        defaults, forced = DEFAULTS | RDMA_DEFAULTS, ONLY_THE_NETWORK
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | forced


def rdma_devices(node: Root) -> dict[str, Entry]:
    """The device files of the RDMA adapters, or none if no port is active."""
    with contextlib.suppress(Unreadable):
        states = map(node.value, node.glob("/sys/class/infiniband/*/ports/*/state"))
        if "4: ACTIVE" in states:
            return {path: entry for path in node.glob("/dev/infiniband/*") if (entry := node.stat(path))}
    return {}
