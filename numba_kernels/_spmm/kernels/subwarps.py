"""Blocked-ELL times dense by multiply-adds: small blocks, few columns, and types with no tensor cores."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._spmm.config import SubwarpConfig
from numba_kernels._spmm.kernels.blocks import StoredBlocks
from numba_kernels._spmm.kernels.general import as_factor
from numba_kernels._spmm.kernels.scheduler import StripScheduler
from numba_kernels.device import (
    Matrix,
    Output,
    RegisterArray,
    convert,
    device_function,
    multiply_add,
    register_array,
    rolled_range,
    shuffle_xor,
    static_range,
)


@cuda.jit
def spmm_subwarps(
    config: SubwarpConfig,
    blocks: StoredBlocks,
    scheduler: StripScheduler,
    values: Matrix,
    b: Matrix,
    out: Output,
) -> None:
    """out = alpha * a @ b + beta * out, from global memory straight into registers.

    A subwarp of `across` x `along` threads forms up to `config.rows` rows of a block row. Each thread has
    `config.cols` columns, and every `along`-th run of the blocks' columns. With a wide B a subwarp is 32
    across, and reads whole lines of B; with a vector it lies along the row, and reads whole lines of A.
    For long rows it grows to several warps, and one block-wide barrier precedes their sum.
    """
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    size, thread = config.size, cuda.threadIdx.x
    subwarp, along = np.int32(cuda.grid(1) // config.threads), thread // config.across % config.along
    block_row, strip = scheduler.at(min(subwarp // config.parts, scheduler.count - 1))
    row, col = (
        subwarp % config.parts * config.rows,
        (strip * config.across + thread % config.across) * config.cols,
    )
    is_used = subwarp // config.parts < scheduler.count and col < b.cols  # the others stay for the sums
    (first, last), runs = blocks.span(block_row), size // config.run
    acc = register_array((config.rows, config.cols), config.dtype)
    if config.across == 32 and not config.transposed:
        _prefetch(config, blocks, first, last, values.window(block_row * size, 0), row)
    for run in range(along, (last - first) * runs if is_used else 0, config.along):
        entry, within = first + run // runs, run % runs * config.run
        k, place = blocks.columns[entry] * size + within, blocks.slots[entry] * size
        if config.transposed:
            _multiply(acc, config, values.window(k, place).transposed(), row, b.window(k, col))
        else:
            _multiply(acc, config, values.window(block_row * size, place + within), row, b.window(k, col))
    _sum_along(acc.reshape(-1), config, shared)
    if is_used and along == 0:
        mine = out.window(block_row * size, col).cut(size, config.cols).window(row, 0)
        for i in static_range(config.rows):
            if config.cols == 1:
                mine.store(i, 0, acc[i, 0])
            else:
                for j in static_range(0, config.cols, 2):
                    mine.store_pair(i, j, acc[i, j], acc[i, j + 1])


@device_function
def _prefetch(
    config: SubwarpConfig, blocks: StoredBlocks, first: Any, last: Any, values: Matrix, row: Any
) -> None:
    """A whole warp multiplies one block at a time, and would otherwise wait for memory at each."""
    for entry in rolled_range(first + cuda.threadIdx.x % config.threads, last, config.threads):
        for i in static_range(config.rows):
            ptx.prefetch(values.pointer(min(row + i, config.size - 1), blocks.slots[entry] * config.size))


@device_function
def _multiply(acc: RegisterArray, config: SubwarpConfig, block: Matrix, row: Any, b: Matrix) -> None:
    """acc += block[row:, :run] @ b[:run]"""
    left = register_array((config.rows, config.run), config.dtype)
    right = register_array((config.run, config.cols), config.dtype)
    if config.transposed and config.a_vector > 1:  # the neighbours in memory are those of a column
        column = register_array(config.rows, config.dtype)
        for k in static_range(config.run):
            _read(column.reshape(-1, config.a_vector), config, block.window(row, k), config.conj_a)
            for i in static_range(config.rows):
                left[i, k] = column[i]
    else:
        for i in static_range(config.rows):
            top = row + i if config.size % config.rows == 0 else min(row + i, config.size - 1)
            _read(left[i].reshape(-1, config.a_vector), config, block.window(top, 0), config.conj_a)
    for k in static_range(config.run):
        line = b.window(min(k, b.rows - 1) if config.ragged else k, 0)
        _read(right[k].reshape(1, -1), config, line, config.conj_b)
    for k in static_range(config.run):
        if not config.ragged or k < b.rows:
            for i in static_range(config.rows):
                for j in static_range(config.cols):
                    acc[i, j] = multiply_add(left[i, k], right[k, j], acc[i, j], config.dtype)


@device_function
def _read(into: RegisterArray, config: SubwarpConfig, line: Matrix, conjugate: bool) -> None:
    """Read the start of a matrix's first row, with one load for each row of `into`."""
    vector = register_array(into.shape[1], line.data.dtype)
    for load in static_range(len(into)):
        if into.shape[1] == 1:
            into[load, 0] = as_factor(config, line.pointer(0, load)[0], conjugate)
        else:
            ptx.load_vector(vector, line.data + load * len(vector))
            for i in static_range(len(vector)):
                into[load, i] = as_factor(config, vector[i], conjugate)


@device_function
def _sum_along(acc: RegisterArray, config: SubwarpConfig, shared: Any) -> None:
    """Leave a subwarp's sums in its first threads: by shuffles, and between warps through shared memory."""
    thread = cuda.threadIdx.x
    for level in static_range(config.shuffles):
        for i in static_range(len(acc)):
            acc[i] += shuffle_xor(acc[i], config.across << level, config.dtype)
    if config.threads > 32:
        mine = ptx.shared_pointer(shared, config.dtype) + (
            thread // 32 * len(acc) * config.across + thread % 32
        )
        if thread % 32 < config.across:
            for i in static_range(len(acc)):
                mine[i * config.across] = acc[i]
        cuda.syncthreads()
        if thread % config.threads < config.across:
            for warp in range(1, config.threads // 32):
                for i in static_range(len(acc)):
                    acc[i] += convert(mine[(warp * len(acc) + i) * config.across], config.dtype)
