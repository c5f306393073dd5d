"""Attention in float32, float64 and tf32, and in bfloat16 on sm_75. Only tf32 uses tensor cores."""

from typing import Any

from numba import cuda

from numba_kernels._attention.config import ScalarTiling
from numba_kernels._attention.kernels.products import add_plain_product, add_plain_weighted
from numba_kernels._attention.kernels.scheduler import AttentionParams
from numba_kernels._attention.kernels.softmax import start_softmax
from numba_kernels.device import register_array
from numba_kernels.device._matrix import Matrix
from numba_kernels.device._output import Output


@cuda.jit
def attention_scalar(
    tiling: ScalarTiling, params: AttentionParams, q: Matrix, k: Any, v: Any, out: Output, lse: Matrix
) -> None:
    """softmax(q @ k.T) @ v for 64 queries and one slice of v's columns; a warp has 16 of the queries.

    Scores and outputs keep the tensor cores' register layout, so the mask and the softmax are those of the
    other kernels. Every load into shared memory stands between two barriers.
    """
    work = params.work(cuda.blockIdx.x, tiling.queries)
    seen, col, query = (
        work.visibility(0),
        work.part * tiling.value_dim,
        work.row + cuda.threadIdx.x // 32 * 16,
    )
    acc = register_array((1, tiling.value_dim // 8, 4), tiling.dtype)
    softmax = start_softmax(register_array((3, 1, 2), tiling.dtype), seen, query)

    walk = seen.walk(work.row, tiling.queries, tiling.keys)
    key = walk.first()
    while key < walk.stop:
        scores = register_array((1, tiling.keys // 8, 4), tiling.dtype)
        add_plain_product(
            scores, tiling, work.of_queries(q, 0).window(work.row, 0), work.of_keys(k).window(key, 0)
        )
        softmax.update(scores, key)
        softmax.rescale(acc)
        add_plain_weighted(acc, tiling, scores, work.of_keys(v).window(key, col), query < work.queries)
        key = walk.after(key)

    softmax.finish(acc, work.of_results(lse).window(0, col), work.broken)  # only the first slice stores lse
    work.of_results(out).store_tiles(acc, query, col)
