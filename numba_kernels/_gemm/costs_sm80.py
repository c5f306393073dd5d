"""The tile and the split of k of `gemm_mma` and `gemm_fma`, from a small model of their cost."""

import math
from dataclasses import replace
from typing import NamedTuple

from .. import _dtypes
from .._compiler import ceil_div
from .._runtime import Architecture, as_float, cheapest, if_less, maximum, minimum, square_root
from ..device._tilings import ComplexTiling, FmaTiling, MmaTiling, Tiling
from .config import SCRATCH_BYTES, Layouts, Route

_FEWEST_STEPS = 3  # of a part of a split k
# By kernel and bytes to an element: rows, cols, depth, warps down and across, stages, lags and blocks_per_sm.
# Small tiles have short steps, so they need a longer ring to cover the wait for memory.
_TILES = {
    ("fma", 4): [
        (64, 128, 16, 1, 4, 3, False, 3),
        (64, 64, 16, 1, 2, 3, False, 6),
        (128, 32, 16, 4, 1, 3, False, 4),
        (128, 16, 16, 4, 1, 3, False, 6),
        (64, 32, 16, 2, 2, 5, False, 5),
        (32, 64, 32, 1, 4, 4, False, 4),
    ],
    ("fma", 8): [(64, 32, 16, 2, 2, 3, False, 4), (32, 32, 8, 1, 2, 4, False, 8)],
    ("fma", 16): [(64, 32, 8, 2, 2, 3, False, 2), (32, 32, 8, 2, 2, 3, False, 3)],
    ("mma", 8): [
        (128, 64, 16, 2, 2, 3, False, 2),
        (64, 64, 16, 2, 2, 3, True, 3),
        (64, 32, 16, 2, 2, 4, True, 3),
        (32, 32, 16, 2, 2, 5, True, 4),
    ],
    ("mma", 16): [
        (64, 64, 8, 2, 2, 4, True, 2),
        (64, 32, 8, 2, 2, 4, True, 3),
        (32, 32, 8, 2, 2, 5, True, 4),
    ],
}


