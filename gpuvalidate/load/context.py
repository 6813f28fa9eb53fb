"""One device's CUDA context: memory, launches and timing. This runs only in a probe's child.

All work goes to the default stream, so that it runs in the order of the calls.
"""

import statistics
import time
from collections.abc import Callable
from ctypes import addressof, byref, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p, sizeof
from typing import Any

import tenacity

from gpuvalidate.load.results import HANG_SECONDS, Specs
from gpuvalidate.node.probes.answers import CallFailed
from gpuvalidate.node.probes.cuda import DEVICE_UNAVAILABLE, INVALID_DEVICE
from gpuvalidate.node.probes.cuda_calls import CAPABILITY_MAJOR, Caller

SM_COUNT, INTEGRATED, MEMORY_CLOCK_KHZ, MEMORY_BUS_BITS = 16, 18, 36, 37
FIRST_WITH_TENSOR_CORES = 7
EVENT_BLOCKING_SYNC = 1  # sleep while waiting, or a pod with a CPU limit would be throttled
DEFAULT_STREAM = None
TAKEN = (DEVICE_UNAVAILABLE, INVALID_DEVICE)  # driver 470 gives the second for the first
HANDOVER_SECONDS = 5
FEWEST_SAMPLES = 3
GIGA = 1e9


class Context:
    """The primary context of the visible device with this ordinal. Its methods raise CallFailed."""

    def __init__(self, cuda: Caller, ordinal: int) -> None:
        self.cuda = cuda
        self.device = cuda.get(c_int, "cuDeviceGet", ordinal)
        self.handle = _primary_context(cuda, self.device)
        self.enter()
        self.start_event = cuda.get(c_void_p, "cuEventCreate", EVENT_BLOCKING_SYNC)
        self.end_event = cuda.get(c_void_p, "cuEventCreate", EVENT_BLOCKING_SYNC)

    def enter(self) -> None:
        """Make later calls go to this device."""
        self.cuda("cuCtxSetCurrent", self.handle)

    def release(self) -> None:
        """Free all that the context holds."""
        self.cuda("cuDevicePrimaryCtxRelease_v2", self.device)

    def specs(self) -> Specs:
        transfers_a_second = 2 * 1000 * self._attribute(MEMORY_CLOCK_KHZ)
        return Specs(
            sms=self._attribute(SM_COUNT),
            total_bytes=self._memory_info()[1],
            peak_bandwidth=transfers_a_second * self._attribute(MEMORY_BUS_BITS) / 8 / GIGA,
            integrated=bool(self._attribute(INTEGRATED)),
            has_tensor_cores=self._attribute(CAPABILITY_MAJOR) >= FIRST_WITH_TENSOR_CORES,
        )

    def _attribute(self, number: int) -> int:
        return int(self.cuda.get(c_int, "cuDeviceGetAttribute", number, self.device))

    def free_bytes(self) -> int:
        return self._memory_info()[0]

    def _memory_info(self) -> tuple[int, int]:
        free, total = c_size_t(), c_size_t()
        self.cuda("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value, total.value

    def allocate(self, size: int) -> int:
        return int(self.cuda.get(c_uint64, "cuMemAlloc_v2", size))

    def upload(self, address: int, data: bytes) -> None:
        self.cuda("cuMemcpyHtoD_v2", address, data, len(data), limit=HANG_SECONDS)

    def download(self, address: int, into: Any) -> None:
        """Wait for all earlier work, and fill this ctypes object."""
        self.cuda("cuMemcpyDtoH_v2", byref(into), address, sizeof(into), limit=HANG_SECONDS)

    def kernels(self, ptx: bytes, *names: str) -> list[int]:
        module = self.cuda.get(c_void_p, "cuModuleLoadData", ptx)
        return [self.cuda.get(c_void_p, "cuModuleGetFunction", module, name.encode()) for name in names]

    def launch(self, kernel: int, blocks: int, threads: int, *parameters: c_uint | c_uint64) -> None:
        pointers = (c_void_p * len(parameters))(*map(addressof, parameters))
        self.cuda("cuLaunchKernel", kernel, blocks, 1, 1, threads, 1, 1, 0, DEFAULT_STREAM, pointers, None)

    def mark(self, event: int) -> None:
        self.cuda("cuEventRecord", event, DEFAULT_STREAM)

    def wait(self) -> None:
        self.mark(self.end_event)
        self.cuda("cuEventSynchronize", self.end_event, limit=HANG_SECONDS)

    def elapsed(self) -> float:
        """Seconds between the two events, once both have happened."""
        milliseconds = float(self.cuda.get(c_float, "cuEventElapsedTime", self.start_event, self.end_event))
        return max(milliseconds / 1000, 1e-9)

    def timed(self, enqueue: Callable[[], None], meanwhile: Callable[[], None] | None = None) -> float:
        """The seconds that the device takes for the work that `enqueue` gives it. `meanwhile` runs as it works."""
        self.mark(self.start_event)
        enqueue()
        self.mark(self.end_event)
        if meanwhile:
            meanwhile()
        self.cuda("cuEventSynchronize", self.end_event, limit=HANG_SECONDS)
        return self.elapsed()


@tenacity.retry(
    retry=tenacity.retry_if_exception(lambda error: isinstance(error, CallFailed) and error.failure.code in TAKEN),
    stop=tenacity.stop_after_delay(HANDOVER_SECONDS),
    wait=tenacity.wait_fixed(0.2),
    reraise=True,
)
def _primary_context(cuda: Caller, device: int) -> int:
    """In an exclusive compute mode, the process of the part before this one holds the GPU until it has exited."""
    return int(cuda.get(c_void_p, "cuDevicePrimaryCtxRetain", device))


def steady_rate(run: Callable[[int], float], sample_seconds: float, most: int, until: float = 0) -> float:
    """The median of how often a second some work is done. `run` does it so many times, and returns the seconds.

    The count starts at 1 and follows the speed, so that each run takes about `sample_seconds` on any GPU.
    It goes on until the monotonic time `until`.
    """
    run(1)  # the first use of a kernel or buffer is slow
    count = 1
    rates: list[float] = []
    while len(rates) < FEWEST_SAMPLES or time.monotonic() < until:
        seconds = run(count)
        fitting = max(1, min(round(count * sample_seconds / seconds), 8 * count, most))
        if fitting < 2 * count:  # or the run was so short that starting it took much of the time
            rates.append(count / seconds)
        count = fitting
    return statistics.median(rates)
