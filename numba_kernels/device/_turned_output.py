"""A 16-bit, column-major output that is turned in shared memory and leaves by TMA (sm_90)."""

from typing import Any

import numpy as np
from numba import cuda

from .. import ptx
from .._compiler import RegisterArray, register_array, static_range, struct
from ..layout import Swizzled
from ._fragments import ACCUMULATOR
from ._output import Output
from ._staged_output import Staging


@struct
class TurnedOutput:
    """A `StagedOutput` for a product that is formed transposed. A whole warpgroup calls its methods.

    One warp's 16 rows would make lines of only 32 bytes, so four warps share each staging tile of 64 x 16.
    They fill half of their tiles at a time, and each sends one.
    """

    out: Output
    target: Any  # a TmaTensor or a RaggedTensor
    staging: Staging

    def member(self, outer: Any, inner: Any) -> "TurnedOutput":
        return TurnedOutput(self.out.member(outer, inner), self.target.member(outer, inner), self.staging)

    def run(self, first: Any, count: Any) -> "TurnedOutput":
        """`count` of the columns, which are the stored lines."""
        return TurnedOutput(self.out.window(0, first), self.target.run(first, count), self.staging)

    def store_tiles(self, acc: RegisterArray, row: Any, col: Any, cols: Any = 256) -> None:
        """The first `cols` columns of a warp's accumulators acc[0, j], the tiles at (row, col + 8 j)."""
        thread, tiles, half = cuda.threadIdx.x, self.staging.tiles, self.staging.count // 2
        group, warp, lane, parts = thread // 128, thread // 32 % 4, thread % 32, acc.reshape(-1, 4, 2)
        down, across = ACCUMULATOR.coord(lane, 0)
        mine, pairs = self.out.window(row + down, col + across), register_array((4, 2), tiles.layout.dtype)
        for first in static_range(0, len(parts), half):
            if 16 * first >= cols:
                break
            start = (2 * group + first // half % 2) * half
            if lane == 0 and first == 0:
                ptx.tma_store_wait(0)
            if lane == 0 and first >= 2 * half:
                ptx.tma_store_wait(1)
            ptx.bar_sync(1 + group, 128)
            for part in static_range(first, min(first + half, len(parts))):
                for i in static_range(4):
                    sums = parts[part, i]
                    mine.pair(pairs[i], i % 2 * 8, 16 * part + i // 2 * 8, sums[0], sums[1])
                tile = tiles.at(start + part - first)
                place = tile.beyond(16 * warp + lane // 8 % 2 * 8, lane // 16 * 8 + lane % 8, 0, 0)
                ptx.stmatrix(place, pairs, True)
            ptx.fence_proxy_async()
            ptx.bar_sync(1 + group, 128)
            if lane == 0 and warp < half and 16 * (first + warp) < min(cols, 16 * len(parts)):
                self.target.store(tiles.at(start + warp), row - 16 * warp, col + 16 * (first + warp))

    def prefetch(self) -> None:
        """One thread spares the first store the wait for the tensor map."""
        self.target.prefetch()

    def finish(self) -> None:
        if cuda.threadIdx.x % 32 == 0:
            ptx.tma_store_wait(0)


def turned_layout(dtype: np.dtype) -> Swizzled:
    return Swizzled(64, 16, dtype, by_columns=True)
