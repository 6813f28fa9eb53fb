"""The DaemonSets that a closed node needs in order to reopen, and where each takes its tolerations.

The chart refuses an install by the same table. After a change, run k8s/render.py.
"""

import re

from msgspec import Struct

from gpuvalidate.kube.api import Object
from gpuvalidate.kube.nodes import HOLD, TAINT, labels_of


class Needed(Struct, frozen=True):
    pattern: str  # sought in "name=NAME app=LABEL owner=KIND/NAME ", by Python and by Go
    taints: tuple[str, ...]  # those that the DaemonSet must tolerate
    place: str  # where its tolerations are set


BOTH = (TAINT, HOLD)
ITS_OWN = "the tolerations in the DaemonSet's chart or manifest"

# The first match counts. A chart's name is part of its DaemonSets' names, so "nvidia" alone comes last.
NEEDED = (
    Needed(
        r"owner=(ClusterPolicy/|GPUCluster/|NVIDIADriver/default )",
        BOTH,
        "the GPU Operator's value daemonsets.tolerations",
    ),
    Needed(r"owner=NVIDIADriver/", BOTH, "spec.tolerations of the NVIDIADriver"),
    # A new node gets no driver before it has its labels. Node Feature Discovery's topology updater sets none.
    Needed(r"name=\S*topology-updater ", (), ""),
    Needed(
        r"(name|app)=\S*(node-feature-discovery|nfd-worker)",
        (HOLD,),
        "Node Feature Discovery's value worker.tolerations, which in the GPU Operator's chart is"
        " node-feature-discovery.worker.tolerations and in the device plugin's nfd.worker.tolerations",
    ),
    # With GPUDirect RDMA, it gets none before it has the adapters' driver.
    Needed(r"(name|app)=\S*mofed", (HOLD,), "spec.tolerations of the Network Operator's NicClusterPolicy"),
    Needed(r"name=\S*nvidia\S*-kubelet-plugin ", BOTH, "the DRA driver's value kubeletPlugin.tolerations"),
    Needed(r"name=\S*(nvidia|gpu-feature-discovery|dcgm)", BOTH, ITS_OWN),
    Needed(r"(name|app)=\S*gpuvalidate", (HOLD,), ITS_OWN),  # only our watcher lifts a hold
)


def place_to_tolerate(daemon_set: Object, key: str) -> str:
    """Return where the DaemonSet takes its tolerations, or an empty text if a node with this taint does not need it."""
    metadata = daemon_set["metadata"]
    text = f"name={metadata['name']} app={labels_of(daemon_set).get('app.kubernetes.io/name', '')} "
    for owner in metadata.get("ownerReferences") or ():
        text += f"owner={owner['kind']}/{owner['name']} "
    needed = next((row for row in NEEDED if re.search(row.pattern, text)), None)
    if needed and key in needed.taints:
        return needed.place
    return ""
