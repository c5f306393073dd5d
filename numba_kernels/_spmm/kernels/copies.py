"""Kernels that move a matrix's values to other places."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._spmm.config import Placing
from numba_kernels._spmm.kernels.blocks import StoredBlocks
from numba_kernels.device import (
    Divisor,
    Matrix,
    ceil_div,
    convert,
    register_array,
    rolled_range,
    static_range,
)

TILE = 32
IN_FLIGHT = 8  # loads; the compiler will not move one above a store by itself


@cuda.jit
def place_blocks(
    placing: Placing,
    target: Matrix,
    values: Matrix,
    blocks: StoredBlocks,
    size: Divisor,
    top: Any,
    cols: Any,
) -> None:
    """A block copies a row, counted from `top`, into an aligned one, with zeros past the matrix's `cols`."""
    row, thread, threads = top + cuda.blockIdx.x, cuda.threadIdx.x, cuda.blockDim.x
    line, block_row = target.pointer(cuda.blockIdx.x, 0), size.divmod(row)[0]
    first = blocks.starts[block_row]
    count = (blocks.starts[block_row + 1] - first) * size.value
    if placing.to == "column":
        zeros = register_array(16 // target.data.dtype.itemsize, target.data.dtype)
        for col in range(thread * len(zeros), target.cols, threads * len(zeros)):
            ptx.store_vector(line + col, zeros)
        cuda.syncthreads()
    held, places = register_array(IN_FLIGHT, placing.arithmetic), register_array(IN_FLIGHT, np.int32)
    for start in rolled_range(thread, count, IN_FLIGHT * threads):
        for i in static_range(IN_FLIGHT):  # past the end, the last element again
            place = min(start + i * threads, count - 1)
            entry, within = size.divmod(place)
            col = blocks.columns[first + entry] * size.value + within
            stored = blocks.slots[first + entry] * size.value + within
            value = values.pointer(row, stored)[0]
            held[i] = value if col < cols else convert(0, values.data.dtype)
            places[i] = col if placing.to == "column" else stored if placing.to == "slot" else place
        for i in static_range(IN_FLIGHT):
            if places[i] < target.cols:
                line[places[i]] = held[i]


@cuda.jit
def transpose_blocks(
    target: Matrix, values: Matrix, by_columns: StoredBlocks, size: Divisor, shape: Any
) -> None:
    """A block fills one tile of the transposed matrix's values, whose `shape` this is.

    The tile goes through shared memory, so that both sides are read and written along their rows.
    """
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    across, lane, warp = ceil_div(target.cols, TILE), cuda.threadIdx.x % TILE, cuda.threadIdx.x // TILE
    top, left = cuda.blockIdx.x // across * TILE, cuda.blockIdx.x % across * TILE
    staged, first, last = ptx.shared_pointer(shared, target.data.dtype), 0, 0
    block_row, down = size.divmod(top + lane)
    if top + lane < shape[0]:
        first, last = by_columns.starts[block_row], by_columns.starts[block_row + 1]
    for i in range(warp, TILE, cuda.blockDim.x // TILE):
        slot, within = size.divmod(left + i)
        value = convert(0, target.data.dtype)
        row = by_columns.columns[first + slot] * size.value + within if slot < last - first else shape[1]
        if row < shape[1]:
            value = values.pointer(row, by_columns.slots[first + slot] * size.value + down)[0]
        staged[lane * (TILE + 1) + i] = value
    cuda.syncthreads()
    for i in range(warp, TILE, cuda.blockDim.x // TILE):
        if target.contains(top + i, left + lane):
            target.pointer(top + i, left + lane)[0] = staged[i * (TILE + 1) + lane]
