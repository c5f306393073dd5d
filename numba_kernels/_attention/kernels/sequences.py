"""Checking lengths, offsets and page tables that are on the GPU."""

import math
from typing import Any

import numpy as np
from numba import cuda

from numba_kernels._attention.config import Features
from numba_kernels.device import Matrix, ceil_div, launch_dependents, register_array, static_range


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
    """Write each sequence's first query, queries, first key and keys; or -1 for the last if it is broken.

    A block checks one sequence. `of_queries` and `of_keys` hold lengths or offsets; empty means full length.
    """
    launch_dependents()
    sequence, extent = cuda.blockIdx.x, register_array(4, np.int64)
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
        used_pages = 0 if broken else ceil_div(extent[3], pages[1])
        for slot in range(cuda.threadIdx.x, used_pages, cuda.blockDim.x):
            page = table.pointer(sequence, slot)[0]
            stray |= (page < 0) | (page >= pages[0])
        if stray:
            extents[4 * sequence + 3] = -1


@cuda.jit
def fill_between(
    result: Matrix, count: Any, tokens: Any, offsets: Matrix, any_broken: Any, unused: Any
) -> None:
    """Fill the tokens of no sequence with `unused`. A thread has one token of one head.

    If a sequence is broken, the others get NaN, which stays wherever no sound sequence writes.
    """
    if cuda.grid(1) < count:
        head, token = tokens.divmod(np.int32(cuda.grid(1)))
        first, last = offsets.pointer(0, 0)[0], offsets.pointer(offsets.rows - 1, 0)[0]
        outside = 0 <= first <= last <= tokens.value and not first <= token < last
        if outside or any_broken[0]:
            for col in range(result.cols):
                result.member(0, head).pointer(token, col)[0] = unused if outside else math.nan
