"""Blocked-ELL times dense by multiply-adds: small blocks, few columns, and types with no tensor cores."""

from typing import Any

import numpy as np
from numba import cuda

from .. import ptx
from .._compiler import convert, device_function, static_range
from ..device import register_array
from ..device._matrix import Matrix
from ..device._numbers import multiply_add
from ..device._output import Output
from ..device._reductions import swap
from ..ptx import RegisterArray
from .general_kernel import as_factor
from .pattern import StoredBlocks
from .plan import Teams
from .walk import Walk


@cuda.jit
def spmm_teams(plan: Teams, blocks: StoredBlocks, walk: Walk, values: Matrix, b: Matrix, out: Output) -> None:
    """out = alpha * a @ b + beta * out, from global memory straight into registers.

    A team of `across` x `along` threads forms up to `plan.rows` rows of a block row. Each thread has
    `plan.cols` columns, and every `along`-th run of the blocks' columns. With a wide B a team is one warp
    across, which reads whole lines of B; with a vector it lies along the row, and reads whole lines of A.
    """
    size, thread = plan.size, cuda.threadIdx.x
    team, along = np.int32(ptx.thread_index() // plan.threads), thread // plan.across % plan.along
    block_row, strip = walk.at(min(team // plan.parts, walk.count - 1))
    row, col = team % plan.parts * plan.rows, (strip * plan.across + thread % plan.across) * plan.cols
    is_used = team // plan.parts < walk.count and col < b.cols  # the others stay for the sums
    first, runs = blocks.starts[block_row], size // plan.run
    acc = register_array((plan.rows, plan.cols), plan.dtype)
    for run in range(along, (blocks.starts[block_row + 1] - first) * runs if is_used else 0, plan.along):
        entry, within = first + run // runs, run % runs * plan.run
        k, place = blocks.columns[entry] * size + within, blocks.slots[entry] * size
        if plan.transposed:
            _multiply(acc, plan, values.window(k, place).transposed(), row, b.window(k, col))
        else:
            _multiply(acc, plan, values.window(block_row * size, place + within), row, b.window(k, col))
    _sum_along(acc.reshape(-1), plan)
    if is_used and along == 0:
        mine = out.window(block_row * size, col).cut(size, plan.cols).window(row, 0)
        for i in static_range(plan.rows):
            if plan.cols == 1:
                mine.store(i, 0, acc[i, 0])
            else:
                for j in static_range(0, plan.cols, 2):
                    mine.store_pair(i, j, acc[i, j], acc[i, j + 1])


@device_function
def _multiply(acc: RegisterArray, plan: Teams, block: Matrix, row: Any, b: Matrix) -> None:
    """acc += block[row:, :run] @ b[:run]"""
    left, right = (
        register_array((plan.rows, plan.run), plan.dtype),
        register_array((plan.run, plan.cols), plan.dtype),
    )
    for i in static_range(plan.rows):
        line = block.window(row + i if plan.size % plan.rows == 0 else min(row + i, plan.size - 1), 0)
        _read(left[i].reshape(-1, plan.a_vector), plan, line, plan.conj_a)
    for k in static_range(plan.run):
        _read(
            right[k].reshape(1, -1), plan, b.window(min(k, b.rows - 1) if plan.ragged else k, 0), plan.conj_b
        )
    for k in static_range(plan.run):
        if not plan.ragged or k < b.rows:
            for i in static_range(plan.rows):
                for j in static_range(plan.cols):
                    acc[i, j] = multiply_add(left[i, k], right[k, j], acc[i, j], plan.dtype)


@device_function
def _read(into: RegisterArray, plan: Teams, line: Matrix, conjugate: bool) -> None:
    """The start of a matrix's first row, with one load for each row of `into`."""
    vector = register_array(into.shape[1], line.data.dtype)
    for load in static_range(len(into)):
        if into.shape[1] == 1:
            into[load, 0] = as_factor(plan, line.pointer(0, load)[0], conjugate)
        else:
            ptx.load_vector(vector, line.data + load * len(vector))
            for i in static_range(len(vector)):
                into[load, i] = as_factor(plan, vector[i], conjugate)


@device_function
def _sum_along(acc: RegisterArray, plan: Teams) -> None:
    """Leave a team's sums in its first threads: by shuffles, and between warps through shared memory."""
    thread = ptx.thread_id()
    for level in static_range(plan.shuffles):
        for i in static_range(len(acc)):
            acc[i] += swap(acc[i], plan.across << level, plan.dtype)
    if plan.threads > 32:
        mine = ptx.shared_memory(plan.dtype, 0) + (thread // 32 * len(acc) * plan.across + thread % 32)
        if thread % 32 < plan.across:
            for i in static_range(len(acc)):
                mine[i * plan.across] = acc[i]
        ptx.barrier()
        if thread % plan.threads < plan.across:
            for warp in range(1, plan.threads // 32):
                for i in static_range(len(acc)):
                    acc[i] += convert(mine[(warp * len(acc) + i) * plan.across], plan.dtype)
