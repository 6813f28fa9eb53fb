"""The CUDA driver API through ctypes. This runs only in a probe's child."""

import math
import os
import uuid
from ctypes import addressof, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p, create_string_buffer, sizeof
from typing import Any

from gpuvalidate.node.access.facts import Unreadable
from gpuvalidate.node.probes.answers import CallFailed, Failure
from gpuvalidate.node.probes.cuda import Cuda, CudaDevice, Launch
from gpuvalidate.node.probes.nvml import cuda_release
from gpuvalidate.node.probes.probe import Probe

CAPABILITY_MAJOR, CAPABILITY_MINOR, COMPUTE_PREEMPTION = 75, 76, 90
VALUES, THREADS = 4000, 256  # the last block is partly idle

# Device pointers are 64-bit numbers.
SIGNATURES: dict[str, list[Any]] = {
    "cuGetErrorName": [c_int, c_void_p],
    "cuDriverGetVersion": [c_void_p],
    "cuInit": [c_uint],
    "cuDeviceGetCount": [c_void_p],
    "cuDeviceGet": [c_void_p, c_int],
    "cuDeviceGetName": [c_void_p, c_int, c_int],
    "cuDeviceGetUuid_v2": [c_void_p, c_int],
    "cuDeviceGetAttribute": [c_void_p, c_int, c_int],
    "cuDevicePrimaryCtxRetain": [c_void_p, c_int],
    "cuDevicePrimaryCtxRelease_v2": [c_int],
    "cuCtxSetCurrent": [c_void_p],
    "cuCtxSynchronize": [],
    "cuModuleLoadData": [c_void_p, c_char_p],
    "cuModuleGetFunction": [c_void_p, c_void_p, c_char_p],
    "cuMemAlloc_v2": [c_void_p, c_size_t],
    "cuMemcpyHtoD_v2": [c_uint64, c_void_p, c_size_t],
    "cuMemcpyDtoH_v2": [c_void_p, c_uint64, c_size_t],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
    # Only the load test calls the rest.
    "cuOccupancyMaxActiveBlocksPerMultiprocessor": [c_void_p, c_void_p, c_int, c_size_t],
    "cuMemGetInfo_v2": [c_void_p, c_void_p],
    "cuMemHostAlloc": [c_void_p, c_size_t, c_uint],
    "cuMemFreeHost": [c_void_p],
    "cuMemFree_v2": [c_uint64],
    "cuMemcpyHtoDAsync_v2": [c_uint64, c_void_p, c_size_t, c_void_p],
    "cuMemcpyDtoHAsync_v2": [c_void_p, c_uint64, c_size_t, c_void_p],
    "cuMemcpyPeerAsync": [c_uint64, c_void_p, c_uint64, c_void_p, c_size_t, c_void_p],
    "cuDeviceCanAccessPeer": [c_void_p, c_int, c_int],
    "cuDeviceGetP2PAttribute": [c_void_p, c_int, c_int, c_int],
    "cuCtxEnablePeerAccess": [c_void_p, c_uint],
    "cuCtxDisablePeerAccess": [c_void_p],
    "cuEventCreate": [c_void_p, c_uint],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventQuery": [c_void_p],
    "cuEventSynchronize": [c_void_p],
    "cuEventElapsedTime": [c_void_p, c_void_p, c_void_p],  # drivers before 570 have no _v2
}
OLDER_NAMES = {"cuDeviceGetUuid_v2": "cuDeviceGetUuid", "cuDevicePrimaryCtxRelease_v2": "cuDevicePrimaryCtxRelease"}


