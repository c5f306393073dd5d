"""The dense product without tensor cores, for every other type."""

from numba import cuda

from ..device import register_array, static_range
from ..device._matrix import Matrix
from ..device._numbers import nearest_tf32
from ..device._output import Output
from ..device._tiles import shared_tile
from .plan import ScalarTiling
from .schedule import Batch, operands_of_block


@cuda.jit
def gemm_tiled(tiling: ScalarTiling, a: Matrix, b: Matrix, out: Output, batch: Batch) -> None:
    """out = alpha * a @ b + beta * out, one 64 x 64 tile to a block.

    A thread owns every 16th row and column, so that a warp reads shared memory without bank conflicts
    and stores neighbouring results. One barrier says that a slice of k is loaded, one that it is used up.
    """
    a, b, out = operands_of_block(cuda.blockIdx.x, tiling, a, b, out, batch)
    a_shared, b_shared = shared_tile(tiling.tile, 0), shared_tile(tiling.tile, tiling.tile.nbytes)
    row, col = cuda.threadIdx.x // 16, cuda.threadIdx.x % 16
    acc = register_array((4, 4), tiling.dtype)
    a_part, b_part = register_array(4, tiling.dtype), register_array(4, tiling.dtype)

    for first in range(0, a.cols, tiling.depth):
        a_shared.load(a.window(0, first), tiling.threads)
        b_shared.load(b.window(first, 0).transposed(), tiling.threads)
        cuda.syncthreads()
        for k in range(min(tiling.depth, a.cols - first)):
            for i in static_range(4):
                a_part[i], b_part[i] = a_shared.get(row + 16 * i, k), b_shared.get(col + 16 * i, k)
                if tiling.tf32:
                    a_part[i], b_part[i] = nearest_tf32(a_part[i]), nearest_tf32(b_part[i])
            for i in static_range(4):
                for j in static_range(4):
                    acc[i, j] += a_part[i] * b_part[j]
        cuda.syncthreads()

    for i in static_range(4):
        for j in static_range(4):
            out.store(row + 16 * i, col + 16 * j, acc[i, j])
