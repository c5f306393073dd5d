"""The sampled product at a CSR matrix's entries."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._csrmm.config import SddmmConfig
from numba_kernels._csrmm.kernels.product import as_factor, load_piece
from numba_kernels.device import (
    CsrMatrix,
    Matrix,
    RegisterArray,
    device_function,
    lower_bound,
    multiply_add,
    register_array,
    rolled_range,
    shuffle_xor,
    static_range,
    wait_for_prerequisites,
)


@cuda.jit
def csr_sddmm(
    config: SddmmConfig, out: CsrMatrix, entries: Any, size: Any, first_rows: Any, x: Matrix, y: Matrix
) -> None:
    """out[row, col] = the sum of x[row, k] * y[col, k], for each stored entry.

    A warp has a tile of `size` consecutive entries, whatever their rows, and takes 32 at a time, one for each
    lane. The lanes of a subwarp form all their dot products together, so that each reads whole cache lines.
    """
    wait_for_prerequisites()
    tile, lane = np.int32(cuda.grid(1) // 32), cuda.threadIdx.x % 32
    if tile * size >= entries:
        return
    low, high = first_rows[tile], first_rows[tile + 1]
    rows, cols = register_array(config.lanes, np.int32), register_array(config.lanes, np.int32)
    sums = register_array(config.lanes, config.dtype)
    for first in rolled_range(tile * size, min(tile * size + size, entries), 32):
        entry = min(first + lane, entries - 1)
        col, row = out.columns[entry], lower_bound(out.starts, low + 1, high + 1, entry + 1) - 1
        for i in static_range(config.lanes):
            peer = lane - lane % config.lanes + i
            rows[i], cols[i] = ptx.shuffle(row, peer), ptx.shuffle(col, peer)
        _dot_products(config, sums, x, rows, y, cols)
        _reduce_scatter(config, sums)
        if first + lane < entries:
            out.values[entry] = sums[0]


@device_function
def _dot_products(
    config: SddmmConfig, sums: RegisterArray, x: Matrix, rows: RegisterArray, y: Matrix, cols: RegisterArray
) -> None:
    """This lane's part of each. Neighbouring entries mostly share their row of X, which is loaded once."""
    x_piece = register_array(config.piece, x.data.dtype)
    y_pieces = register_array((config.lanes, config.piece), y.data.dtype)
    sums.fill(0)
    for k in rolled_range(
        cuda.threadIdx.x % config.lanes * config.piece, x.cols, config.lanes * config.piece
    ):
        for i in static_range(config.lanes):
            load_piece(y_pieces[i], y.data + k + cols[i] * y.row_stride)
        for i in static_range(config.lanes):
            if i == 0 or rows[i] != rows[max(i - 1, 0)]:
                load_piece(x_piece, x.data + k + rows[i] * x.row_stride)
            for j in static_range(config.piece):
                left = as_factor(x_piece[j], config.dtype, False, config.tf32)
                right = as_factor(y_pieces[i, j], config.dtype, False, config.tf32)
                sums[i] = multiply_add(left, right, sums[i], config.dtype)


@device_function
def _reduce_scatter(config: SddmmConfig, sums: RegisterArray) -> None:
    """Leave in `sums[0]` of a subwarp's lane i the total of all its `sums[i]`. Each step trades half."""
    for level in static_range(config.levels):
        half = config.lanes >> level + 1
        is_upper = cuda.threadIdx.x & half != 0
        for i in static_range(config.lanes // 2):
            if i < half:
                lower, upper = sums[i], sums[i + half]
                kept, given = (upper, lower) if is_upper else (lower, upper)
                sums[i] = kept + shuffle_xor(given, half, config.dtype)
