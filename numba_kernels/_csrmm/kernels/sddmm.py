"""The sampled product at a CSR matrix's entries."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._csrmm.config import SAMPLED_AHEAD, SddmmConfig
from numba_kernels._csrmm.kernels.product import as_factor, load_piece
from numba_kernels.device import (
    CsrMatrix,
    Matrix,
    RegisterArray,
    convert,
    device_function,
    lower_bound,
    multiply_add,
    register_array,
    rolled_range,
    shuffle_xor,
    static_range,
    wait_for_prerequisites,
    warp_upper_bound,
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


@cuda.jit
def csr_sddmm_few(config: SddmmConfig, out: CsrMatrix, entries: Any, x: Matrix, y: Matrix) -> None:
    """The same for few entries, where the time is that of a chain of loads. A subwarp has one entry.

    To shorten the chain, the grid first asks for all the rows that it is going to need.
    """
    thread, lanes = np.int32(cuda.grid(1)), config.lanes
    number, first_k, step = thread // lanes, cuda.threadIdx.x % lanes * config.piece, lanes * config.piece
    entry = min(number, entries - 1)
    col = out.columns[entry]
    if thread <= out.count // 32:
        ptx.prefetch(out.starts + 32 * thread)
    for k in rolled_range(first_k, x.cols if number < max(x.rows, y.rows) else 0, step):
        ptx.prefetch(x.pointer(min(number, x.rows - 1), k))
        ptx.prefetch(y.pointer(min(number, y.rows - 1), k))
    row, total = _row_of(out, entry), convert(0, config.dtype)
    x_pieces = register_array((SAMPLED_AHEAD, config.piece), x.data.dtype)
    y_pieces = register_array((SAMPLED_AHEAD, config.piece), y.data.dtype)
    for k in rolled_range(first_k, x.cols, SAMPLED_AHEAD * step):
        for i in static_range(SAMPLED_AHEAD):
            if k + i * step < x.cols:
                load_piece(x_pieces[i], x.data + (k + i * step) + row * x.row_stride)
                load_piece(y_pieces[i], y.data + (k + i * step) + col * y.row_stride)
        for i in static_range(SAMPLED_AHEAD):
            if k + i * step < x.cols:
                total = _add_products(config, total, x_pieces[i], y_pieces[i])
    for level in static_range(config.levels):
        total += shuffle_xor(total, lanes >> level + 1, config.dtype)
    if number < entries and thread % lanes == 0:
        out.values[entry] = total


@device_function
def _row_of(matrix: CsrMatrix, entry: Any) -> Any:
    """For a warp whose entries rise with its lanes. Each round tries 32 rows at once."""
    lane, low, high = cuda.threadIdx.x % 32, np.int32(0), matrix.count
    while True:
        step = (high - low - 1) // 32 + 1
        probe = matrix.starts[low + min((lane + 1) * step, high - low)]
        mine = low + warp_upper_bound(probe, entry) * step
        if step == 1:
            return mine
        first, last = ptx.shuffle(mine, 0), ptx.shuffle(mine, 31)
        if last - first > 8 * step:  # empty rows lie between the entries
            return lower_bound(matrix.starts, mine + 1, mine + min(step, high - mine), entry + 1) - 1
        low, high = first, last + min(step, high - last)


@device_function
def _add_products(config: SddmmConfig, total: Any, x_piece: RegisterArray, y_piece: RegisterArray) -> Any:
    for j in static_range(config.piece):
        left = as_factor(x_piece[j], config.dtype, False, config.tf32)
        right = as_factor(y_piece[j], config.dtype, False, config.tf32)
        total = multiply_add(left, right, total, config.dtype)
    return total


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
            sums[i] = _add_products(config, sums[i], x_piece, y_pieces[i])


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
