"""Tensor maps: how Hopper's copy engine (TMA) is told a tensor's shape and the tile to move."""

from functools import lru_cache
from typing import Any

from .._compiler import BlobArgument
from . import driver
from .driver import cu
from .tensor import Shape, Tensor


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

    def encoded(self) -> Any:
        """The kernel parameter."""
        return _encode_once(self.tensor.address, *self._facts())

    def encoded_anew(self, address: int) -> Any:
        """The same for a tensor like this one at `address`. It is the caller's own, to `move_map`."""
        return _encode(address, *self._facts())

    def _facts(self) -> tuple[Any, ...]:
        tensor = self.tensor
        return tensor.shape, tensor.strides, tensor.dtype.itemsize, self.rows, self.cols, self.rounds


def move_map(encoded: Any, address: int) -> None:
    if (result := cu.cuTensorMapReplaceAddress(encoded, address))[0]:
        driver.check(result)


def _encode(
    address: int, shape: Shape, strides: Shape, itemsize: int, rows: int, cols: int, rounds: bool
) -> Any:
    kind = "TFLOAT32" if rounds else {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}[itemsize]
    steps = [stride if length > 1 else 16 for length, stride in zip(shape, strides, strict=True)]
    return driver.check(
        cu.cuTensorMapEncodeTiled(
            getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
            4,
            address,
            list(map(cu.cuuint64_t, shape[::-1])),
            list(map(cu.cuuint64_t, steps[-2::-1])),
            list(map(cu.cuuint32_t, (cols, rows, 1, 1))),
            [cu.cuuint32_t(1)] * 4,
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{cols * itemsize}B"),
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )


_encode_once = lru_cache(1024)(_encode)
