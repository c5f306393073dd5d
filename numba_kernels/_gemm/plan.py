"""Tile sizes, from the shape and the architecture."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from .._compiler import static
from .._runtime import Architecture
from ..device._pipeline import Tiling
from ..layout import Padded

_ENOUGH_BLOCKS = 128  # about one for each multiprocessor of a large GPU


def mma_tiling(
    dtype: np.dtype, out_shape: tuple[int, ...], a_k_major: bool, b_k_major: bool, arch: Architecture
) -> Tiling:
    """Large tiles read the least from memory; small ones fill the GPU when the result is small."""
    *batch, rows, cols = out_shape
    large = min(rows, cols) > 64 and math.prod(batch) * -(-rows // 128) * -(-cols // 128) >= _ENOUGH_BLOCKS
    side = 128 if large else 64
    # Rows of 128 bytes need the fewest barriers, if two blocks still fit on a multiprocessor.
    row_bytes = 128 if 2 * 3 * 2 * side * 128 <= arch.shared_bytes else 64
    stages = 3 if arch.number >= 80 else 2  # copies that block gain nothing from a longer ring
    return Tiling(dtype, side, side, row_bytes // dtype.itemsize, 2, 2, stages, a_k_major, b_k_major)


@static
@dataclass(frozen=True)
class ScalarTiling:
    """For the kernel without tensor cores: 16 x 16 threads with 4 x 4 results each."""

    dtype: np.dtype
    tf32: bool
    rows: ClassVar[int] = 64
    cols: ClassVar[int] = 64
    depth: ClassVar[int] = 16
    threads: ClassVar[int] = 256

    @property
    def tile(self) -> Padded:
        """For both A and the transpose of B."""
        return Padded(self.rows, self.depth, self.dtype)

    @property
    def shared_bytes(self) -> int:
        return 2 * self.tile.nbytes
