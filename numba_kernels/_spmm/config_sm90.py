"""The tiles and the shared memory of the Hopper kernels."""

import math
from dataclasses import dataclass

import numpy as np

from .. import _dtypes
from .._compiler import ceil_div, static
from .._runtime import ceil_to, cheapest, if_less, maximum, minimum
from ..device import Ring, Roles, SharedPlan
from ..device._held_output import panel_layout
from ..device._staged_output import Staging, staging_layout
from ..device._tiles import Tiles
from ..layout import Swizzled
from . import costs
from .costs import STREAM_COLS, STREAM_DEPTH, STREAM_WARPS
from .pattern import Facts
from .steps import Grouping, grouping_of

_SHARED_BYTES = 227 * 1024
_MAX_STAGES = 16
_CACHED_BYTES = 20 * 2**20  # what all blocks read lies in both halves of the L2 cache

_FEW_WARPS = 15  # of `spmm_stream`: with the producer, the most that get 128 registers to a thread
_SPREAD_WIDTHS = 256, 224, 192, 160, 128
_STREAM_STAGES = 8
_STREAM_A_STAGES = {8: 1, 16: 3}  # of 512 bytes, for each consumer warp


@static
@dataclass(frozen=True)
class SpmmConfig:
    grouping: Grouping
    roles: Roles
    ring: Ring
    a_tiles: Tiles
    b_tiles: Tiles
    staging: Staging | None
    panels: int  # in a warpgroup's share of a tile, if that is a `HeldOutput`'s; else 0
    shared_bytes: int
    adds_bias: bool = False

    @property
    def cols(self) -> int:
        return int(self.b_tiles.layout.cols)

    @property
    def producers(self) -> int:
        """With more than there are stages, one could mistake an old phase of a barrier for its own."""
        return 4 if self.ring.stages >= 4 else 2

    @property
    def lags(self) -> bool:
        """Whether a step's last products run behind the next step's first, as the shortest steps need."""
        return self.grouping.members > 2 and not self.adds_bias  # both together would spill registers

    @property
    def held_type(self) -> np.dtype:
        return self.staging.tiles.layout.dtype if self.staging else _dtypes.float32

    @property
    def spreads_stores(self) -> bool:
        """The steps of the smallest pieces are too short to hide a store."""
        return self.panels > 0 and self.grouping.height > 16


def tile_width(facts: Facts, cols: int, sms: int) -> int:
    narrow, wide = (costs.grouped(costs.COSTS, facts, cols, 1, 0.0, sms, width) for width in (128, 256))
    return if_less(128, cols, if_less(narrow, wide, 128, 256), 128)


def spmm_config(
    facts: Facts,
    cols: int,
    sms: int,
    dtype: np.dtype,
    transposed: bool,
    b_k_major: bool,
    staged: np.dtype | None,
    turned: bool,
) -> SpmmConfig:
    """As many stages as fit. `staged` is the result's type, if it is to leave through shared memory.

    It is `turned` on the way if it is row-major, since the kernel forms its transpose.
    """
    grouping, width = grouping_of(facts.size), int(tile_width(facts, cols, sms))
    a = Swizzled(grouping.height, grouping.depth, dtype, by_columns=transposed)
    b = Swizzled(grouping.depth, width, dtype, by_columns=b_k_major)
    memory, staging, panels = SharedPlan(), None, 0
    if staged is not None and staged in _dtypes.HALVES:  # two tiles for each warpgroup
        layout = panel_layout(grouping.rows, staged, turned)
        staging = Staging(memory.tiles(layout, 2 * 2), 2, passing=True)
        panels = width // 128 * (grouping.rows // layout.cols)
    elif staged is not None:  # and here for each warp
        staging = Staging(memory.tiles(staging_layout(grouping.rows, staged), 2 * 8), 2, passing=True)
    stages = min(
        (_SHARED_BYTES - 2048 - memory.nbytes) // (grouping.members * a.nbytes + b.nbytes), _MAX_STAGES
    )
    b_tiles, a_tiles = memory.tiles(b, stages), memory.tiles(a, stages * grouping.members)
    # Only with the largest pieces is A so much of the loads that sharing it pays.
    in_pairs = grouping.height % 64 == 0 and ceil_div(cols, width) % 2 == 0
    ring = memory.ring(stages, 8, 2 if in_pairs else 1)
    return SpmmConfig(grouping, Roles(2), ring, a_tiles, b_tiles, staging, panels, memory.nbytes)


def groups_first(facts: Facts, cols: int, groups: int) -> int:
    """How many groups go across all strips of B: the heavy ones, or all if only B fits the L2 cache."""
    a_bytes, b_bytes = 2 * facts.blocks * facts.size**2, 2 * facts.shape[1] * cols
    pays = if_less(_CACHED_BYTES, b_bytes, 0, a_bytes - _CACHED_BYTES)
    return if_less(0, pays, groups, facts.heavy_groups)


