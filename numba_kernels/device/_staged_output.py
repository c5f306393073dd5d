"""An output that leaves through shared memory and TMA, while the warp goes on (sm_90)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import cuda

from .. import ptx
from .._compiler import RegisterArray, register_array, static, static_range, struct
from ..layout import Swizzled
from ._fragments import ACCUMULATOR
from ._output import Output
from ._tiles import SharedTile, Tiles


@static
@dataclass(frozen=True)
class Staging:
    """Each of a block's first warps, or warpgroups, has `count` of the tiles, and so waits for no other."""

    tiles: Tiles
    count: int
    passing: bool = False  # see `TmaTensor.store`


@struct
class StagedOutput:
    """An `Output` that is stored by TMA. It has only the methods that a whole warp calls."""

    out: Output
    target: Any  # a TmaTensor or a RaggedTensor
    staging: Staging

    def member(self, outer: Any, inner: Any) -> "StagedOutput":
        return StagedOutput(self.out.member(outer, inner), self.target.member(outer, inner), self.staging)

    def run(self, first: Any, count: Any) -> "StagedOutput":
        return StagedOutput(self.out.run(first, count), self.target.run(first, count), self.staging)

    def store_tiles(self, acc: RegisterArray, row: Any, col: Any, cols: Any = 256) -> None:
        """The first `cols` columns of a warp's accumulators acc[0, j], the 16 x 8 tiles at (row, col + 8 j).

        If they end within a panel, so must the matrix.
        """
        warp, lane = cuda.threadIdx.x // 32, cuda.threadIdx.x % 32
        tiles, count = self.staging.tiles, self.staging.count
        width, parts = tiles.layout.cols, acc.reshape(-1, 2, 4)
        for i in static_range((16 * len(parts) + width - 1) // width):
            if i * width >= cols:
                break
            tile = tiles.at(warp * count + i % count)
            if lane == 0 and i == 0:
                ptx.tma_store_wait(0)
            if lane == 0 and i >= count:
                ptx.tma_store_wait(count - 1)
            cuda.syncwarp()
            for part in static_range(i * width // 16, (i + 1) * width // 16):
                # TMA reads a whole panel, so past their end the last accumulators repeat.
                self._stage(
                    tile, 16 * part - i * width, parts[min(part, len(parts) - 1)], row, col + 16 * part
                )
            ptx.fence_proxy_async()
            cuda.syncwarp()
            if lane == 0:
                self.target.store(tile, row, col + i * width, self.staging.passing)

    def _stage(self, tile: SharedTile, place: Any, acc: RegisterArray, row: Any, col: Any) -> None:
        """Put 16 x 16 results into the tile, from its column `place` on."""
        lane = cuda.threadIdx.x % 32
        down, across = ACCUMULATOR.coord(lane, 0)
        mine = self.out.window(row + down, col + across)
        pairs = register_array((4, 2), tile.layout.dtype)
        for i in static_range(4):
            j, half = i // 2, i % 2
            mine.pair(pairs[i], 8 * half, 8 * j, acc[j, 2 * half], acc[j, 2 * half + 1])
            if tile.layout.dtype.itemsize == 4:
                ptx.store_vector(tile.beyond(down, across, 8 * half, place + 8 * j), pairs[i])
        if tile.layout.dtype.itemsize == 2:
            ptx.stmatrix(tile.beyond(lane % 16, lane // 16 * 8, 0, place), pairs, False)

    def prefetch(self) -> None:
        """One thread spares the first store the wait for the tensor map."""
        self.target.prefetch()

    def finish(self) -> None:
        """Each warp calls this before it returns."""
        if cuda.threadIdx.x % 32 == 0:
            ptx.tma_store_wait(0)


def staging_layout(cols: int, dtype: np.dtype) -> Swizzled:
    """One panel of a warp's `cols` columns."""
    return Swizzled(16, Swizzled(16, cols, dtype).width, dtype)
