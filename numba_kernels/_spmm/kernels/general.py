"""Blocked-ELL times dense for any block size, type and strides, after rocSPARSE's general `bellmm` kernel."""

from typing import Any

from numba import cuda

from numba_kernels._spmm.config import GeneralConfig
from numba_kernels.device import Matrix, Output, convert, device_function, nearest_tf32


@cuda.jit
def spmm_general(
    config: GeneralConfig, columns: Matrix, values: Matrix, block_size: Any, b: Matrix, out: Output
) -> None:
    """out = alpha * op(a) @ op(b) + beta * out: a block for each block row, a thread for each result.

    The original's four cases of order and transposition are all in the strides of `b` and `out`.
    """
    block_row, strip = cuda.blockIdx.x % columns.rows, cuda.blockIdx.x // columns.rows
    thread = cuda.threadIdx.x
    first = thread % config.rows if config.down_first else thread // config.cols
    n = strip * config.cols + (thread // config.rows if config.down_first else thread % config.cols)
    if n >= b.cols:
        return
    top = block_row * block_size
    for row in range(top + first, top + min(block_size, out.matrix.rows - top), config.rows):
        out.store(row, n, row_times_column(config, columns, values, block_size, row, b.window(0, n)))


@device_function
def row_times_column(
    config: GeneralConfig, columns: Matrix, values: Matrix, block_size: Any, row: Any, b: Matrix
) -> Any:
    """One row of A times B's first column. Unlike the original, it minds gaps and ragged edges."""
    total, indices = convert(0, config.dtype), columns.pointer(row // block_size, 0)
    for slot in range(columns.cols):
        if indices[slot] < 0:
            continue
        left = indices[slot] * block_size
        for c in range(min(block_size, b.rows - left)):
            a_value = as_factor(config, values.pointer(row, slot * block_size + c)[0], config.conj_a)
            total += a_value * as_factor(config, b.pointer(left + c, 0)[0], config.conj_b)
    return total


@device_function
def as_factor(config: Any, stored: Any, conjugate: bool) -> Any:
    """A stored element in the type of the arithmetic, rounded to tf32 or conjugated if that is asked."""
    value = convert(stored, config.dtype)
    if config.tf32:
        return nearest_tf32(value)
    return value.conjugate() if conjugate else value