def clusters_of(config: SpmmConfig, facts: Facts, groups: int, tiles: int, sms: int) -> int:
    """Blocks that stay hide one tile's stores behind the next one's loads."""
    if facts.heavy_groups:
        return tiles  # only the GPU's own dealing of blocks can balance those
    most = minimum(tiles, sms // config.ring.cluster)
    # If each stays with one group, that group's values are cached in only one half of the L2 cache. But
    # then the fullest group sets the pace.
    fewer = if_less(most, groups, most, most - most % groups) if config.grouping.members == 1 else most
    fewer = if_less(facts.blocks, facts.longest * facts.block_rows, most, fewer)
    return if_less(ceil_div(tiles, most), ceil_div(tiles, fewer), most, fewer)


@static
@dataclass(frozen=True)
class StreamConfig:
    size: int
    transposed: bool
    ring: Ring
    a_tiles: Tiles
    b_tiles: Tiles
    shared_bytes: int

    @property
    def a_stages(self) -> int:
        return self.a_tiles.count // self.ring.consumer_warps

    @property
    def cols(self) -> int:
        return int(self.b_tiles.layout.cols)

    @property
    def depth(self) -> int:
        return int(self.b_tiles.layout.rows)

    @property
    def threads(self) -> int:
        return 32 * (self.ring.consumer_warps + 1)


def stream_config(
    size: int, block_rows: int, dtype: np.dtype, transposed: bool, b_k_major: bool
) -> StreamConfig:
    """For tiles of so many `block_rows`."""
    memory, warps = SharedPlan(), _FEW_WARPS if block_rows <= _FEW_WARPS else STREAM_WARPS[size]
    b_tiles = memory.tiles(Swizzled(STREAM_DEPTH, STREAM_COLS, dtype, by_columns=b_k_major), _STREAM_STAGES)
    a_tiles = memory.tiles(Swizzled(16, 16, dtype), warps * _STREAM_A_STAGES[size])
    ring = memory.ring(_STREAM_STAGES, warps)
    return StreamConfig(size, transposed, ring, a_tiles, b_tiles, memory.nbytes)


@static
@dataclass(frozen=True)
class SpreadConfig:
    size: int
    cols: int
    roles: Roles
    ring: Ring
    a_tiles: Tiles
    b_tiles: Tiles
    staging: Staging | None
    shared_bytes: int


def spread_width(facts: Facts, cols: int, sms: int) -> int:
    """The one that fills the last wave best, whole or split."""

    def nanoseconds(width: int) -> float:
        ways = 1, costs.spread_splits(facts, cols, sms, width)
        return minimum(
            *(costs.spreading(costs.COSTS, facts, cols, splits, 0.0, sms, width) for splits in ways)
        )

    return _SPREAD_WIDTHS[cheapest([nanoseconds(width) for width in _SPREAD_WIDTHS])]


def spread_config(
    size: int, cols: int, dtype: np.dtype, b_k_major: bool, staged: np.dtype | None
) -> SpreadConfig:
    memory = SharedPlan()
    staging = None if staged is None else memory.staging(cols, staged, 8)
    a = Swizzled(128, 64, dtype)
    b = Swizzled(64, cols if b_k_major else ceil_to(cols, 64), dtype, by_columns=b_k_major)
    stages = (_SHARED_BYTES - 1024 - memory.nbytes) // (a.nbytes + b.nbytes)
    tiles = memory.tiles(a, stages), memory.tiles(b, stages)
    ring = memory.ring(stages, 8, cluster=2, producers=128 + 1)  # each thread for A, and one more for B
    return SpreadConfig(size, cols, Roles(2, 56), ring, *tiles, staging, memory.nbytes)


@static
@dataclass(frozen=True)
class SddmmConfig:
    size: int
    parts: int  # of 64 columns of the values, for each consumer warpgroup
    roles: Roles
    ring: Ring
    x_tiles: Tiles
    y_tiles: Tiles  # a tile is one piece
    staging: Staging | None
    shared_bytes: int

    @property
    def rows(self) -> int:
        return int(self.x_tiles.layout.rows)

    @property
    def cols(self) -> int:
        return 128 * self.parts

    @property
    def depth(self) -> int:
        return int(self.x_tiles.layout.cols)

    @property
    def piece_rows(self) -> int:
        return int(self.y_tiles.layout.rows)

    @property
    def pieces(self) -> int:
        return self.cols // self.piece_rows


def _sddmm_with(
    parts: int, size: int, dtype: np.dtype, by_rows: tuple[bool, bool], staged: np.dtype | None
) -> SddmmConfig:
    grouping, depth, memory, staging = grouping_of(size), 128 // dtype.itemsize, SharedPlan(), None
    x = Swizzled(grouping.height, depth, dtype, by_columns=not by_rows[0])
    y = Swizzled(grouping.depth, depth, dtype, by_columns=not by_rows[1])
    if staged is not None:  # two tiles for each warpgroup
        staging = Staging(memory.tiles(panel_layout(x.rows, staged, True), 2 * 2), 2, passing=True)
    pieces = 128 * parts // y.rows
    stages = min((_SHARED_BYTES - 2048 - memory.nbytes) // (x.nbytes + pieces * y.nbytes), 8)
    tiles = memory.tiles(x, stages), memory.tiles(y, stages * pieces)
    ring = memory.ring(stages, 8, producers=math.gcd(pieces, 4))
    return SddmmConfig(size, parts, Roles(2), ring, *tiles, staging, memory.nbytes)


def sddmm_config(
    size: int,
    shape: tuple[int, ...],
    depth: int,
    dtype: np.dtype,
    by_rows: tuple[bool, bool],
    staged: np.dtype | None,
    sms: int,
) -> SddmmConfig:
    """For values of that `shape`. Wider tiles read x less often, but fill the GPU less evenly."""

    def nanoseconds(config: SddmmConfig) -> float:
        rows, cols = config.rows, config.cols
        loading = 128 * (minimum(cols, shape[1]) + rows) / 55
        multiplying = 128 * cols * (rows + 16) / 5500
        tile = ceil_div(depth, config.depth) * maximum(loading, multiplying) + 500 + rows * cols / 16
        return ceil_div(shape[0] // rows * ceil_div(shape[1], cols), sms) * tile

    widths = (_sddmm_with(parts, size, dtype, by_rows, staged) for parts in (1, 2, 3, 4))
    fitting = [config for config in widths if config.parts * config.rows <= 256 and config.ring.stages >= 3]
    return fitting[cheapest([nanoseconds(config) for config in fitting])]
