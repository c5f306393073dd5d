"""The Hopper kernel's tile, stages, cluster and split of k, from a small model of their cost."""

import itertools
import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .. import _dtypes
from .._compiler import ceil_div, static
from .._runtime import as_float, cheapest, if_less, maximum, minimum, square_root
from ..device import Ring, Roles, SharedPlan
from ..device._staged_output import Staging, staging_layout
from ..device._tiles import Tiles
from ..layout import Swizzled
from .config import BLOCK, splits_of

_SHARED_BYTES = 227 * 1024
_STEP_BYTES = 128  # along k: the widest swizzle
_MAX_STAGES = 12
_TILES = [
    (192, 192),
    (192, 128),
    (192, 96),
    (128, 256),
    (128, 192),
    (128, 160),
    (128, 128),
    (128, 64),
    (64, 128),
    (64, 64),
    (64, 32),
]


class Choice(NamedTuple):
    rows: int
    cols: int
    cluster: int
    num_splits: int


class Problem(NamedTuple):
    members: int
    m: int  # of uneven groups, the mean
    n: int
    k_bytes: int
    out_bytes: int
    misalignment: int  # 0 if the factors' lines start at multiples of 128 bytes
    is_uneven: bool = False
    promotes: bool = False  # see `GemmConfig`


class Costs(NamedTuple):
    """Nanoseconds, or amounts in a nanosecond. `python -m tools.fit_costs` fits them to an H100's times."""

    launch: float = 5000
    per_tile: float = 50
    products: float = 52  # elements of a tile, for one step
    narrow: float = 0.2  # for each row, since a narrow tile waits for shared memory
    promotion: float = 135  # for each step, in which the tensor cores wait while its sums are added
    loads: float = 135  # bytes, into one multiprocessor
    stores: float = 120
    cache: float = 13_700  # bytes, for the whole GPU
    memory: float = 2370
    split_line: float = 1.8  # a line of a tile that is not a whole line of the cache costs nearly two
    misaligned: float = 1.8
    power: float = 0.1  # a long run is limited by power, which loads draw
    cluster: float = 790
    summing: float = 3850
    parts: float = 3300  # bytes


COSTS = Costs()


def needs_promotion(dtype: np.dtype, has_blocks: bool) -> bool:
    return has_blocks or dtype in _dtypes.FLOAT8


def nanoseconds(costs: Costs, choice: Choice, problem: Problem, sms: int) -> float:
    (rows, cols, cluster, num_splits), (members, m, n, k_bytes, out_bytes, misalignment, *_) = choice, problem
    down = maximum(m / (rows * cluster) + 0.5, 1.0) if problem.is_uneven else ceil_div(m, rows * cluster)
    tiles = members * num_splits * down * cluster * ceil_div(n, cols)
    waves = tiles / sms + 0.5 if problem.is_uneven else ceil_div(tiles, sms)
    steps = ceil_div(k_bytes, _STEP_BYTES * num_splits)
    b_lines = cols / cluster * (costs.split_line if cols % 64 else 1)
    loads = (minimum(rows, m) + b_lines) * _STEP_BYTES * if_less(0, misalignment, costs.misaligned, 1)
    products = rows * cols / costs.products + (rows * costs.narrow if cols < 128 else 0)
    products += costs.promotion if problem.promotes else 0
    storing = costs.per_tile + rows * cols / costs.stores * if_less(1, num_splits, 4, out_bytes)
    computing = waves * (steps * maximum(products, loads / costs.loads) + storing)
    from_cache = tiles * steps * loads / costs.cache
    from_memory = members * ((m + n) * k_bytes + m * n * out_bytes) / costs.memory
    summing = if_less(1, num_splits, costs.summing + members * m * n * num_splits * (4 / costs.parts), 0)
    computing += if_less(5e5, computing, from_cache * costs.power, 0)
    squares = [time * time for time in (computing, from_cache, from_memory)]
    total = costs.launch + square_root(square_root(sum(square * square for square in squares))) + summing
    # The blocks of a cluster lie one below the other, so it needs two rows of tiles.
    return as_float(total if cluster == 1 else if_less(rows, m, total + costs.cluster, math.inf))


def choices_for(
    dtype: np.dtype, problem: Problem, may_split: bool, has_blocks: bool, sms: int
) -> list[Choice]:
    most = 128 * 192 if problem.promotes else 192 * 192  # to leave room for a second set of accumulators
    shape, k = (1, *problem[:3]), problem.k_bytes // dtype.itemsize
    # Where no tile leaves half of the GPU idle, weighing splits would only double the time that this takes.
    may_split = may_split and bool(math.prod(shape) <= 192 * 192 * sms // 2)
    return [
        Choice(rows, cols, cluster, num_splits)
        for (rows, cols), cluster in itertools.product(_TILES, (1, 2))
        if rows * cols <= most and (cluster == 1 or rows >= 128) and not (has_blocks and BLOCK % cols)
        for num_splits in splits_of(
            shape, k, rows * cluster, cols, _STEP_BYTES // dtype.itemsize, 4, sms // cluster
        )[: 1 + may_split]
    ]


def choose(dtype: np.dtype, problem: Problem, may_split: bool, has_blocks: bool, sms: int) -> Choice:
    choices = choices_for(dtype, problem, may_split, has_blocks, sms)
    return choices[cheapest([nanoseconds(COSTS, choice, problem, sms) for choice in choices])]


@static
@dataclass(frozen=True)
class GemmConfig:
    roles: Roles
    ring: Ring
    a_tiles: Tiles
    b_tiles: Tiles
    staging: Staging | None
    promotes: bool  # each step's sums leave the tensor cores, to be added in float32
    shared_bytes: int
    early: bool = False

    @property
    def cols(self) -> int:
        return int(self.b_tiles.layout.cols)

    @property
    def depth(self) -> int:
        return int(self.a_tiles.layout.cols)

    @property
    def part_type(self) -> np.dtype:
        """What `wgmma` sums in."""
        return _dtypes.accumulator(self.a_tiles.layout.dtype)

    @property
    def sum_type(self) -> np.dtype:
        return _dtypes.float32 if self.promotes else self.part_type


@lru_cache(1024)
def gemm_config(
    choice: Choice,
    a_type: np.dtype,
    b_type: np.dtype,
    a_k_major: bool,
    b_k_major: bool,
    staged: np.dtype | None,
    has_blocks: bool = False,
) -> GemmConfig:
    """As many stages as fit. `staged` is the output's type, if it is to leave through shared memory."""
    depth, warps = _STEP_BYTES // a_type.itemsize, choice.rows // 16
    a = Swizzled(choice.rows, depth, a_type, by_columns=not a_k_major)
    b = Swizzled(depth, choice.cols, b_type, by_columns=b_k_major)
    memory, staging = SharedPlan(), None
    if staged is not None:
        per_warp = 2 if warps <= 8 else 1
        staging = Staging(memory.tiles(staging_layout(choice.cols, staged), per_warp * warps), per_warp)
    stages = min((_SHARED_BYTES - 1024 - memory.nbytes) // (a.nbytes + b.nbytes), _MAX_STAGES)
    a_tiles, b_tiles = memory.tiles(a, stages), memory.tiles(b, stages)
    ring = memory.ring(stages, warps, choice.cluster)
    promotes = needs_promotion(a_type, has_blocks)
    return GemmConfig(Roles(warps // 4), ring, a_tiles, b_tiles, staging, promotes, memory.nbytes)
