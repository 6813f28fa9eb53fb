"""What the application's own Python runs: import one framework, and have it compute on the one GPU that it sees.

    python -c THIS_TEXT MODULE [DRIVER_LIBRARY...]

That Python may be 3.8, and knows nothing of gpuvalidate. Each message is a line of JSON after MARK: a step
that begins or, as the last, the outcome.
"""

from __future__ import annotations

import ctypes
import importlib
import json
import os
import random
import re
import sys
import traceback
from typing import Any

MARK = "gpuvalidate says: "
SIZE, WINDOW = 64, 3
# The inputs are small whole numbers, so even TF32 is exact. A convolution may still go through an FFT.
TOLERANCE = 0.05
BUSY = re.compile(
    r"[Oo]ut of memory|OUT_OF_MEMORY|RESOURCE_EXHAUSTED|ALLOC_FAILED|cudaErrorMemoryAllocation"
    r"|^[\w.]*(OutOfMemory|ResourceExhausted)Error\b|busy or unavailable|DEVICE_UNAVAILABLE|DevicesUnavailable"
)


class Torch:
    def __init__(self, device: str = "cuda") -> None:
        self.torch: Any = importlib.import_module("torch")
        self.device = device

    def array(self, rows: Any) -> Any:
        return self.torch.tensor(rows, dtype=self.torch.float32, device=self.device)

    def convolve(self, image: Any, window: Any) -> Any:
        return self.torch.nn.functional.conv2d(image[None, None], window[None, None])[0, 0]

    def rows(self, array: Any) -> Any:
        return array.tolist()


class Jax:
    def __init__(self, device: str = "cuda") -> None:
        self.jax: Any = importlib.import_module("jax")
        self.numpy: Any = importlib.import_module("numpy")
        self.device = device

    def array(self, rows: Any) -> Any:
        return self.jax.device_put(self.numpy.array(rows, "float32"), self.jax.devices(self.device)[0])

    def convolve(self, image: Any, window: Any) -> Any:
        return self.jax.lax.conv(image[None, None], window[None, None], (1, 1), "VALID")[0, 0]

    def rows(self, array: Any) -> Any:
        return array.tolist()


class TensorFlow:
    def __init__(self, device: str = "GPU") -> None:
        self.tensorflow: Any = importlib.import_module("tensorflow")
        self.tensorflow.config.set_soft_device_placement(False)  # or it would fall back on the CPU
        self.placed = self.tensorflow.device(f"/{device}:0")
        self.placed.__enter__()

    def array(self, rows: Any) -> Any:
        return self.tensorflow.identity(self.tensorflow.constant(rows, "float32"))

    def convolve(self, image: Any, window: Any) -> Any:
        return self.tensorflow.nn.conv2d(image[None, :, :, None], window[:, :, None, None], 1, "VALID")[0, :, :, 0]

    def rows(self, array: Any) -> Any:
        return array.numpy().tolist()


class CuPy:
    convolve = None  # it does not use cuDNN

    def __init__(self) -> None:
        self.cupy: Any = importlib.import_module("cupy")

    def array(self, rows: Any) -> Any:
        return self.cupy.array(rows, "float32")

    def rows(self, array: Any) -> Any:
        return array.tolist()


FRAMEWORKS: dict[str, Any] = {"torch": Torch, "jax": Jax, "tensorflow": TensorFlow, "cupy": CuPy}


def say(**message: Any) -> None:
    print(f"\n{MARK}{json.dumps(message)}", flush=True)


def square(size: int) -> list[list[int]]:
    return [[random.randint(-3, 3) for _ in range(size)] for _ in range(size)]


def table(size: int, cell: Any) -> list[list[int]]:
    return [[cell(row, column) for column in range(size)] for row in range(size)]


def difference(found: Any, right: list[list[int]]) -> str:
    """Return where the result is wrong, or "" if it is right."""
    if list(map(len, found)) != list(map(len, right)):
        return "it has the wrong shape"
    for row, cells in enumerate(right):
        for column, cell in enumerate(cells):
            if not abs(found[row][column] - cell) <= TOLERANCE:
                return f"element {row}, {column} is {found[row][column]}, not {cell}"
    return ""


def compute(framework: Any) -> str:
    """Return how the first wrong result is wrong, or "" if all are right."""
    left, right, window = square(SIZE), square(SIZE), square(WINDOW)

    def total(row: int, column: int) -> int:
        return left[row][column] + right[row][column]

    def product(row: int, column: int) -> int:
        return sum(left[row][each] * right[each][column] for each in range(SIZE))

    def convolved(row: int, column: int) -> int:
        places = [(down, across) for down in range(WINDOW) for across in range(WINDOW)]
        return sum(left[row + down][column + across] * window[down][across] for down, across in places)

    say(step="the start of CUDA")
    one, other = framework.array(left), framework.array(right)
    say(step="its own kernel")
    if wrong := difference(framework.rows(one + other), table(SIZE, total)):
        return wrong
    say(step="a matrix product")
    if wrong := difference(framework.rows(one @ other), table(SIZE, product)):
        return wrong
    if not framework.convolve:
        return ""
    say(step="a convolution")
    found = framework.rows(framework.convolve(one, framework.array(window)))
    return difference(found, table(SIZE - WINDOW + 1, convolved))


def main(module: str, *driver_libraries: str) -> None:
    try:
        say(step="its import")
        for path in driver_libraries:
            ctypes.CDLL(path)
        say(wrong=compute(FRAMEWORKS[module]()))
    except BaseException as error:
        text = "".join(traceback.format_exception_only(type(error), error))
        say(error=text[:4000], busy=bool(BUSY.search(text)))


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # a framework can hang or crash as it shuts down
