"""Attention by `mma.sync`, in the manner of FlashAttention-2."""

from typing import Any

from numba import cuda

from numba_kernels._attention.config import ForwardTiling
from numba_kernels._attention.kernels.products import add_product, add_weighted, fetch_keys
from numba_kernels._attention.kernels.scheduler import AttentionParams
from numba_kernels._attention.kernels.softmax import start_softmax
from numba_kernels._dtypes import float32
from numba_kernels.device import register_array
from numba_kernels.device._matrix import Matrix
from numba_kernels.device._output import Output
from numba_kernels.device._tiles import commit_fetches, wait_fetches


@cuda.jit
def attention_mma(
    tiling: ForwardTiling, params: AttentionParams, q: Matrix, k: Any, v: Any, out: Output, lse: Matrix
) -> None:
    """softmax(q @ k.T) @ v for `tiling.queries` queries of one head. Each warp has its own queries.

    K and V have one buffer each, and each is refilled while the other is in use. So a step has two
    barriers: "K has arrived and V is used up", and the reverse.
    """
    work = params.work(cuda.blockIdx.x, tiling.queries)
    seen, col, query = (
        work.visibility(0),
        work.part * tiling.value_dim,
        cuda.threadIdx.x // 32 * tiling.warp_queries,
    )
    keys, values = work.of_keys(k), work.of_keys(v).window(0, col)
    q_shared, k_shared, v_shared = tiling.q_tiles.at(0), tiling.k_tiles.at(0), tiling.v_tiles.at(0)
    acc = register_array((tiling.warp_queries // 16, tiling.value_dim // 8, 4), float32)
    softmax = start_softmax(
        register_array((3, tiling.warp_queries // 16, 2), float32), seen, work.row + query
    )

    walk = seen.walk(work.row, tiling.queries, tiling.keys)
    key = walk.first()
    if key < walk.stop:
        q_shared.fetch(work.of_queries(q, 0).window(work.row, 0), tiling.threads)
        fetch_keys(k_shared, keys, key, params.features, tiling.threads)
        commit_fetches()
    while key < walk.stop:
        wait_fetches(0)
        cuda.syncthreads()
        fetch_keys(v_shared, values, key, params.features, tiling.threads)
        commit_fetches()
        scores = register_array((tiling.warp_queries // 16, tiling.keys // 8, 4), float32)
        add_product(scores, q_shared, query, k_shared, 0)

        wait_fetches(0)
        cuda.syncthreads()
        following = walk.after(key)
        if following < walk.stop:
            fetch_keys(k_shared, keys, following, params.features, tiling.threads)
            commit_fetches()
        softmax.update(scores, key)
        softmax.rescale(acc)
        add_weighted(acc, scores, v_shared, 0, 0)
        key = following

    softmax.finish(acc, work.of_results(lse).window(0, col), work.broken)  # only the first slice stores lse
    work.of_results(out).store_tiles(acc, work.row + query, col)
