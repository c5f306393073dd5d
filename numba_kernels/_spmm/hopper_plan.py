"""The Hopper kernel's shared memory."""

from dataclasses import dataclass
from functools import lru_cache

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


@lru_cache(256)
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
        staging = Staging(memory.tiles(turning_layout(grouping.rows, staged), 2 * 2), 2)
    elif staged is not None:
        staging = Staging(memory.tiles(staging_layout(grouping.rows, staged), 2 * 8), 2)
    stages = min(
        (_SHARED_BYTES - 2048 - memory.nbytes) // (grouping.members * a.nbytes + b.nbytes), _MAX_STAGES
    )
    b_tiles, a_tiles = memory.tiles(b, stages), memory.tiles(a, stages * grouping.members)
    ring = memory.ring(stages, 8, strips * grouping.sharers)
    roles = Roles(2, producers=_PRODUCERS if stages >= 4 else 2)
    return HopperPlan(grouping, strips, roles, ring, a_tiles, b_tiles, staging, memory.nbytes)
