"""The route through the dense product, for a matrix so full that multiplying its zeros is quicker."""

from .._compiler import ceil_div
from .._gemm.launch import matmul
from .._gemm.operands import Gemm
from .._runtime import Call, as_int32, minimum
from ..device._arguments import matrix_of, output_of
from . import config, routes
from .copies import placed
from .kernels.mend import MENDED_ROWS, mend_columns
from .operands import Operands, Options


def multiply(call: Call, options: Options, operands: Operands) -> None:
    """Spread as many block rows as the scratch area holds, multiply, and go on to the next."""
    (values, b, out, index, bias), product, facts = operands, options.product, options.facts
    size, table = facts.size, facts.table(index)
    height = routes.dense_panel(options, b.shape[1])
    for panel in range(ceil_div(out.shape[0], height)):
        top, bottom = panel * height, minimum((panel + 1) * height, out.shape[0])
        with call.scope():
            into, added = out.part(top, bottom), bias and bias.part(top, bottom)
            old = call.copy(call.empty(into.shape, into.dtype), into) if product.beta != 0 else into
            a = placed(call, "column", facts, index, values, product.factors, top, bottom - top)
            matmul(call, Gemm(product, None, a, b, into, added))
            matrices = (
                matrix_of(table.part(top // size, facts.block_rows)),
                matrix_of(values.part(top, bottom)),
            )
            call.each(
                mend_columns,
                ceil_div(bottom - top, MENDED_ROWS) * b.shape[1],
                config.general(options, 1, False),
                *matrices,
                as_int32(size),
                matrix_of(b),
                matrix_of(old),
                output_of(into, product.alpha, product.beta, added),
            )
