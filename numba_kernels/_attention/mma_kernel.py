"""Attention on tensor cores, in the manner of FlashAttention-2."""

from typing import Any

from numba import cuda

from .. import ptx
from .._compiler import device_function
from .._dtypes import float32
from ..device import register_array, static_range
from ..device._fragments import load_a, load_b, mma_tiles, narrow
from ..device._tiles import commit_fetches, shared_tile, wait_fetches
from ..ptx import RegisterArray
from .plan import MmaTiling
from .problem import Problem, Task
from .softmax import OnlineSoftmax, start_softmax


@cuda.jit
def attention_mma(tiling: MmaTiling, problem: Problem) -> None:
    """softmax(q @ k.T) @ v for `tiling.queries` queries of one head. Each warp has its own queries."""
    task = problem.task(cuda.blockIdx.x, tiling)
    query = cuda.threadIdx.x // 32 * tiling.warp_queries
    acc = register_array((tiling.warp_queries // 16, tiling.value_dim // 8, 4), float32)
    softmax = start_softmax(register_array((2, tiling.warp_queries // 16, 2), float32))
    attend(acc, softmax, tiling, task, query, 0)
    softmax.finish(acc, task, query)


@device_function
def attend(
    acc: RegisterArray, softmax: OnlineSoftmax, tiling: MmaTiling, task: Task, query: Any, key: Any
) -> None:
    """The loop over tiles of keys. This warp's share of each tile of scores starts at (query, key).

    K and V have one buffer each, and each is refilled while the other is in use. So a step has two
    barriers: "K has arrived and V is used up", and the reverse.
    """
    q_shared = shared_tile(tiling.q_tile, 0)
    k_shared = shared_tile(tiling.k_tile, tiling.q_tile.nbytes)
    v_shared = shared_tile(tiling.v_tile, tiling.q_tile.nbytes + tiling.k_tile.nbytes)
    row_tiles, key_tiles = tiling.warp_queries // 16, tiling.warp_keys // 8
    a = register_array((row_tiles, 8), tiling.dtype)
    k_part = register_array((key_tiles, 4), tiling.dtype)
    v_part = register_array((tiling.value_dim // 8, 4), tiling.dtype)

    end = task.visible.end(min(tiling.queries, task.q.rows) - 1)
    if end > 0:
        q_shared.fetch(task.q, tiling.threads)
        k_shared.fetch(task.k, tiling.threads)
        commit_fetches()
    for first in range(0, end, tiling.keys):
        wait_fetches(0)
        ptx.barrier()
        v_shared.fetch(task.v.window(first, 0), tiling.threads)
        commit_fetches()

        scores = register_array((row_tiles, key_tiles, 4), float32)
        for d in static_range(0, tiling.dim, 16):
            load_a(a, q_shared, query, d)
            load_b(k_part, k_shared.transposed(), d, key)
            mma_tiles(scores, a, k_part)

        wait_fetches(0)
        ptx.barrier()
        if first + tiling.keys < end:
            k_shared.fetch(task.k.window(first + tiling.keys, 0), tiling.threads)
            commit_fetches()

        softmax.absorb(scores, acc, task, query, first + key)
        for step in static_range(key_tiles // 2):
            # Two accumulator tiles side by side have the layout of one A fragment: no data moves.
            for i in static_range(row_tiles):
                narrow(a[i], scores[i].reshape(-1, 8)[step])
            load_b(v_part, v_shared, key + 16 * step, 0)
            mma_tiles(acc, a, v_part)
