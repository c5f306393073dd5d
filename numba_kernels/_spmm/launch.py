"""From a product to its launches: copies where a kernel needs them, and then the kernel."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from .. import _dtypes
from .._compiler import ceil_div
from .._gemm.operands import Gemm
from .._gemm.split_k import add_parts, empty_parts
from .._runtime import Call, Tensor, as_int32, as_int64, maximum, minimum
from ..device._arguments import (
    can_stage,
    divisor_of,
    held_output_of,
    matrix_of,
    schedule_of,
    staged_output_of,
    tma_tensor_of,
)
from . import as_dense, config, config_sm90, costs, routes
from .copies import for_hopper, in_chunks_of_blocks, padded_copy, placed, repacked
from .kernels.general import spmm_general
from .kernels.scheduler import GroupScheduler, Splits, StripScheduler, Unsplit
from .kernels.spmm_sm80 import spmm_mma
from .kernels.spmm_sm90 import spmm_wgmma
from .kernels.spread_sm90 import spmm_spread
from .kernels.stream_sm90 import spmm_stream
from .kernels.subwarps import spmm_subwarps
from .operands import Operands, Options


def spmm(call: Call, options: Options, operands: Operands) -> None:
    facts = options, operands.b, call.arch, call.multiprocessors
    route = routes.route_of(*facts)
    plain = {"subwarps": _subwarps, "general": _general, "dense": as_dense.in_panels}
    if route in plain:
        plain[route](call, options, operands)
        return
    launch = {"wgmma": _wgmma, "stream": _stream, "spread": _spread, "mma": _mma}[route]
    splits = routes.splits_of(route, *facts)
    if routes.repacks(route, *facts):
        operands = operands._replace(b=repacked(call, operands.b, options.product.factors))
    with as_dense.mending(call, options, operands) if route == "spread" else nullcontext():
        if splits == 1:
            launch(call, options, operands, 1)
        else:
            _with_split_k(call, options, operands, splits, launch)


def _with_split_k(call: Call, options: Options, operands: Operands, splits: int, launch: Any) -> None:
    """The splits' sums lie in the result's order, so that adding them up reads and writes along lines."""
    product, dtype, turned = options.product, options.product.accumulator, operands.out.is_column_major()
    out, bias = (
        operands.out.with_axis(0).with_axis(0),
        operands.bias and operands.bias.with_axis(0).with_axis(0),
    )
    whole = Gemm(product, None, operands.values, operands.b, out, bias)
    whole = whole.transposed() if turned else whole
    parts = empty_parts(call, whole, splits)
    sums = parts.permuted(1, 0, 3, 2) if turned else parts.permuted(1, 0, 2, 3)  # the splits are its members
    bare = options._replace(product=replace(product, result=dtype, alpha=dtype.type(1), beta=dtype.type(0)))
    launch(call, bare, operands._replace(out=sums, bias=None), splits)
    add_parts(call, whole, parts)


def _splits_of(count: int) -> Splits | Unsplit:
    return Splits(divisor_of(count)) if count > 1 else Unsplit()


def strip_scheduler_of(
    order: Tensor, heavy: int, strips: int, parts: int = 1, is_whole: bool = True
) -> StripScheduler:
    """On the host. The kernel cuts each pair into `parts`, and counts those in an int32."""
    if (count := order.size * strips) * parts >= 2**31 - 2**16:
        raise ValueError(f"the result has {count * parts:,} tiles; expected fewer than 2 ** 31")
    return StripScheduler(
        as_int32(count),
        order,
        np.bool_(is_whole and not heavy),
        as_int32(heavy),
        divisor_of(strips),
        divisor_of(maximum(order.size - heavy, 1)),
    )


def _stream(call: Call, options: Options, operands: Operands, splits: int) -> None:
    product, facts = options.product, options.facts
    values, b, by_rows = for_hopper(call, options, operands)
    each = costs.stream_rows(facts, b.shape[1], splits, call.multiprocessors)
    chosen = config_sm90.stream_config(facts.size, each, product.factors, options.transposed, not by_rows)
    groups = ceil_div(facts.block_rows, each)
    tiles = groups * ceil_div(b.shape[1], chosen.cols) * splits
    counts = map(as_int32, (tiles, facts.block_rows, each, ceil_div(b.shape[0], chosen.depth)))
    work = (
        facts.stored_blocks(operands.indices, in_order=True),
        divisor_of(groups),
        _splits_of(splits),
        *counts,
    )
    factors = matrix_of(values), tma_tensor_of(b, chosen.b_tiles.layout)
    args = chosen, *work, *factors, operands.output(product, transposed=facts.size == 8)
    call.launch(spmm_stream, args, minimum(tiles, call.multiprocessors), chosen.threads, chosen.shared_bytes)


def _spread(call: Call, options: Options, operands: Operands, splits: int) -> None:
    (_, _, out, index, _), product, facts = operands, options.product, options.facts
    (values, b, by_rows), sms = for_hopper(call, options, operands), call.multiprocessors
    width, staged = config_sm90.spread_width(facts, b.shape[1], sms), out.dtype if can_stage(out) else None
    chosen = config_sm90.spread_config(facts.size, width, product.factors, not by_rows, staged)
    places, needed = (facts.section(index, name) for name in ("places", "needed"))
    places = places.restrided((facts.block_rows, places.size // facts.block_rows), None)
    needed = needed.restrided((groups := ceil_div(facts.shape[0], 64), needed.size // groups), None)
    cluster, output = chosen.ring.cluster, operands.output(product)
    shape, overlaps = (1, splits, *out.shape[-2:]), (False, not output.style.reads)
    schedule = schedule_of(shape, b.shape[0], 128, width, cluster, overlaps=overlaps)
    result: Any = staged_output_of(output, chosen.staging) if chosen.staging else output
    factors = *map(matrix_of, (places, needed, values)), tma_tensor_of(b, chosen.b_tiles.layout, cluster)
    blocks = cluster * minimum(schedule.count.item(), max(sms // cluster, 1))
    args = chosen, schedule, _splits_of(splits), *factors, result
    call.launch(spmm_spread, args, blocks, chosen.roles.threads, chosen.shared_bytes, cluster=cluster)


def _wgmma(call: Call, options: Options, operands: Operands, splits: int) -> None:
    (_, _, out, index, _), product, facts = operands, options.product, options.facts
    dtype, sms = product.factors, call.multiprocessors
    values, b, by_rows = for_hopper(call, options, operands)
    order = facts.section(index, "group_order")
    turned = out.dtype in _dtypes.HALVES and can_stage(out)
    staged = out.dtype if turned or can_stage(out.transposed()) else None
    chosen = config_sm90.spmm_config(
        facts, b.shape[1], sms, dtype, options.transposed, not by_rows, staged, turned
    )
    bias = operands.bias if product.alpha == 1 and product.alpha.dtype == _dtypes.float32 else None
    if bias:
        chosen, operands = replace(chosen, adds_bias=True), operands._replace(bias=None)
    output: Any = operands.output(product, transposed=True)
    if chosen.staging:
        output = (held_output_of if chosen.panels else staged_output_of)(output, chosen.staging)
    cluster = chosen.ring.cluster
    first = config_sm90.groups_first(facts, b.shape[1], order.size)
    scheduler = strip_scheduler_of(order, first, ceil_div(b.shape[1], chosen.cols * cluster))
    steps, starts = facts.section(index, "steps"), facts.section(index, "step_starts")
    tiles = GroupScheduler(
        chosen,
        scheduler,
        _splits_of(splits),
        steps,
        starts,
        as_int64(steps.size + starts.size),
        as_int32(b.shape[1]),
    )
    factors = (
        tma_tensor_of(values.transposed() if options.transposed else values, chosen.a_tiles.layout, cluster),
        tma_tensor_of(b, chosen.b_tiles.layout),
    )
    blocks = cluster * config_sm90.clusters_of(
        chosen, facts, order.size, scheduler.count.item() * splits, sms
    )
    args = chosen, tiles, *factors, matrix_of(bias or out), output
    call.launch(spmm_wgmma, args, blocks, chosen.roles.threads, chosen.shared_bytes, cluster=cluster)


def _mma(call: Call, options: Options, operands: Operands, splits: int) -> None:
    (values, b, out, index, _), product, facts = operands, options.product, options.facts
    dtype = product.factors
    if not options.transposed and (facts.is_ragged or facts.has_gaps):
        values = placed(call, "next", facts, index, values, dtype, 0, values.shape[0])
    values = call.with_aligned_rows(values, dtype)
    b, by_rows = in_chunks_of_blocks(call, b, dtype, facts.size)
    tiling = config.mma_tiling(options, b.shape[1], splits, not by_rows, call.arch, call.multiprocessors)
    parts = ceil_div(facts.size, tiling.rows)
    scheduler = strip_scheduler_of(
        facts.section(index, "order"), facts.heavy, ceil_div(b.shape[1], tiling.cols), parts
    )
    matrices = matrix_of(values), matrix_of(b), operands.output(product)
    chosen, shared_bytes = config.mma_config(options, tiling, b, out, call.arch)
    args = chosen, facts.stored_blocks(index), scheduler, _splits_of(splits), *matrices
    call.launch(spmm_mma, args, scheduler.count.item() * parts * splits, tiling.threads, shared_bytes)


def _subwarps(call: Call, options: Options, operands: Operands) -> None:
    (values, b, _, index, _), product, facts = operands, options.product, options.facts
    if not config.reads_in_vectors(b):
        b = padded_copy(call, b, b.dtype, config.vector_of(b))
    order, sms = facts.section(index, "order"), call.multiprocessors
    mean = facts.blocks / order.size
    usual = config.subwarps(options, values, b, order.size, mean, facts.longest, sms)
    shares = [(usual, order, facts.heavy)]
    if facts.heavy and facts.longest * facts.size > 64 * usual.run * usual.along:  # those get larger subwarps
        larger = config.subwarps(options, values, b, 1, facts.longest, facts.longest, sms)
        shares = [(larger, order.part(0, facts.heavy), 0), (usual, order.part(facts.heavy, order.size), 0)]
    for subwarps, rows, heavy in shares:
        scheduler = strip_scheduler_of(
            rows, heavy, ceil_div(b.shape[1], subwarps.across * subwarps.cols), subwarps.parts, rows is order
        )
        matrices = matrix_of(values), matrix_of(b), operands.output(product)
        blocks = ceil_div(scheduler.count.item() * subwarps.parts * subwarps.threads, config.SUBWARP_BLOCK)
        args = subwarps, facts.stored_blocks(index), scheduler, *matrices
        call.launch(spmm_subwarps, args, blocks, config.SUBWARP_BLOCK, subwarps.shared_bytes, 2)


def _general(call: Call, options: Options, operands: Operands) -> None:
    (values, b, out, index, _), product, facts = operands, options.product, options.facts
    general = config.general(options, b.shape[1], out.is_column_major())
    a = matrix_of(facts.table(index)), matrix_of(values), as_int32(facts.size)
    args = general, *a, matrix_of(b), operands.output(product)
    call.launch(
        spmm_general, args, facts.block_rows * ceil_div(b.shape[1], general.cols), general.rows * general.cols
    )
