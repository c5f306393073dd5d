"""Blocked-ELL times dense for any block size and type, after rocSPARSE's general `bellmm` kernel."""

from typing import Any

from numba import cuda

from .._compiler import convert, device_function
from ..device._matrix import Matrix
from ..device._numbers import nearest_tf32
from ..device._output import Output
from .plan import General


@cuda.jit
def spmm_general(
    plan: General, columns: Matrix, values: Matrix, block_size: Any, index_base: Any, b: Matrix, out: Output
) -> None:
    """out = alpha * op(a) @ op(b) + beta * out: a block for each block row, a thread for each result.

    The original's four cases of order and transposition are all in the strides of `b` and `out`. Unlike
    the original, this goes on past a padding slot, and stops at a ragged edge.
    """
    block_row, strip = cuda.blockIdx.x % columns.rows, cuda.blockIdx.x // columns.rows
    thread = cuda.threadIdx.x
    first = thread % plan.rows if plan.down_first else thread // plan.cols
    n = strip * plan.cols + (thread // plan.rows if plan.down_first else thread % plan.cols)
    if n >= b.cols:
        return
    top = block_row * block_size
    for row in range(top + first, top + min(block_size, out.matrix.rows - top), plan.rows):
        total = convert(0, plan.dtype)
        for slot in range(columns.cols):
            index = columns.pointer(block_row, slot)[0]
            if index < index_base:
                continue
            left = (index - index_base) * block_size
            for c in range(min(block_size, b.rows - left)):
                a_value = _factor(plan, values.pointer(row, slot * block_size + c)[0], plan.conj_a)
                total += a_value * _factor(plan, b.pointer(left + c, n)[0], plan.conj_b)
        out.store(row, n, total)


@device_function
def _factor(plan: General, stored: Any, conjugate: bool) -> Any:
    value = convert(stored, plan.dtype)
    if plan.tf32:
        return nearest_tf32(value)
    return value.conjugate() if conjugate else value
