"""As much of PyTorch as the trial uses. BEHAVIOUR holds statements, which run at the step that they are keyed by."""

import os
import types

float32 = "float32"
BEHAVIOUR = {}


def _at(step):
    names = {"os": os, "device": os.environ["CUDA_VISIBLE_DEVICES"], "off": 0}
    exec(BEHAVIOUR.get(step, ""), names)
    return names["off"]


class Tensor:
    def __init__(self, rows):
        self.rows = rows

    def __getitem__(self, _):
        return self

    def __add__(self, other):
        _at("add")
        return Tensor([list(map(int.__add__, *pair)) for pair in zip(self.rows, other.rows, strict=True)])

    def __matmul__(self, other):
        off, columns = _at("product"), list(zip(*other.rows, strict=True))
        return Tensor([[sum(map(int.__mul__, row, column)) + off for column in columns] for row in self.rows])

    def tolist(self):
        return self.rows


def tensor(rows, dtype, device):
    _at("start")
    return Tensor(rows)


def _conv2d(image, window):
    off, size = _at("convolution"), len(window.rows)
    cells = [(down, across) for down in range(size) for across in range(size)]
    places = range(len(image.rows) - size + 1)

    def cell(row, column):
        return off + sum(image.rows[row + down][column + across] * window.rows[down][across] for down, across in cells)

    return Tensor([[cell(row, column) for column in places] for row in places])


nn = types.SimpleNamespace(functional=types.SimpleNamespace(conv2d=_conv2d))
_at("import")
