"""Attention in float32, float64 and tf32, and in bfloat16 on sm_75. Only tf32 uses tensor cores."""

from typing import Any

from numba import cuda

from ..device import register_array
from ..device._matrix import Matrix
from ..device._output import Output
from .plan import ScalarTiling
from .problem import Problem
from .products import add_plain_product, add_plain_weighted
from .softmax import start_softmax


@cuda.jit
def attention_scalar(
    tiling: ScalarTiling, problem: Problem, q: Matrix, k: Any, v: Any, out: Output, lse: Matrix
) -> None:
    """softmax(q @ k.T) @ v for 64 queries and one slice of v's columns; a warp has 16 of the queries.

    Scores and outputs keep the tensor cores' register layout, so the mask and the softmax are those of the
    other kernels. Every load into shared memory stands between two barriers.
    """
    task = problem.task(cuda.blockIdx.x, tiling.queries)
    seen, col, query = (
        task.visibility(0),
        task.part * tiling.value_dim,
        task.row + cuda.threadIdx.x // 32 * 16,
    )
    acc = register_array((1, tiling.value_dim // 8, 4), tiling.dtype)
    softmax = start_softmax(register_array((3, 1, 2), tiling.dtype), seen, query)

    walk = seen.walk(task.row, tiling.queries, tiling.keys)
    key = walk.first()
    while key < walk.stop:
        scores = register_array((1, tiling.keys // 8, 4), tiling.dtype)
        add_plain_product(
            scores, tiling, task.of_queries(q, 0).window(task.row, 0), task.of_keys(k).window(key, 0)
        )
        softmax.absorb(scores, key)
        softmax.rescale(acc)
        add_plain_weighted(acc, tiling, scores, task.of_keys(v).window(key, col), query < task.queries)
        key = walk.after(key)

    softmax.finish(acc, task.of_results(lse).window(0, col), task.broken)  # only the first slice stores lse
    task.of_results(out).store_tiles(acc, query, col)
