"""Scales that change along k, and so cannot wait for the epilogue."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels._gemm.config import BLOCK
from numba_kernels.device import ACCUMULATOR, RegisterArray, device_function, static_range, struct


@struct
class BlockScales:
    """A has a scale for each 128 of k in a row, and B one for each block of 128 x 128.

    Each field is a tuple that holds one `Matrix`, or none if that factor has no such scales.
    """

    of_a: Any
    of_b: Any

    def exist(self) -> bool:
        return len(self.of_a) + len(self.of_b) > 0

    def of_row(self, work: Any, row: Any, k: Any) -> Any:
        """A's, for a row of a tile. Past the edges it is safe to ask."""
        if len(self.of_a):
            return self.of_a[0].member(work.outer, work.inner).nearest(work.row + row, k // BLOCK)
        return np.float32(1)

    def of_tile(self, work: Any, k: Any) -> Any:
        """B's. A tile's columns lie within one block."""
        if len(self.of_b):
            return self.of_b[0].member(work.outer, work.inner).nearest(k // BLOCK, work.col // BLOCK)
        return np.float32(1)

    def read(self, scales: RegisterArray, work: Any, row: Any, k: Any) -> None:
        """A's for this lane's two of each 16 rows from `row` on, and last B's.

        Nothing is done with them yet, so the thread does not wait for the loads.
        """
        down = ACCUMULATOR.coord(cuda.threadIdx.x % 32, 0)[0]
        for i in static_range(len(scales) - 1):
            scales[i] = self.of_row(work, row + 8 * i + down, k)
        scales[len(scales) - 1] = self.of_tile(work, k)


@device_function
def add_scaled(acc: RegisterArray, part: RegisterArray, scales: RegisterArray) -> None:
    """acc += scales * part, for a warp's accumulators and what `BlockScales.read` gave."""
    for i in static_range(acc.shape[0]):
        for e in static_range(4):
            scale = scales[2 * i + e // 2] * scales[len(scales) - 1]
            for j in static_range(acc.shape[1]):
                acc[i, j, e] += scale * np.float32(part[i, j, e])
