"""Attention's products for one warp by `mma.sync`, and the copies that fill their tiles."""

from typing import Any

from numba import cuda

from numba_kernels import ptx
from numba_kernels._attention.config import Features
from numba_kernels._attention.kernels.products_wide import add_wide_product, add_wide_weighted
from numba_kernels.device import (
    ACCUMULATOR,
    Matrix,
    RegisterArray,
    SharedTile,
    device_function,
    fetch_chunk,
    load_a,
    load_b,
    mma_tiles,
    narrow,
    register_array,
    rolled_range,
    static_range,
)


@device_function
def fetch_rows(tile: SharedTile, source: Matrix, threads: Any) -> None:
    """As `SharedTile.fetch`, for rows of any number of chunks: up to 8 lanes go along a row together."""
    layout = tile.layout
    lanes = min(8, layout.cols // layout.chunk) if layout.is_swizzled else 8
    row, col = cuda.threadIdx.x // lanes, cuda.threadIdx.x % lanes * layout.chunk
    if source.rows >= layout.rows and source.cols >= layout.cols:
        origin = source.data + (row * source.row_stride + col)
        for down in static_range(0, layout.rows, threads // lanes):
            if down + threads // lanes <= layout.rows or row + down < layout.rows:
                _fetch_row(tile, row, col, down, origin, layout.cols)
            origin += threads // lanes * source.row_stride
    else:
        for line in rolled_range(row, layout.rows, threads // lanes):
            origin = source.data + (line * source.row_stride + col)
            _fetch_row(tile, line, col, 0, origin, source.cols if line < source.rows else 0)


@device_function
def _fetch_row(tile: SharedTile, row: Any, col: Any, down: Any, origin: Any, length: Any) -> None:
    """A lane's chunks of the row `row + down`, 128 bytes apart. Zeros follow the first `length` elements."""
    layout = tile.layout
    for across in static_range(0, layout.cols, 8 * layout.chunk):
        if across + 8 * layout.chunk <= layout.cols or col + across < layout.cols:
            inside = (
                layout.chunk if length >= layout.cols else min(max(length - col - across, 0), layout.chunk)
            )
            fetch_chunk(tile.beyond(row + down % 8, col, down - down % 8, across), origin + across, inside)


@device_function
def fetch_keys(tile: SharedTile, source: Any, first: Any, features: Features, threads: Any) -> None:
    """Start to copy a block of K or V, from key `first` on, out of a matrix or a paged cache."""
    layout, keys = tile.layout, source.window(first, 0)
    if features.paged:
        lanes = min(8, layout.cols // layout.chunk) if layout.is_swizzled else 8
        row, col = cuda.threadIdx.x // lanes, cuda.threadIdx.x % lanes * layout.chunk
        for down in static_range(0, layout.rows, threads // lanes):
            if down + threads // lanes <= layout.rows or row + down < layout.rows:
                origin = keys.pointer(min(row + down, keys.rows - 1), col)
                _fetch_row(tile, row, col, down, origin, keys.cols if row + down < keys.rows else 0)
    else:
        fetch_rows(tile, keys, threads)


@device_function
def _from_corner(tile: SharedTile, row: Any, col: Any) -> tuple[SharedTile, Any, Any]:
    """The tile from about (row, col) on, and where that element then is: a swizzle moves by whole panels.

    With a warp's corner in the pointer, all its accesses are at constant distances from a few registers.
    """
    layout = tile.layout
    place = row if layout.by_columns else col
    rest = place % layout.width if layout.is_swizzled else 0
    top, left = (rest, 0) if layout.by_columns else (0, rest)
    return SharedTile(layout, tile.beyond(0, 0, row - top, col - left)), top, left


@device_function
def multiply(acc: RegisterArray, a: SharedTile, row: Any, b: SharedTile, col: Any, tf32: bool) -> None:
    """acc += a[row:] @ b[:, col:]. With `tf32`, float32 factors are rounded to that."""
    (rows, top, _), (cols, _, left) = _from_corner(a, row, 0), _from_corner(b, 0, col)
    if a.layout.dtype.itemsize > 2:
        add_wide_product(acc, rows, cols, tf32)
    else:
        a_part = register_array((acc.shape[0], 8), a.layout.dtype)
        b_part = register_array((acc.shape[1], 4), b.layout.dtype)
        for k in static_range(0, a.layout.cols, 16):
            load_a(a_part, rows, top, k)
            load_b(b_part, cols, k, left)
            mma_tiles(acc, a_part, b_part)


@device_function
def add_product(
    acc: RegisterArray, a: SharedTile, a_row: Any, b: SharedTile, b_row: Any, tf32: bool = False
) -> None:
    """acc += a[a_row:] @ b[b_row:].T"""
    multiply(acc, a, a_row, b.transposed(), b_row, tf32)


@device_function
def add_weighted(
    acc: RegisterArray, weights: RegisterArray, b: SharedTile, row: Any, col: Any, tf32: bool = False
) -> None:
    """acc += weights @ b[row:, col:]"""
    if b.layout.dtype.itemsize > 2:
        add_wide_weighted(acc, weights, _from_corner(b, row, col)[0], tf32)
    else:
        a_part = register_array((acc.shape[0], 8), b.layout.dtype)
        b_part = register_array((acc.shape[1], 4), b.layout.dtype)
        for step in static_range(weights.shape[1] // 2):
            # Two accumulator tiles side by side have the layout of one A fragment: no data moves.
            for i in static_range(acc.shape[0]):
                narrow(a_part[i], weights[i].reshape(-1, 8)[step])
            load_b(b_part, b, row + 16 * step, col)
            mma_tiles(acc, a_part, b_part)


@device_function
def write_tiles(tile: SharedTile, acc: RegisterArray, row: Any, col: Any) -> None:
    """Put a warp's accumulators acc[0, j] at (row, col + 8 j) of a tile, rounded to its type."""
    (down, across), pair = ACCUMULATOR.coord(cuda.threadIdx.x % 32, 0), register_array(2, tile.layout.dtype)
    mine, _, left = _from_corner(tile, row, col)
    for j in static_range(acc.shape[1]):
        for half in static_range(2):
            narrow(pair, acc[0, j].reshape(2, 2)[half])
            ptx.store_vector(mine.beyond(down, across, 8 * half, left + 8 * j), pair)
