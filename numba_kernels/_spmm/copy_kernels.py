"""Kernels that move a matrix's values to other places."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import cuda

from .. import ptx
from .._compiler import convert, static
from .._runtime import Call, Tensor
from ..device._matrix import Matrix, matrix_of
from ..device._numbers import Divisor, divisor_of
from .pattern import Facts, StoredBlocks

_TILE = 32


@static
@dataclass(frozen=True)
class _Placing:
    """Where a block goes in its row: to its "column" in a dense matrix, its own "slot", or the "next" one."""

    to: str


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
    """A warp copies a row, counted from `top`, into an aligned one, with zeros past the matrix's `cols`."""
    row, lane = np.int32(ptx.thread_index() // 32), cuda.threadIdx.x % 32
    if row >= target.rows:
        return
    source, line = values.window(top + row, 0), target.pointer(row, 0)
    if placing.to == "column":
        zeros = ptx.register_array(16 // target.data.dtype.itemsize, target.data.dtype)
        for col in range(lane * len(zeros), target.cols, 32 * len(zeros)):
            ptx.store_vector(line + col, zeros)
        ptx.warp_barrier()
    block_row = size.split(top + row)[0]
    first = blocks.starts[block_row]
    for place in range(lane, (blocks.starts[block_row + 1] - first) * size.value, 32):
        entry, within = size.split(place)
        col, stored = (
            blocks.columns[first + entry] * size.value + within,
            blocks.slots[first + entry] * size.value + within,
        )
        value = source.pointer(0, stored)[0]
        if placing.to != "column":
            line[stored if placing.to == "slot" else place] = (
                value if col < cols else convert(0, values.data.dtype)
            )
        elif col < cols:
            line[col] = value


def placed(
    call: Call, to: str, facts: Facts, index: Tensor, values: Tensor, dtype: np.dtype, rows: range
) -> Tensor:
    """These rows in scratch memory, each aligned to a line of the cache."""
    cols = {"column": facts.shape[1], "slot": values.shape[1], "next": facts.longest * facts.size}[to]
    line = 128 // dtype.itemsize
    target = call.empty((len(rows), -(-cols // line) * line), dtype)
    numbers = divisor_of(facts.size), np.int32(rows.start), np.int32(facts.shape[1])
    args = _Placing(to), matrix_of(target), matrix_of(values), facts.stored_blocks(index), *numbers
    call.each(place_blocks, 32 * len(rows), *args)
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