class Caller:
    """Calls a function of libcuda by name. Raises CallFailed."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.about = ""  # such as " in the memory test", to tell where a probe failed

    def __call__(self, call: str, *arguments: Any, limit: float = math.inf) -> None:
        self.probe.calling(call + self.about, limit)
        function = getattr(self.probe.loaded, call, None)
        if not function and call in OLDER_NAMES:
            function = getattr(self.probe.loaded, OLDER_NAMES[call], None)
        if not function:
            raise Unreadable(f"this libcuda lacks {call}")
        function.argtypes = SIGNATURES[call]
        if code := function(*arguments):
            refused = self.probe.refused_devices()
            raise CallFailed(Failure(call + self.about, code, self._name_of(code), refused=refused))

    def succeeds(self, call: str, *arguments: Any, unless: int) -> bool:
        """False if the call returns this one code. Any other error raises CallFailed."""
        try:
            self(call, *arguments)
        except CallFailed as failed:
            if failed.failure.code != unless:
                raise
            return False
        return True

    def get(self, kind: Any, call: str, *arguments: Any) -> Any:
        """Make a call that puts its result in its first argument, and return that. `kind` is its ctypes type."""
        result = kind()
        self(call, byref(result), *arguments)
        return result.value

    def _name_of(self, code: int) -> str:
        """Return the name of an error code, such as CUDA_ERROR_NO_DEVICE, or ""."""
        name = c_char_p()
        if describe := getattr(self.probe.loaded, "cuGetErrorName", None):
            describe(code, byref(name))
        return (name.value or b"").decode(errors="replace")


def survey(probe: Probe) -> Cuda:
    """Start CUDA and list its devices."""
    cuda = Caller(probe)
    try:
        cuda("cuInit", 0)
        devices = [_device(cuda, ordinal) for ordinal in range(cuda.get(c_int, "cuDeviceGetCount"))]
    except CallFailed as failed:
        return Cuda(version=_version(cuda), failure=failed.failure)
    return Cuda(version=_version(cuda), devices=devices)


def _version(cuda: Caller) -> tuple[int, int] | None:
    """The CUDA version that the library supports. A stub or a mismatched library may not tell."""
    try:
        return cuda_release(cuda.get(c_int, "cuDriverGetVersion"))
    except (CallFailed, Unreadable):
        return None


def _device(cuda: Caller, ordinal: int) -> CudaDevice:
    """Ask libcuda what the device with this ordinal is."""
    device = cuda.get(c_int, "cuDeviceGet", ordinal)
    name, identity = create_string_buffer(256), create_string_buffer(16)
    cuda("cuDeviceGetName", name, len(name), device)
    cuda("cuDeviceGetUuid_v2", identity, device)
    major, minor, preemption = (
        cuda.get(c_int, "cuDeviceGetAttribute", attribute, device)
        for attribute in (CAPABILITY_MAJOR, CAPABILITY_MINOR, COMPUTE_PREEMPTION)
    )
    text = name.value.decode(errors="replace")
    return CudaDevice(str(uuid.UUID(bytes=identity.raw)), text, (major, minor), bool(preemption))


def launch(probe: Probe, ptx: bytes) -> Launch:
    """Run the kernel on the one visible device. Fresh input means that no earlier result can pass for this one."""
    cuda = Caller(probe)
    given = (c_uint * VALUES).from_buffer_copy(os.urandom(4 * VALUES))
    factor = int.from_bytes(os.urandom(4), "little") | 1
    try:
        cuda("cuInit", 0)
        device = cuda.get(c_int, "cuDeviceGet", 0)
        cuda("cuCtxSetCurrent", cuda.get(c_void_p, "cuDevicePrimaryCtxRetain", device))
        computed = _multiply_add(cuda, ptx, given, factor)
        cuda("cuDevicePrimaryCtxRelease_v2", device)  # which frees the module and the memory
    except CallFailed as failed:
        return Launch(failure=failed.failure)
    expected = [(value * factor + index) & 0xFFFFFFFF for index, value in enumerate(given)]
    if not (wrong := [index for index in range(VALUES) if computed[index] != expected[index]]):
        return Launch()
    first = wrong[0]
    example = f"value {first} is {computed[first]:#010x}, not {expected[first]:#010x}"
    return Launch(wrong=f"{len(wrong)} of {VALUES} values differ from the CPU's: {example}")


def _multiply_add(cuda: Caller, ptx: bytes, given: Any, factor: int) -> Any:
    """Compile and run the kernel in the current context, and return what it computed."""
    module = cuda.get(c_void_p, "cuModuleLoadData", ptx)
    kernel = cuda.get(c_void_p, "cuModuleGetFunction", module, b"multiply_add")
    size, computed = sizeof(given), (c_uint * VALUES)()
    source, target = (cuda.get(c_uint64, "cuMemAlloc_v2", size) for _ in range(2))
    cuda("cuMemcpyHtoD_v2", source, given, size)
    parameters = [c_uint64(source), c_uint64(target), c_uint(factor), c_uint(VALUES)]
    pointers = (c_void_p * len(parameters))(*map(addressof, parameters))
    cuda("cuLaunchKernel", kernel, math.ceil(VALUES / THREADS), 1, 1, THREADS, 1, 1, 0, None, pointers, None)
    cuda("cuCtxSynchronize")
    cuda("cuMemcpyDtoH_v2", computed, target, size)
    return computed
