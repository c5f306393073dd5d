"""Attention for at most 16 queries, as in decoding: warps and blocks split the keys instead."""

import math
from typing import Any

from numba import cuda

from numba_kernels import ptx
from numba_kernels._attention.config import ForwardTiling
from numba_kernels._attention.kernels.products import add_product, add_weighted, fetch_keys
from numba_kernels._attention.kernels.scheduler import AttentionParams, WorkTile
from numba_kernels._attention.kernels.softmax import OnlineSoftmax, inverse_or_zero, scale_row, start_softmax
from numba_kernels._compiler import device_function
from numba_kernels._dtypes import float32
from numba_kernels.device import register_array, static_range
from numba_kernels.device._fragments import ACCUMULATOR
from numba_kernels.device._matrix import Matrix
from numba_kernels.device._output import Output
from numba_kernels.device._output_tile import OutputTile
from numba_kernels.device._overlap import let_next_kernel_start, wait_for_last_kernel
from numba_kernels.device._reductions import row_sum
from numba_kernels.device._tiles import commit_fetches, wait_fetches
from numba_kernels.ptx import RegisterArray


@cuda.jit
def attention_few_queries(
    tiling: ForwardTiling, params: AttentionParams, q: Matrix, k: Any, v: Any, out: Output, lse: Matrix
) -> None:
    """16 rows, packed from the query heads that share a key head, against one stretch of the keys.

    Each warp attends to its 16 keys of every tile, with a softmax of its own. Memory is the limit, so the
    next K and V are both on their way during a step; its one barrier says that these have arrived and the
    last are used up. The stretches' results are the output's outer batch axis.
    """
    wait_for_last_kernel()
    let_next_kernel_start()
    work = params.work(cuda.blockIdx.x, 16)
    seen, mine = work.visibility(0), cuda.threadIdx.x // 32 * 16
    acc = register_array((1, tiling.value_dim // 8, 4), float32)
    softmax = start_softmax(register_array((3, 1, 2), float32), seen, work.row)

    walk = seen.walk(work.row, 16, tiling.keys).share(work.part, params.num_splits.value)
    key, stage = walk.first(), 0
    if key < walk.stop:
        tiling.q_tiles.at(0).fetch(work.of_queries(q, 0).window(work.row, 0), tiling.threads)
        _fetch(tiling, 0, work, k, v, key)
    while key < walk.stop:
        wait_fetches(0)
        cuda.syncthreads()
        following = walk.after(key)
        if tiling.stages == 2 and following < walk.stop:
            _fetch(tiling, 1 - stage, work, k, v, following)
        scores = register_array((1, 2, 4), float32)
        add_product(scores, tiling.q_tiles.at(0), 0, tiling.k_tiles.at(stage), mine)
        softmax.update(scores, key + mine)
        softmax.rescale(acc)
        add_weighted(acc, scores, tiling.v_tiles.at(stage), mine, 0)
        if tiling.stages == 1 and following < walk.stop:  # where shared memory has no room for two
            cuda.syncthreads()
            _fetch(tiling, 0, work, k, v, following)
        key, stage = following, (stage + 1) % tiling.stages
    cuda.syncthreads()

    outer = work.part * params.sequences + work.batch
    _weigh_warps(acc, softmax, tiling, lse.member(outer, work.head), work.broken)
    _sum_warps(acc, tiling, out.member(outer, work.head).window(work.row, 0))


@device_function
def _fetch(tiling: ForwardTiling, stage: Any, work: WorkTile, k: Any, v: Any, key: Any) -> None:
    fetch_keys(tiling.k_tiles.at(stage), work.of_keys(k), key, work.params.features, tiling.threads)
    fetch_keys(tiling.v_tiles.at(stage), work.of_keys(v), key, work.params.features, tiling.threads)
    commit_fetches()


@device_function
def _weigh_warps(
    acc: RegisterArray, softmax: OnlineSoftmax, tiling: ForwardTiling, lse: Matrix, broken: Any
) -> None:
    """The warps swap their maxima and sums, and each scales its output to its share of the whole."""
    thread = ptx.thread_id()
    maxima = ptx.shared_memory(float32, tiling.output_tile.nbytes)  # [warp, row]
    totals = maxima + 16 * tiling.warps
    for half in static_range(2):
        row, total = ACCUMULATOR.coord(thread % 32, 2 * half)[0], row_sum(softmax.total[0, half])
        if thread % 4 == 0:
            maxima[thread // 32 * 16 + row], totals[thread // 32 * 16 + row] = softmax.maximum[0, half], total
    ptx.barrier()
    for half in static_range(2):
        row = ACCUMULATOR.coord(thread % 32, 2 * half)[0]
        highest, total = maxima[row], math.nan if broken else 0.0
        for warp in static_range(1, tiling.warps):
            highest = max(highest, maxima[16 * warp + row])
        for warp in static_range(tiling.warps):
            total += totals[16 * warp + row] * softmax.relative(maxima[16 * warp + row], highest)
        scale_row(acc[0], half, softmax.relative(softmax.maximum[0, half], highest) * inverse_or_zero(total))
        if thread < 32 and thread % 4 == 0:
            softmax.store_lse(lse, softmax.row + row, highest, total)


@device_function
def _sum_warps(acc: RegisterArray, tiling: ForwardTiling, out: Output) -> None:
    """Through the swizzled output tile, which takes the place of Q, K and V in shared memory."""
    thread, layout = ptx.thread_id(), tiling.output_tile
    tile, sums = OutputTile(layout, ptx.shared_memory(float32, 0)), register_array(4, float32)
    for part in static_range(tiling.value_dim // layout.width):  # the tile is at most 128 wide
        if part > 0:
            ptx.barrier()
        tile.write(acc.reshape(-1, layout.width // 8, 4)[part])
        ptx.barrier()
        for read in static_range(layout.reads):
            if layout.is_active(thread, read):
                tile.read(sums, read)
                row, col = layout.read_coord(thread, read)
                out.store_pair(row, part * layout.width + col, sums[0], sums[1])
                out.store_pair(row, part * layout.width + col + 2, sums[2], sums[3])
