"""Tile sizes, from the block size, the shape and the architecture."""

from dataclasses import dataclass

import numpy as np

from .._compiler import static
from .._runtime import Architecture, Product
from ..device._tilings import MmaTiling


@static
@dataclass(frozen=True)
class BlockSize:
    """Known at compile time, since the pipeline divides by it at every step."""

    size: int


def _power_of_two_above(count: int) -> int:
    return 1 << (count - 1).bit_length()


def mma_tiling(dtype: np.dtype, block_size: int, cols: int, b_k_major: bool, arch: Architecture) -> MmaTiling:
    """A tile never crosses a block. It is as wide as B allows, since each tile reads its blocks of A anew."""
    divisor = block_size & -block_size  # the largest power of two in it
    row_bytes = 128 if arch.shared_bytes > 128 * 1024 else 64
    rows, depth = min(divisor, 128), min(divisor, row_bytes // dtype.itemsize)
    warp_rows = 2 if rows == 128 else 1
    width = min(max(_power_of_two_above(cols), 64), 128 if rows >= 64 else 256)
    stages = 3 if arch.number >= 80 else 2
    return MmaTiling(dtype, dtype, rows, width, depth, warp_rows, 4 // warp_rows, stages, True, b_k_major)


@static
@dataclass(frozen=True)
class General:
    """For the general kernel: a block of `rows` x `cols` threads."""

    dtype: np.dtype
    rows: int
    cols: int
    down_first: bool  # neighbouring threads take neighbouring rows, as suits a column-major result
    conj_a: bool
    conj_b: bool
    tf32: bool


def general(
    product: Product, block_size: int, cols: int, down_first: bool, conj_a: bool, conj_b: bool
) -> General:
    rows = 4 if block_size <= 4 else 8 if block_size <= 8 or (cols > 1 and not down_first) else 32
    return General(
        product.accumulator,
        rows,
        1 if cols == 1 else 256 // max(rows, 8),
        down_first,
        conj_a,
        conj_b,
        product.tf32,
    )
