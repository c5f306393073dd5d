"""The Hopper kernel's shared memory."""

from dataclasses import dataclass

import numpy as np

from .._compiler import static
from ..device import Ring, Roles, SharedPlan
from ..device._staged_output import Staging, staging_layout, turning_layout
from ..device._tiles import Tiles
from ..layout import Swizzled
from .steps import Grouping

_SHARED_BYTES = 227 * 1024
_MAX_STAGES = 16
_PRODUCERS = 4
_STAGED = 2
_STREAM_STAGES = 8


@static
@dataclass(frozen=True)
class HopperPlan:
    grouping: Grouping
    strips: int
    roles: Roles
    ring: Ring
    a_tiles: Tiles
    b_tiles: Tiles
    staging: Staging | None
    shared_bytes: int

    @property
    def cols(self) -> int:
        return int(self.b_tiles.layout.cols)


def shape_of(groups: int, n: int, sms: int) -> tuple[int, int]:
    return (256 if groups * -(-n // 256) >= sms and n > 128 else 128), 1


def hopper_plan(
    grouping: Grouping,
    cols: int,
    strips: int,
    dtype: np.dtype,
    b_k_major: bool,
    staged: np.dtype | None,
    turned: bool,
) -> HopperPlan:
    """As many stages as fit. `staged` is the result's type, if it is to leave through shared memory.

    It is `turned` on the way if it is row-major, since the kernel forms its transpose.
    """
    a, b = (
        Swizzled(grouping.height, grouping.depth, dtype),
        Swizzled(grouping.depth, cols, dtype, by_columns=b_k_major),
    )
    memory, staging = SharedPlan(), None
    if staged is not None and turned:
        staging = Staging(memory.tiles(turning_layout(grouping.rows, staged), 2 * _STAGED), _STAGED)
    elif staged is not None:
        staging = Staging(memory.tiles(staging_layout(grouping.rows, staged), 2 * 8), 2)
    stages = min(
        (_SHARED_BYTES - 2048 - memory.nbytes) // (grouping.members * a.nbytes + b.nbytes), _MAX_STAGES
    )
    b_tiles, a_tiles = memory.tiles(b, stages), memory.tiles(a, stages * grouping.members)
    ring = memory.ring(stages, 8, strips)
    roles = Roles(2, producers=_PRODUCERS if stages >= 4 else 2)
    return HopperPlan(grouping, strips, roles, ring, a_tiles, b_tiles, staging, memory.nbytes)


@static
@dataclass(frozen=True)
class StreamPlan:
    size: int
    ring: Ring
    b_tiles: Tiles
    shared_bytes: int

    @property
    def cols(self) -> int:
        return int(self.b_tiles.layout.cols)

    @property
    def depth(self) -> int:
        return int(self.b_tiles.layout.rows)

    @property
    def threads(self) -> int:
        return 32 * (self.ring.consumer_warps + 1)


def stream_shape(size: int) -> tuple[int, int, int, int]:
    return {8: 31, 16: 15}[size], 128, 96, 1


def stream_plan(size: int, dtype: np.dtype, b_k_major: bool) -> StreamPlan:
    warps, cols, depth, cluster = stream_shape(size)
    memory, layout = SharedPlan(), Swizzled(depth, cols, dtype, by_columns=b_k_major)
    stages = min((_SHARED_BYTES - 1024) // layout.nbytes, _STREAM_STAGES)
    b_tiles, ring = memory.tiles(layout, stages), memory.ring(stages, warps, cluster)
    return StreamPlan(size, ring, b_tiles, memory.nbytes)
