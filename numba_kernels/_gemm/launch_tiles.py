"""The launches of the kernels that cut the output into tiles."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._compiler import ceil_div
from .._dtypes import HALVES, int32
from .._runtime import RAGGED_EXTENT, Call, as_int32, as_int64, maximum, minimum, suits_tensor_map
from ..device._arguments import (
    can_stage,
    divisor_of,
    matrix_of,
    output_of,
    ragged_tensor_of,
    schedule_of,
    tma_tensor_of,
)
from ..device._output import Output
from ..device._staged_output import StagedOutput
from ..device._turned_output import TurnedOutput
from . import config, config_sm90, costs_sm80, costs_sm90
from .config import Grouping, Layouts, Route
from .costs_sm90 import Choice, Problem, Side
from .kernels.block_scales import BlockScales
from .kernels.gemm_sm80 import gemm_fma, gemm_mma
from .kernels.gemm_sm90 import gemm_wgmma
from .kernels.general import gemm_tiled
from .kernels.groups import GroupSchedule, plan_groups
from .kernels.stages import Stages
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
        return _on_hopper(
            call, gemm, like, [sum(minimum(t.misalignment(n), 1) for n in (32, 128)) for t in stored]
        )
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


def _problem_of(gemm: Gemm, like: Layouts, misalignments: list[int]) -> Problem:
    (outer, inner, m, n), k = _typical(gemm)
    a, b = (Side(*side) for side in zip((m, n), like[:2], misalignments, strict=True))
    return Problem(
        outer * inner,
        a,
        b,
        k * gemm.a.dtype.itemsize,
        gemm.out.dtype.itemsize,
        may_split=not gemm.groups and outer == 1,
        has_groups=bool(gemm.groups),
        may_turn=gemm.out.dtype in HALVES and can_stage(gemm.out),
        is_uneven=bool(gemm.groups and not gemm.groups.along_k),
        promotes=config_sm90.needs_promotion(gemm.a.dtype, like.has_blocks),
        has_blocks=like.has_blocks,
    )


def _on_hopper(call: Call, gemm: Gemm, like: Layouts, misalignments: list[int]) -> None:
    problem = _problem_of(gemm, like, misalignments)
    choice = costs_sm90.choose(problem, call.multiprocessors)
    formed = gemm.transposed() if choice.turned else gemm

    def launch(out: Output, part: int) -> None:
        if choice.turned:
            parts = out.matrix.data.transposed(), out.alpha, out.beta
            out = output_of(*parts) if part else formed.output()
        _launch_wgmma(call, formed, out, problem, choice, part)

    with_split_k(call, gemm, choice.num_splits, config_sm90.STEP_BYTES // gemm.a.dtype.itemsize, launch)


def _launch_wgmma(call: Call, gemm: Gemm, out: Output, problem: Problem, choice: Choice, part: int) -> None:
    """`gemm` and `out` are as the kernel sees them, so transposed if the choice is turned."""
    (rows, cols, cluster, _, turned), target = choice, out.matrix.data
    is_staged = target.dtype in HALVES if turned else can_stage(target)
    room = cols if problem.promotes else config_sm90.WIDEST[rows]
    types, k_major = (gemm.a.dtype, gemm.b.dtype), tuple(side.k_major for side in problem.sides(turned))
    staged = target.dtype if is_staged else None
    chosen = config_sm90.gemm_config(
        rows, room, cluster, types, k_major, staged, turned, problem.promotes, turned and problem.is_uneven
    )
    sizes_of_a = gemm.a.shape[2], problem.k_bytes
    streams_a = 0 if gemm.groups else config_sm90.is_streamed(*sizes_of_a, gemm.b.shape[3])
    stages, result = Stages(*chosen.stages_of(gemm.a.shape[2], cols, streams_a)), out
    if chosen.staging:
        kind: Any = TurnedOutput if turned else StagedOutput
        for_out = ragged_tensor_of if problem.is_uneven else tma_tensor_of
        result = kind(out, for_out(target, chosen.staging.tiles.layout), chosen.staging)
    # Two tiles may store the same results, unless they read the old ones.
    overlaps = not out.style.reads, not out.style.reads and not problem.has_blocks
    if chosen.cuts_tiles:
        schedule, count = _planned(call, gemm.transposed(), Grouping(False, rows, cluster, cols), cols)
    else:
        more = room, overlaps, chosen.abreast
        schedule, count = _schedule(call, gemm, target.shape, rows, cols, cluster, part, *more)
    args = chosen, stages, *_factors(gemm, stages), result, schedule, _scales(gemm)
    blocks = cluster * minimum(count, costs_sm90.clusters_in(call.multiprocessors, cluster))
    sizes = blocks, chosen.roles.threads, config_sm90.SHARED_BYTES
    call.launch(gemm_wgmma, args, *sizes, cluster=cluster, overlaps=bool(gemm.groups))


def _factors(gemm: Gemm, stages: Stages) -> Iterator[Any]:
    chosen, tf32 = stages.config, gemm.product.tf32
    layouts, sharers = (
        (chosen.a_layout, chosen.b_layout),
        (chosen.abreast, chosen.ring.cluster // chosen.abreast),
    )
    for factor, layout, cluster, lines in zip((gemm.a, gemm.b), layouts, sharers, stages.lines, strict=True):
        if gemm.groups and gemm.groups.along_k:
            yield ragged_tensor_of(factor, layout, cluster=cluster, tf32=tf32)
        else:
            yield tma_tensor_of(factor, layout, cluster, lines.item(), tf32)


def _on_any_gpu(call: Call, gemm: Gemm, route: Route, like: Layouts) -> None:
    tiling: Any = config.GeneralTiling(gemm.product.accumulator, gemm.product.tf32)
    kernel, num_splits, per_sm = {"tiled": gemm_tiled, "fma": gemm_fma}.get(route.kernel, gemm_mma), 1, 1
    shared_bytes = tiling.shared_bytes
    if route.kernel != "tiled":
        sizes = *_typical(gemm), not gemm.groups, call.arch, call.multiprocessors
        tiling, num_splits = costs_sm80.tiling_of(route, like, *sizes)
        shared_bytes, per_sm = max(tiling.shared_bytes, tiling.sums_layout.nbytes), tiling.blocks_per_sm

    def launch(out: Output, part: int) -> None:
        schedule, count = _schedule(call, gemm, out.matrix.data.shape, tiling.rows, tiling.cols, 1, part)
        args = tiling, matrix_of(gemm.a), matrix_of(gemm.b), out, schedule, _scales(gemm)
        call.launch(kernel, args, count, tiling.threads, shared_bytes, per_sm)

    with_split_k(call, gemm, num_splits, tiling.depth, launch)


def _scales(gemm: Gemm) -> BlockScales:
    return BlockScales(*((matrix_of(blocks),) if blocks else () for blocks in (gemm.a_blocks, gemm.b_blocks)))


def _schedule(
    call: Call, gemm: Gemm, shape: tuple[int, ...], rows: int, cols: int, cluster: int, part: int, *more: Any
) -> tuple[Any, int]:
    """The schedule, and the most tiles that it can have."""
    if gemm.groups:
        return _planned(call, gemm, Grouping(gemm.groups.along_k, rows, cluster), cols)
    plain = schedule_of(shape, gemm.a.shape[-1], rows, cols, cluster, part, *more)
    return plain, plain.count.item()


def _planned(call: Call, gemm: Gemm, grouping: Grouping, cols: int) -> tuple[GroupSchedule, int]:
    """The same for groups, by a launch."""
    assert gemm.groups
    (offsets, along_k), (_, groups, m, n), k = gemm.groups, gemm.out.shape, gemm.a.shape[-1]
    down = ceil_div(m, grouping.height)
    across = ceil_div(n, grouping.rows * grouping.cluster if grouping.widest else cols)
    lines = groups if along_k else minimum(down + groups, m) * minimum(groups, 1)
    if (count := lines * across * (down if along_k else 1)) >= 2**29 - 2**16:
        raise ValueError(f"the result has up to {count:,} tiles; expected fewer than 2 ** 29")
    plan = call.empty((lines + 1, 4), int32)
    schedule = GroupSchedule(
        grouping, plan, divisor_of(across), divisor_of(down), as_int32(cols), as_int32(k)
    )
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
