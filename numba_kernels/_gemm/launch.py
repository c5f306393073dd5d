"""From a product to its launches: copies where a kernel needs them, the kernel, and the sum of a split k."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from .._compiler import ceil_div
from .._runtime import Call, Tensor, as_int32, minimum, suits_tensor_map
from ..device._arguments import (
    can_stage,
    divisor_of,
    matrix_of,
    output_of,
    schedule_of,
    staged_output_of,
    tma_tensor_of,
)
from ..device._output import Output
from . import config, config_sm90
from .config import Route
from .kernels.gemm_sm80 import gemm_fma, gemm_mma
from .kernels.gemm_sm90 import gemm_wgmma
from .kernels.general import gemm_tiled
from .kernels.split_k import sum_parts
from .operands import Gemm


def matmul(call: Call, gemm: Gemm) -> None:
    if gemm.out.is_column_major():
        gemm = gemm.transposed()  # so that stores run along rows
    a, b = gemm.a, gemm.b
    k_major = not a.is_column_major() and b.is_column_major()
    route = config.route_of(gemm.product, a.dtype, b.dtype, k_major, minimum(*gemm.out.shape[-2:]), call.arch)
    for part in gemm.with_two_batch_axes():
        _copy_and_launch(call, part, route if a.shape[-1] else replace(route, kernel="tiled"))


def _fits(lines: Tensor, dtype: np.dtype, route: Route) -> bool:
    """Whether the kernel can read a factor, given as A or as the transpose of B, where it lies."""
    orders = [lines] if route.k_major else [lines, lines.transposed()]
    return route.kernel == "tiled" or (lines.dtype == dtype and any(t.has_aligned_rows(16) for t in orders))


def _copy_and_launch(call: Call, gemm: Gemm, route: Route) -> None:
    """A factor that is too large to copy whole is halved, along with the output, until it is not."""
    with call.scope():
        factors, too_large = [gemm.a, gemm.b.transposed()], []
        for side, dtype in enumerate((route.a_type, route.b_type)):
            factor = factors[side]
            if _fits(factor, dtype, route):
                continue
            if (stored := factor.without_repeats()).size * dtype.itemsize > config.SCRATCH_BYTES:
                too_large.append(max(zip(stored.shape[:3], (0, 1, 2 + side), strict=True)))
            elif route.k_major:
                factors[side] = call.with_aligned_rows(factor, dtype)
            else:
                factors[side] = call.in_either_order(factor, dtype)[0]
        gemm = replace(gemm, a=factors[0], b=factors[1].transposed())
        if not too_large:
            _launch(call, gemm, route)
        elif max(too_large)[0] == 1:  # a single row that large
            _launch(call, gemm, replace(route, kernel="tiled"))
        else:
            for half in gemm.halves(max(too_large)[1]):
                _copy_and_launch(call, half, route)


def _launch(call: Call, gemm: Gemm, route: Route) -> None:
    a, b, product, shape = gemm.a, gemm.b, gemm.product, gemm.out.shape
    k, sms = a.shape[-1], call.multiprocessors
    a_k_major, b_k_major = a.has_aligned_rows(16), b.transposed().has_aligned_rows(16)
    stored = a if a_k_major else a.transposed(), b.transposed() if b_k_major else b

    if route.kernel == "wgmma" and all(map(suits_tensor_map, stored)):
        misalignment = sum(tensor.misalignment(128) for tensor in stored)
        choice = config_sm90.choose(a.dtype, shape, k, gemm.out.dtype.itemsize, misalignment, sms)

        def on_hopper(out: Output, part: int) -> None:
            target = out.matrix.data
            staged = target.dtype if can_stage(target) else None
            chosen = config_sm90.gemm_config(
                choice._replace(num_splits=1), a.dtype, b.dtype, a_k_major, b_k_major, staged
            )
            # With few rows, the rest of A's tile is never loaded, and what it gives is never stored.
            lines = 16 if a_k_major and shape[2] <= 16 else 0
            left = tma_tensor_of(a, chosen.a_tiles.layout, lines=lines, tf32=product.tf32)
            right = tma_tensor_of(b, chosen.b_tiles.layout, choice.cluster, tf32=product.tf32)
            schedule = schedule_of(target.shape, k, choice.rows, choice.cols, choice.cluster, part)
            args = (
                chosen,
                left,
                right,
                staged_output_of(out, chosen.staging) if chosen.staging else out,
                schedule,
            )
            blocks = minimum(schedule.count.item(), sms // choice.cluster) * choice.cluster
            call.launch(
                gemm_wgmma, args, blocks, chosen.roles.threads, chosen.shared_bytes, cluster=choice.cluster
            )

        _with_split_k(call, gemm, choice.num_splits, 128 // a.dtype.itemsize, on_hopper)
        return

    tiling: Any = config.GeneralTiling(product.accumulator, product.tf32)
    kernel, num_splits = {"tiled": gemm_tiled, "fma": gemm_fma}.get(route.kernel, gemm_mma), 1
    if route.kernel != "tiled":
        tiling, num_splits = config.tiling_of(route, shape, k, a_k_major, b_k_major, call.arch, sms)

    def on_any_gpu(out: Output, part: int) -> None:
        schedule = schedule_of(out.matrix.data.shape, k, tiling.rows, tiling.cols, k_per_split=part)
        args = tiling, matrix_of(a), matrix_of(b), out, schedule
        call.launch(kernel, args, schedule.count.item(), tiling.threads, tiling.shared_bytes)

    _with_split_k(call, gemm, num_splits, tiling.depth, on_any_gpu)


def _with_split_k(
    call: Call, gemm: Gemm, num_splits: int, depth: int, launch: Callable[[Output, int], None]
) -> None:
    """`launch(output, length of a part of k)`, and if there are parts, their sum."""
    product, k = gemm.product, gemm.a.shape[-1]
    out = output_of(gemm.out, product.alpha, product.beta, gemm.bias, gemm.epilogue)
    if num_splits == 1:
        launch(out, 0)
        return
    part = ceil_div(k, num_splits * depth) * depth
    _, members, rows, cols = gemm.out.shape
    run = 16 // product.accumulator.itemsize  # what a thread reads at a time
    runs = ceil_div(cols, run)
    parts = call.empty((ceil_div(k, part), members, rows, runs * run), product.accumulator)
    launch(output_of(parts.part(0, cols, axis=3), parts.dtype.type(1), parts.dtype.type(0)), part)
    count = members * rows * runs
    call.each(
        sum_parts,
        count,
        parts,
        as_int32(parts.shape[0]),
        as_int32(count),
        divisor_of(runs),
        divisor_of(rows),
        out,
        overlaps=True,
    )
