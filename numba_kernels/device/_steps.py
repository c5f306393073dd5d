"""Between Numba arrays, shared tiles and accumulators: the first and last steps of a tensor-core kernel."""

from typing import Any

import numpy as np
from numba import cuda

from .. import ptx
from .._compiler import (
    RegisterArray,
    checked,
    convert,
    declared,
    device_function,
    register_array,
    static_range,
)
from ..ptx.memory import low_address
from ._checks import require_matrix, require_place, require_registers
from ._fragments import ACCUMULATOR
from ._matrix import Matrix
from ._tiles import SharedTile, fetch_chunk, require_tile


@declared("matrix_parts")
def _parts(array: Any) -> tuple[Any, ...]:
    if getattr(getattr(array, "memory", None), "space", None) != "global":
        raise TypeError("the array is no argument of the kernel; expected one in global memory")
    steps = (np.int64(stride // array.itemsize) for stride in array.strides)
    return ptx.Pointer(array.memory, array.address, array.dtype), *map(np.int32, array.shape), *steps


@device_function
def _window(array: Any, row: Any, col: Any) -> Matrix:
    data, rows, cols, row_stride, col_stride = _parts(array)
    return Matrix(data, rows, cols, row_stride, col_stride, (0, 0)).window(np.int32(row), np.int32(col))


def _check_fetch(tile: Any, array: Any, row: Any, col: Any, fill: Any = 0) -> None:
    require_tile(tile)
    require_matrix("array", array)
    require_place("row", row)
    require_place("col", col)


@checked(_check_fetch)
def fetch_tile(tile: SharedTile, array: Any, row: Any, col: Any, fill: Any = 0) -> None:
    """Start to copy the part of a 2-D array from (row, col) on into a tile, with `fill` past its edges.

    The whole block calls this. The tile is ready after `commit_fetches`, `wait_fetches` and a barrier.
    The copy is asynchronous, 16 bytes at a time, if the array has the tile's type and order and its lines
    are aligned to that. Otherwise, or at an edge with a `fill` other than 0, it goes element by element.
    """
    if tile.layout.by_columns:
        _fetch_lines(
            tile.transposed(), _window(array, row, col).transposed(), convert(fill, tile.layout.dtype)
        )
    else:
        _fetch_lines(tile, _window(array, row, col), convert(fill, tile.layout.dtype))


@device_function
def _fetch_lines(tile: SharedTile, source: Matrix, fill: Any) -> None:
    layout = tile.layout
    if source.data.dtype == layout.dtype and layout.has_chunks:  # known at compile time
        zeros_will_do = fill == 0 or source.contains(layout.rows - 1, layout.cols - 1)
        is_aligned = (low_address(source.data) | source.row_stride * layout.dtype.itemsize) % 16 == 0
        is_able = layout.dtype.itemsize > 1 or ptx.capability() >= 80
        if is_able and is_aligned and source.col_stride == 1 and zeros_will_do:
            per_row = layout.cols // layout.chunk
            for index in range(cuda.threadIdx.x, layout.rows * per_row, cuda.blockDim.x):
                row, col = index // per_row, index % per_row * layout.chunk
                inside = min(max(source.cols - col, 0), layout.chunk) if row < source.rows else 0
                fetch_chunk(tile.pointer(row, col), source.data + (row * source.row_stride + col), inside)
            return
    for index in range(cuda.threadIdx.x, layout.rows * layout.cols, cuda.blockDim.x):
        row, col = index // layout.cols, index % layout.cols
        value = fill
        if source.contains(row, col):
            value = convert(source.pointer(row, col)[0], layout.dtype)
        tile.pointer(row, col)[0] = value


def _check_load(acc: Any, tile: Any, row: Any, col: Any) -> None:
    require_tile(tile)
    require_registers("acc", acc, ("m", "n", 4))
    rows, cols = 16 * acc.shape[0], 8 * acc.shape[1]
    if tile.layout.rows < rows or tile.layout.cols < cols:
        raise TypeError(f"acc stands for {rows} x {cols}, which does not fit in {tile.layout}")
    require_place("row", row, 1, tile.layout.rows - rows)
    require_place("col", col, 2, tile.layout.cols - cols)


@checked(_check_load)
def load_tiles(acc: RegisterArray, tile: SharedTile, row: Any, col: Any) -> None:
    """A whole warp reads acc[i, j], the 16 x 8 part of a tile at (row + 16 i, an even col + 8 j)."""
    down, across = ACCUMULATOR.coord(cuda.threadIdx.x % 32, 0)
    pair = register_array(2, tile.layout.dtype)
    for i in static_range(acc.shape[0]):
        for j in static_range(acc.shape[1]):
            for half in static_range(2):
                m, n = np.int32(row) + down + 16 * i + 8 * half, np.int32(col) + across + 8 * j
                if (
                    tile.layout.has_chunks
                    and not tile.layout.by_columns
                    and 2 <= tile.layout.dtype.itemsize <= 8
                ):
                    ptx.load_vector(pair, tile.pointer(m, n))
                else:
                    pair[0], pair[1] = tile.get(m, n), tile.get(m, n + 1)
                acc[i, j, 2 * half], acc[i, j, 2 * half + 1] = pair[0], pair[1]


def _check_scale(acc: Any, factors: Any) -> None:
    require_registers("acc", acc, ("m", "n", 4))
    require_registers("factors", factors, (len(acc), 2))


@checked(_check_scale)
def scale_rows(acc: RegisterArray, factors: RegisterArray) -> None:
    """Multiply this lane's upper row of each acc[i, j] by factors[i, 0], and its lower by factors[i, 1]."""
    for i in static_range(acc.shape[0]):
        for j in static_range(acc.shape[1]):
            for element in static_range(4):
                acc[i, j, element] *= factors[i, element // 2]


def _check_store(array: Any, acc: Any, row: Any, col: Any) -> None:
    require_matrix("array", array)
    require_registers("acc", acc, ("m", "n", 4))
    require_place("row", row)
    require_place("col", col)


@checked(_check_store)
def store_tiles(array: Any, acc: RegisterArray, row: Any, col: Any) -> None:
    """A whole warp stores acc[i, j], the 16 x 8 tile at (row + 16 i, col + 8 j), up to the edges."""
    down, across = ACCUMULATOR.coord(cuda.threadIdx.x % 32, 0)
    mine = _window(array, row + down, col + across)
    for i in static_range(acc.shape[0]):
        for j in static_range(acc.shape[1]):
            for element in static_range(4):
                m, n = 16 * i + element // 2 * 8, 8 * j + element % 2
                if mine.contains(m, n):
                    mine.pointer(m, n)[0] = acc[i, j, element]
