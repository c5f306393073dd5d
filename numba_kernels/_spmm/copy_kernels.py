"""Kernels that move a matrix's values to other places."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import cuda

from .. import ptx
from .._compiler import convert, rolled_range, static, static_range
from .._dtypes import widened
from .._runtime import Call, Tensor
from ..device._matrix import Matrix, matrix_of
from ..device._numbers import Divisor, divisor_of
from .pattern import Facts, StoredBlocks

_TILE = 32
_IN_FLIGHT = 8  # loads; the compiler will not move one above a store by itself


@static
@dataclass(frozen=True)
class _Placing:
    """Where a block goes in its row: to its "column" in a dense matrix, its own "slot", or the "next" one."""

    to: str
    arithmetic: np.dtype


@cuda.jit
def place_blocks(
    placing: _Placing,
    target: Matrix,
    values: Matrix,
    blocks: StoredBlocks,
    size: Divisor,
    top: Any,
    cols: Any,
) -> None:
    """A block copies a row, counted from `top`, into an aligned one, with zeros past the matrix's `cols`."""
    row, thread, threads = top + cuda.blockIdx.x, cuda.threadIdx.x, cuda.blockDim.x
    line, block_row = target.pointer(cuda.blockIdx.x, 0), size.split(row)[0]
    first = blocks.starts[block_row]
    count = (blocks.starts[block_row + 1] - first) * size.value
    if placing.to == "column":
        zeros = ptx.register_array(16 // target.data.dtype.itemsize, target.data.dtype)
        for col in range(thread * len(zeros), target.cols, threads * len(zeros)):
            ptx.store_vector(line + col, zeros)
        cuda.syncthreads()
    held, places = ptx.register_array(_IN_FLIGHT, placing.arithmetic), ptx.register_array(_IN_FLIGHT, "int32")
    for start in rolled_range(thread, count, _IN_FLIGHT * threads):
        for i in static_range(_IN_FLIGHT):  # past the end, the last element again
            place = min(start + i * threads, count - 1)
            entry, within = size.split(place)
            col = blocks.columns[first + entry] * size.value + within
            stored = blocks.slots[first + entry] * size.value + within
            value = values.pointer(row, stored)[0]
            held[i] = value if col < cols else convert(0, values.data.dtype)
            places[i] = col if placing.to == "column" else stored if placing.to == "slot" else place
        for i in static_range(_IN_FLIGHT):
            if places[i] < target.cols:
                line[places[i]] = held[i]


def placed(
    call: Call, to: str, facts: Facts, index: Tensor, values: Tensor, dtype: np.dtype, rows: range
) -> Tensor:
    """These rows in scratch memory, each aligned to a line of the cache."""
    cols = {"column": facts.shape[1], "slot": values.shape[1], "next": facts.longest * facts.size}[to]
    line = 128 // dtype.itemsize
    target = call.empty((len(rows), -(-cols // line) * line), dtype)
    numbers = divisor_of(facts.size), np.int32(rows.start), np.int32(facts.shape[1])
    args = (
        _Placing(to, widened(dtype)),
        matrix_of(target),
        matrix_of(values),
        facts.stored_blocks(index),
        *numbers,
    )
    call.launch(place_blocks, args, len(rows), 128 if cols > 32 * _IN_FLIGHT else 32, blocks_per_sm=8)
    return target.part(0, cols, axis=1)


@cuda.jit
def transpose_blocks(
    target: Matrix, values: Matrix, by_columns: StoredBlocks, size: Divisor, shape: Any
) -> None:
    """A block fills one tile of the transposed matrix's values, whose `shape` this is.

    The tile goes through shared memory, so that both sides are read and written along their rows.
    """
    across, lane, warp = (target.cols - 1) // _TILE + 1, cuda.threadIdx.x % _TILE, cuda.threadIdx.x // _TILE
    top, left = cuda.blockIdx.x // across * _TILE, cuda.blockIdx.x % across * _TILE
    staged, first, last = ptx.shared_memory(target.data.dtype, 0), 0, 0
    block_row, down = size.split(top + lane)
    if top + lane < shape[0]:
        first, last = by_columns.starts[block_row], by_columns.starts[block_row + 1]
    for i in range(warp, _TILE, cuda.blockDim.x // _TILE):
        slot, within = size.split(left + i)
        value = convert(0, target.data.dtype)
        row = by_columns.columns[first + slot] * size.value + within if slot < last - first else shape[1]
        if row < shape[1]:
            value = values.pointer(row, by_columns.slots[first + slot] * size.value + down)[0]
        staged[lane * (_TILE + 1) + i] = value
    cuda.syncthreads()
    for i in range(warp, _TILE, cuda.blockDim.x // _TILE):
        if target.contains(top + i, left + lane):
            target.pointer(top + i, left + lane)[0] = staged[i * (_TILE + 1) + lane]


def transpose(call: Call, by_columns: Facts, values: Tensor, target: Tensor, index: Tensor) -> None:
    shape, blocks = tuple(map(np.int32, by_columns.shape)), by_columns.stored_blocks(index)
    args = matrix_of(target), matrix_of(values), blocks, divisor_of(by_columns.size), shape
    tiles = -(-target.shape[0] // _TILE) * -(-target.shape[1] // _TILE)
    call.launch(transpose_blocks, args, tiles, 4 * _TILE, _TILE * (_TILE + 1) * target.dtype.itemsize, 8)
