"""The Hopper kernel's tile, stages, cluster and split of k, from a small model of their cost."""

import itertools
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .. import _dtypes
from .._compiler import ceil_div, static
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
    choice: Choice, members: int, m: int, n: int, k_bytes: int, out_bytes: int, aligned: bool, sms: int
) -> float:
    """An estimate, whose constants are a least-squares fit to the times of 30 shapes on an H100."""
    rows, cols, cluster, num_splits = choice
    tiles = members * num_splits * ceil_div(m, rows * cluster) * cluster * ceil_div(n, cols)
    waves, steps = ceil_div(tiles, sms), ceil_div(k_bytes, _STEP_BYTES * num_splits)
    # A line of a tile that is not a whole line of the cache costs nearly two.
    b_lines = cols / cluster * (1.8 if cols % 64 else 1)
    loads = (min(rows, m) + b_lines) * _STEP_BYTES * (1 if aligned else 1.8)
    products = rows * cols / 52 + (rows / 5 if cols < 128 else 0)  # narrow ones wait for shared memory
    computing = waves * (
        steps * max(products, loads / 135) + rows * cols * (4 if num_splits > 1 else out_bytes) / 120
    )
    from_cache = tiles * steps * loads / 13_700
    from_memory = members * ((m + n) * k_bytes + m * n * out_bytes) / 2370
    summing = 3850 + members * m * n * num_splits * 4 / 3300 if num_splits > 1 else 0
    computing += from_cache / 10 if computing > 5e5 else 0  # a long run is limited by power, which loads draw
    return float((computing**4 + from_cache**4 + from_memory**4) ** 0.25 + summing + 790 * (cluster > 1))


@lru_cache(4096)
def choose(
    dtype: np.dtype, out_shape: tuple[int, ...], k: int, out_bytes: int, aligned: bool, sms: int
) -> Choice:
    """`aligned` says whether the factors' lines start at multiples of 128 bytes."""
    outer, inner, m, n = out_shape
    most = 128 * 192 if dtype in _dtypes.FLOAT8 else 192 * 192  # float8 needs a second set of accumulators
    choices = [
        Choice(rows, cols, cluster, num_splits)
        for (rows, cols), cluster in itertools.product(_TILES, (1, 2))
        if rows * cols <= most and (cluster == 1 or m > rows >= 128)
        for num_splits in splits_of(
            out_shape, k, rows * cluster, cols, _STEP_BYTES // dtype.itemsize, 4, sms // cluster
        )
    ]
    return min(
        choices,
        key=lambda c: _nanoseconds(c, outer * inner, m, n, k * dtype.itemsize, out_bytes, aligned, sms),
    )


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
