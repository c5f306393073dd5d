"""Attention for at most 16 queries, as in decoding, by split-KV: warps and blocks share out the keys."""

import math
from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._attention.config_sm80 import ForwardTiling
from numba_kernels._attention.kernels.mask import mask_of
from numba_kernels._attention.kernels.products import add_product, add_weighted, fetch_keys
from numba_kernels._attention.kernels.scheduler import AttentionParams, WorkTile
from numba_kernels._attention.kernels.softmax import OnlineSoftmax, scale_row, start_softmax
from numba_kernels.device import (
    ACCUMULATOR,
    Matrix,
    Output,
    OutputTile,
    RegisterArray,
    commit_fetches,
    device_function,
    launch_dependents,
    register_array,
    row_sum,
    static_range,
    wait_fetches,
    wait_for_prerequisites,
)


@cuda.jit
def attention_few_queries(
    tiling: ForwardTiling, params: AttentionParams, q: Matrix, k: Any, v: Any, out: Output, lse: Matrix
) -> None:
    """out = softmax(scale * q @ k.T) @ v over one split of the keys, for 16 rows to a block.

    The rows are packed from the query heads that share a key head. Each warp attends to its 16 keys of every
    block, with a softmax of its own. Memory is the limit, so the next K and V are both on their way during a
    step; its one barrier says that these have arrived and the last are used up.

    The splits are the outer batch axis of `out` and `lse`, and `combine.py` joins them.
    """
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    q_tile = tiling.q_tiles.over(shared).at(0)
    k_tiles, v_tiles = tiling.k_tiles.over(shared), tiling.v_tiles.over(shared)
    wait_for_prerequisites()
    launch_dependents()
    work = params.work_tile(cuda.blockIdx.x, 16)
    mask, mine = mask_of(work), cuda.threadIdx.x // 32 * 16
    acc = register_array((1, tiling.value_dim // 8, 4), np.float32)
    softmax = start_softmax(register_array((3, 1, 2), np.float32), mask, work.row)

    blocks = mask.block_range(work.row, 16, tiling.keys).split(work.split, params.num_splits.value)
    key, stage = blocks.first(), 0
    if key < blocks.stop:
        q_tile.fetch(work.of_queries(q).window(work.row, 0), tiling.threads)
        _fetch(tiling, shared, 0, work, k, v, key)
    while key < blocks.stop:
        wait_fetches(0)
        cuda.syncthreads()
        following = blocks.after(key)
        if tiling.stages == 2 and following < blocks.stop:
            _fetch(tiling, shared, 1 - stage, work, k, v, following)
        scores = register_array((1, 2, 4), np.float32)
        add_product(scores, q_tile, 0, k_tiles.at(stage), mine)
        softmax.update(scores, key + mine)
        softmax.rescale(acc)
        add_weighted(acc, scores, v_tiles.at(stage), mine, 0)
        if tiling.stages == 1 and following < blocks.stop:  # where shared memory has no room for two
            cuda.syncthreads()
            _fetch(tiling, shared, 0, work, k, v, following)
        key, stage = following, (stage + 1) % tiling.stages
    cuda.syncthreads()

    _weigh_warps(acc, softmax, tiling, shared, work.of_results(lse), work.broken)
    _sum_warps(acc, tiling, shared, work.of_results(out).window(work.row, 0))


@device_function
def _fetch(tiling: ForwardTiling, shared: Any, stage: Any, work: WorkTile, k: Any, v: Any, key: Any) -> None:
    """Start to fill a stage with the K and V from `key` on."""
    features = work.params.features
    fetch_keys(tiling.k_tiles.over(shared).at(stage), work.of_keys(k), key, features, tiling.threads)
    fetch_keys(tiling.v_tiles.over(shared).at(stage), work.of_keys(v), key, features, tiling.threads)
    commit_fetches()


@device_function
def _weigh_warps(
    acc: RegisterArray, softmax: OnlineSoftmax, tiling: ForwardTiling, shared: Any, lse: Matrix, broken: Any
) -> None:
    """The warps swap their maxima and sums, and each scales its output to its share of the whole."""
    thread = cuda.threadIdx.x
    maxima = ptx.shared_pointer(shared, np.float32, tiling.output_tile.nbytes)  # [warp, row]
    totals = maxima + 16 * tiling.warps
    for half in static_range(2):
        row, total = ACCUMULATOR.coord(thread % 32, 2 * half)[0], row_sum(softmax.total[0, half])
        if thread % 4 == 0:
            maxima[thread // 32 * 16 + row], totals[thread // 32 * 16 + row] = softmax.maximum[0, half], total
    cuda.syncthreads()
    for half in static_range(2):
        row = ACCUMULATOR.coord(thread % 32, 2 * half)[0]
        highest, total = maxima[row], np.float32(math.nan if broken else 0)
        for warp in static_range(1, tiling.warps):
            highest = max(highest, maxima[16 * warp + row])
        for warp in static_range(tiling.warps):
            total += totals[16 * warp + row] * softmax.relative(maxima[16 * warp + row], highest)
        factor = softmax.conclude(softmax.row + row, highest, total, lse, thread < 32 and thread % 4 == 0)
        scale_row(acc[0], half, softmax.relative(softmax.maximum[0, half], highest) * factor)


@device_function
def _sum_warps(acc: RegisterArray, tiling: ForwardTiling, shared: Any, out: Output) -> None:
    """Add up the warps' outputs through a swizzled tile, which takes the place of Q, K and V."""
    thread, layout = cuda.threadIdx.x, tiling.output_tile
    tile, sums = OutputTile(layout, ptx.shared_pointer(shared, np.float32)), register_array(4, np.float32)
    for piece in static_range(tiling.value_dim // layout.width):  # the tile is at most 128 wide
        if piece > 0:
            cuda.syncthreads()
        tile.write(acc.reshape(-1, layout.width // 8, 4)[piece])
        cuda.syncthreads()
        for read in static_range(layout.reads):
            if layout.is_active(thread, read):
                tile.read(sums, read)
                row, col = layout.read_coord(thread, read)
                out.store_pair(row, piece * layout.width + col, sums[0], sums[1])
                out.store_pair(row, piece * layout.width + col + 2, sums[2], sums[3])
