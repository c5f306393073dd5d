"""Launches that put the factors in the places and the forms that a kernel needs."""

import numpy as np

from .._compiler import ceil_div
from .._dtypes import widened
from .._runtime import Call, Tensor, as_int32, suits_tensor_map
from ..device._arguments import divisor_of, matrix_of
from .config import Placing
from .kernels.copies import IN_FLIGHT, TILE, place_blocks, transpose_blocks
from .operands import Operands, Options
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


def padded_copy(call: Call, b: Tensor, dtype: np.dtype, multiple: int) -> Tensor:
    """With rows of a whole `multiple` of elements. What follows B's own columns is left as it is."""
    padded = call.empty((b.shape[0], ceil_div(b.shape[1], multiple) * multiple), dtype)
    call.copy(padded.part(0, b.shape[1], axis=1), b)
    return padded


def repacked(call: Call, matrix: Tensor, dtype: np.dtype) -> Tensor:
    """A copy whose rows start at lines of the cache."""
    return padded_copy(call, matrix, dtype, 128 // dtype.itemsize).part(0, matrix.shape[1], axis=1)


def for_hopper(call: Call, options: Options, operands: Operands) -> tuple[Tensor, Tensor, bool]:
    """The values and B as TMA can take them, and whether B is then row-major."""
    (values, b, _, index, _), facts, dtype = operands, options.facts, options.product.factors
    if options.transposed:  # where the tensor map ends, so does a ragged edge
        values = values.part(0, facts.shape[1])
        if values.dtype != dtype or not suits_tensor_map(values):
            values = padded_copy(call, values, dtype, 8)
    elif facts.is_ragged or values.dtype != dtype or not suits_tensor_map(values):
        values = placed(call, "slot", facts, index, values, dtype, 0, values.shape[0])
    b, by_rows = call.in_either_order(b, dtype)
    if not suits_tensor_map(b if by_rows else b.transposed()):  # its lines repeat, or go backwards
        b, by_rows = padded_copy(call, b, dtype, 8).part(0, b.shape[1], axis=1), True
    return values, b, by_rows
