"""Tile sizes for the kernels before Hopper, from the shape and the architecture."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from .._compiler import ceil_div, static
from .._runtime import Architecture, maximum
from ..device._tiles import Tiles
from ..layout import OutputTileLayout, Padded, Swizzled


def padded(dim: int, least: int = 16) -> int:
    return max(least, 1 << (dim - 1).bit_length())


def _after(tiles: Tiles) -> int:
    return int(tiles.byte_offset + tiles.count * tiles.layout.nbytes)


@static
@dataclass(frozen=True)
class ForwardTiling:
    """A block takes `queries` queries, and `keys` keys a step. Its warps split the one or the other."""

    dtype: np.dtype
    queries: int
    keys: int
    dim: int  # D and Dv, padded with zeros to a power of two
    value_dim: int  # a wider Dv is cut into slices, each with blocks of its own
    warps: int
    splits_keys: bool = False
    stages: int = 1

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def warp_queries(self) -> int:
        return self.queries // self.warps

    @property
    def q_tiles(self) -> Tiles:
        return Tiles(Swizzled(self.queries, self.dim, self.dtype), 1, 0)

    @property
    def k_tiles(self) -> Tiles:
        return Tiles(Swizzled(self.keys, self.dim, self.dtype), self.stages, _after(self.q_tiles))

    @property
    def v_tiles(self) -> Tiles:
        return Tiles(Swizzled(self.keys, self.value_dim, self.dtype), self.stages, _after(self.k_tiles))

    @property
    def output_tile(self) -> OutputTileLayout:
        return OutputTileLayout(min(self.value_dim, 128), self.warps)

    @property
    def shared_bytes(self) -> int:
        sums = (
            self.output_tile.nbytes + 2 * self.warps * 16 * 4 if self.splits_keys else 0
        )  # with maxima and totals
        return max(_after(self.v_tiles), sums)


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


def mma_tiling(
    dtype: np.dtype, tiles: int, dim: int, value_dim: int, plain: bool, arch: Architecture
) -> ForwardTiling:
    """`tiles` is how many of 128 queries there would be. `plain` means that no option needs registers."""
    dims = padded(dim), padded(value_dim)
    # Two row tiles to a warp halve the reads of K and V from shared memory, if the registers suffice.
    if plain and tiles >= arch.multiprocessors and max(dims) <= (128 if arch.number == 90 else 64):
        return ForwardTiling(dtype, 128, 64 if max(dims) <= 64 else 32, *dims, 4)
    if max(dims) <= 128:
        return ForwardTiling(dtype, 64, 64, *dims, 4)
    return ForwardTiling(dtype, 64, 32, dims[0], min(dims[1], 256 if arch.number >= 80 else 128), 4)


@static
@dataclass(frozen=True)
class BackwardTiling:
    """A block has `queries` rows and streams `keys` a step, whichever of the two each are."""

    dtype: np.dtype
    queries: int
    keys: int
    dim: int  # both D and Dv, padded
    value_dim: int  # the width of a slice of the results
    tensor_cores: ClassVar[bool] = True

    @property
    def threads(self) -> int:
        return 2 * self.queries

    @property
    def x_tiles(self) -> Tiles:
        return Tiles(Swizzled(self.queries, self.dim, self.dtype), 2, 0)

    @property
    def streamed_tiles(self) -> Tiles:
        return Tiles(Swizzled(self.keys, self.dim, self.dtype), 2, _after(self.x_tiles))

    @property
    def shared_bytes(self) -> int:
        return _after(self.streamed_tiles)


def backward_tiling(dtype: np.dtype, widest: int, arch: Architecture) -> BackwardTiling:
    dim = padded(widest)
    if dim <= 128:
        return BackwardTiling(
            dtype, 64, 64 if dim <= 64 else 32, dim, dim if arch.number >= 80 else min(dim, 64)
        )
    return (
        BackwardTiling(dtype, 64, 32, dim, 128)
        if arch.number >= 80
        else BackwardTiling(dtype, 32, 16, dim, 64)
    )


@static
@dataclass(frozen=True)
class ScalarTiling:
    """For float32, float64 and tf32. A block walks D in slices, and forms one slice of the result."""

    dtype: np.dtype
    value_dim: int
    tf32: bool
    queries: ClassVar[int] = 64
    keys: ClassVar[int] = 32
    depth: ClassVar[int] = 32
    threads: ClassVar[int] = 128
    tensor_cores: ClassVar[bool] = False

    @property
    def a_tiles(self) -> Tiles:
        """A slice of the rows' factor, or the weights, which have the same shape."""
        return Tiles(Padded(self.queries, self.depth, self.dtype, 4 if self.tf32 else 1), 1, 0)

    @property
    def b_tiles(self) -> Tiles:
        return Tiles(
            Padded(self.keys, self.depth, self.dtype, 4 if self.tf32 else 1), 1, _after(self.a_tiles)
        )

    @property
    def wide_tiles(self) -> Tiles:
        return Tiles(Padded(self.keys, self.value_dim, self.dtype, 8), 1, _after(self.b_tiles))

    @property
    def shared_bytes(self) -> int:
        return _after(self.wide_tiles)


def scalar_tiling(dtype: np.dtype, width: int, tf32: bool, backward: bool) -> ScalarTiling:
    """64 registers of accumulators."""
    return ScalarTiling(dtype, min(padded(width), (256 if backward else 512) // dtype.itemsize), tf32)
