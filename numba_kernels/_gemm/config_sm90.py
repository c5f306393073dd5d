"""The Hopper kernel's tiles and shared memory."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from .. import _dtypes
from .._compiler import static
from .._runtime import as_int32, ceil_to, if_less, maximum, minimum
from ..device import Ring, Roles, SharedPlan
from ..device._staged_output import Staging, staging_layout
from ..device._turned_output import turned_layout
from ..layout import Swizzled

SHARED_BYTES = 227 * 1024
STEP_BYTES = 128  # along k: the widest swizzle
MOST_STAGES = 16
BOX = 32
WIDEST = {64: 256, 128: 256, 192: 192}  # by a tile's rows: the columns for which there are registers


def abreast_in(cluster: int) -> int:
    """Two blocks take tiles one below the other, and four a square of them."""
    return 2 if cluster == 4 else 1


def is_streamed(rows: int, k_bytes: int, cols: int) -> int:
    """1 if A is a weight that would sweep the cache, and meets so few columns that it is read only once."""
    return if_less(rows * k_bytes, 2**25, 0, if_less(minimum(256, rows // 4), cols, 0, 1))


def needs_promotion(dtype: np.dtype, has_blocks: bool) -> bool:
    return has_blocks or dtype in _dtypes.FLOAT8


@static
@dataclass(frozen=True)
class GemmConfig:
    roles: Roles
    ring: Ring
    a_layout: Swizzled
    b_layout: Swizzled  # of the widest tile
    staging: Staging | None
    promotes: bool  # each step's sums leave the tensor cores, to be added in float32
    cuts_tiles: bool  # the schedule gives each tile a width of its own, and B comes in boxes of `BOX` columns
    first_stage: int  # its offset in bytes

    @property
    def abreast(self) -> int:
        return abreast_in(self.ring.cluster)

    @property
    def cols(self) -> int:
        return int(self.b_layout.cols)

    @property
    def depth(self) -> int:
        return int(self.a_layout.cols)

    @property
    def parts(self) -> int:
        """The further sets of accumulators for which there are registers, if it promotes."""
        return 2 if self.cols <= 128 else 1

    @property
    def part_type(self) -> np.dtype:
        """What `wgmma` sums in."""
        return _dtypes.accumulator(self.a_layout.dtype)

    @property
    def sum_type(self) -> np.dtype:
        return _dtypes.float32 if self.promotes else self.part_type

    def stages_of(self, m: int, cols: int, streams_a: int) -> tuple[Any, ...]:
        """The fields of `Stages`, where A has `m` rows.

        If those are few, the rest of its tile is never loaded, and what that gives is never stored.
        """
        a, b, abreast = self.a_layout, self.b_layout, self.abreast
        rows = a.rows if a.by_columns else minimum(ceil_to(maximum(m, a.rows - 48), 8 * abreast), a.rows)
        b_bytes = STEP_BYTES * (cols if b.by_columns else ceil_to(cols, b.width))
        count = minimum((SHARED_BYTES - self.first_stage) // (a.nbytes + b_bytes), MOST_STAGES)
        sizes = cols, count, (a.nbytes + b_bytes) // a.dtype.itemsize, STEP_BYTES * rows + b_bytes
        a_lines, b_lines = a.lines if a.by_columns else rows, cols if b.by_columns else b.lines
        lines = a_lines // abreast, BOX if self.cuts_tiles else b_lines // (self.ring.cluster // abreast)
        return self, *map(as_int32, sizes), tuple(map(as_int32, lines)), as_int32(streams_a)


@lru_cache(1024)
def gemm_config(
    rows: int,
    cols: int,
    cluster: int,
    types: tuple[np.dtype, np.dtype],
    k_major: tuple[bool, bool],
    staged: np.dtype | None,
    turned: bool,
    promotes: bool,
    cuts_tiles: bool,
) -> GemmConfig:
    """`staged` is the output's type, if it is to leave through shared memory."""
    depth, warps = STEP_BYTES // types[0].itemsize, rows // 16
    a = Swizzled(rows, depth, types[0], by_columns=not k_major[0])
    b = Swizzled(depth, cols, types[1], by_columns=k_major[1])
    memory, staging, per_warp = SharedPlan(), None, 2 if warps <= 8 else 1
    ring = memory.ring(MOST_STAGES, warps, cluster)
    if staged is not None and turned:
        staging = Staging(memory.tiles(turned_layout(staged), per_warp * warps), 4 * per_warp)
    elif staged is not None:
        staging = Staging(memory.tiles(staging_layout(64, staged), per_warp * warps), per_warp)
    return GemmConfig(
        Roles(warps // 4), ring, a, b, staging, promotes, cuts_tiles, ceil_to(memory.nbytes, 1024)
    )
