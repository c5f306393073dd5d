"""The forward pass by `mma.sync`, in the manner of FlashAttention-2."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels._attention.config_sm80 import ForwardTiling
from numba_kernels._attention.kernels.mask import mask_of
from numba_kernels._attention.kernels.products import add_product, add_weighted, fetch_keys
from numba_kernels._attention.kernels.scheduler import AttentionParams
from numba_kernels._attention.kernels.softmax import start_softmax
from numba_kernels.device import Matrix, Output, commit_fetches, register_array, wait_fetches


@cuda.jit
def attention_mma(
    tiling: ForwardTiling, params: AttentionParams, q: Matrix, k: Any, v: Any, out: Output, lse: Matrix
) -> None:
    """out = softmax(scale * q @ k.T) @ v, for `tiling.queries` queries of one head to a block.

    Each warp has its own queries, and all warps help to load each block of `tiling.keys` keys by `cp.async`.
    K and V have one tile each, and each is refilled while the other is in use. So a step has two block-wide
    barriers: "K has arrived and V is used up", and the reverse.
    """
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    work = params.work_tile(cuda.blockIdx.x, tiling.queries)
    mask, col = mask_of(work), work.split * tiling.value_dim
    query = cuda.threadIdx.x // 32 * tiling.warp_queries  # this warp's first, within the tile
    keys, values = work.of_keys(k), work.of_keys(v).window(0, col)
    q_tile = tiling.q_tiles.over(shared).at(0)
    k_tile, v_tile = tiling.k_tiles.over(shared).at(0), tiling.v_tiles.over(shared).at(0)
    acc = register_array((tiling.warp_queries // 16, tiling.value_dim // 8, 4), np.float32)
    state = register_array((3, tiling.warp_queries // 16, 2), np.float32)
    softmax = start_softmax(state, mask, work.row + query)

    blocks = mask.block_range(work.row, tiling.queries, tiling.keys)
    key = blocks.first()
    if key < blocks.stop:
        q_tile.fetch(work.of_queries(q).window(work.row, 0), tiling.threads)
        fetch_keys(k_tile, keys, key, params.features, tiling.threads)
        commit_fetches()
    while key < blocks.stop:
        wait_fetches(0)
        cuda.syncthreads()
        fetch_keys(v_tile, values, key, params.features, tiling.threads)
        commit_fetches()
        scores = register_array((tiling.warp_queries // 16, tiling.keys // 8, 4), np.float32)
        add_product(scores, q_tile, query, k_tile, 0)

        wait_fetches(0)
        cuda.syncthreads()
        following = blocks.after(key)
        if following < blocks.stop:
            fetch_keys(k_tile, keys, following, params.features, tiling.threads)
            commit_fetches()
        softmax.update(scores, key)
        softmax.rescale(acc)
        add_weighted(acc, scores, v_tile, 0, 0)
        key = following

    softmax.finish(acc, work.of_results(lse).window(0, col), work.broken)  # only the first slice stores lse
    work.of_results(out).store_tiles(acc, work.row + query, col)
