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
from .config import splits_of

_SHARED_BYTES = 227 * 1024
_STEP_BYTES = 128  # along k: the widest swizzle
_MAX_STAGES = 12
_TILES = [
    (192, 192),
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


def _nanoseconds(
    choice: Choice, members: int, m: int, n: int, k_bytes: int, out_bytes: int, misalignment: int, sms: int
) -> float:
    """An estimate, whose constants are a least-squares fit to the times of 30 shapes on an H100."""
    rows, cols, cluster, num_splits = choice
    tiles = members * num_splits * ceil_div(m, rows * cluster) * cluster * ceil_div(n, cols)
    waves, steps = ceil_div(tiles, sms), ceil_div(k_bytes, _STEP_BYTES * num_splits)
    # A line of a tile that is not a whole line of the cache costs nearly two.
    b_lines = cols / cluster * (1.8 if cols % 64 else 1)
    loads = (minimum(rows, m) + b_lines) * _STEP_BYTES * if_less(0, misalignment, 1.8, 1)
    products = rows * cols / 52 + (rows / 5 if cols < 128 else 0)  # narrow ones wait for shared memory
    storing = rows * cols / 120 * if_less(1, num_splits, 4, out_bytes)
    computing = waves * (steps * maximum(products, loads / 135) + storing)
    from_cache = tiles * steps * loads / 13_700
    from_memory = members * ((m + n) * k_bytes + m * n * out_bytes) / 2370
    summing = if_less(1, num_splits, 3850 + members * m * n * num_splits * (4 / 3300), 0)
    computing += if_less(
        5e5, computing, from_cache / 10, 0
    )  # a long run is limited by power, which loads draw
    squares = [time * time for time in (computing, from_cache, from_memory)]
    total = square_root(square_root(sum(square * square for square in squares))) + summing
    # The blocks of a cluster lie one below the other, so it needs two rows of tiles.
    return as_float(total if cluster == 1 else if_less(rows, m, total + 790, math.inf))


def choose(
    dtype: np.dtype, out_shape: tuple[int, ...], k: int, out_bytes: int, misalignment: int, sms: int
) -> Choice:
    """`misalignment` is 0 if the factors' lines start at multiples of 128 bytes."""
    outer, inner, m, n = out_shape
    most = 128 * 192 if dtype in _dtypes.FLOAT8 else 192 * 192  # float8 needs a second set of accumulators
    # Where no tile leaves half of the GPU idle, weighing splits would only double the time that this takes.
    may_split = math.prod(out_shape) <= 192 * 192 * sms // 2
    choices = [
        Choice(rows, cols, cluster, num_splits)
        for (rows, cols), cluster in itertools.product(_TILES, (1, 2))
        if rows * cols <= most and (cluster == 1 or rows >= 128)
        for num_splits in splits_of(
            out_shape, k, rows * cluster, cols, _STEP_BYTES // dtype.itemsize, 4, sms // cluster
        )[: 1 + may_split]
    ]
    sizes = outer * inner, m, n, k * dtype.itemsize, out_bytes
    return choices[cheapest([_nanoseconds(choice, *sizes, misalignment, sms) for choice in choices])]


@static
@dataclass(frozen=True)
class GemmConfig:
    roles: Roles
    ring: Ring
    a_tiles: Tiles
    b_tiles: Tiles
    staging: Staging | None
    shared_bytes: int

    @property
    def cols(self) -> int:
        return int(self.b_tiles.layout.cols)

    @property
    def depth(self) -> int:
        return int(self.a_tiles.layout.cols)

    @property
    def sum_type(self) -> np.dtype:
        return _dtypes.accumulator(self.a_tiles.layout.dtype)

    @property
    def is_float8(self) -> bool:
        return self.a_tiles.layout.dtype in _dtypes.FLOAT8


@lru_cache(1024)
def gemm_config(
    choice: Choice,
    a_type: np.dtype,
    b_type: np.dtype,
    a_k_major: bool,
    b_k_major: bool,
    staged: np.dtype | None,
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
    return GemmConfig(Roles(warps // 4), ring, a_tiles, b_tiles, staging, memory.nbytes)
