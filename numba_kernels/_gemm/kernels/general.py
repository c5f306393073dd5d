"""The dense product for any strides and any pair of types, element by element."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels._gemm.config import GeneralTiling
from numba_kernels._gemm.kernels.block_scales import BlockScales
from numba_kernels.device import (
    Matrix,
    Output,
    nearest_tf32,
    register_array,
    static_range,
    tile_over,
)


@cuda.jit
def gemm_tiled(
    tiling: GeneralTiling, a: Matrix, b: Matrix, out: Output, schedule: Any, scales: BlockScales
) -> None:
    """out = epilogue(alpha * a @ b + beta * out + bias), one 64 x 64 tile to a block.

    A thread owns every 16th row and column, so that a warp reads shared memory without bank conflicts
    and stores neighbouring results. One barrier says that a slice of k is loaded, one that it is used up.
    """
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    if cuda.blockIdx.x >= schedule.total():
        return
    work = schedule.work(cuda.blockIdx.x)
    a, b, out = work.operands(a, b, out)
    a_shared, b_shared = tile_over(shared, tiling.tile), tile_over(shared, tiling.tile, tiling.tile.nbytes)
    row, col = cuda.threadIdx.x // 16, cuda.threadIdx.x % 16
    acc = register_array((4, 4), tiling.sum_type)
    a_part, b_part = register_array(4, tiling.sum_type), register_array(4, tiling.sum_type)

    for first in range(0, a.cols, tiling.depth):
        a_shared.load(a.window(0, first), tiling.threads)
        b_shared.load(b.window(first, 0).transposed(), tiling.threads)
        cuda.syncthreads()
        for k in range(min(tiling.depth, a.cols - first)):
            for i in static_range(4):
                a_part[i], b_part[i] = a_shared.get(row + 16 * i, k), b_shared.get(col + 16 * i, k)
                if tiling.tf32:
                    a_part[i], b_part[i] = nearest_tf32(a_part[i]), nearest_tf32(b_part[i])
                if len(scales.of_a) or len(scales.of_b):
                    a_part[i] *= scales.of_row(work, row + 16 * i, first) * scales.of_tile(work, first)
            for i in static_range(4):
                for j in static_range(4):
                    acc[i, j] += a_part[i] * b_part[j]
        cuda.syncthreads()

    for i in static_range(4):
        for j in static_range(4):
            out.store(row + 16 * i, col + 16 * j, acc[i, j])
