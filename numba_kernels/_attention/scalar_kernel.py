"""Attention without tensor cores: float32, float64, and bfloat16 on sm_75."""

from typing import Any

from numba import cuda

from .. import ptx
from .._compiler import device_function, rolled_range
from ..device import register_array, static_range
from ..device._fragments import ACCUMULATOR
from ..device._tiles import SharedTile, shared_tile
from ..ptx import RegisterArray
from .plan import ScalarTiling
from .problem import Problem
from .softmax import start_softmax


@cuda.jit
def attention_scalar(tiling: ScalarTiling, problem: Problem) -> None:
    """softmax(q @ k.T) @ v for 64 queries and one slice of v's columns; a warp has 16 of the queries.

    Scores and outputs keep the tensor cores' register layout, so the mask and the softmax are those of the
    other kernels. Every load into shared memory stands between two barriers.
    """
    task = problem.task(cuda.blockIdx.x, tiling)
    lane, query = cuda.threadIdx.x % 32, cuda.threadIdx.x // 32 * 16
    q_shared = shared_tile(tiling.q_tile, 0)
    k_shared = shared_tile(tiling.k_tile, tiling.q_tile.nbytes)
    v_shared = shared_tile(tiling.v_tile, tiling.q_tile.nbytes + tiling.k_tile.nbytes)
    acc = register_array((1, tiling.value_dim // 8, 4), tiling.dtype)
    softmax = start_softmax(register_array((2, 1, 2), tiling.dtype))

    end = task.visible.end(min(tiling.queries, task.q.rows) - 1)
    for first in range(0, end, tiling.keys):
        scores = register_array((1, tiling.keys // 8, 4), tiling.dtype)
        for d in range(0, task.q.cols, tiling.depth):
            q_shared.load(task.q.window(0, d), tiling.threads)
            k_shared.load(task.k.window(first, d), tiling.threads)
            cuda.syncthreads()
            if query < task.q.rows:
                _multiply(scores[0], q_shared, query, k_shared, min(tiling.depth, task.q.cols - d))
            cuda.syncthreads()

        softmax.absorb(scores, acc, task, query, first)
        for j in static_range(scores.shape[1]):
            for element in static_range(4):
                row, col = ACCUMULATOR.coord(lane, element)
                q_shared.pointer(query + row, 8 * j + col)[0] = scores[0, j, element]
        v_shared.load(task.v.window(first, 0).transposed(), tiling.threads)
        cuda.syncthreads()
        if query < task.q.rows:
            _multiply(acc[0], q_shared, query, v_shared, min(tiling.keys, end - first))
        cuda.syncthreads()
    softmax.finish(acc, task, query)


@device_function
def _multiply(acc: RegisterArray, a: SharedTile, first_row: Any, b: SharedTile, depth: Any) -> None:
    """acc += a[first_row : first_row + 16, :depth] @ b[:, :depth].T"""
    row, col = ACCUMULATOR.coord(ptx.thread_id() % 32, 0)
    for k in rolled_range(depth):
        upper, lower = a.get(first_row + row, k), a.get(first_row + row + 8, k)
        for j in static_range(len(acc)):
            for side in static_range(2):
                factor = b.get(8 * j + col + side, k)
                acc[j, side] += upper * factor
                acc[j, 2 + side] += lower * factor
