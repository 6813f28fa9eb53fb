"""Adapters can reach the GPUs' memory directly, and nothing sends that traffic through the CPU."""

import itertools
import re

from gpuvalidate import Caution, Code, Examined, Findings, NotApplicable, Root, Unreadable, check
from gpuvalidate.advice.platforms import platform_fix
from gpuvalidate.node.access.optional import if_recorded
from gpuvalidate.node.kernel.generations import generation_of
from gpuvalidate.node.kernel.gpudirect import DIRECT_MODULES
from gpuvalidate.node.kernel.loaded import LoadedModule, known_driver_gpus, loaded_module, module_states
from gpuvalidate.node.kernel.pci import gpus_for_driver, pci_gpus
from gpuvalidate.node.kubernetes.operator_paths import DRIVER_CONTAINER_READY
from gpuvalidate.node.network.adapters import Adapter
from gpuvalidate.node.network.topology import (
    COMPLETION_REDIRECT,
    REQUEST_REDIRECT,
    acs_control,
    bridges_between,
    has_arm_cpu,
    iommu_mode,
)
from gpuvalidate.node.system.machine import is_virtual_machine, kernel_release, known_distribution, version_key

PEERMEM = DIRECT_MODULES["nvidia-peermem"]
PEER_MEMORY_FILES = (  # NCCL looks for these
    "/sys/module/nvidia_peermem/version",
    "/sys/kernel/mm/memory_peers/nv_mem/version",
    "/sys/kernel/mm/memory_peers/nv_mem_nc/version",
)
DMA_BUF_KERNEL = "5.12"
DMA_BUF_CAPABILITY = (7, 5)  # Turing
REDIRECTS = REQUEST_REDIRECT | COMPLETION_REDIRECT
TRANSLATING = ("DMA", "DMA-FQ")
CONSUMER_GPU = re.compile("GeForce|TITAN")
GRACE_GPU = re.compile(r"\bG[HB]\d00\b")

NO_GPUDIRECT = Code(
    "network.no-gpudirect",
    "Neither nvidia-peermem nor dma-buf lets the adapters reach GPU memory, so NCCL copies through the host's.",
    action="reconfigure",
    rule=f"dma-buf needs the open kernel module, Turing or later, and Linux {DMA_BUF_KERNEL}. GeForce GPUs are not"
    " judged, nor is EFA, which has its own way. An older RHEL or SUSE kernel may have a backport, so it is listed as"
    " not checked.",
)
ACS = Code(
    "network.acs-redirect",
    "ACS on a PCIe switch sends the traffic between a GPU and its adapter, or another GPU, through the CPU.",
    action="reconfigure",
    rule="It warns when such a switch port redirects requests or completions. Reading that needs root. Virtual"
    " machines, their hosts and Arm machines such as Grace are not judged, since they need ACS.",
)
IOMMU = Code(
    "network.iommu-translates",
    "On a bare-metal x86 node, the IOMMU translates the addresses of a GPU or adapter, which GPUDirect does not allow.",
    action="reconfigure",
    rule=f"It warns when the device's IOMMU group has type {' or '.join(TRANSLATING)}. Virtual machines, their hosts"
    " and Arm machines such as Grace are not judged, since they need the IOMMU.",
)

_recorded_stat = if_recorded(otherwise=None)(Root.stat)


@check(scope="node", required=False)
def gpudirect(node: Root, rdma_in_use: list[Adapter]) -> Findings:
    """GPUDirect RDMA has one of its two ways: the peermem module or dma-buf."""
    module = loaded_module(node)
    if not module:
        raise NotApplicable("the nvidia module is not loaded")
    _require_gpus_that_can(node)
    obstacles = _why_no_dma_buf(node, module)
    if obstacles and not _has_peermem(node):
        if all(adapter.is_efa for adapter in rdma_in_use):
            raise NotApplicable("EFA's driver has its own way to GPU memory")
        if module.open and known_distribution(node).family in ("rhel", "suse"):
            raise Unreadable("cannot tell whether this distribution has added dma-buf to its older kernel")
        yield Caution(
            "GPUDirect RDMA is not available: there is neither nvidia-peermem nor dma-buf",
            evidence=["/proc/modules: no nvidia_peermem", *obstacles],
            fix=_how_to_get_gpudirect(node),
            code=NO_GPUDIRECT,
        )
    yield Examined()


def _models(node: Root) -> list[str]:
    return [gpu.model for gpu in known_driver_gpus(node)]


def _require_gpus_that_can(node: Root) -> None:
    if not gpus_for_driver(node):
        raise NotApplicable("no GPU for this node's driver")
    if _models(node) and all(map(CONSUMER_GPU.search, _models(node))):
        raise NotApplicable("GeForce GPUs have no GPUDirect RDMA")


