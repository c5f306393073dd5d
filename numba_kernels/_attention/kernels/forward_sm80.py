"""The forward pass by `mma.sync`, in the manner of FlashAttention-2."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels._attention.config_sm80 import ForwardTiling
from numba_kernels._attention.kernels.mask import mask_of
from numba_kernels._attention.kernels.products import add_product, add_weighted, fetch_keys, fetch_rows
from numba_kernels._attention.kernels.scheduler import AttentionParams
from numba_kernels._attention.kernels.sections import Sections
from numba_kernels._attention.kernels.softmax import start_softmax
from numba_kernels.device import Matrix, Output, commit_fetches, register_array, wait_fetches


@cuda.jit
def attention_mma(
    tiling: ForwardTiling,
    params: AttentionParams,
    q: Matrix,
    k: Any,
    v: Any,
    out: Output,
    lse: Matrix,
    sections: Sections,
) -> None:
    """out = softmax(scale * q @ k.T) @ v, for `tiling.queries` queries of one head to a block.

    Each warp has its own queries, and all warps help to load each block of `tiling.keys` keys by `cp.async`.
    K and V have one tile each, and each is refilled while the other is in use. So a step has two block-wide
    barriers: "K has arrived and V is used up", and the reverse.

    With `packed`, the rows are the queries of a group of heads, and the block has one split of the keys.
    """
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    work = params.work_tile(sections.place(cuda.blockIdx.x), tiling.queries)
    mask, col = mask_of(work), 0 if params.features.packed else work.split * tiling.value_dim
    query = cuda.threadIdx.x // 32 * tiling.warp_queries  # this warp's first, within the tile
    keys, values = work.of_keys(k), work.of_keys(v).window(0, col)
    q_tile = tiling.q_tiles.over(shared).at(0)
    k_tile, v_tile = tiling.k_tiles.over(shared).at(0), tiling.v_tiles.over(shared).at(0)
    acc = register_array((tiling.warp_queries // 16, tiling.value_dim // 8, 4), params.features.dtype)
    state = register_array((3, tiling.warp_queries // 16, 2), params.features.dtype)
    softmax = start_softmax(state, mask, work.row + query)

    blocks = mask.block_range(work.row, tiling.queries, tiling.keys)
    has_rows = True
    if params.features.packed:
        blocks = blocks.split(work.split, params.num_splits.value)
        has_rows = work.row + query < q.rows  # a warp with none only helps to load
    key = blocks.first()
    if key < blocks.stop:
        fetch_rows(q_tile, work.of_queries(q).window(work.row, 0), tiling.threads)
        fetch_keys(k_tile, keys, key, params.features, tiling.threads)
        commit_fetches()
    while key < blocks.stop:
        wait_fetches(0)
        cuda.syncthreads()
        fetch_keys(v_tile, values, key, params.features, tiling.threads)
        commit_fetches()
        scores = register_array((tiling.warp_queries // 16, tiling.keys // 8, 4), params.features.dtype)
        if has_rows:
            add_product(scores, q_tile, query, k_tile, 0, tiling.tf32)

        wait_fetches(0)
        cuda.syncthreads()
        following = blocks.after(key)
        if following < blocks.stop:
            fetch_keys(k_tile, keys, following, params.features, tiling.threads)
            commit_fetches()
        if has_rows:
            softmax.update(scores, key)
            softmax.rescale(acc)
            add_weighted(acc, scores, v_tile, 0, 0, tiling.tf32)
        key = following

    softmax.finish(acc, work.of_results(lse).window(0, col), work.broken)  # only the first slice stores lse
    work.of_results(out).store_tiles(acc, work.row + query, col)
