"""The backward pass by multiply-adds: for types that the tensor cores lack, and heads too wide for tiles.

One kernel serves twice. With queries as rows it gives dq; with keys as rows, dk and dv. Forming the scores
twice costs seven products for five, but a block then needs only a slice of a head at a time.

    rows     x, y      streamed x, y   results
    queries  q, dout   k, v            dq = ds @ k
    keys     k, v      q, dout         dk = ds.T @ q, and dv = p.T @ dout
"""

import math
from typing import Any

import numpy as np
from numba import cuda

from numba_kernels._attention.config_sm80 import ScalarTiling
from numba_kernels._attention.kernels.gradients import Backward, ColumnStatistics, row_statistics
from numba_kernels._attention.kernels.mask import mask_of
from numba_kernels._attention.kernels.products_scalar import add_plain_product, add_plain_weighted
from numba_kernels._attention.kernels.scheduler import AttentionParams, WorkTile
from numba_kernels.device import Matrix, Output, device_function, register_array, struct


@struct
class ScalarOperands:
    q: Matrix
    dout: Matrix
    k: Matrix
    v: Matrix
    stats: Matrix
    dx: Output  # dq or dk; its alpha is the scale
    dv: Output
    dbias: Any


@cuda.jit
def attention_backward_scalar(
    tiling: ScalarTiling, params: AttentionParams, operands: ScalarOperands
) -> None:
    """A slice of the columns of dq, or of dk and dv, for `tiling.queries` rows to a block and 16 to a warp.

    Each product loads what it needs, between two barriers.
    """
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    work = params.work_tile(cuda.blockIdx.x, tiling.queries)
    features, warp_row = params.features, cuda.threadIdx.x // 32 * 16
    row, col, dtype = work.row + warp_row, work.split * tiling.value_dim, features.dtype
    dx = register_array((1, tiling.value_dim // 8, 4), dtype)
    dv = register_array((1, tiling.value_dim // 8 * features.by_keys, 4), dtype)
    own_statistics = register_array((2, 2), dtype)

    for peer in range(work.group_size()):
        of_queries = work.of_queries(operands.q, peer), work.of_queries(operands.dout, peer)
        of_keys = work.of_keys(operands.k), work.of_keys(operands.v)
        (x, y), (other_x, other_y) = (of_keys, of_queries) if features.by_keys else (of_queries, of_keys)
        x, y = x.window(work.row, 0), y.window(work.row, 0)
        stats = work.of_queries(operands.stats, peer).transposed()
        mask = mask_of(work, peer)
        blocks = mask.block_range(work.row, tiling.queries, tiling.keys)
        first = blocks.first()
        if not features.by_keys:
            statistics: Any = row_statistics(own_statistics, stats, row)
        while first < blocks.stop:
            tile_x, tile_y = other_x.window(first, 0), other_y.window(first, 0)
            scores = register_array((1, tiling.keys // 8, 4), dtype)
            dp, kept = register_array(scores.shape, dtype), register_array(scores.shape, dtype)
            add_plain_product(scores, tiling, shared, x, tile_x)
            add_plain_product(dp, tiling, shared, y, tile_y)

            if features.by_keys:
                statistics = ColumnStatistics(stats.window(0, first))
            backward = Backward(mask, statistics, register_array(scores.shape, dtype), row, first)
            backward.weights(scores)
            backward.score_gradients(dp, scores, operands.dbias, work.split)

            add_plain_weighted(dx, tiling, shared, dp, tile_x.window(0, col), warp_row < x.rows)
            if features.by_keys:
                backward.kept(kept, scores)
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
