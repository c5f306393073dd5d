"""Tile sizes for the kernels that every GPU runs, from the shape and the architecture."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from .. import _dtypes
from .._compiler import ceil_div, static
from .._runtime import Architecture, maximum
from ..device._tiles import Tiles
from ..layout import OutputTileLayout, Padded, Swizzled
from .kernels.warps import WarpGrid

_SECTION_BYTES = 32 << 20  # what the heads that are served together may keep in the L2 cache
# Keys, queries, warps, and blocks to a multiprocessor.
_BACKWARD_SHAPES = (
    (64, 64, 4, 3),
    (64, 64, 4, 2),
    (64, 64, 8, 1),
    (64, 32, 8, 1),
    (32, 32, 8, 1),
    (32, 16, 8, 1),
)


def padded(dim: int, least: int = 16) -> int:
    return max(least, 1 << (dim - 1).bit_length())


def _width(dim: int, step: int = 16) -> int:
    """A head size in whole steps of `mma.sync`. A large one has a number that two warps can share."""
    step = max(step, 16 if dim <= 128 else 32)
    return max(ceil_div(dim, step), 1) * step


def _layout(rows: int, cols: int, dtype: np.dtype, padding: int = 0) -> Swizzled | Padded:
    """A swizzle costs no memory, but suits only 16-bit rows that fill the 32 banks evenly."""
    if dtype.itemsize == 2 and (cols % 64 == 0 or 64 % cols == 0):
        return Swizzled(rows, cols, dtype)
    return Padded(rows, cols, dtype, padding or 16 // dtype.itemsize)


def _after(tiles: Tiles) -> int:
    return int(tiles.byte_offset + tiles.count * tiles.layout.nbytes)


@static
@dataclass(frozen=True)
class ForwardTiling:
    """A block takes `queries` queries, and `keys` keys a step. Its warps split the one or the other."""

    dtype: np.dtype
    queries: int
    keys: int
    dim: int  # D and Dv, padded with zeros
    value_dim: int  # a wider Dv is cut into slices, each with blocks of its own
    warps: int
    splits_keys: bool = False
    stages: int = 1
    tf32: bool = False

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def warp_queries(self) -> int:
        return self.queries // self.warps

    @cached_property
    def q_tiles(self) -> Tiles:
        return Tiles(_layout(self.queries, self.dim, self.dtype), 1, 0)

    @cached_property
    def k_tiles(self) -> Tiles:
        return Tiles(_layout(self.keys, self.dim, self.dtype), self.stages, _after(self.q_tiles))

    @cached_property
    def v_tiles(self) -> Tiles:
        return Tiles(_layout(self.keys, self.value_dim, self.dtype), self.stages, _after(self.k_tiles))

    @property
    def output_tile(self) -> OutputTileLayout:
        return OutputTileLayout(min(self.value_dim, 128), self.warps)

    @property
    def shared_bytes(self) -> int:
        maxima_and_totals = 2 * self.warps * 16 * 4
        return max(
            _after(self.v_tiles), self.output_tile.nbytes + maxima_and_totals if self.splits_keys else 0
        )


def few_queries_tiling(dtype: np.dtype, dim: int, value_dim: int, arch: Architecture) -> ForwardTiling | None:
    """Narrow heads need more warps to keep as many bytes in flight. None if no tiling fits."""
    dims = padded(dim), padded(value_dim)
    choices = [(8 if max(dims) <= 64 else 4, 2), (4, 2), (4, 1)]
    tilings = [ForwardTiling(dtype, 16, 16 * warps, *dims, warps, True, stages) for warps, stages in choices]
    return next((tiling for tiling in tilings if tiling.shared_bytes <= arch.shared_bytes), None)


def num_splits(tiles: int, keys: int, step: int, multiprocessors: int) -> int:
    """Into how many splits to cut the keys, so that each multiprocessor gets two blocks."""
    steps = maximum(ceil_div(keys, step), 1)
    each = maximum(ceil_div(steps, maximum(2 * multiprocessors // tiles, 1)), 4)
    return ceil_div(steps, each)


def section_heads(heads: int, head_bytes: int, multiprocessors: int) -> int:
    """How many of `heads` to serve together; see `Sections`.

    They need not all fit the L2 cache, if enough blocks go through each at the same time to share its reads.
    """
    least = maximum(_SECTION_BYTES // maximum(head_bytes, 1), max(multiprocessors // 8, 1))
    return maximum(ceil_div(heads, maximum(heads // least, 1)), 1)


def tile_side(length: int) -> int:
    """How many queries or keys a tile should have at most, if no sequence is longer than `length`."""
    return 16 if length <= 16 else 32 if length <= 32 else 64


def _has_mma(dtype: np.dtype, arch: Architecture) -> bool:
    return dtype == _dtypes.float16 or arch.number >= 80


def mma_tiling(
    dtype: np.dtype, tf32: bool, dim: int, value_dim: int, side: int, arch: Architecture
) -> ForwardTiling | None:
    """A block has at most `side` queries and keys. None if the type lacks tensor cores or no tiling fits."""
    if not _has_mma(dtype, arch):
        return None
    dim, value_dim = _width(dim), _width(value_dim)
    row_bytes = max(dim, value_dim) * dtype.itemsize
    width = value_dim // ceil_div(value_dim, 256 if dtype.itemsize <= 4 and arch.number >= 80 else 128)
    if side == 128 and dtype.itemsize == 2 and value_dim <= 128 and arch.number >= 80:
        # Two row tiles to a warp halve the reads of K and V from shared memory.
        tiling = ForwardTiling(dtype, 128, 128 if row_bytes <= 128 else 64, dim, width, 4)
        if 2 * tiling.shared_bytes <= arch.shared_bytes:
            return tiling
    most_keys = 64 if row_bytes <= 256 else 32 if row_bytes <= 512 else 16  # or the registers run out
    tilings = (
        ForwardTiling(dtype, queries, keys, dim, width, queries // 16, tf32=tf32)
        for queries in (64, 32, 16)
        for keys in (64, 32, 16)
        if keys <= min(most_keys, queries) and queries <= side
    )
    return next((tiling for tiling in tilings if tiling.shared_bytes <= arch.shared_bytes), None)


def _warp_grid(rows: int, cols: int, warps: int) -> WarpGrid:
    """The cut that busies the most warps; among those the squarest, which reads the least shared memory."""
    grids = [
        WarpGrid(rows // down, cols // across, down, across, warps)
        for down in range(1, warps + 1)
        for across in range(1, warps // down + 1)
        if rows % (16 * down) == 0 and cols % (16 * across) == 0 and down * across in (1, 2, 4, 8)
    ]
    return min(grids, key=lambda grid: (grid.rows * grid.cols, grid.rows + grid.cols, grid.rows))


@static
@dataclass(frozen=True)
class BackwardTiling:
    """A block keeps `keys` keys, and takes `queries` queries a step."""

    dtype: np.dtype
    keys: int
    queries: int
    dim: int  # D and Dv, padded with zeros
    value_dim: int
    warps: int
    stages: int  # of Q and dO
    tf32: bool
    ordered: bool  # the blocks add to dq in turns
    blocks_per_sm: int  # for which the assembler must leave registers

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def sum_dtype(self) -> np.dtype:
        return _dtypes.widened(self.dtype)

    @cached_property
    def score_warps(self) -> WarpGrid:
        return _warp_grid(self.keys, self.queries, self.warps)

    @cached_property
    def dq_warps(self) -> WarpGrid:
        return _warp_grid(self.queries, self.dim, self.warps)

    @cached_property
    def dk_warps(self) -> WarpGrid:
        return _warp_grid(self.keys, self.dim, self.warps)

    @cached_property
    def dv_warps(self) -> WarpGrid:
        return _warp_grid(self.keys, self.value_dim, self.warps)

    @cached_property
    def k_tiles(self) -> Tiles:
        return Tiles(_layout(self.keys, self.dim, self.dtype), 1, 0)

    @cached_property
    def v_tiles(self) -> Tiles:
        return Tiles(_layout(self.keys, self.value_dim, self.dtype), 1, _after(self.k_tiles))

    @cached_property
    def q_tiles(self) -> Tiles:
        return Tiles(_layout(self.queries, self.dim, self.dtype), self.stages, _after(self.v_tiles))

    @cached_property
    def dout_tiles(self) -> Tiles:
        return Tiles(_layout(self.queries, self.value_dim, self.dtype), self.stages, _after(self.q_tiles))

    @cached_property
    def score_tiles(self) -> Tiles:
        """P.T and dS.T. Lanes write and read them in pairs, which a padding of 8 keeps free of conflicts."""
        return Tiles(_layout(self.keys, self.queries, self.dtype, 8), 2, _after(self.dout_tiles))

    @cached_property
    def statistics_tiles(self) -> Tiles:
        """A row of lse and a row of delta."""
        return Tiles(Padded(2, self.queries, self.sum_dtype, 0), 1, _after(self.score_tiles))

    @property
    def ticket_offset(self) -> int:
        return _after(self.statistics_tiles)

    @property
    def shared_bytes(self) -> int:
        return self.ticket_offset + 4

    @property
    def accumulators(self) -> int:
        """The most registers that a thread's accumulators take at one time."""
        scores, dq, dk, dv = (
            grid.rows * grid.cols // 32
            for grid in (self.score_warps, self.dq_warps, self.dk_warps, self.dv_warps)
        )
        return (dk + dv + max(2 * scores, dq)) * self.sum_dtype.itemsize // 4


