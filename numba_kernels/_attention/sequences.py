"""Lengths, offsets and page tables: checked on the host if they are there, and else by a kernel.

Either way the kernels get a table of extents: for each sequence its first query, its queries, its first key,
and its keys, or -1 if something about it is out of range.
"""

import math
from typing import Any

import numpy as np
from numba import cuda

from .. import ptx
from .._compiler import static_range
from .._dtypes import bool_, int32
from .._runtime import Call, Tensor
from ..device._matrix import Matrix, matrix_of
from ..device._numbers import divisor_of
from ..device._overlap import let_next_kernel_start
from .options import Options


def check_lengths_on_host(name: str, lengths: np.ndarray, most: int) -> None:
    if lengths.size and not 0 <= lengths.min() <= lengths.max() <= most:
        raise ValueError(
            f"{name} holds {lengths.min() if lengths.min() < 0 else lengths.max()}; expected 0 to {most}"
        )


def check_offsets_on_host(name: str, offsets: np.ndarray, tokens: int) -> None:
    check_lengths_on_host(name, offsets, tokens)
    if (falls := np.flatnonzero(offsets[1:] < offsets[:-1])).size:
        raise ValueError(
            f"{name} falls from {offsets[falls[0]]} to {offsets[falls[0] + 1]}; expected it never to fall"
        )


def check_table_on_host(table: np.ndarray, lengths: np.ndarray, pages: int, page_size: int) -> None:
    used = table[np.arange(table.shape[1]) * page_size < lengths[:, None]]
    if used.size and not 0 <= used.min() <= used.max() < pages:
        raise ValueError(
            f"page_table holds {used.min() if used.min() < 0 else used.max()}; expected 0 to {pages - 1}"
        )


@cuda.jit
def find_extents(
    options: Options,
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
    if options.varlen:
        extent[0], extent[2] = of_queries.pointer(sequence, 0)[0], of_keys.pointer(sequence, 0)[0]
    if of_queries.rows:
        extent[1] = np.int64(of_queries.pointer(sequence + options.varlen, 0)[0]) - extent[0]
    if of_keys.rows:
        extent[3] = np.int64(of_keys.pointer(sequence + options.varlen, 0)[0]) - extent[2]
    broken = False
    for side in static_range(2):
        first, length = extent[2 * side], extent[2 * side + 1]
        broken |= not (0 <= first <= totals[side] and 0 <= length <= totals[side] - first)
        extent[2 * side] = max(min(first, totals[side]), 0)
    if cuda.threadIdx.x == 0:
        for i in static_range(4):
            extents[4 * sequence + i] = extent[i]
        if broken:
            extents[4 * sequence + 1], extents[4 * sequence + 3] = 0 if options.varlen else totals[0], -1
        if broken and options.varlen:
            any_broken[0] = True
    if options.paged:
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


def extents_by_kernel(
    call: Call, options: Options, sequences: int, totals: tuple[int, int], tensors: dict[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """The table, and a flag for whether any of the packed sequences is broken."""
    extents = call.empty((sequences, 4), int32)
    any_broken = call.zeros(1, bool_) if options.varlen else extents
    names = ("q_offsets", "kv_offsets") if options.varlen else ("q_lengths", "kv_lengths")
    columns = [
        matrix_of(tensors[name].with_axis(1) if name in tensors else extents.part(0, 0)) for name in names
    ]
    pages = tuple(map(np.int32, tensors["k"].shape[::2]))
    args = options, extents, any_broken, *columns, tuple(map(np.int32, totals))
    call.launch(
        find_extents,
        (*args, matrix_of(tensors.get("page_table", extents)), pages),
        sequences,
        1024 if options.paged else 32,
    )
    return extents, any_broken


def fill_unused_tokens(
    call: Call, result: Tensor, offsets: Tensor, any_broken: Tensor, unused: float
) -> None:
    """`result` is (1, heads, tokens, columns)."""
    if count := result.shape[1] * result.shape[2]:
        args = (
            matrix_of(result),
            np.int32(count),
            divisor_of(result.shape[2]),
            matrix_of(offsets.with_axis(1)),
        )
        call.each(fill_between, count, *args, any_broken, np.float32(unused))
