"""The launches of the kernels that cut the output into tiles."""

from typing import Any

import numpy as np

from .._compiler import ceil_div
from .._dtypes import int32
from .._runtime import RAGGED_EXTENT, Call, as_int32, as_int64, maximum, minimum, suits_tensor_map
from ..device._arguments import can_stage, divisor_of, matrix_of, ragged_tensor_of, schedule_of, tma_tensor_of
from ..device._output import Output
from ..device._staged_output import StagedOutput
from . import config, config_sm90
from .config import Grouping, Layouts, Route
from .config_sm90 import Problem
from .kernels.block_scales import BlockScales
from .kernels.gemm_sm80 import gemm_fma, gemm_mma
from .kernels.gemm_sm90 import gemm_wgmma
from .kernels.general import gemm_tiled
from .kernels.groups import GroupSchedule, plan_groups
from .operands import Gemm
from .split_k import with_split_k


def launch(call: Call, gemm: Gemm, route: Route) -> None:
    """The factors must be as the route needs them."""
    along_k = bool(gemm.groups and gemm.groups.along_k)
    sides = gemm.a, gemm.b.transposed()
    if along_k:
        k_major = [False, False]
    elif all(t.has_aligned_rows(16) or t.transposed().has_aligned_rows(16) for t in sides):
        k_major = [bool(t.has_aligned_rows(16)) for t in sides]
    else:
        like = Layouts(not sides[0].is_column_major(), not sides[1].is_column_major(), True, gemm.has_blocks)
        return _on_any_gpu(call, gemm, route, like)
    like = Layouts(k_major[0], k_major[1], False, gemm.has_blocks)
    stored = [t if along else t.transposed() for t, along in zip(sides, k_major, strict=True)]
    too_long = gemm.groups and maximum(*gemm.a.shape[2:]) >= RAGGED_EXTENT // 2
    if route.kernel == "wgmma" and all(map(suits_tensor_map, stored)) and not too_long:
        return _on_hopper(call, gemm, like, sum(tensor.misalignment(128) for tensor in stored))
    return _on_any_gpu(call, gemm, route, like)


def _typical(gemm: Gemm) -> tuple[tuple[int, ...], int]:
    """The output's shape and k; of groups, the mean one's."""
    (outer, members, m, n), k = gemm.out.shape, gemm.a.shape[-1]
    if not gemm.groups:
        return gemm.out.shape, k
    count = maximum(members, 1)
    return (
        ((outer, count, m, n), ceil_div(k, count))
        if gemm.groups.along_k
        else ((outer, count, ceil_div(m, count), n), k)
    )


def _on_hopper(call: Call, gemm: Gemm, like: Layouts, misalignment: int) -> None:
    a, b, tf32, sms = gemm.a, gemm.b, gemm.product.tf32, call.multiprocessors
    (outer, inner, m, n), k = _typical(gemm)
    by_rows = bool(gemm.groups and not gemm.groups.along_k)
    promotes = config_sm90.needs_promotion(a.dtype, like.has_blocks)
    problem = Problem(
        outer * inner, m, n, k * a.dtype.itemsize, gemm.out.dtype.itemsize, misalignment, by_rows, promotes
    )
    choice = config_sm90.choose(a.dtype, problem, not gemm.groups and outer == 1, like.has_blocks, sms)

    def launch(out: Output, part: int) -> None:
        target, cluster = out.matrix.data, choice.cluster
        staged = target.dtype if can_stage(target) else None
        chosen = config_sm90.gemm_config(
            choice._replace(num_splits=1), a.dtype, b.dtype, *like[:2], staged, like.has_blocks
        )
        # With few rows, the rest of A's tile is never loaded, and what it gives is never stored.
        lines = 16 if like.a_k_major and a.shape[2] <= 16 else 0
        for_a: Any = ragged_tensor_of if gemm.groups else tma_tensor_of
        for_b: Any = ragged_tensor_of if gemm.groups and not by_rows else tma_tensor_of
        left = for_a(a, chosen.a_tiles.layout, lines=lines, tf32=tf32)
        right = for_b(b, chosen.b_tiles.layout, cluster=cluster, tf32=tf32)
        result: Any = out
        if chosen.staging:
            for_out = ragged_tensor_of if by_rows else tma_tensor_of
            result = StagedOutput(out, for_out(target, chosen.staging.tiles.layout), chosen.staging)
        schedule, count = _schedule(call, gemm, target.shape, choice.rows, choice.cols, cluster, part)
        args, blocks = (chosen, left, right, result, schedule, _scales(gemm)), minimum(count, sms // cluster)
        call.launch(
            gemm_wgmma, args, blocks * cluster, chosen.roles.threads, chosen.shared_bytes, cluster=cluster
        )

    with_split_k(call, gemm, choice.num_splits, 128 // a.dtype.itemsize, launch)


def _on_any_gpu(call: Call, gemm: Gemm, route: Route, like: Layouts) -> None:
    tiling: Any = config.GeneralTiling(gemm.product.accumulator, gemm.product.tf32)
    kernel, num_splits, per_sm = {"tiled": gemm_tiled, "fma": gemm_fma}.get(route.kernel, gemm_mma), 1, 1
    if route.kernel != "tiled":
        sizes = *_typical(gemm), not gemm.groups, call.arch, call.multiprocessors
        tiling, num_splits = config.tiling_of(route, like, *sizes)
        per_sm = config.blocks_per_sm(tiling) if route.kernel == "fma" and call.arch.number >= 80 else 1

    def launch(out: Output, part: int) -> None:
        schedule, count = _schedule(call, gemm, out.matrix.data.shape, tiling.rows, tiling.cols, 1, part)
        args = tiling, matrix_of(gemm.a), matrix_of(gemm.b), out, schedule, _scales(gemm)
        call.launch(kernel, args, count, tiling.threads, tiling.shared_bytes, per_sm)

    with_split_k(call, gemm, num_splits, tiling.depth, launch)


def _scales(gemm: Gemm) -> BlockScales:
    return BlockScales(*((matrix_of(blocks),) if blocks else () for blocks in (gemm.a_blocks, gemm.b_blocks)))


def _schedule(
    call: Call, gemm: Gemm, shape: tuple[int, ...], rows: int, cols: int, cluster: int, part: int
) -> tuple[Any, int]:
    """The schedule, and the most tiles that it can have. That of groups is planned by a launch."""
    k = gemm.a.shape[-1]
    if not gemm.groups:
        plain = schedule_of(shape, k, rows, cols, cluster, part)
        return plain, plain.count.item()
    (offsets, along_k), (_, groups, m, n) = gemm.groups, shape
    down, across = ceil_div(m, rows * cluster), ceil_div(n, cols)
    lines = groups if along_k else minimum(down + groups, m) * minimum(groups, 1)
    if (count := lines * across * (down if along_k else 1)) >= 2**29 - 2**16:
        raise ValueError(f"the result has up to {count:,} tiles; expected fewer than 2 ** 29")
    plan = call.empty((lines + 1, 4), int32)
    grouping = Grouping(along_k, rows, cols, cluster)
    schedule = GroupSchedule(grouping, plan, divisor_of(across), divisor_of(down), as_int32(k))
    dtype = gemm.out.dtype
    spoiled = dtype.type(np.iinfo(dtype).min) if dtype.kind == "i" else np.float32(np.nan)
    args = (
        schedule,
        matrix_of(offsets.with_axis(1)),
        as_int64(k if along_k else m),
        matrix_of(gemm.out),
        spoiled,
    )
    call.launch(plan_groups, args, minimum(ceil_div(m, 8), call.multiprocessors), 256)
    return schedule, count