def _has_peermem(node: Root) -> bool:
    if any(name in module_states(node) for name in PEERMEM.modules):
        return True
    return any(_recorded_stat(node, path) for path in PEER_MEMORY_FILES)  # a bug report has only the modules


def _has_old_gpus(node: Root) -> bool:
    generations = filter(None, (generation_of(gpu.device_id) for gpu in gpus_for_driver(node)))
    return any(generation.capability < DMA_BUF_CAPABILITY for generation in generations)


def _why_no_dma_buf(node: Root, module: LoadedModule) -> list[str]:
    """Return each reason why GPUDirect RDMA cannot use dma-buf here. Empty if it can."""
    obstacles = []
    if _has_old_gpus(node):
        obstacles.append("dma-buf needs a Turing or later GPU")
    if not module.open:
        obstacles.append("dma-buf needs the open kernel module, and the proprietary one is loaded")
    if version_key(kernel_release(node)) < version_key(DMA_BUF_KERNEL):
        obstacles.append(f"dma-buf needs Linux {DMA_BUF_KERNEL} or later, and this is {kernel_release(node)}")
    return obstacles


def _how_to_get_gpudirect(node: Root) -> str:
    """Return the fix that suits this node, for a missing GPUDirect RDMA."""
    if node.known_to_exist(DRIVER_CONTAINER_READY):
        return "Have the GPU Operator load nvidia-peermem (driver.rdma.enabled=true), or use the open kernel module"
    if fix := platform_fix(node, "a driver with nvidia-peermem, or with the open kernel module"):
        return fix
    fix = (
        "modprobe nvidia_peermem && echo nvidia_peermem >> /etc/modules-load.d/gpudirect.conf."
        f" If that fails, install {PEERMEM.comes_with}"
    )
    if _has_old_gpus(node):
        return fix
    return f"{fix}. Or use the open kernel module on Linux {DMA_BUF_KERNEL} or later"


def _require_bare_x86(node: Root) -> None:
    """Elsewhere ACS and the IOMMU are on for a reason, and to switch them off does harm."""
    if is_virtual_machine(node):
        raise NotApplicable("in a virtual machine, the hypervisor decides this")
    if has_arm_cpu(node) or any(map(GRACE_GPU.search, _models(node))):
        raise NotApplicable("Grace and other Arm machines need the IOMMU")
    if any(gpu.passed_through for gpu in pci_gpus(node)):
        raise NotApplicable("GPUs are passed through to virtual machines, which need ACS and the IOMMU")
    _require_gpus_that_can(node)


@check(scope="node", required=False)
def acs(node: Root, rdma_in_use: list[Adapter]) -> Findings:
    """No PCIe switch redirects the traffic between a GPU and its adapter, or another GPU."""
    _require_bare_x86(node)
    gpus = {gpu.address: f"GPU {gpu.address}" for gpu in gpus_for_driver(node)}
    names = gpus | {adapter.address: adapter.label for adapter in rdma_in_use}
    pairs: dict[str, str] = {}  # for each bridge, two devices that it stands between
    for gpu, other in itertools.product(gpus, reversed(names)):
        for bridge in bridges_between(node, gpu, other):
            pairs.setdefault(bridge, f"{names[gpu]} and {names[other]}")
    if not pairs:
        raise NotApplicable("no GPU shares a PCIe switch with an adapter or another GPU")
    controls = {bridge: acs_control(node, bridge) or 0 for bridge in sorted(pairs)}
    yield Examined()
    if bridges := [bridge for bridge, control in controls.items() if control & REDIRECTS]:
        yield Caution(
            "ACS on a PCIe switch sends the GPUs' peer traffic through the CPU",
            evidence=[f"{each}: ACS control {controls[each]:#06x}, between {pairs[each]}" for each in bridges[:8]],
            fix="Unless this node gives PCI devices to virtual machines, turn ACS off in the BIOS, or add"
            f" 'pci=disable_acs_redir={';'.join(bridges)}' to the kernel's command line, with those quotes for"
            " GRUB. Then drain the node and reboot it",
            code=ACS,
        )


@check(scope="node", required=False)
def iommu(node: Root, rdma_in_use: list[Adapter]) -> Findings:
    """The IOMMU is off, or in pass-through mode, for the GPUs and the adapters."""
    _require_bare_x86(node)
    addresses = [gpu.address for gpu in gpus_for_driver(node)] + [adapter.address for adapter in rdma_in_use]
    modes = {address: iommu_mode(node, address) for address in addresses}
    yield Examined()
    if translated := [address for address, mode in modes.items() if mode in TRANSLATING]:
        yield Caution(
            "The IOMMU translates the addresses that GPUDirect RDMA uses",
            evidence=[f"iommu_group/type is {modes[translated[0]]} for {', '.join(translated)}"],
            fix="Add iommu=pt to the kernel's command line, then drain the node and reboot it",
            code=IOMMU,
        )
