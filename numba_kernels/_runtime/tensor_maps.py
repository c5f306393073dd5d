"""Tensor maps: how Hopper's tensor memory accelerator (TMA) is told a tensor's shape and the tile to move."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .._compiler import BlobArgument
from . import driver
from .driver import cu
from .symbols import if_less
from .tensor import Shape, Tensor

# The values of the driver's enums.
_UNSIGNED, _TFLOAT32 = {1: 0, 2: 1, 4: 2, 8: 4}, 11
_SWIZZLES = {32: 1, 64: 2, 128: 3}
_NOT_INTERLEAVED, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0

RAGGED_EXTENT = 2**30


def suits_tensor_map(tensor: Tensor) -> bool:
    """Rows must be contiguous and aligned, and go forwards. Only batch axes may be broadcast."""
    steps = [stride for length, stride in zip(tensor.shape, tensor.strides, strict=True) if length > 1]
    repeats_rows = tensor.shape[-2] > 1 and tensor.strides[-2] == 0
    return (
        tensor.size > 0
        and tensor.has_aligned_rows(16)
        and not repeats_rows
        and all(0 <= s < 2**40 for s in steps)
    )


class TensorMap(BlobArgument):
    """A tensor of four axes, moved in swizzled boxes of `rows` x `cols` from its last two."""

    __slots__ = ("cols", "rounds", "rows", "tensor")

    def __init__(self, tensor: Tensor, rows: int, cols: int, rounds: bool) -> None:
        self.tensor, self.rows, self.cols = tensor, rows, cols
        self.rounds = rounds  # float32 to the nearest tf32, on the way in

    def axes(self) -> tuple[Shape, Shape]:
        """The lengths, and the strides in bytes."""
        pairs = zip(self.tensor.shape, self.tensor.strides, strict=True)
        return self.tensor.shape, tuple(if_less(1, length, stride, 16) for length, stride in pairs)

    def rows_from(self, outer: int, inner: int, row: int) -> np.ndarray:
        """For the simulator: those of a box's rows that are inside the tensor."""
        rows = self.tensor.numpy()[outer : outer + 1, inner : inner + 1, row : row + self.rows]
        return rows[0, 0] if rows.size else np.empty((0, 0), rows.dtype)

    def description(self) -> "Description":
        tensor, itemsize, (shape, steps) = self.tensor, self.tensor.dtype.itemsize, self.axes()
        kind = _TFLOAT32 if self.rounds else _UNSIGNED[itemsize]
        modes = _NOT_INTERLEAVED, _SWIZZLES[self.cols * itemsize], _PROMOTE_128_BYTES, _FILL_WITH_ZEROS
        box = self.cols, self.rows, 1, 1
        return Description(kind, tensor.address, shape[::-1], steps[-2::-1], box, modes)


class RaggedMap(TensorMap):
    """A map in which any run of a tensor's rows can end at the edge. `device.RaggedTensor` explains it."""

    __slots__ = ()

    def axes(self) -> tuple[Shape, Shape]:
        shape, strides = super().axes()
        return (*[RAGGED_EXTENT] * 3, shape[3]), (16 * RAGGED_EXTENT, 16, *strides[2:])

    def rows_from(self, outer: int, inner: int, row: int) -> np.ndarray:
        shape, strides = self.axes()
        count = min(max(RAGGED_EXTENT - row, 0), self.rows) if max(outer, inner) < RAGGED_EXTENT else 0
        offset = (outer * strides[0] + inner * strides[1] + row * strides[2] + 2**63) % 2**64 - 2**63
        rows, (low, high) = self.tensor.restrided((count, shape[3]), strides[2:], offset), self.tensor.span()
        if count and not low <= rows.span()[0] <= rows.span()[1] <= high:
            raise IndexError(f"access out of bounds: {count} rows at byte {offset} of {high - low}")
        return rows.numpy()


class Description(NamedTuple):
    """The arguments of `cuTensorMapEncodeTiled`, with the last axis first."""

    element_type: int
    address: int
    shape: Shape
    strides: Shape
    box: Shape
    modes: tuple[int, ...]


@lru_cache(1024)
def encode(description: Description) -> Any:
    """The kernel parameter."""
    kind, address, shape, strides, box, (interleave, swizzle, promotion, fill) = description
    return driver.check(
        cu.cuTensorMapEncodeTiled(
            cu.CUtensorMapDataType(kind),
            4,
            address,
            list(map(cu.cuuint64_t, shape)),
            list(map(cu.cuuint64_t, strides)),
            list(map(cu.cuuint32_t, box)),
            [cu.cuuint32_t(1)] * 4,
            cu.CUtensorMapInterleave(interleave),
            cu.CUtensorMapSwizzle(swizzle),
            cu.CUtensorMapL2promotion(promotion),
            cu.CUtensorMapFloatOOBfill(fill),
        )
    )
