"""Print, as JSON, what PyTorch reaches on the first GPU, under the names of the load test's measurements."""

import json
import time
from collections.abc import Callable

import torch

COPY_BYTES, MATRIX_SIDE, REPEATS = 1 << 30, 8192, 50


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


def tensor_teraflops() -> float:
    matrix = torch.randn(MATRIX_SIDE, MATRIX_SIDE, dtype=torch.float16, device="cuda")
    return 2 * MATRIX_SIDE**3 / seconds_of(lambda: matrix @ matrix) / 1e12


if __name__ == "__main__":
    print(json.dumps({"memory-bandwidth": copy_gigabytes_a_second(), "tensor-fp16": tensor_teraflops()}))
