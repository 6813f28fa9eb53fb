"""Print, as JSON, what PyTorch reaches on the first GPU, under the names of the load test's measurements.

Usage: torch_baseline.py SECONDS. It multiplies for that long, and adds the watts that this draws.
"""

import ctypes
import json
import statistics
import sys
import time
from collections.abc import Callable

import torch

COPY_BYTES, MATRIX_SIDE, REPEATS = 1 << 30, 8192, 50
SAMPLE_SECONDS = 0.5  # as in the load test


def seconds_of(work: Callable[[], object]) -> float:
    """The mean time of one call, after as many calls to warm up."""
    for _ in range(REPEATS):
        work()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(REPEATS):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / REPEATS


def copy_gigabytes_a_second() -> float:
    """Counts the bytes read and the bytes written."""
    source = torch.randint(256, (COPY_BYTES,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    return 2 * COPY_BYTES / seconds_of(lambda: target.copy_(source)) / 1e9


def new_product() -> Callable[[], object]:
    matrix = torch.randn(MATRIX_SIDE, MATRIX_SIDE, dtype=torch.float16, device="cuda")
    return lambda: matrix @ matrix


def tensor_teraflops() -> float:
    return 2 * MATRIX_SIDE**3 / seconds_of(new_product()) / 1e12


class PowerMeter:
    """Makes the load test's NVML call. It uses ctypes, since PyTorch's Python need not have pynvml."""

    def __init__(self, uuid: str) -> None:
        self._nvml = ctypes.CDLL("libnvidia-ml.so.1")
        self._handle = ctypes.c_void_p()
        self._call("nvmlInit_v2")
        self._call("nvmlDeviceGetHandleByUUID", uuid.encode(), ctypes.byref(self._handle))

    def watts(self) -> int:
        milliwatts = ctypes.c_uint()
        self._call("nvmlDeviceGetPowerUsage", self._handle, ctypes.byref(milliwatts))
        return round(milliwatts.value / 1000)

    def _call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._nvml, name)(*arguments):
            raise OSError(f"{name} returned {code}")


def watts_of_products(seconds: float) -> dict[str, int]:
    """Multiply for this long. Each sample is taken while products are queued."""
    meter = PowerMeter(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
    product = new_product()
    samples: list[int] = []
    start = time.monotonic()
    while not samples or time.monotonic() - start < seconds:
        for _ in range(REPEATS):
            product()
        if time.monotonic() - start >= len(samples) * SAMPLE_SECONDS:
            samples.append(meter.watts())
        torch.cuda.synchronize()
    return {"median_watts": statistics.median_low(samples), "most_watts": max(samples)}


def main(seconds: float) -> None:
    found = {"memory-bandwidth": copy_gigabytes_a_second(), "tensor-fp16": tensor_teraflops()}
    try:
        found |= watts_of_products(seconds)
    except (OSError, AttributeError) as error:  # an old PyTorch has no uuid
        print(f"the watts were not measured: {error}", file=sys.stderr)
    print(json.dumps(found))


if __name__ == "__main__":
    main(float(sys.argv[1]))
