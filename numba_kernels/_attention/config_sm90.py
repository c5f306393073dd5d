"""Tiles, stages and shared memory for the Hopper kernels."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from .._compiler import ceil_div, static
from .._dtypes import float32
from .._runtime import ARCHITECTURES
from ..device import Ring, Roles, SharedPlan
from ..device._staged_output import Staging, staging_layout
from ..device._tiles import Tiles
from ..layout import Padded, Swizzled
from .config_sm80 import padded

_SHARED_BYTES = ARCHITECTURES["sm_90"].shared_bytes - 256  # less the barriers
_PRODUCER_REGISTERS = 56  # it has the loop bounds to work out


def _staging(memory: SharedPlan, warps: int, width: int, dtype: np.dtype) -> Staging | None:
    """With what room is left."""
    layout = staging_layout(width, dtype)
    per_warp = min((_SHARED_BYTES - memory.nbytes) // (warps * layout.nbytes), 2)
    return Staging(memory.tiles(layout, warps * per_warp), per_warp) if per_warp else None


@static
@dataclass(frozen=True)
class ForwardConfig:
    dtype: np.dtype
    queries: int
    keys: int
    value_dim: int
    roles: Roles
    q_tiles: Tiles
    k_tiles: Tiles
    v_tiles: Tiles
    staging: Staging | None
    q_ring: Ring
    k_ring: Ring
    v_ring: Ring
    shared_bytes: int


def forward_tile(dim: int, value_dim: int, queries: int, plain: bool, masked: bool) -> tuple[int, int]:
    """Queries, and keys to a step. `plain` means that no option but a mask needs registers."""
    widest = max(dim, value_dim)
    if widest <= 64 and plain and not masked and -queries % 192 <= queries // 16:
        return 192, 128  # the exponentials are the limit, and a third warpgroup keeps them busy
    keys = 128 if widest <= 128 else 64
    return 128, keys if plain else keys // 2


@cache
def forward_config(dtype: np.dtype, dim: int, value_dim: int, queries: int, keys: int) -> ForwardConfig:
    dim, value_dim = (ceil_div(length, 64) * 64 for length in (dim, value_dim))
    q, k, v = Swizzled(queries, dim, dtype), Swizzled(keys, dim, dtype), Swizzled(keys, value_dim, dtype)
    room = _SHARED_BYTES - 16 * 1024  # for the output
    # A second Q lets the next tile's arrive in time.
    q_stages = 2 if 2 * (q.nbytes + k.nbytes + v.nbytes) <= room else 1
    stages = min(max((room - q_stages * q.nbytes) // (k.nbytes + v.nbytes), 2), 4)
    memory, warps = SharedPlan(), queries // 16
    tiles = memory.tiles(q, q_stages), memory.tiles(k, stages), memory.tiles(v, stages)
    staging = _staging(memory, warps, value_dim, dtype)
    rings = memory.ring(q_stages, warps), memory.ring(stages, warps), memory.ring(stages, warps)
    return ForwardConfig(
        dtype,
        queries,
        keys,
        value_dim,
        Roles(warps // 4, _PRODUCER_REGISTERS),
        *tiles,
        staging,
        *rings,
        memory.nbytes,
    )


@static
@dataclass(frozen=True)
class BackwardConfig:
    """A stage of either ring is two tiles, x and y."""

    dtype: np.dtype
    rows: int
    cols: int
    width: int  # of a slice of the results
    roles: Roles
    own_tiles: Tiles
    tiles: Tiles
    stats_tiles: Tiles
    staging: Staging | None
    own_ring: Ring
    ring: Ring
    shared_bytes: int

    @property
    def slice(self) -> Swizzled:
        return Swizzled(self.cols, self.width, self.dtype)


def backward_tile(widest: int, by_keys: bool, plain: bool) -> tuple[int, int]:
    """Rows, and columns to a step: as many as the registers hold."""
    if widest > 128:
        return 128, 48 if plain else 32
    if widest > 64:
        return 128, 64 if plain or not by_keys else 32
    return 128, (96 if by_keys else 128) if plain else 64


@cache
def backward_config(dtype: np.dtype, widest: int, by_keys: bool, rows: int, cols: int) -> BackwardConfig:
    dim = padded(widest, 64)
    width = min(dim, 128) if by_keys else dim  # dk and dv of 256 would take every register
    own, streamed = Swizzled(rows, dim, dtype), Swizzled(cols, dim, dtype)
    room = _SHARED_BYTES - 18 * 1024  # for the output and the statistics
    own_stages = 2 if 4 * (own.nbytes + streamed.nbytes) <= room else 1
    stages = min(max((room - 2 * own_stages * own.nbytes) // (2 * streamed.nbytes), 2), 4)
    memory, warps = SharedPlan(), rows // 16
    tiles = memory.tiles(own, 2 * own_stages), memory.tiles(streamed, 2 * stages)
    stats = memory.tiles(Padded(2, cols, float32, 0), stages)
    staging = _staging(memory, warps, width, dtype)
    rings = memory.ring(own_stages, warps), memory.ring(stages, warps, every_lane=by_keys)
    return BackwardConfig(
        dtype,
        rows,
        cols,
        width,
        Roles(warps // 4, _PRODUCER_REGISTERS),
        *tiles,
        stats,
        staging,
        *rings,
        memory.nbytes,
    )