def backward_tiling(
    dtype: np.dtype,
    tf32: bool,
    dim: int,
    value_dim: int,
    side: int,
    plain: bool,
    ordered: bool,
    arch: Architecture,
) -> BackwardTiling | None:
    """The largest that fits the registers and the shared memory. None as for `mma_tiling`.

    Several blocks of four warps are faster than one of eight: while one waits at a barrier, another works.
    """
    if not _has_mma(dtype, arch):
        return None
    shapes = _BACKWARD_SHAPES if side == 64 else ((side, side, side // 16, 2), *_BACKWARD_SHAPES[-2:])
    # Seven steps, say, cannot be cut among the warps, whose registers may then not suffice.
    widths = [(_width(dim, step), _width(value_dim, step)) for step in (16, 32, 64)]
    lean = dtype.itemsize == 2 and plain and arch.number >= 80
    registers = {1: 160, 2: 192 if lean else 128, 3: 128 if lean else 0}  # by the blocks to a multiprocessor
    tilings = (
        BackwardTiling(dtype, keys, queries, *dims, warps, stages, tf32, ordered, blocks)
        for dims in widths
        for keys, queries, warps, blocks in shapes
        for stages in (2, 1)
    )
    fitting = (
        tiling
        for tiling in tilings
        if tiling.accumulators <= registers[tiling.blocks_per_sm]
        and (tiling.stages == 1 or tiling.accumulators < 192)
        and tiling.blocks_per_sm * tiling.shared_bytes <= arch.shared_bytes
    )
    return next(fitting, None)


@static
@dataclass(frozen=True)
class ScalarTiling:
    """For the kernels without tensor cores. A block walks D in slices, and forms one slice of the result."""

    dtype: np.dtype
    value_dim: int
    tf32: bool
    queries: ClassVar[int] = 64
    keys: ClassVar[int] = 32
    depth: ClassVar[int] = 32
    threads: ClassVar[int] = 128

    @property
    def a_tiles(self) -> Tiles:
        """A slice of the rows' factor, or the weights, which have the same shape."""
        return Tiles(Padded(self.queries, self.depth, self.dtype), 1, 0)

    @property
    def b_tiles(self) -> Tiles:
        return Tiles(Padded(self.keys, self.depth, self.dtype), 1, _after(self.a_tiles))

    @property
    def wide_tiles(self) -> Tiles:
        return Tiles(Padded(self.keys, self.value_dim, self.dtype, 8), 1, _after(self.b_tiles))

    @property
    def shared_bytes(self) -> int:
        return _after(self.wide_tiles)


def scalar_tiling(dtype: np.dtype, width: int, tf32: bool, backward: bool) -> ScalarTiling:
    """64 registers of accumulators."""
    return ScalarTiling(dtype, min(padded(width), (256 if backward else 512) // dtype.itemsize), tf32)
