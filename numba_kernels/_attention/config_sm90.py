"""Tiles, stages and shared memory for the Hopper kernels.

A head's size is rounded up to 16 for the products, and to whole panels of 64 in shared memory.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from .._compiler import ceil_div, static
from .._dtypes import float32, int32
from .._runtime import ARCHITECTURES, if_less, maximum, minimum
from ..device import Ring, Roles, SharedPlan
from ..device._staged_output import Staging, staging_layout
from ..device._tiles import Tiles
from ..layout import Padded, Swizzled
from .config import TileQueue

_SHARED_BYTES = ARCHITECTURES["sm_90"].shared_bytes - 512  # less the barriers and the queue
_STAGING_BYTES = 16 * 1024
_PRODUCER_REGISTERS = 56  # it has the loop bounds to work out
COPY_TIME = 6  # of a small q, in the units of `forward_time`


def rounded(dim: int) -> int:
    return ceil_div(dim, 16) * 16


def _layout(rows: int, dim: int, dtype: np.dtype) -> Swizzled:
    return Swizzled(rows, ceil_div(dim, 64) * 64, dtype)


def _staging(memory: SharedPlan, warps: int, dtype: np.dtype) -> Staging | None:
    """With what room is left."""
    layout = staging_layout(64, dtype)
    per_warp = min((_SHARED_BYTES - memory.nbytes) // (warps * layout.nbytes), 2)
    return Staging(memory.tiles(layout, warps * per_warp), per_warp) if per_warp else None


def _queue(memory: SharedPlan, rows: int, warps: int) -> TileQueue:
    slots = memory.tiles(Padded(1, 4, int32, 0), 2)
    return TileQueue(rows, slots, memory.ring(2, warps, every_lane=True), memory.ring(1, 1))


@static
@dataclass(frozen=True)
class ForwardConfig:
    dtype: np.dtype
    queries: int
    keys: int
    dim: int
    value_dim: int
    roles: Roles
    q_tiles: Tiles
    k_tiles: Tiles
    v_tiles: Tiles
    staging: Staging | None
    queue: TileQueue
    q_ring: Ring
    k_ring: Ring
    v_ring: Ring
    shared_bytes: int


def forward_keys(dim: int, value_dim: int, plain: bool, any_width: bool) -> int:
    """The keys to a step. `plain` means that no option but a mask needs registers."""
    if not plain:
        return 64 if value_dim <= 128 else 32
    q_panels, v_panels = ceil_div(dim, 64), ceil_div(value_dim, 64)
    for keys in (128, 96) if any_width else (128,):
        nbytes = 128 * (128 * q_panels + 2 * keys * (q_panels + v_panels))
        if nbytes <= _SHARED_BYTES - _STAGING_BYTES and value_dim // 2 + keys * 3 // 4 <= 176:  # registers
            return keys
    return 64


def forward_time(tiles: int, steps: int, multiprocessors: int) -> int:
    """In half steps, for `tiles` tiles of `steps` steps each. To start a tile costs 3."""
    return ceil_div(tiles, multiprocessors) * (2 * steps + 3)


def forward_splits(tiles: int, steps: int, multiprocessors: int) -> tuple[int, int]:
    """Into how many splits to cut the keys, and the time then. A tile in float32 costs 8, and the merge 6."""
    best, least = 1, forward_time(tiles, steps, multiprocessors)
    for waves in (1, 2, 3):
        splits = maximum(minimum(waves * multiprocessors // tiles, steps), 1)
        time = forward_time(tiles * splits, ceil_div(steps, splits) + 4, multiprocessors) + 6
        best, least = if_less(time, least, splits, best), minimum(time, least)
    return best, least


@cache
def forward_config(
    dtype: np.dtype, dim: int, value_dim: int, queries: int, keys: int, loaders: int
) -> ForwardConfig:
    """`loaders` is the number of lanes that each load a part of K and of V."""
    q, k, v = _layout(queries, dim, dtype), _layout(keys, dim, dtype), _layout(keys, value_dim, dtype)
    room = _SHARED_BYTES - _STAGING_BYTES
    # A second Q lets the next tile's arrive in time.
    q_stages = 2 if 2 * (q.nbytes + k.nbytes + v.nbytes) <= room else 1
    stages = min(max((room - q_stages * q.nbytes) // (k.nbytes + v.nbytes), 2), 4)
    memory, warps = SharedPlan(), queries // 16
    tiles = memory.tiles(q, q_stages), memory.tiles(k, stages), memory.tiles(v, stages)
    staging, queue = _staging(memory, warps, dtype), _queue(memory, queries, warps + 2)
    q_ring = memory.ring(q_stages, warps)
    k_ring, v_ring = (memory.ring(stages, warps, producers=loaders) for _ in "kv")
    roles = Roles(warps // 4, _PRODUCER_REGISTERS)
    return ForwardConfig(
        dtype,
        queries,
        keys,
        dim,
        value_dim,
        roles,
        *tiles,
        staging,
        queue,
        q_ring,
        k_ring,
        v_ring,
        memory.nbytes,
    )


@static
@dataclass(frozen=True)
class BackwardConfig:
    """A stage of `own_ring` is a tile of `own_x` and one of `own_y`; one of `ring` has the other three."""

    dtype: np.dtype
    rows: int
    cols: int
    dim: int
    value_dim: int
    forms_dx: bool
    forms_dv: bool
    roles: Roles
    own_x: Tiles
    own_y: Tiles
    streamed_x: Tiles
    streamed_y: Tiles
    stats: Tiles
    staging: Staging | None
    queue: TileQueue
    own_ring: Ring
    ring: Ring
    shared_bytes: int


def backward_passes(dim: int, value_dim: int) -> tuple[str, ...]:
    """The gradients that each launch forms. dk and dv of wide heads would together take every register."""
    return ("q", "kv") if dim + value_dim <= 320 else ("q", "k", "v")


def backward_cols(dim: int, value_dim: int, forms: str, plain: bool, masked: bool) -> int:
    """The columns to a step: as many as the registers and shared memory hold."""
    sums = (dim * (forms != "v") + value_dim * ("v" in forms)) // 2  # registers
    widest, panels = max(dim, value_dim), ceil_div(dim, 64) + ceil_div(value_dim, 64)
    if forms == "v":
        return 64
    if panels > 6 or sums > 128:
        return 48 if plain and not masked and sums <= 128 else 32
    if not plain:
        return 64 if sums <= 64 else 32
    if widest > 64 or masked:
        return 64
    return 128 if forms == "q" else 96


@cache
def backward_config(dtype: np.dtype, dim: int, value_dim: int, forms: str, cols: int) -> BackwardConfig:
    rows, warps, by_keys, forms_dx = 128, 8, forms != "q", forms != "v"
    own_x, own_y = _layout(rows, dim, dtype), _layout(rows, value_dim, dtype)
    x, y = _layout(cols, dim, dtype), _layout(cols, value_dim, dtype)
    own, streamed = own_x.nbytes + own_y.nbytes * forms_dx, x.nbytes + y.nbytes
    room = _SHARED_BYTES - _STAGING_BYTES - 2048  # the statistics
    own_stages = 2 if 2 * (own + streamed) <= room else 1
    stages = min(max((room - own_stages * own) // streamed, 2), 4)
    memory = SharedPlan()
    own_tiles = memory.tiles(own_x, own_stages), memory.tiles(own_y, own_stages * forms_dx)
    tiles = (
        memory.tiles(x, stages),
        memory.tiles(y, stages),
        memory.tiles(Padded(2, cols, float32, 0), stages),
    )
    staging, queue = _staging(memory, warps, dtype), _queue(memory, rows, warps + 2)
    own_ring = memory.ring(own_stages, warps)
    ring = memory.ring(stages, warps, every_lane=by_keys, producers=33 if by_keys else 1)
    sizes, roles = (rows, cols, dim, value_dim), Roles(2, _PRODUCER_REGISTERS)
    return BackwardConfig(
        dtype,
        *sizes,
        forms_dx,
        "v" in forms,
        roles,
        *own_tiles,
        *tiles,
        staging,
        queue,
        own_ring,
        ring,
        memory.nbytes,
    )


@static
@dataclass(frozen=True)
class OnePassConfig(BackwardConfig):
    ds: Tiles
    dq: Tiles
    ds_ring: Ring
    dq_ring: Ring


@cache
def one_pass_config(dtype: np.dtype, dim: int, value_dim: int) -> OnePassConfig:
    """Shared memory has no room for a second K and V, nor to stage dk and dv."""
    rows, cols, warps, memory = 128, 128 if max(dim, value_dim) <= 64 else 64, 8, SharedPlan()
    own = [memory.tiles(_layout(rows, length, dtype)) for length in (dim, value_dim)]
    streamed = [memory.tiles(_layout(cols, length, dtype), 2) for length in (dim, value_dim)]
    ds, dq = memory.tiles(_layout(rows, cols, dtype), 2), memory.tiles(Padded(cols, dim, float32, 0), 2)
    stats, queue = memory.tiles(Padded(2, cols, float32, 0), 2), _queue(memory, rows, warps + 3)
    rings = memory.ring(1, warps), memory.ring(2, warps, every_lane=True, producers=33)
    dq_rings = memory.ring(2, 4, producers=warps), memory.ring(2, 1, producers=4)
    sizes, roles = (rows, cols, dim, value_dim), Roles(2)
    tiles = *own, *streamed, stats
    fields: Any = (*sizes, True, True, roles, *tiles, None, queue, *rings, memory.nbytes, ds, dq, *dq_rings)
    return OnePassConfig(dtype, *fields)
