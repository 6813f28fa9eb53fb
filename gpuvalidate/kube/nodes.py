"""What a Node object says about its GPUs."""

import re
from typing import Any

from gpuvalidate.kube.api import NODES, Api, ApiError, Object

# A label and the value that marks a GPU node; None stands for any. They outlast the GPUs' capacity.
GPU_LABELS = {
    "nvidia.com/gpu.present": "true",
    "feature.node.kubernetes.io/pci-10de.present": "true",
    "feature.node.kubernetes.io/pci-0300_10de.present": "true",
    "feature.node.kubernetes.io/pci-0302_10de.present": "true",
    "cloud.google.com/gke-accelerator": None,
    "k8s.amazonaws.com/accelerator": None,
    "kubernetes.azure.com/accelerator": "nvidia",
    "karpenter.k8s.aws/instance-gpu-manufacturer": "nvidia",
    "eks.amazonaws.com/instance-gpu-manufacturer": "nvidia",
    "nvidia.com/gpu.product": None,
}
HOSTNAME_LABEL = "kubernetes.io/hostname"
CONDITION = "GPUValidated"
REPAIR_CONDITIONS = {"reboot": "GPURebootNeeded", "service": "GPUServiceNeeded"}
OUR_CONDITIONS = (CONDITION, *REPAIR_CONDITIONS.values())
TAINT = "gpuvalidate.io/failed"
HOLD = "gpuvalidate.io/pending"  # the taint of a node that waits for its first full pass
RECORD = "gpuvalidate.io/gate"  # the annotation that says what closed the node
UPGRADE_STATE = "nvidia.com/gpu-driver-upgrade-state"
MIG_STATE = "nvidia.com/mig.config.state"
VALIDATOR_STATE = "nvidia.com/gpu.deploy.operator-validator"
# A node has the first with the device plugin, the next two in DRA mode, and the last if it runs virtual machines.
PAUSED_LABELS = (
    VALIDATOR_STATE,
    "nvidia.com/gpu.deploy.dra-validator",
    "nvidia.com/gpu.deploy.dra-driver",
    "nvidia.com/gpu.deploy.sandbox-validator",
)
USED_LABELS = (
    HOSTNAME_LABEL,
    "kubernetes.io/os",
    "nvidia.com/cuda.driver",
    UPGRADE_STATE,
    MIG_STATE,
    *PAUSED_LABELS,
    TAINT,
)


def read_node(api: Api, name: str) -> Object:
    """Return the Node. Raises ApiError if there is none of that name."""
    node = api.get(NODES, name)
    if not node:
        raise ApiError(f"the cluster has no node named {name}", 404)
    return node


def is_gpu_resource(name: str) -> bool:
    return name.startswith(("nvidia.com/gpu", "nvidia.com/mig-")) and not re.search("mem|cores", name)


def gpu_amounts(quantities: dict[str, Any] | None) -> dict[str, int]:
    """Return the GPU resources in a capacity, or in a pod's limits."""
    amounts = {}
    for name, quantity in (quantities or {}).items():
        if is_gpu_resource(name) and re.fullmatch(r"[0-9]{1,9}k?", str(quantity)):
            amounts[name] = int(str(quantity).replace("k", "000"))  # the API writes 1000 as 1k
    return amounts


def labels_of(item: Object) -> dict[str, str]:
    return item["metadata"].get("labels") or {}


def annotations_of(item: Object) -> dict[str, str]:
    return item["metadata"].get("annotations") or {}


def boot_id_of(node: Object) -> str:
    return str(node.get("status", {}).get("nodeInfo", {}).get("bootID", ""))


def is_cordoned(node: Object) -> bool:
    return bool(node.get("spec", {}).get("unschedulable"))


def taints_of(node: Object) -> list[Object]:
    return node.get("spec", {}).get("taints") or []


def condition_of(item: Object, kind: str) -> Object:
    return next((found for found in item.get("status", {}).get("conditions") or () if found["type"] == kind), {})


def is_ready(node: Object) -> bool:
    return condition_of(node, "Ready").get("status") == "True"


def is_gpu_node(node: Object) -> bool:
    """Whether the node has GPUs or had them: when they vanish, the labels, the taints and a resource of 0 stay."""
    labels = labels_of(node)
    if labels.get("kubernetes.io/os", "linux") != "linux":
        return False
    return (
        any(key in labels and value in (None, labels[key]) for key, value in GPU_LABELS.items())
        or bool(gpu_amounts(node.get("status", {}).get("capacity")))
        or any(taint["key"] in ("nvidia.com/gpu", TAINT, HOLD) for taint in taints_of(node))
    )


def slim(node: Object) -> Object:
    """Return the parts of a Node that we use. Its images and field managers, which we drop, are most of its size."""
    metadata = node["metadata"]
    status = node.get("status", {})
    conditions = [found for kind in ("Ready", *OUR_CONDITIONS) if (found := condition_of(node, kind))]
    labels = {key: value for key, value in labels_of(node).items() if key in GPU_LABELS or key.startswith(USED_LABELS)}
    annotations = {key: value for key, value in annotations_of(node).items() if key == RECORD}
    identity = {key: metadata[key] for key in ("name", "uid", "resourceVersion")}
    return {
        "metadata": {"labels": labels, "annotations": annotations, **identity},
        "spec": {"taints": taints_of(node), "unschedulable": is_cordoned(node)},
        "status": {
            "capacity": gpu_amounts(status.get("capacity")),
            "conditions": conditions,
            "nodeInfo": {"bootID": boot_id_of(node)},
        },
    }


def labelled_driver(labels: dict[str, str]) -> str:
    """Return the driver's version from GPU Feature Discovery's labels, or an empty text."""
    parts = (labels.get(f"nvidia.com/cuda.driver.{part}") for part in ("major", "minor", "rev"))
    return labels.get("nvidia.com/cuda.driver-version.full") or ".".join(filter(None, parts))