def _tiles(route: Route, arch: Architecture) -> list[tuple[int, ...]]:
    size = route.a_type.itemsize
    if known := _TILES.get((route.kernel, size)):
        return list(known)
    # Lines of 128 bytes need the fewest barriers. But on sm_75 the copies need registers too, and on sm_89
    # so do float8 products before they are added.
    is_tight, depth = arch.number < 80 or (arch.number == 89 and route.a_type in _dtypes.FLOAT8), 128 // size
    lags = not is_tight and size < 4  # rounding to tf32 takes registers as well
    large = (128, 64, depth // 2, 2, 2, 3, False, 2) if is_tight else (128, 128, depth, 2, 2, 3, lags, 2)
    return [large, (64, 64, depth, 2, 2, 3, lags, 3), (16, 128, depth, 1, 4, 3, lags, 3)]


def tilings_for(route: Route, like: Layouts, arch: Architecture) -> list[Tiling]:
    kind = FmaTiling if route.kernel == "fma" else ComplexTiling if route.a_type.kind == "c" else MmaTiling
    orders, by_elements = like[:2], like.by_elements or route.a_type.itemsize == 16
    tilings: list[Tiling] = []
    for *sizes, lags, blocks in _tiles(route, arch):
        tiling = kind(route.a_type, route.b_type, *sizes, *orders, by_elements, lags, blocks)  # type: ignore
        if arch.number < 80:  # copies that block gain nothing from a longer ring
            tiling = replace(tiling, stages=2, lags=False, blocks_per_sm=1)
        elif tiling.shared_bytes > arch.shared_bytes:
            tiling = replace(tiling, stages=2)
        if not like.has_blocks:
            tilings.append(tiling)
        elif tiling.rows * tiling.cols <= 64 * 64:  # which leaves room for two sets of accumulators
            tilings.append(replace(tiling, lags=False, blocks_per_sm=2))
    return tilings


def splits_of(tiling: Tiling, out_shape: tuple[int, ...], k: int, sms: int) -> list[int]:
    """The candidates for split-K: 1, and those that give each multiprocessor a whole number of blocks."""
    if out_shape[0] != 1 or k < 2 * _FEWEST_STEPS * tiling.depth:
        return [1]
    tiles = out_shape[1] * ceil_div(out_shape[2], tiling.rows) * ceil_div(out_shape[3], tiling.cols)
    room = SCRATCH_BYTES // (math.prod(out_shape) * tiling.sum_type.itemsize)
    most, full = minimum(k // (_FEWEST_STEPS * tiling.depth), room), tiling.blocks_per_sm
    fillings = sorted({ceil_div(full, 3), ceil_div(2 * full, 3), full, 2 * full})
    return [1, *(maximum(minimum(blocks * sms // tiles, most), 1) for blocks in fillings)]


class Costs(NamedTuple):
    """Nanoseconds. `python -m tools.fit_costs` fits them to an H100's times."""

    launch: float
    product: float  # one multiply-add, on a multiprocessor that is full
    read: float  # for a warp to read one of its rows or columns for one k
    line: float  # to bring one row or column of a tile for one k
    result: float
    alone: float  # the share of a warp's own work that adds to its waits
    barrier: float  # what it waits in each step, unless the tiling lags
    latency: float  # of a copy
    memory: float  # one byte of the operands or of the result
    summing: float
    part: float  # one element of one part of a split k


COSTS = {  # by the kernel and the bytes of a sum
    "fma 4": Costs(6050, 0.0036, 0.053, 0.0224, 0.0815, 0.674, 39.8, 307, 0.000428, 1270, 0.00127),
    "fma 8": Costs(5380, 0.0192, 0.0199, 0.0551, 0.176, 0.704, 24.1, 161, 0.000403, 1400, 0.00235),
    "mma 4": Costs(4230, 0.000263, 0.00556, 0.0184, 0.0241, 1.08, 60, 464, 0.00048, 2020, 0.00104),
    "mma 8": Costs(4870, 0.00117, 0.0112, 0.111, 0.0901, 0.776, 216, 199, 0.000345, 1250, 0.00317),
    "mma 16": Costs(4340, 0.0126, 0.0244, 0.0959, 0.228, 0.651, 60, 397, 0.00107, 2430, 0.00421),
}


def kind_of(tiling: Tiling) -> str:
    size = tiling.sum_type.itemsize
    return f"fma {min(size, 8)}" if isinstance(tiling, FmaTiling) else f"mma {size}"


def nanoseconds(costs: Costs, tiling: Tiling, num_splits: int, sizes: tuple[int, ...], sms: int) -> float:
    """The busiest scheduler's work, the time for which its warps wait, and memory partly hide each other."""
    (members, m, n, k), rows, cols, warps = sizes, tiling.rows, tiling.cols, tiling.threads // 32
    blocks = ceil_div(members * num_splits * ceil_div(m, rows) * ceil_div(n, cols), sms)
    steps, reads = ceil_div(k, num_splits * tiling.depth), rows * tiling.warp_cols + cols * tiling.warp_rows
    step = tiling.depth * (rows * cols * costs.product + reads * costs.read + (rows + cols) * costs.line)
    step, storing = step * 4 / warps, rows * cols * costs.result * 4 / warps  # for one of four schedulers
    work = ceil_div(blocks * warps, 4) * (steps * step + storing)
    lone_step = costs.alone * step + costs.barrier * (not tiling.lags) + costs.latency / (tiling.stages - 1)
    waiting = ceil_div(blocks, tiling.blocks_per_sm) * (steps * lone_step + costs.alone * storing)
    moving = members * ((m + n) * k + m * n) * (tiling.a_type.itemsize * costs.memory)
    squares = [time * time for time in map(as_float, (work, waiting, moving))]
    summing = if_less(1, num_splits, costs.summing + members * m * n * num_splits * costs.part, 0)
    return as_float(costs.launch + square_root(square_root(sum(each * each for each in squares))) + summing)


def tiling_of(
    route: Route, like: Layouts, out_shape: tuple[int, ...], k: int, may_split: bool, arch: Architecture,
    sms: int,
) -> tuple[Tiling, int]:  # fmt: skip
    """The tiling, and the number of parts of k. Only the former is a branch of the prepared call.

    Large tiles read the least from memory. Small ones, or a split k, fill the GPU when the result is small.
    """
    sizes, times, choices = (math.prod(out_shape[:2]), *out_shape[2:], k), [], []
    for tiling in tilings_for(route, like, arch):
        costs, (best, *others) = (
            COSTS[kind_of(tiling)],
            splits_of(tiling, out_shape, k, sms) if may_split else [1],
        )
        least = nanoseconds(costs, tiling, best, sizes, sms)
        for other in others:
            time = nanoseconds(costs, tiling, other, sizes, sms)
            best, least = if_less(time, least, other, best), minimum(time, least)
        times.append(least)
        choices.append((tiling, best))
    return choices[cheapest(times)]
