"""From a product to its launches: copies where a kernel needs them, the kernel, and the sum of a split k."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from .._runtime import Call, Tensor, suits_tensor_map
from ..device._matrix import matrix_of
from ..device._numbers import divisor_of
from ..device._output import Output, output_of
from ..device._schedule import schedule_of
from ..device._staged_output import can_stage, staged_output_of
from ..device._tma import tiled_matrix_of
from . import hopper_plan, plan
from .pipelined_kernel import gemm_fma, gemm_mma
from .plan import Route
from .problem import Problem
from .sum_kernel import sum_parts
from .tiled_kernel import gemm_tiled
from .wgmma_kernel import gemm_wgmma


def matmul(call: Call, problem: Problem) -> None:
    if problem.out.is_column_major():
        problem = problem.transposed()  # so that stores run along rows
    a, b = problem.a, problem.b
    k_major = not a.is_column_major() and b.is_column_major()
    route = plan.route_of(problem.product, a.dtype, b.dtype, k_major, min(problem.out.shape[-2:]), call.arch)
    for part in problem.with_two_batch_axes():
        _copy_and_launch(call, part, route if a.shape[-1] else replace(route, kernel="tiled"))


def _fits(lines: Tensor, dtype: np.dtype, route: Route) -> bool:
    """Whether the kernel can read a factor, given as A or as the transpose of B, where it lies."""
    orders = [lines] if route.k_major else [lines, lines.transposed()]
    return route.kernel == "tiled" or (lines.dtype == dtype and any(t.has_aligned_rows(16) for t in orders))


def _copy_and_launch(call: Call, problem: Problem, route: Route) -> None:
    """A factor that is too large to copy whole is halved, along with the output, until it is not."""
    with call.scope():
        factors, too_large = [problem.a, problem.b.transposed()], []
        for side, dtype in enumerate((route.a_type, route.b_type)):
            factor = factors[side]
            if _fits(factor, dtype, route):
                continue
            if (stored := factor.without_repeats()).size * dtype.itemsize > plan.SCRATCH_BYTES:
                too_large.append(max(zip(stored.shape[:3], (0, 1, 2 + side), strict=True)))
            elif route.k_major:
                factors[side] = call.with_aligned_rows(factor, dtype)
            else:
                factors[side] = call.in_either_order(factor, dtype)[0]
        problem = replace(problem, a=factors[0], b=factors[1].transposed())
        if not too_large:
            _launch(call, problem, route)
        elif max(too_large)[0] == 1:  # a single row that large
            _launch(call, problem, replace(route, kernel="tiled"))
        else:
            for half in problem.halves(max(too_large)[1]):
                _copy_and_launch(call, half, route)


def _launch(call: Call, problem: Problem, route: Route) -> None:
    a, b, product, shape = problem.a, problem.b, problem.product, problem.out.shape
    k, sms = a.shape[-1], call.multiprocessors
    a_k_major, b_k_major = a.has_aligned_rows(16), b.transposed().has_aligned_rows(16)
    stored = a if a_k_major else a.transposed(), b.transposed() if b_k_major else b

    if route.kernel == "wgmma" and all(map(suits_tensor_map, stored)):
        aligned = all(tensor.has_aligned_rows(128) for tensor in stored)
        choice = hopper_plan.choose(a.dtype, shape, k, problem.out.dtype.itemsize, aligned, sms)

        def on_hopper(out: Output, part: int) -> None:
            target = out.matrix.data
            staged = target.dtype if can_stage(target) else None
            chosen = hopper_plan.hopper_plan(
                choice._replace(splits=1), a.dtype, b.dtype, a_k_major, b_k_major, staged
            )
            # With few rows, the rest of A's tile is never loaded, and what it gives is never stored.
            lines = 16 if a_k_major and shape[2] <= 16 else 0
            left = tiled_matrix_of(a, chosen.a_tiles.layout, lines=lines, tf32=product.tf32)
            right = tiled_matrix_of(b, chosen.b_tiles.layout, choice.cluster, tf32=product.tf32)
            schedule = schedule_of(target.shape, k, choice.rows, choice.cols, choice.cluster, part)
            args = (
                chosen,
                left,
                right,
                staged_output_of(out, chosen.staging) if chosen.staging else out,
                schedule,
            )
            blocks = min(int(schedule.count), sms // choice.cluster) * choice.cluster
            call.launch(
                gemm_wgmma, args, blocks, chosen.roles.threads, chosen.shared_bytes, cluster=choice.cluster
            )

        _in_parts(call, problem, choice.splits, 128 // a.dtype.itemsize, on_hopper)
        return

    tiling: Any = plan.ScalarTiling(product.accumulator, product.tf32)
    kernel, splits = {"tiled": gemm_tiled, "fma": gemm_fma}.get(route.kernel, gemm_mma), 1
    if route.kernel != "tiled":
        tiling, splits = plan.tiling_of(route, shape, k, a_k_major, b_k_major, call.arch, sms)

    def on_any_gpu(out: Output, part: int) -> None:
        schedule = schedule_of(out.matrix.data.shape, k, tiling.rows, tiling.cols, part=part)
        args = tiling, matrix_of(a), matrix_of(b), out, schedule
        call.launch(kernel, args, int(schedule.count), tiling.threads, tiling.shared_bytes)

    _in_parts(call, problem, splits, tiling.depth, on_any_gpu)


def _in_parts(
    call: Call, problem: Problem, splits: int, depth: int, launch: Callable[[Output, int], None]
) -> None:
    """`launch(output, length of a part of k)`, and if there are parts, their sum."""
    product, k = problem.product, problem.a.shape[-1]
    out = output_of(problem.out, product.alpha, product.beta, problem.bias, problem.epilogue)
    if splits == 1:
        launch(out, 0)
        return
    part = -(-k // (splits * depth)) * depth
    _, members, rows, cols = problem.out.shape
    run = 16 // product.accumulator.itemsize  # what a thread reads at a time
    runs = -(-cols // run)
    parts = call.empty((-(-k // part), members, rows, runs * run), product.accumulator)
    launch(output_of(parts.part(0, cols, axis=3), parts.dtype.type(1), parts.dtype.type(0)), part)
    count = members * rows * runs
    call.each(
        sum_parts,
        count,
        parts,
        np.int32(parts.shape[0]),
        np.int32(count),
        divisor_of(runs),
        divisor_of(rows),
        out,
        overlaps=True,
    )
