"""Attention for at most 16 queries, as in decoding: the warps split the keys instead."""

from typing import Any

from numba import cuda

from .. import ptx
from .._compiler import device_function
from .._dtypes import float32
from ..device import register_array, static_range
from ..device._fragments import ACCUMULATOR
from ..device._output_tile import OutputTile
from ..device._reductions import row_sum
from .mma_kernel import attend
from .plan import MmaTiling
from .problem import Problem
from .softmax import finite_or_zero, inverse_or_zero, log_sum, scale_row, start_softmax


@cuda.jit
def attention_few_queries(tiling: MmaTiling, problem: Problem) -> None:
    """Each warp attends to its 16 keys of every tile, with a softmax of its own.

    At the end the warps swap their maxima and sums, weigh their partial outputs accordingly, and add them
    up through the swizzled output tile, which takes the place of Q, K and V in shared memory.
    """
    thread, layout = cuda.threadIdx.x, tiling.output_tile
    task = problem.task(cuda.blockIdx.x, tiling)
    acc = register_array((1, tiling.value_dim // 8, 4), float32)
    softmax = start_softmax(register_array((2, 1, 2), float32))
    attend(acc, softmax, tiling, task, 0, thread // 32 * tiling.warp_keys)
    cuda.syncthreads()

    maxima = ptx.shared_memory(float32, layout.nbytes)  # [warp, row]
    totals = maxima + 16 * tiling.warps
    for half in static_range(2):
        row, total = ACCUMULATOR.coord(thread % 32, 2 * half)[0], row_sum(softmax.total[0, half])
        if thread % 4 == 0:
            maxima[thread // 32 * 16 + row], totals[thread // 32 * 16 + row] = softmax.maximum[0, half], total
    cuda.syncthreads()
    for half in static_range(2):
        row = ACCUMULATOR.coord(thread % 32, 2 * half)[0]
        highest, total = _merged(tiling, maxima + row, totals + row)
        share = ptx.exp2(softmax.maximum[0, half] - finite_or_zero(highest)) * inverse_or_zero(total)
        scale_row(acc[0], half, share)
        if thread < 32 and thread % 4 == 0:
            task.store_lse(row, log_sum(highest, total))

    tile, sums = OutputTile(layout, ptx.shared_memory(float32, 0)), register_array(4, float32)
    for part in static_range(tiling.value_dim // layout.width):  # the tile is at most 128 wide
        if part > 0:
            cuda.syncthreads()
        tile.write(acc.reshape(-1, layout.width // 8, 4)[part])
        cuda.syncthreads()
        for read in static_range(layout.reads):
            if layout.is_active(thread, read):
                tile.read(sums, read)
                row, col = layout.read_coord(thread, read)
                task.out.store_pair(row, part * layout.width + col, sums[0], sums[1])
                task.out.store_pair(row, part * layout.width + col + 2, sums[2], sums[3])


@device_function
def _merged(tiling: MmaTiling, maxima: Any, totals: Any) -> tuple[Any, Any]:
    """One row's maximum and sum over all the warps."""
    highest, total = maxima[0], 0.0
    for warp in static_range(1, tiling.warps):
        highest = max(highest, maxima[16 * warp])
    for warp in static_range(tiling.warps):
        total += totals[16 * warp] * ptx.exp2(maxima[16 * warp] - finite_or_zero(highest))
    return highest, total
