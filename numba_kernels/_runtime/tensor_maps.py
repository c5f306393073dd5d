"""Tensor maps: how Hopper's tensor memory accelerator (TMA) is told a tensor's shape and the tile to move."""

from functools import lru_cache
from typing import Any, NamedTuple

from .._compiler import BlobArgument
from . import driver
from .driver import cu
from .symbols import if_less
from .tensor import Shape, Tensor

# The values of the driver's enums.
_UNSIGNED, _TFLOAT32 = {1: 0, 2: 1, 4: 2, 8: 4}, 11
_SWIZZLES = {32: 1, 64: 2, 128: 3}
_NOT_INTERLEAVED, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0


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

    def description(self) -> "Description":
        tensor, itemsize = self.tensor, self.tensor.dtype.itemsize
        steps = [if_less(1, n, stride, 16) for n, stride in zip(tensor.shape, tensor.strides, strict=True)]
        kind = _TFLOAT32 if self.rounds else _UNSIGNED[itemsize]
        modes = _NOT_INTERLEAVED, _SWIZZLES[self.cols * itemsize], _PROMOTE_128_BYTES, _FILL_WITH_ZEROS
        box = self.cols, self.rows, 1, 1
        return Description(kind, tensor.address, tensor.shape[::-1], tuple(steps[-2::-1]), box, modes)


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
