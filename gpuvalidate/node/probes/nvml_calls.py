"""The NVML survey: the system, and what each GPU is and how it is set up. This runs only in a probe's child."""

import contextlib
import time
from typing import Any

import pynvml
from msgspec.structs import replace

from gpuvalidate.node.probes.answers import CallFailed
from gpuvalidate.node.probes.nvml import Gpu, Instance, Nvml, cuda_release, sysfs_address
from gpuvalidate.node.probes.nvml_caller import NvmlCaller
from gpuvalidate.node.probes.nvml_health import flag, health_fields
from gpuvalidate.node.probes.nvml_processes import process_fields
from gpuvalidate.node.probes.probe import Probe

MOST_GPUS = 256
MIB = 1 << 20


def survey(probe: Probe) -> Nvml:
    """Start NVML and ask it about every GPU. Every call only reads."""
    pynvml.nvmlLib = probe.loaded
    nvml = NvmlCaller(probe)
    began = time.monotonic()
    try:
        nvml.must("nvmlInitWithFlags", 0)
        start_seconds = int(time.monotonic() - began)
        count = nvml.must("nvmlDeviceGetCount")
    except CallFailed as failed:
        return Nvml(failure=replace(failed.failure, refused=probe.refused_devices()))
    system = _system_fields(nvml)
    gpus = [_gpu(NvmlCaller(probe, f" for GPU {index}"), index) for index in range(min(count, MOST_GPUS))]
    asked = list(Nvml.__struct_fields__)
    return Nvml(gpus=gpus, refused=probe.refused_devices(), asked=asked, start_seconds=start_seconds, **system)


def _system_fields(nvml: NvmlCaller) -> dict[str, Any]:
    """Return the fields of `Nvml` that belong to no single GPU, as far as NVML tells them."""
    fields: dict[str, Any] = {}
    with contextlib.suppress(CallFailed):
        fields["cuda_version"] = cuda_release(nvml.must("nvmlSystemGetCudaDriverVersion"))
    with contextlib.suppress(CallFailed):
        state = nvml.must("nvmlSystemGetConfComputeState")
        fields["confidential"] = state.ccFeature == pynvml.NVML_CC_SYSTEM_FEATURE_ENABLED
        if fields["confidential"]:
            fields["confidential_ready"] = bool(nvml.must("nvmlSystemGetConfComputeGpusReadyState"))
    return fields


def _gpu(nvml: NvmlCaller, index: int) -> Gpu:
    """Ask about one GPU. If it stops answering, return only its identity and that failure."""
    identity: dict[str, Any] = {"index": index}
    try:
        handle = nvml.must("nvmlDeviceGetHandleByIndex", index)
        if pci := nvml.ask("address", "nvmlDeviceGetPciInfo", handle):
            identity["address"] = sysfs_address(pci.busId)
        identity["uuid"] = nvml.must("nvmlDeviceGetUUID", handle)
        identity["name"] = nvml.text("name", "nvmlDeviceGetName", handle)
        state = _setup_fields(nvml, handle) | _mig_fields(nvml, handle, identity["uuid"]) | health_fields(nvml, handle)
    except CallFailed as failed:
        return Gpu(**identity, failure=replace(failed.failure, refused=nvml.probe.refused_devices()))
    asked = list(Gpu.__struct_fields__)
    return Gpu(**identity, **state, asked=asked, unanswered=nvml.unanswered, declined=nvml.declined)


def _setup_fields(nvml: NvmlCaller, handle: Any) -> dict[str, Any]:
    """Return the fields of `Gpu` that say what it is and how it is set up."""
    fields = {
        "serial": nvml.text("serial", "nvmlDeviceGetSerial", handle),
        "vbios": nvml.text("vbios", "nvmlDeviceGetVbiosVersion", handle),
        "capability": nvml.ask("capability", "nvmlDeviceGetCudaComputeCapability", handle),
        "compute_mode": nvml.ask("compute_mode", "nvmlDeviceGetComputeMode", handle),
        "persistence": flag(nvml.ask("persistence", "nvmlDeviceGetPersistenceMode", handle)),
        "virtualization": nvml.ask("virtualization", "nvmlDeviceGetVirtualizationMode", handle),
    }
    if memory := nvml.ask("memory_mib", "nvmlDeviceGetMemoryInfo", handle):
        fields["memory_mib"] = memory.total // MIB
    with contextlib.suppress(CallFailed):  # most GPUs have none, and no error here is a fault
        fields["numa_node"] = nvml.must("nvmlDeviceGetNumaNodeId", handle)
    if fields["virtualization"] == pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU:
        fields["licensed"] = _licensed(nvml, handle)
    return fields


def _licensed(nvml: NvmlCaller, handle: Any) -> bool | None:
    """Return whether a vGPU holds a licence. None if it needs none."""
    found = nvml.ask("licensed", "nvmlDeviceGetGridLicensableFeatures", handle)
    if not found or not found.isGridLicenseSupported or not found.licensableFeaturesCount:
        return None
    return any(feature.featureState for feature in found.gridLicensableFeatures[: found.licensableFeaturesCount])


def _mig_fields(nvml: NvmlCaller, handle: Any, uuid: str) -> dict[str, Any]:
    """Return the GPU's MIG mode and its instances. An undivided GPU is its own one instance."""
    now, pending = nvml.ask("mig", "nvmlDeviceGetMigMode", handle) or (None, None)
    modes = {"mig": flag(now), "mig_pending": flag(pending)}
    if now:
        return {**modes, "instances": _mig_instances(nvml, handle)}
    return {**modes, "instances": [_instance(nvml, handle, uuid)]}


def _mig_instances(nvml: NvmlCaller, handle: Any) -> list[Instance]:
    instances = []
    for slot in range(nvml.ask("instances", "nvmlDeviceGetMaxMigDeviceCount", handle) or 0):
        part = nvml.ask("instances", "nvmlDeviceGetMigDeviceHandleByIndex", handle, slot)
        if part and (uuid := nvml.ask("instances", "nvmlDeviceGetUUID", part)):
            gpu_instance = nvml.ask("gpu_instance", "nvmlDeviceGetGpuInstanceId", part)
            instances.append(replace(_instance(nvml, part, uuid), gpu_instance=gpu_instance))
    return instances


def _instance(nvml: NvmlCaller, handle: Any, uuid: str) -> Instance:
    """Return a GPU or a MIG instance with its used memory and its processes."""
    used_mib = None
    version = None
    if nvml.symbol("nvmlDeviceGetMemoryInfo_v2"):  # where it exists, the first counts the driver's own memory as used
        version = pynvml.nvmlMemory_v2
    if memory := nvml.ask("used_mib", "nvmlDeviceGetMemoryInfo", handle, version):
        used_mib = memory.used // MIB
    return Instance(uuid, used_mib=used_mib, **process_fields(nvml, handle))
