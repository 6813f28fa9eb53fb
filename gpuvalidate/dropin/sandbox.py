"""The components of nodes that give their GPUs to virtual machines."""

import logging
import posixpath

from gpuvalidate.dropin import kube
from gpuvalidate.dropin.smi import find_smi, require_smi
from gpuvalidate.dropin.step import NotReady, Step, operator_finding
from gpuvalidate.node.access.root import Root
from gpuvalidate.node.kernel.pci import DEVICES, PciDevice, nvidia_pci_devices, pci_gpus
from gpuvalidate.node.kubernetes.operator_paths import VALIDATIONS
from gpuvalidate.writers.files import write_atomically

log = logging.getLogger(__name__)

WORKLOAD_LABEL = "nvidia.com/gpu.workload.config"
CC_LABEL = "nvidia.com/cc.capable"
WORKLOADS = ("container", "vm-passthrough", "vm-vgpu")
VFIO_DRIVERS = ("vfio-pci", "nvgrace_gpu_vfio_pci")
CC_READY = f"{VALIDATIONS}/.cc-manager-ctr-ready"
MDEV_DEVICES = "/sys/bus/mdev/devices"
MDEV_PARENTS = "/sys/class/mdev_bus"
VIRTUAL_FUNCTIONS_SECONDS = 300


def cc_manager(step: Step) -> None:
    """Validate that the confidential computing mode is set, on a node that is capable of it."""
    step.validate("cc-manager", lambda: _require_cc_mode(step), [CC_READY])


def vfio_pci(step: Step) -> None:
    """On a passthrough node, validate that every GPU is bound to vfio-pci."""
    if _node_is_for(step, "vm-passthrough"):
        watched = [f"/sys/bus/pci/drivers/{driver}" for driver in VFIO_DRIVERS]
        step.validate("vfio-pci", lambda: _require_vfio(step.node()), watched)


def vgpu_manager(step: Step) -> None:
    """On a vGPU node, validate the vGPU manager's driver and the GPUs' virtual functions."""
    if not _node_is_for(step, "vm-vgpu"):
        return
    step.remove_ready_file("vgpu-manager")
    step.remove_ready_file("host-vgpu-manager")
    if not step.skips("vgpu-manager"):
        watched = ["/sys/module", step.flags.driver_install_dir, "/usr/bin/nvidia-smi"]
        step.wait_for(lambda: _require_vgpu_manager(step), watched)
        watched = [DEVICES, MDEV_PARENTS]
        step.wait_for(lambda: _require_virtual_functions(step.node()), watched, VIRTUAL_FUNCTIONS_SECONDS)
    if find_smi(step.node()):
        step.write_ready_file("host-vgpu-manager")
    else:
        step.write_ready_file("vgpu-manager")


def vgpu_devices(step: Step) -> None:
    """On a vGPU node, validate that a vGPU device exists."""
    if _node_is_for(step, "vm-vgpu"):
        step.validate("vgpu-devices", lambda: _require_vgpu(step.node()), [MDEV_DEVICES])


def _node_is_for(step: Step, wanted: str) -> bool:
    """Whether the node has this workload type. It also writes the type's file, which the operator's pods wait for."""
    label = kube.labels(step).get(WORKLOAD_LABEL)
    choices = (label, step.flags.default_gpu_workload_config)
    workload = next((choice for choice in choices if choice in WORKLOADS), "vm-passthrough")
    if label not in (None, workload):
        log.warning("%s=%s is none of %s: taking %s", WORKLOAD_LABEL, label, ", ".join(WORKLOADS), workload)
    write_atomically(step.status_path("workload-type"), f"{workload}\n")
    if workload != wanted:
        log.info("%s does not apply: this node is for %s", step.flags.component, workload)
    return workload == wanted


def _require_cc_mode(step: Step) -> None:
    if step.node().stat(CC_READY) or kube.labels(step).get(CC_LABEL) != "true":
        return
    summary = "The confidential computing mode is not set yet"
    evidence = [f"{CC_LABEL}=true", f"{CC_READY} is missing"]
    fix = "Read the log of this node's cc-manager pod"
    raise NotReady(operator_finding(summary, evidence=evidence, fix=fix, action="wait"))


def _require_gpus(node: Root) -> list[PciDevice]:
    """Return the GPUs on the bus. Raise NotReady if there is none, since any claim about all of them would hold."""
    if gpus := pci_gpus(node):
        return gpus
    evidence = [f"{DEVICES}: no GPU of vendor 0x10de"]
    fix = "Check the GPUs' seating and power. If the node has none, remove its nvidia.com/gpu labels"
    raise NotReady(
        operator_finding("No NVIDIA GPU is on the bus", evidence=evidence, fix=fix, action="inspect-hardware")
    )


def _require_vfio(node: Root) -> None:
    unbound = [gpu for gpu in _require_gpus(node) if gpu.driver not in VFIO_DRIVERS]
    if not unbound:
        return
    summary = "Not every GPU is bound to vfio-pci"
    evidence = [f"{gpu.address}: {gpu.driver or 'no driver'}" for gpu in unbound]
    fix = "Read the log of this node's vfio-manager pod, and check that the IOMMU is on"
    raise NotReady(operator_finding(summary, evidence=evidence, fix=fix, action="reconfigure"))


def _require_vgpu_manager(step: Step) -> None:
    node = step.node()
    if find_smi(node):
        require_smi(node, "/")
    else:
        require_smi(node, step.flags.driver_install_dir)


def _require_virtual_functions(node: Root) -> None:
    addresses = [gpu.address for gpu in _require_gpus(node)]
    if set(addresses) & set(node.names(MDEV_PARENTS)):  # a GPU that makes vGPUs without SR-IOV
        return
    evidence = []
    for address in addresses:
        enabled = node.value(f"{DEVICES}/{address}/sriov_numvfs")
        total = node.value(f"{DEVICES}/{address}/sriov_totalvfs")
        if total is None:
            log.warning("virtual functions are not checked on %s: it has no SR-IOV and is no mdev parent", address)
        elif enabled != total:
            evidence.append(f"{address}: {enabled} of {total}")
    if evidence:
        summary = "Not all virtual functions of the GPUs are on"
        fix = "Turn on SR-IOV in the firmware, then run this now and at every boot: /usr/lib/nvidia/sriov-manage -e ALL"
        raise NotReady(operator_finding(summary, evidence=evidence, fix=fix, action="reconfigure"))


def _require_vgpu(node: Root) -> None:
    addresses = {device.address for device in nvidia_pci_devices(node)}
    for path in node.glob(f"{MDEV_DEVICES}/*"):
        # Each name links to a subdirectory of its parent on the PCI bus.
        parent = posixpath.basename(posixpath.dirname(node.link(path) or ""))
        if parent in addresses:
            return
    evidence = [f"{MDEV_DEVICES}: none of NVIDIA's"]
    fix = "Read the log of this node's vgpu-device-manager pod, and check its label nvidia.com/vgpu.config"
    raise NotReady(operator_finding("No vGPU device exists", evidence=evidence, fix=fix, action="reconfigure"))
