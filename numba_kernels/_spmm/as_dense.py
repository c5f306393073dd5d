"""Multiplying zeros too, for a matrix so full that this is quicker."""

from collections.abc import Iterator
from contextlib import contextmanager

from .._compiler import ceil_div
from .._gemm.launch import matmul
from .._gemm.operands import Gemm
from .._runtime import Call, as_int32, minimum
from ..device._arguments import matrix_of, output_of
from . import config, routes
from .copies import placed
from .kernels.mend import MENDED_ROWS, mend_columns
from .operands import Operands, Options


def in_panels(call: Call, options: Options, operands: Operands) -> None:
    """Spread as many block rows as the scratch area holds, multiply, and go on to the next."""
    (values, b, out, index, bias), product, facts = operands, options.product, options.facts
    height = routes.dense_panel(options, b.shape[1])
    for panel in range(ceil_div(out.shape[0], height)):
        top, bottom = panel * height, minimum((panel + 1) * height, out.shape[0])
        into, added = out.part(top, bottom), bias and bias.part(top, bottom)
        with call.scope(), mending(call, options, operands._replace(out=into, bias=added), top):
            a = placed(call, "column", facts, index, values, product.factors, top, bottom - top)
            matmul(call, Gemm(product, None, a, b, into, added))


@contextmanager
def mending(call: Call, options: Options, operands: Operands, top: int = 0) -> Iterator[None]:
    """Around launches that multiply zeros too, for a result of A's rows from `top` on."""
    (values, b, out, index, bias), product, facts = operands, options.product, options.facts
    old = call.copy(call.empty(out.shape, out.dtype), out) if product.beta != 0 else out
    yield
    table = facts.table(index).part(top // facts.size, facts.block_rows)
    a = matrix_of(table), matrix_of(values.part(top, top + out.shape[0])), as_int32(facts.size)
    args = *a, matrix_of(b), matrix_of(old), output_of(out, product.alpha, product.beta, bias)
    call.each(
        mend_columns,
        ceil_div(out.shape[0], MENDED_ROWS) * b.shape[1],
        config.general(options, 1, False),
        *args,
        overlaps=True,
    )
