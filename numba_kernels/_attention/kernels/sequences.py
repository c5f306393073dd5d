"""Checking lengths, offsets and page tables that are on the GPU."""

import math
from typing import Any

import numpy as np
from numba import cuda

from numba_kernels._attention.config import Features
from numba_kernels.device import (
    Matrix,
    ceil_div,
    device_function,
    launch_dependents,
    rolled_range,
    struct,
    wait_for_prerequisites,
)


@cuda.jit
def find_extents(
    features: Features,
    extents: Any,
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
    sequence = cuda.blockIdx.x
    first_query, queries = _extent(of_queries, features.varlen, sequence, totals[0])
    first_key, keys = _extent(of_keys, features.packs_keys, sequence, totals[1])
    broken = queries < 0 or keys < 0
    if features.paged:
        stray = False
        for slot in range(cuda.threadIdx.x, 0 if broken else ceil_div(keys, pages[1]), cuda.blockDim.x):
            page = table.pointer(sequence, slot)[0]
            stray |= (page < 0) | (page >= pages[0])
        broken = cuda.syncthreads_or(np.int32(broken or stray)) != 0
    if broken:
        queries, keys = 0 if features.varlen else totals[0], -1
    if cuda.threadIdx.x == 0:
        extent = extents + 4 * sequence
        extent[0], extent[1], extent[2], extent[3] = first_query, queries, first_key, keys


@device_function
def _extent(numbers: Matrix, are_offsets: Any, sequence: Any, total: Any) -> tuple[Any, Any]:
    """A sequence's first row and its length, which is -1 if either is out of range."""
    if not numbers.rows:
        return np.int32(0), total
    first, stop = np.int64(0), np.int64(numbers.pointer(sequence + are_offsets, 0)[0])
    if are_offsets:
        first = np.int64(numbers.pointer(sequence, 0)[0])
    length = np.int32(stop - first if 0 <= first <= stop <= total else -1)
    while not 0 <= first <= total:  # sequences are found by bisection, so a stray offset must not stay
        sequence -= 1
        first = np.int64(numbers.pointer(sequence, 0)[0] if sequence >= 0 else 0)
    return np.int32(first), length


@struct
class PackedResult:
    """A result of shape (1, heads, tokens, columns), and what its tokens of no sequence get."""

    matrix: Matrix
    heads: Any
    offsets: Matrix
    unused: Any

    def fill(self, any_broken: Any) -> None:
        """A warp has one token of one head at a time."""
        tokens, offsets = self.matrix.rows, self.offsets
        first, last = np.int64(offsets.pointer(0, 0)[0]), np.int64(offsets.pointer(offsets.rows - 1, 0)[0])
        if not 0 <= first <= last <= tokens:
            first, last, any_broken = np.int64(0), np.int64(tokens), True
        skipped = np.int64(0) if any_broken else last - first
        for index in range(cuda.grid(1) // 32, (tokens - skipped) * self.heads, cuda.gridsize(1) // 32):
            token = index // self.heads
            token += skipped if token >= first else 0
            row = self.matrix.member(0, index % self.heads).window(token, 0)
            for col in rolled_range(cuda.threadIdx.x % 32, row.cols, 32):
                row.pointer(0, col)[0] = math.nan if first <= token < last else self.unused


@cuda.jit
def fill_unused_tokens(results: Any, extents: Any, sequences: Any) -> None:
    """Fill the tokens of no sequence, in a tuple of up to three `PackedResult`.

    If a sequence is broken, the other tokens get NaN, which stays wherever no sound sequence writes.
    """
    wait_for_prerequisites()
    launch_dependents()
    broken = False
    for sequence in rolled_range(cuda.threadIdx.x, sequences, cuda.blockDim.x):
        broken |= extents[4 * sequence + 3] < 0
    any_broken = cuda.syncthreads_or(np.int32(broken)) != 0
    results[0].fill(any_broken)  # their types may differ, so no loop can go through them
    if len(results) > 1:
        results[1].fill(any_broken)
    if len(results) > 2:
        results[2].fill(any_broken)
