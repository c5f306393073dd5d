"""Checking lengths, offsets and page tables that are on the GPU."""

import math
from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._attention.config import Features
from numba_kernels._compiler import static_range
from numba_kernels.device._matrix import Matrix
from numba_kernels.device._overlap import let_next_kernel_start


@cuda.jit
def find_extents(
    features: Features,
    extents: Any,
    any_broken: Any,
    of_queries: Matrix,
    of_keys: Matrix,
    totals: Any,
    table: Matrix,
    pages: Any,
) -> None:
    """A block for each sequence. The two columns hold lengths or offsets; an empty one means full length."""
    let_next_kernel_start()
    sequence, extent = cuda.blockIdx.x, ptx.register_array(4, np.int64)
    extent[1], extent[3] = totals
    if features.varlen:
        extent[0], extent[2] = of_queries.pointer(sequence, 0)[0], of_keys.pointer(sequence, 0)[0]
    if of_queries.rows:
        extent[1] = np.int64(of_queries.pointer(sequence + features.varlen, 0)[0]) - extent[0]
    if of_keys.rows:
        extent[3] = np.int64(of_keys.pointer(sequence + features.varlen, 0)[0]) - extent[2]
    broken = False
    for side in static_range(2):
        first, length = extent[2 * side], extent[2 * side + 1]
        broken |= not (0 <= first <= totals[side] and 0 <= length <= totals[side] - first)
        extent[2 * side] = max(min(first, totals[side]), 0)
    if cuda.threadIdx.x == 0:
        for i in static_range(4):
            extents[4 * sequence + i] = extent[i]
        if broken:
            extents[4 * sequence + 1], extents[4 * sequence + 3] = 0 if features.varlen else totals[0], -1
        if broken and features.varlen:
            any_broken[0] = True
    if features.paged:
        cuda.syncthreads()
        stray = False
        for slot in range(
            cuda.threadIdx.x, 0 if broken else (extent[3] + pages[1] - 1) // pages[1], cuda.blockDim.x
        ):
            page = table.pointer(sequence, slot)[0]
            stray |= (page < 0) | (page >= pages[0])
        if stray:
            extents[4 * sequence + 3] = -1


@cuda.jit
def fill_between(
    result: Matrix, count: Any, tokens: Any, offsets: Matrix, any_broken: Any, unused: Any
) -> None:
    """A thread for each token of each head. Tokens of no sequence get `unused`.

    If a sequence is broken, the others get NaN, which stays wherever no sound sequence writes.
    """
    if ptx.thread_index() < count:
        head, token = tokens.split(np.int32(ptx.thread_index()))
        first, last = offsets.pointer(0, 0)[0], offsets.pointer(offsets.rows - 1, 0)[0]
        outside = 0 <= first <= last <= tokens.value and not first <= token < last
        if outside or any_broken[0]:
            for col in range(result.cols):
                result.member(0, head).pointer(token, col)[0] = unused if outside else math.nan
