"""Blocked-ELL times dense for any block size, type and strides, after rocSPARSE's general `bellmm` kernel."""

from typing import Any

from numba import cuda

from .._compiler import convert, device_function
from ..device._matrix import Matrix
from ..device._numbers import nearest_tf32
from ..device._output import Output
from .plan import General


@cuda.jit
def spmm_general(
    plan: General, columns: Matrix, values: Matrix, block_size: Any, b: Matrix, out: Output
) -> None:
    """out = alpha * op(a) @ op(b) + beta * out: a block for each block row, a thread for each result.

    The original's four cases of order and transposition are all in the strides of `b` and `out`.
    """
    block_row, strip = cuda.blockIdx.x % columns.rows, cuda.blockIdx.x // columns.rows
    thread = cuda.threadIdx.x
    first = thread % plan.rows if plan.down_first else thread // plan.cols
    n = strip * plan.cols + (thread // plan.rows if plan.down_first else thread % plan.cols)
    if n >= b.cols:
        return
    top = block_row * block_size
    for row in range(top + first, top + min(block_size, out.matrix.rows - top), plan.rows):
        out.store(row, n, row_times_column(plan, columns, values, block_size, row, b.window(0, n)))


@device_function
def row_times_column(
    plan: General, columns: Matrix, values: Matrix, block_size: Any, row: Any, b: Matrix
) -> Any:
    """Unlike the original, this goes on past a padding slot, and stops at a ragged edge."""
    total, indices = convert(0, plan.dtype), columns.pointer(row // block_size, 0)
    for slot in range(columns.cols):
        if indices[slot] < 0:
            continue
        left = indices[slot] * block_size
        for c in range(min(block_size, b.rows - left)):
            a_value = as_factor(plan, values.pointer(row, slot * block_size + c)[0], plan.conj_a)
            total += a_value * as_factor(plan, b.pointer(left + c, 0)[0], plan.conj_b)
    return total


@device_function
def as_factor(plan: Any, stored: Any, conjugate: bool) -> Any:
    value = convert(stored, plan.dtype)
    if plan.tf32:
        return nearest_tf32(value)
    return value.conjugate() if conjugate else value
