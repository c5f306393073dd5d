"""The backward pass by `mma.sync`, and without tensor cores.

One loop serves twice. With queries as rows it gives dq; with keys as rows, dk and dv. Forming the scores
twice costs seven products for five, but no block adds to another's result: the bits are the same in every
run, and there is no float32 copy of dq.

    rows     x, y      streamed x, y   results
    queries  q, dout   k, v            dq = ds @ k
    keys     k, v      q, dout         dk = ds.T @ q, and dv = p.T @ dout
"""

import math
from typing import Any

import numpy as np
from numba import cuda

from numba_kernels._attention.config_sm80 import BackwardTiling, ScalarTiling
from numba_kernels._attention.kernels.gradients import Backward, ColumnStatistics, row_statistics
from numba_kernels._attention.kernels.mask import mask_of
from numba_kernels._attention.kernels.products import (
    add_plain_product,
    add_plain_weighted,
    add_product,
    add_weighted,
)
from numba_kernels._attention.kernels.scheduler import AttentionParams, WorkTile
from numba_kernels.device import (
    Matrix,
    Output,
    commit_fetches,
    device_function,
    register_array,
    struct,
    wait_fetches,
)


@struct
class BackwardOperands:
    q: Matrix
    dout: Matrix
    k: Matrix
    v: Matrix
    stats: Matrix
    dx: Output  # dq or dk; its alpha is the scale
    dv: Output
    dbias: Any


@cuda.jit
def attention_backward_mma(
    tiling: BackwardTiling, params: AttentionParams, operands: BackwardOperands
) -> None:
    """dq, or dk and dv, on tensor cores, for `tiling.queries` rows to a block and 16 to a warp.

    A block keeps its rows of x and y in shared memory, and streams the other two past them. One block-wide
    barrier says that a streamed tile has arrived, and one that it is used up.
    """
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    _gradients(tiling, shared, params.work_tile(cuda.blockIdx.x, tiling.queries), operands)


@cuda.jit
def attention_backward_scalar(
    tiling: ScalarTiling, params: AttentionParams, operands: BackwardOperands
) -> None:
    """The same for float32, float64 and tf32. Each product loads what it needs, between two barriers."""
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    _gradients(tiling, shared, params.work_tile(cuda.blockIdx.x, tiling.queries), operands)


@device_function
def _gradients(tiling: Any, shared: Any, work: WorkTile, operands: BackwardOperands) -> None:
    """The loop over one tile's columns, for each query head that has a share in it."""
    features, warp_row = work.params.features, cuda.threadIdx.x // 32 * 16
    row, col, dtype = work.row + warp_row, work.split * tiling.value_dim, features.dtype
    dx = register_array((1, tiling.value_dim // 8, 4), dtype)
    dv = register_array((1, tiling.value_dim // 8 * features.by_keys, 4), dtype)
    own_statistics = register_array((2, 2), dtype)
    if tiling.tensor_cores:
        own, streamed = tiling.x_tiles.over(shared), tiling.streamed_tiles.over(shared)

    for peer in range(work.group_size()):
        of_queries = work.of_queries(operands.q, peer), work.of_queries(operands.dout, peer)
        of_keys = work.of_keys(operands.k), work.of_keys(operands.v)
        (x, y), (other_x, other_y) = (of_keys, of_queries) if features.by_keys else (of_queries, of_keys)
        x, y = x.window(work.row, 0), y.window(work.row, 0)
        stats = work.of_queries(operands.stats, peer).transposed()
        mask = mask_of(work, peer)
        blocks = mask.block_range(work.row, tiling.queries, tiling.keys)
        first = blocks.first()
        if tiling.tensor_cores and first < blocks.stop:
            own.at(0).fetch(x, tiling.threads)
            own.at(1).fetch(y, tiling.threads)
        if not features.by_keys:
            statistics: Any = row_statistics(own_statistics, stats, row)
        while first < blocks.stop:
            tile_x, tile_y = other_x.window(first, 0), other_y.window(first, 0)
            scores = register_array((1, tiling.keys // 8, 4), dtype)
            dp, kept = register_array(scores.shape, dtype), register_array(scores.shape, dtype)
            if tiling.tensor_cores:
                streamed.at(0).fetch(tile_x, tiling.threads)
                streamed.at(1).fetch(tile_y, tiling.threads)
                commit_fetches()
                wait_fetches(0)
                cuda.syncthreads()
                add_product(scores, own.at(0), warp_row, streamed.at(0), 0)
                add_product(dp, own.at(1), warp_row, streamed.at(1), 0)
            else:
                add_plain_product(scores, tiling, shared, x, tile_x)
                add_plain_product(dp, tiling, shared, y, tile_y)

            if features.by_keys:
                statistics = ColumnStatistics(stats.window(0, first))
            backward = Backward(mask, statistics, register_array(scores.shape, dtype), row, first)
            backward.weights(scores)
            backward.score_gradients(dp, scores, operands.dbias, work.split)

            if features.by_keys:
                backward.kept(kept, scores)
            if tiling.tensor_cores:
                add_weighted(dx, dp, streamed.at(0), 0, col)
                if features.by_keys:
                    add_weighted(dv, kept, streamed.at(1), 0, col)
                cuda.syncthreads()
            else:
                add_plain_weighted(dx, tiling, shared, dp, tile_x.window(0, col), warp_row < x.rows)
                if features.by_keys:
                    add_plain_weighted(dv, tiling, shared, kept, tile_y.window(0, col), warp_row < x.rows)
            first = blocks.after(first)

    _store(work, operands.dx, dx, row, col)
    if features.by_keys:
        _store(work, operands.dv, dv, row, col)


@device_function
def _store(work: WorkTile, out: Output, acc: Any, row: Any, col: Any) -> None:
    if work.broken:
        acc.fill(math.nan)
    work.of_results(out).store_tiles(acc, row, col)
