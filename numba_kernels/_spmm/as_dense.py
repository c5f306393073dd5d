"""The route through the dense product, for a matrix so full that multiplying its zeros is quicker."""

import math
from typing import Any

import numpy as np
from numba import cuda

from .. import ptx
from .._gemm.launch import matmul
from .._gemm.problem import Problem
from .._runtime import Call
from ..device._matrix import Matrix, matrix_of
from ..device._output import Output, output_of
from . import plan, routes
from .copy_kernels import placed
from .general_kernel import row_times_column
from .plan import General
from .problem import Operands, Options

_MENDED_ROWS = 128  # by one thread


@cuda.jit
def mend_columns(
    plan: General, columns: Matrix, values: Matrix, block_size: Any, b: Matrix, old: Matrix, out: Output
) -> None:
    """Form a column again, from the stored blocks alone, if B has an infinity or a NaN in it.

    Times the zeros, that has spoilt every row of the column, so one row tells.
    """
    top, col = np.int32(ptx.thread_index() // b.cols * _MENDED_ROWS), np.int32(ptx.thread_index() % b.cols)
    if top >= old.rows or math.isfinite(out.matrix.pointer(top, col)[0]):
        return
    for row in range(top, min(top + _MENDED_ROWS, old.rows)):
        out.matrix.pointer(row, col)[0] = old.pointer(row, col)[0]
        out.store(row, col, row_times_column(plan, columns, values, block_size, row, b.window(0, col)))


def multiply(call: Call, options: Options, operands: Operands) -> None:
    """Spread as many block rows as the scratch area holds, multiply, and go on to the next."""
    (values, b, out, index), product, facts = operands, options.product, options.facts
    size, table = facts.size, facts.table(index)
    height = routes.dense_panel(options, b.shape[1])
    for top in range(0, out.shape[0], height):
        rows = range(top, min(top + height, out.shape[0]))
        with call.scope():
            into = out.part(rows.start, rows.stop)
            old = call.copy(call.empty(into.shape, into.dtype), into) if product.beta != 0 else into
            a = placed(call, "column", facts, index, values, product.factors, rows)
            matmul(call, Problem(product, None, a, b, into, None))
            matrices = (
                matrix_of(table.part(top // size, facts.block_rows)),
                matrix_of(values.part(top, rows.stop)),
            )
            call.each(
                mend_columns,
                -(-len(rows) // _MENDED_ROWS) * b.shape[1],
                plan.general(options, 1, False),
                *matrices,
                np.int32(size),
                matrix_of(b),
                matrix_of(old),
                output_of(into, product.alpha, product.beta),
            )
