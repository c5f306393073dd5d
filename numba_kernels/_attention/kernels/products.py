"""Attention's two products for one warp: by `mma.sync`, and by multiply-adds in the same layout."""

from typing import Any

from numba import cuda

from numba_kernels import ptx
from numba_kernels._attention.config import Features
from numba_kernels.device import (
    ACCUMULATOR,
    RegisterArray,
    SharedTile,
    device_function,
    load_a,
    load_b,
    mma_tiles,
    narrow,
    nearest_tf32,
    register_array,
    rolled_range,
    static_range,
)


@device_function
def fetch_keys(tile: SharedTile, source: Any, first: Any, features: Features, threads: Any) -> None:
    """Start to copy a block of K or V, from key `first` on, out of a matrix or a paged cache."""
    if features.paged:
        tile.gather(source.window(first, 0), threads)
    else:
        tile.fetch(source.window(first, 0), threads)


@device_function
def add_product(acc: RegisterArray, a: SharedTile, a_row: Any, b: SharedTile, b_row: Any) -> None:
    """acc += a[a_row:] @ b[b_row:].T"""
    a_part = register_array((acc.shape[0], 8), a.layout.dtype)
    b_part = register_array((acc.shape[1], 4), b.layout.dtype)
    for d in static_range(0, a.layout.cols, 16):
        load_a(a_part, a, a_row, d)
        load_b(b_part, b.transposed(), d, b_row)
        mma_tiles(acc, a_part, b_part)


@device_function
def add_weighted(acc: RegisterArray, weights: RegisterArray, b: SharedTile, row: Any, col: Any) -> None:
    """acc += weights @ b[row:, col:]"""
    a_part = register_array((acc.shape[0], 8), b.layout.dtype)
    b_part = register_array((acc.shape[1], 4), b.layout.dtype)
    for step in static_range(weights.shape[1] // 2):
        # Two accumulator tiles side by side have the layout of one A fragment: no data moves.
        for i in static_range(acc.shape[0]):
            narrow(a_part[i], weights[i].reshape(-1, 8)[step])
        load_b(b_part, b, row + 16 * step, col)
        mma_tiles(acc, a_part, b_part)


@device_function
def add_plain_product(acc: RegisterArray, tiling: Any, shared: Any, a: Any, b: Any) -> None:
    """acc += this warp's 16 rows of a @ b.T, by the whole block, from global memory."""
    a_shared, b_shared = tiling.a_tiles.over(shared).at(0), tiling.b_tiles.over(shared).at(0)
    row = cuda.threadIdx.x // 32 * 16
    for d in rolled_range(0, a.cols, tiling.depth):
        a_shared.load(a.window(0, d), tiling.threads)
        b_shared.load(b.window(0, d), tiling.threads)
        cuda.syncthreads()
        if row < a.rows:
            _multiply(acc, tiling, a_shared, row, b_shared.transposed(), min(tiling.depth, a.cols - d))
        cuda.syncthreads()


@device_function
def add_plain_weighted(
    acc: RegisterArray, tiling: Any, shared: Any, weights: RegisterArray, b: Any, wanted: Any
) -> None:
    """acc += weights @ b, by the whole block. A warp whose rows are not `wanted` only helps to load."""
    a_shared, b_shared = tiling.a_tiles.over(shared).at(0), tiling.wide_tiles.over(shared).at(0)
    row = cuda.threadIdx.x // 32 * 16
    for j in static_range(weights.shape[1]):
        for element in static_range(4):
            down, across = ACCUMULATOR.coord(cuda.threadIdx.x % 32, element)
            a_shared.pointer(row + down, 8 * j + across)[0] = weights[0, j, element]
    b_shared.load(b, tiling.threads)
    cuda.syncthreads()
    if wanted:
        _multiply(acc, tiling, a_shared, row, b_shared, min(tiling.keys, b.rows))
    cuda.syncthreads()


@device_function
def _multiply(
    acc: RegisterArray, tiling: Any, a: SharedTile, first_row: Any, b: SharedTile, depth: Any
) -> None:
    """acc += a[first_row : first_row + 16, :depth] @ b[:depth]"""
    if tiling.tf32 and ptx.capability() >= 80:
        a_part, b_part = register_array((1, 4), acc.dtype), register_array((acc.shape[1], 2), acc.dtype)
        for k in rolled_range(0, depth, 8):
            load_a(a_part, a, first_row, k)
            load_b(b_part, b, k, 0)
            mma_tiles(acc, a_part, b_part)
        return
    row, col = ACCUMULATOR.coord(cuda.threadIdx.x % 32, 0)
    for k in rolled_range(depth):
        upper, lower = _get(tiling, a, first_row + row, k), _get(tiling, a, first_row + row + 8, k)
        for j in static_range(acc.shape[1]):
            for side in static_range(2):
                factor = _get(tiling, b, k, 8 * j + col + side)
                acc[0, j, side] += upper * factor
                acc[0, j, 2 + side] += lower * factor


@device_function
def _get(tiling: Any, tile: SharedTile, row: Any, col: Any) -> Any:
    return nearest_tf32(tile.get(row, col)) if tiling.tf32 else tile.get(row, col)
