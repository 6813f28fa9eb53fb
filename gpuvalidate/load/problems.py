"""What the arithmetic kernels multiply, laid out as `struct Input` in kernels/fp32.cu and kernels/tensor.cu."""

import operator
import random
import struct
from collections.abc import Callable
from typing import NamedTuple

STEPS = 64  # how often a pass adds its product up
PROBLEMS, WARP = 4, 32
FRESH_LARGEST = 8  # numbers on both sides of 2 differ in every bit of the exponent

FP32_SIDE = 8
FP32_LARGEST = 511  # STEPS * 511 * 511 is under 2**24, up to which FP32 holds every whole number

TILE_SIDE, TILE_ROWS, TILE_COLUMNS = 16, 4, 2
TENSOR_LARGEST = 63  # STEPS * 16 * 63 * 63 is under 2**22, which leaves two bits for a tensor core's shortcuts


class Unit(NamedTuple):
    """One kind of arithmetic."""

    kernel: str
    known_problem: Callable[[], bytes]  # after its answer
    number_format: str  # of an operand, as `struct` names it
    operands: int  # in one problem
    operations: int  # that one warp does in one pass

    def fresh_problems(self) -> bytes:
        """Return all problems but the known one. Their numbers use every bit, so their sums are rounded."""
        count = (PROBLEMS - 1) * self.operands
        numbers = [random.uniform(-FRESH_LARGEST, FRESH_LARGEST) for _ in range(count)]
        return struct.pack(f"<{count}{self.number_format}", *numbers)


def _vectors(count: int, length: int, largest: int) -> list[list[int]]:
    return [random.choices(range(-largest, largest + 1), k=length) for _ in range(count)]


def _packed(kind: str, vectors: list[list[int]]) -> bytes:
    return b"".join(struct.pack(f"<{len(vector)}{kind}", *vector) for vector in vectors)


def _known_fp32_problem() -> bytes:
    """Return exact answers and their random vectors. Each vector has one number for each lane of a warp."""
    column = _vectors(FP32_SIDE, WARP, FP32_LARGEST)
    row = _vectors(FP32_SIDE, WARP, FP32_LARGEST)
    answer = [[STEPS * left[lane] * right[lane] for lane in range(WARP)] for left in column for right in row]
    return _packed("f", answer + column + row)


def _known_tensor_problem() -> bytes:
    """Return exact products and their random tiles. A left tile is a list of rows, and a right one of columns."""
    left = [_vectors(TILE_SIDE, TILE_SIDE, TENSOR_LARGEST) for _ in range(TILE_ROWS)]
    right = [_vectors(TILE_SIDE, TILE_SIDE, TENSOR_LARGEST) for _ in range(TILE_COLUMNS)]
    answers = [_tile_answer(rows, columns) for rows in left for columns in right]
    return b"".join([*(_packed("f", tile) for tile in answers), *(_packed("e", tile) for tile in left + right)])


def _tile_answer(rows: list[list[int]], columns: list[list[int]]) -> list[list[int]]:
    return [[STEPS * sum(map(operator.mul, row, column)) for column in columns] for row in rows]


FP32 = Unit(
    kernel="fp32",
    known_problem=_known_fp32_problem,
    number_format="f",
    operands=2 * FP32_SIDE * WARP,
    operations=2 * STEPS * WARP * FP32_SIDE**2,
)
TENSOR = Unit(
    kernel="tensor",
    known_problem=_known_tensor_problem,
    number_format="e",
    operands=(TILE_ROWS + TILE_COLUMNS) * TILE_SIDE**2,
    operations=2 * STEPS * TILE_ROWS * TILE_COLUMNS * TILE_SIDE**3,
)
