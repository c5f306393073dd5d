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

    def of(self, work: Any, row: Any, k: Any) -> Any:
        """For a row of a tile, whose columns lie within one block. Past the edges it is safe to ask."""
        scale = np.float32(1)
        if len(self.of_a):
            scale = self.of_a[0].member(work.outer, work.inner).nearest(work.row + row, k // BLOCK)
        if len(self.of_b):
            scale *= self.of_b[0].member(work.outer, work.inner).nearest(k // BLOCK, work.col // BLOCK)
        return scale

    def read(self, scales: RegisterArray, work: Any, row: Any, k: Any) -> None:
        """scales[i, half] is for this lane's two rows of the 16 from `row + 16 i`."""
        down = ACCUMULATOR.coord(cuda.threadIdx.x % 32, 0)[0]
        for i in static_range(len(scales)):
            for half in static_range(2):
                scales[i, half] = self.of(work, row + 16 * i + 8 * half + down, k)


@device_function
def add_scaled(acc: RegisterArray, part: RegisterArray, scales: RegisterArray) -> None:
    """acc += scales * part, for a warp's accumulators."""
    for i in static_range(acc.shape[0]):
        for j in static_range(acc.shape[1]):
            for e in static_range(4):
                acc[i, j, e] += scales[i, e // 2] * np.float32(part[i, j, e])
