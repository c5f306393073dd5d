"""Attention's two products by multiply-adds, in the register layout of the tensor cores."""

from typing import Any

from numba import cuda

from numba_kernels.device import (
    ACCUMULATOR,
    RegisterArray,
    SharedTile,
    device_function,
    nearest_tf32,
    rolled_range,
    static_range,
)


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
