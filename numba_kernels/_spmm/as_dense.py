"""The routes that multiply zeros too, for a matrix so full that this is quicker."""

from typing import Any

from .._compiler import ceil_div
from .._gemm.launch import matmul
from .._gemm.operands import Gemm
from .._runtime import Call, Tensor, as_int32, minimum
from ..device._arguments import can_stage, matrix_of, output_of, schedule_of, staged_output_of, tma_tensor_of
from . import config, config_sm90, routes
from .copies import for_hopper, placed
from .kernels.mend import MENDED_ROWS, mend_columns
from .kernels.spread_sm90 import spmm_spread
from .operands import Operands, Options


def in_panels(call: Call, options: Options, operands: Operands) -> None:
    """Spread as many block rows as the scratch area holds, multiply, and go on to the next."""
    (values, b, out, index, bias), product, facts = operands, options.product, options.facts
    height = routes.dense_panel(options, b.shape[1])
    for panel in range(ceil_div(out.shape[0], height)):
        top, bottom = panel * height, minimum((panel + 1) * height, out.shape[0])
        with call.scope():
            into, added = out.part(top, bottom), bias and bias.part(top, bottom)
            old = _old_values(call, options, into)
            a = placed(call, "column", facts, index, values, product.factors, top, bottom - top)
            matmul(call, Gemm(product, None, a, b, into, added))
            _mend(call, options, operands._replace(out=into, bias=added), old, top)


def in_shared_memory(call: Call, options: Options, operands: Operands) -> None:
    product, facts, out, sms = options.product, options.facts, operands.out, call.multiprocessors
    (values, b, by_rows), old = for_hopper(call, options, operands), _old_values(call, options, out)
    width, staged = config_sm90.spread_width(facts, b.shape[1], sms), out.dtype if can_stage(out) else None
    chosen = config_sm90.spread_config(facts.size, width, product.factors, not by_rows, staged)
    places, needed = (facts.section(operands.indices, name) for name in ("places", "needed"))
    places = places.restrided((facts.block_rows, places.size // facts.block_rows), None)
    needed = needed.restrided((groups := ceil_div(out.shape[0], 64), needed.size // groups), None)
    cluster, output = chosen.ring.cluster, operands.output(product)
    schedule = schedule_of(
        (1, 1, *out.shape), b.shape[0], 128, width, cluster, overlaps=(False, not output.style.reads)
    )
    result: Any = staged_output_of(output, chosen.staging) if chosen.staging else output
    factors = (
        matrix_of(places),
        matrix_of(needed),
        matrix_of(values),
        tma_tensor_of(b, chosen.b_tiles.layout, cluster),
    )
    blocks = cluster * minimum(schedule.count.item(), max(sms // cluster, 1))
    args = chosen, schedule, *factors, result
    call.launch(spmm_spread, args, blocks, chosen.roles.threads, chosen.shared_bytes, cluster=cluster)
    _mend(call, options, operands, old, 0)


def _old_values(call: Call, options: Options, out: Tensor) -> Tensor:
    return call.copy(call.empty(out.shape, out.dtype), out) if options.product.beta != 0 else out


def _mend(call: Call, options: Options, operands: Operands, old: Tensor, top: int) -> None:
    """For a result of A's rows from `top` on."""
    (values, b, out, index, bias), product, facts = operands, options.product, options.facts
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
