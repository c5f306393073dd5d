"""Launches that move a matrix's values to other places."""

import numpy as np

from .._compiler import ceil_div
from .._dtypes import widened
from .._runtime import Call, Tensor, as_int32
from ..device._arguments import divisor_of, matrix_of
from .config import Placing
from .kernels.copies import IN_FLIGHT, TILE, place_blocks, transpose_blocks
from .pattern import Facts


def placed(
    call: Call, to: str, facts: Facts, index: Tensor, values: Tensor, dtype: np.dtype, top: int, rows: int
) -> Tensor:
    """So many rows from `top` on, in scratch memory, each aligned to a line of the cache."""
    cols = {"column": facts.shape[1], "slot": values.shape[1], "next": facts.longest * facts.size}[to]
    line = 128 // dtype.itemsize
    target = call.empty((rows, ceil_div(cols, line) * line), dtype)
    numbers = divisor_of(facts.size), as_int32(top), as_int32(facts.shape[1])
    args = (
        Placing(to, widened(dtype)),
        matrix_of(target),
        matrix_of(values),
        facts.stored_blocks(index),
        *numbers,
    )
    call.launch(place_blocks, args, rows, 128 if cols > 32 * IN_FLIGHT else 32, blocks_per_sm=8)
    return target.part(0, cols, axis=1)


def transpose(call: Call, by_columns: Facts, values: Tensor, target: Tensor, index: Tensor) -> None:
    shape, blocks = tuple(map(as_int32, by_columns.shape)), by_columns.stored_blocks(index)
    args = matrix_of(target), matrix_of(values), blocks, divisor_of(by_columns.size), shape
    tiles = ceil_div(target.shape[0], TILE) * ceil_div(target.shape[1], TILE)
    call.launch(transpose_blocks, args, tiles, 4 * TILE, TILE * (TILE + 1) * target.dtype.itemsize, 8)


def in_chunks_of_blocks(call: Call, dense: Tensor, dtype: np.dtype, size: int) -> tuple[Tensor, bool]:
    """`Call.in_either_order`, but by columns only if no 16 bytes of one would span two blocks."""
    if size * dtype.itemsize % 16:
        return call.with_aligned_rows(dense, dtype), True
    return call.in_either_order(dense, dtype)
