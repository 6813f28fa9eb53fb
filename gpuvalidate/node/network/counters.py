"""The error counters of a port."""

import re

from gpuvalidate.node.access.facts import fact
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.network.adapters import ADAPTERS, interfaces_of
from gpuvalidate.varying import Varying

# By their directory, which is given from the adapter's.
COUNTERS = {
    "ports/{port}/counters": (
        "link_downed",
        "link_error_recovery",
        "symbol_error",
        "port_rcv_errors",
        "local_link_integrity_errors",
        "excessive_buffer_overrun_errors",
    ),
    "ports/{port}/hw_counters": (
        "rnr_nak_retry_err",
        "rx_drops",
        "rdma_read_wr_err",
        "rdma_write_wr_err",
        "unresponsive_remote_events",
        "impaired_remote_conn_events",
    ),
    "hw_counters": ("no_completion_cmds",),
}


@fact
def port_counters(root: Root, adapter: str, port: int) -> Varying[dict[str, int]]:
    """Return those of the counters that this port has, by name."""
    paths: dict[str, str] = {}
    for pattern, names in COUNTERS.items():
        directory = f"{ADAPTERS}/{adapter}/{pattern.format(port=port)}"
        present = root.known_names(directory)
        paths |= {name: f"{directory}/{name}" for name in names if name in present}
    if root.value(f"{ADAPTERS}/{adapter}/ports/{port}/link_layer") != "InfiniBand":
        for interface in list(interfaces_of(root, adapter).values())[:1]:
            paths["carrier_changes"] = f"{interface}/carrier_changes"
    texts = {name: root.known_value(path) or "" for name, path in paths.items()}
    # A virtual function's counters read "N/A (no PMA)".
    return {name: int(text) for name, text in texts.items() if re.fullmatch("[0-9]{1,19}", text)}
