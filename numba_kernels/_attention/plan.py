"""Tile sizes, from the shape and the architecture."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from .._compiler import static
from .._runtime import Architecture
from ..layout import OutputTileLayout, Padded, Swizzled

_ENOUGH_BLOCKS = 128  # about one for each multiprocessor of a large GPU


@static
@dataclass(frozen=True)
class MmaTiling:
    """A block takes `queries` queries, and `keys` keys a step. Its warps split the one or the other."""

    dtype: np.dtype
    queries: int
    keys: int
    dim: int  # D and Dv, padded with zeros to a power of two
    value_dim: int
    warps: int
    splits_keys: bool = False
    slices: int = 1  # of Dv, each `value_dim` wide and with blocks of its own

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def warp_queries(self) -> int:
        return self.queries if self.splits_keys else self.queries // self.warps

    @property
    def warp_keys(self) -> int:
        return self.keys // self.warps if self.splits_keys else self.keys

    @property
    def q_tile(self) -> Swizzled:
        return Swizzled(self.queries, self.dim, self.dtype)

    @property
    def k_tile(self) -> Swizzled:
        return Swizzled(self.keys, self.dim, self.dtype)

    @property
    def v_tile(self) -> Swizzled:
        return Swizzled(self.keys, self.value_dim, self.dtype)

    @property
    def output_tile(self) -> OutputTileLayout:
        return OutputTileLayout(min(self.value_dim, 128), self.warps)

    @property
    def shared_bytes(self) -> int:
        operands = self.q_tile.nbytes + self.k_tile.nbytes + self.v_tile.nbytes
        if not self.splits_keys:
            return operands
        return max(
            operands, self.output_tile.nbytes + 2 * self.warps * 16 * 4
        )  # and each warp's maxima and sums


def _padded(dim: int) -> int:
    return max(16, 1 << (dim - 1).bit_length())


def mma_tiling(
    dtype: np.dtype, heads: int, queries: int, dim: int, value_dim: int, arch: Architecture
) -> MmaTiling:
    """The first of the candidates that fits in shared memory. `heads` counts over the whole batch."""
    dims = _padded(dim), _padded(value_dim)
    candidates = []
    widest = 128 if arch.number == 90 else 64  # beyond this, two row tiles would spill registers
    if queries <= 16:  # one tile of rows would leave all warps but one idle
        warps = (8, 4) if heads < 2 * _ENOUGH_BLOCKS else (4,)
        candidates += [MmaTiling(dtype, 16, 16 * count, *dims, count, splits_keys=True) for count in warps]
    elif queries > 64 and heads * -(-queries // 128) >= _ENOUGH_BLOCKS and max(dims) <= widest:
        # Two row tiles to a warp halve the reads of K and V from shared memory.
        candidates.append(MmaTiling(dtype, 128, 64 if max(dims) <= 64 else 32, *dims, 4))
    keys, slices = (64, 1) if max(dims) <= 128 else (32, 2 if dims[1] > 128 and arch.number < 80 else 1)
    candidates.append(MmaTiling(dtype, 64, keys, dims[0], dims[1] // slices, 4, slices=slices))
    return next(tiling for tiling in candidates if tiling.shared_bytes <= arch.shared_bytes)


@static
@dataclass(frozen=True)
class ScalarTiling:
    """For the kernel without tensor cores, which walks D in slices and gives a block one slice of Dv."""

    dtype: np.dtype
    value_dim: int
    slices: int
    queries: ClassVar[int] = 64
    keys: ClassVar[int] = 32
    depth: ClassVar[int] = 32
    threads: ClassVar[int] = 128

    @property
    def q_tile(self) -> Padded:
        """Later in each step it holds the weights, which have the same shape."""
        return Padded(self.queries, self.depth, self.dtype)

    @property
    def k_tile(self) -> Padded:
        return Padded(self.keys, self.depth, self.dtype)

    @property
    def v_tile(self) -> Padded:
        """Transposed, so that both products read their second factor alike."""
        return Padded(self.value_dim, self.keys, self.dtype)

    @property
    def shared_bytes(self) -> int:
        return self.q_tile.nbytes + self.k_tile.nbytes + self.v_tile.nbytes


def scalar_tiling(dtype: np.dtype, value_dim: int) -> ScalarTiling:
    width = min(_padded(value_dim), 512 // dtype.itemsize)  # 64 registers of accumulators
    return ScalarTiling(dtype, width, max(-(-value_dim // width), 1))
